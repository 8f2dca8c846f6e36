"""What the format says of bases: the files that users have, and those to be rejected."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckptfast
from ckptfast.format import limits
from ckptfast.format.bases import BASE, LINK
from ckptfast.format.container import Container
from ckptfast.format.schema import CHUNK, DELTA_CODEC
from ckptfast.storage import fileobj
from tests.support import reference_reader
from tests.support.forging import forge
from tests.support.golden_increments import KEPT, state_at, write_run
from tests.support.increments import assert_all_load
from tests.support.training import path_of
from tests.support.values import raw_bytes

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"
MODES = ["reuse", "delta"]


@pytest.mark.parametrize("mode", MODES)
def test_a_golden_run_still_loads(mode):
    assert assert_all_load(GOLDEN / mode, {step: state_at(step) for step in KEPT}) == KEPT


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("step", KEPT)
def test_a_reader_written_from_the_specification_agrees(mode, step):
    tensors, codecs = reference_reader.read_incremental(path_of(GOLDEN / mode, step))
    assert tensors == {(key,): raw_bytes(tensor) for key, tensor in state_at(step).items()}
    assert (DELTA_CODEC in codecs) == (mode == "delta")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    write_run(run := tmp_path_factory.mktemp("run"), "delta", ranks=1, linked=True)
    return path_of(run, KEPT[-1])


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def forge_shard(folder, **sections):
    """Change the checkpoint's own shard, and have the root vouch for it."""
    shard, root = reference_reader.shard_paths(folder)[0], folder / "root.ckpt"
    shard.write_bytes(data := forge(shard.read_bytes(), **sections))
    row = len(data).to_bytes(8, "little") + data[-24:-8]
    root.write_bytes(forge(root.read_bytes(), shards=lambda _: row))


def changing(dtype, field, value, where=None):
    """Sets a field in each row in which ``where``, by default that field, is not 0."""

    def change(raw):
        rows = np.frombuffer(raw, dtype).copy()
        chosen = rows[where or field] != 0
        assert chosen.any()
        rows[field][chosen] = value
        return rows.tobytes()

    return change


def test_forging_alone_does_no_harm(folder):
    forge_shard(folder, links=lambda raw: raw, bases=lambda raw: raw)
    assert ckptfast.verify(folder).ok


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("bases", lambda raw: raw[:-1], "impossible size"),
        ("bases", lambda raw: raw[: BASE.itemsize] * 4097, "impossible size"),
        ("bases", lambda raw: b"", "chunk table"),
        ("bases", changing(BASE, "size", 1), "not the file that"),
        ("bases", changing(BASE, "digest", bytes(16), "size"), "not the file that"),
        ("bases", changing(BASE, "save_id", bytes(16), "size"), "is missing"),
        ("links", lambda raw: raw[: -LINK.itemsize], "links do not match"),
        ("links", lambda raw: raw + b"\0", "links do not match"),
        ("links", changing(LINK, "parent_file", 0), "does not name the chunk"),
        ("links", changing(LINK, "parent_file", 3), "does not name the chunk"),
        ("links", changing(LINK, "parent_row", 2**32 - 1, "parent_file"), "its bases lack"),
        ("links", changing(LINK, "parent_hash", 1, "parent_file"), "its bases lack"),
        ("chunks", changing(CHUNK, "codec", 0), "does not name the chunk"),
        ("chunks", changing(CHUNK, "file", 3), "chunk table"),
        ("chunks", changing(CHUNK, "offset", 2**64 - 1, "file"), "outside the file"),
    ],
)
def test_a_malformed_shard_is_rejected(folder, section, change, cause):
    forge_shard(folder, **{section: change})
    with pytest.raises(ckptfast.CorruptCheckpointError, match=cause):
        ckptfast.load(folder)
    assert not ckptfast.verify(folder).ok


@pytest.mark.parametrize(
    "fields",
    [
        {"bases": {}},
        {"bases": [["../" + "a" * 29, None, [[0, 1]]]]},
        *({"bases": [["a" * 32, step, [[0, 1]]]]} for step in (-1, "../x", True, 1.0, 10**40)),
        *(
            {"bases": [["a" * 32, 0, r]]}
            for r in ([[0, 2]], [[1, 0]], [[-1, 1]], [[0, 1]] * 2, [0])
        ),
        {"base_bytes": -1},
        {"base_bytes": "1"},
    ],
    ids=str,
)
def test_a_malformed_summary_is_rejected(folder, fields):
    root = folder / "root.ckpt"
    root.write_bytes(forge(root.read_bytes(), summary=lambda summary: summary.update(fields)))
    with pytest.raises(ckptfast.CorruptCheckpointError, match="summary"):
        ckptfast.inspect(folder)


@pytest.mark.parametrize(("rows", "ranks"), [(1 << 16, 0), (16, 1 << 20)], ids=["rows", "shards"])
def test_a_root_may_name_only_so_many_bases(written, rows, ranks):
    def opened(count):
        fields = {"world_size": ranks or 1, "bases": [["a" * 32, 0, [[0, ranks]]]] * count}
        data = forge((written / "root.ckpt").read_bytes(), summary=lambda s: s.update(fields))
        return Container(fileobj.reader(io.BytesIO(data), 60))

    assert len(opened(rows).summary.bases) == rows
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"earlier saves, which is the limit"):
        opened(rows + 1)


def test_a_writer_commits_no_root_that_a_reader_would_reject(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT_BASES", 1)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="more than 1 earlier saves"):
        write_run(tmp_path, "delta", ranks=1, linked=True)
    assert assert_all_load(tmp_path, {step: state_at(step) for step in (0, 1)}) == [0, 1]
