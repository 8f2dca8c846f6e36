import json

from benchmarks import node_copy


def test_both_rates_are_measured_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    figures = tmp_path / "figures.json"
    node_copy.main([f"--dir={tmp_path}", "--megabytes=2", "--repeats=2", f"--json={figures}"])
    results = json.loads(figures.read_text())
    assert [len(result["metrics"]["GB/s"]["samples"]) for result in results.values()] == [2, 2]
    assert list(tmp_path.iterdir()) == [figures]
