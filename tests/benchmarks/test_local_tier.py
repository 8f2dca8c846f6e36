import importlib.util
from unittest import mock

import torch

from benchmarks import local_tier, throttle, workloads
from ckptfast.storage import locate


def test_it_prints_every_row_and_leaves_nothing(tmp_path, memory_folder, monkeypatch, capsys):
    state = {"w": torch.rand(300_000), "step": torch.tensor(1.0)}
    monkeypatch.setattr(workloads, "load", lambda name, size: state)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    folders = [f"--dir={tmp_path}", f"--local={memory_folder}"]
    code = local_tier.main(["--repeats=1", "--pause=0.01", *folders])
    out = capsys.readouterr().out
    lacks_peer = importlib.util.find_spec("lm_resiliency") is None
    assert (code, out.count("not measured")) == (0, 2 * lacks_peer), out
    assert sum(line.startswith("|") for line in out.splitlines()) == 2 + 10 - lacks_peer
    assert not [*tmp_path.iterdir(), *memory_folder.iterdir()]


def test_the_throttle_makes_a_writer_wait_for_each_byte(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(throttle, "time", mock.Mock(monotonic=lambda: 0, sleep=waits.append))
    with throttle.throttled(tmp_path, 1 << 20) as store:
        (locate(store.url) / "file").publish(bytes(5 << 19))
    assert (sum(waits), (tmp_path / "file").stat().st_size) == (2.5, 5 << 19)
