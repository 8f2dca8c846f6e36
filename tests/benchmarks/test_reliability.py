from benchmarks.reliability.__main__ import main
from benchmarks.reliability.parts import PARTS


def test_a_part_that_stops_keeps_its_rows_and_the_next_gives_its_totals(
    tmp_path, monkeypatch, capsys
):
    def kills(session):
        yield ["the first row"]
        session.server.close()
        raise EOFError

    monkeypatch.setitem(PARTS, "kills", (["Series"], kills))
    assert main(["kills", "faults", "--share=0.004", f"--dir={tmp_path}"]) == 1
    out, progress = capsys.readouterr()
    assert "the first row" in out
    assert "VIOLATION kills stopped: EOFError" in out
    assert "Total of faults: 8 (a seeded sample): " in out
    assert "s: save, direct (a seeded sample) | 2 |" in progress
