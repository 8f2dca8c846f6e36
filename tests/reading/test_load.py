import io
import re
import shutil
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import ckptfast
from ckptfast.format.container import Container
from ckptfast.pipeline import staging
from ckptfast.reading import fill
from ckptfast.reading.checkpoint import Request
from ckptfast.reading.opening import open_checkpoint
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Meter
from tests.support.files import CountingFile, flip


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.ckpt"
    state = {name: torch.full((1 << 19,), float(n)) for n, name in enumerate("abcdefgh")}
    ckptfast.save(state, path, compression="none")
    return path


def offset_of(path, tensor):
    with closing(open_checkpoint(path)) as checkpoint:
        return int(checkpoint.container.chunks()["offset"][2 * tensor + 1])


def test_a_flipped_bit_names_file_tensor_and_offset_and_spares_the_rest(path):
    offset = offset_of(path, 2)
    flip(path, offset + 77)
    with pytest.raises(ckptfast.CorruptCheckpointError) as caught:
        ckptfast.load(path)
    assert f"{path}, tensor 'c', at byte {offset}: a chunk fails its checksum" in str(caught.value)
    assert ckptfast.load(path, select="d")["d"].eq(3).all()


def test_verify_names_every_damaged_tensor(path):
    for tensor in 1, 6:
        flip(path, offset_of(path, tensor))
    report = ckptfast.verify(path)
    assert not report
    assert [(problem.file, problem.key) for problem in report.problems] == [
        (str(path), ("b",)),
        (str(path), ("g",)),
    ]


def test_verify_checks_the_padding_too(path, monkeypatch):
    monkeypatch.setenv("CKPTFAST_IO", "direct")
    ckptfast.save(torch.ones(10), path)
    if path.stat().st_size < 4096:
        pytest.skip("this file system has no O_DIRECT")
    flip(path, 100)
    assert "padding" in str(ckptfast.verify(path))


def test_a_cut_off_file_is_named_as_such(path):
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"model\.ckpt.*cut off"):
        ckptfast.load(path)
    assert [problem.file for problem in ckptfast.verify(path).problems] == [str(path)]


def test_select_and_inspect_read_only_what_they_need(path):
    file = CountingFile(path.read_bytes())
    assert list(ckptfast.load(file, select="c")) == ["c"]
    assert 2 << 20 < file.count < 2.2 * (1 << 20)
    file = CountingFile(path.read_bytes())
    info = ckptfast.inspect(file)
    assert file.count < 200_000
    assert (info.raw_bytes, info.stored_bytes) == (16 << 20, path.stat().st_size)
    assert (info.tensors[7].key, info.tensors[7].shape) == (("h",), (1 << 19,))


def test_map_location_may_be_meta_but_not_an_absent_device(path):
    assert ckptfast.load(path, "meta")["a"].is_meta
    with pytest.raises(ValueError, match="cuda:99"):
        ckptfast.load(path, "cuda:99")


@pytest.mark.parametrize(
    "typed", ["model", "model.index", "model.ckpt.index", "modle.ckpt", ".", "model.ckpt/a"]
)
def test_a_near_miss_names_the_right_path(path, typed):
    with pytest.raises(FileNotFoundError, match=re.escape(f"Did you mean {path}?")):
        ckptfast.load(path.parent / typed)


def test_a_path_like_no_other_is_simply_missing(tmp_path):
    with pytest.raises(ckptfast.CheckpointNotFoundError, match="Check the path"):
        ckptfast.load(tmp_path / "no" / "such")


def test_a_run_folder_means_its_latest_checkpoint_even_if_that_is_damaged(path, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    ckptfast.save("older", run / "step-00000009.ckpt")
    newest = shutil.copy(path, run / "step-00000010.ckpt")
    assert "a" in ckptfast.load(run)
    flip(newest, path.stat().st_size - 50)
    with pytest.raises(ckptfast.CorruptCheckpointError, match="step-00000010"):
        ckptfast.load(run)


SHAPE = (3, 5, 170_001)  # Rows of more than a chunk, which chunks do not divide.


@pytest.fixture(scope="module")
def stored():
    tensor, file = torch.arange(3 * 5 * 170_001).reshape(SHAPE), io.BytesIO()
    ckptfast.save(tensor, file, compression="none")
    return tensor, file.getvalue()


@st.composite
def a_box(draw):
    offsets = tuple(draw(st.sampled_from([0, 0, 1, size // 2, size - 1])) for size in SHAPE)
    rests = [size - at for size, at in zip(SHAPE, offsets, strict=True)]
    return offsets, tuple(draw(st.just(rest) | st.integers(1, rest)) for rest in rests)


@settings(max_examples=60)
@given(a_box(), st.sampled_from([torch.int64, torch.float64]), st.booleans())
def test_any_box_is_read_into_any_strides_and_dtype(stored, box, dtype, transposed):
    tensor, data = stored
    into = torch.zeros(box[1], dtype=dtype)
    if transposed:
        into = torch.zeros(box[1][::-1], dtype=dtype).permute(2, 1, 0)
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(open_checkpoint(io.BytesIO(data))) as opened,
    ):
        patch.setattr(fill, "STAGING_BYTES", 3 << 20)
        assert not opened.try_read([Request(0, into, box[0])], Meter(60))
    assert torch.equal(into, staging.cut(tensor, box).to(dtype))


def test_a_thin_box_reads_only_the_chunks_that_it_touches(stored):
    file = CountingFile(stored[1])
    with closing(open_checkpoint(file)) as opened:
        opened.read([Request(0, torch.zeros(3, 1, 10, dtype=torch.int64), (0, 2, 0))], Meter(60))
    assert 3 << 20 < file.count < 4 << 20


def test_errors_about_a_key_name_the_file_too(path):
    with pytest.raises(ckptfast.StateMismatchError, match=r"model\.ckpt.*'z'"):
        ckptfast.load(path, select="z")
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"model\.ckpt.*'z'"):
        ckptfast.save({"z": object()}, path)


@pytest.mark.parametrize("distance", [0, 4, 16, 28, 32, 4092])
def test_a_target_may_lie_at_any_distance_from_its_bytes_within_a_page(path, distance):
    memory = torch.full(((1 << 19) + 2048,), -1.0)
    start = (offset_of(path, 3) + distance - memory.data_ptr()) % 4096 // 4 + 1024
    live = {"d": memory[start : start + (1 << 19)]}
    ckptfast.restore(live, path, select="d")
    assert (live["d"] == 3).all()
    assert (memory == -1).sum() == 2048
    flip(path, offset_of(path, 3) + 5)
    with pytest.raises(ckptfast.CorruptCheckpointError, match="'d'"):
        ckptfast.restore(live, path, select="d")


@pytest.mark.parametrize("save", [ckptfast.save, torch.save])
@pytest.mark.parametrize("restores", [False, True])
def test_what_was_read_is_freed_without_the_garbage_collector(tmp_path, save, restores):
    save({"a": torch.ones(9), "b": [torch.ones(3)]}, tmp_path / "a")
    with gc_paused():
        if restores:
            ckptfast.restore(state := {"a": torch.zeros(9), "b": None}, tmp_path / "a")
        else:
            state = ckptfast.load(tmp_path / "a")
        storages = [StorageWeakRef(t.untyped_storage()) for t in (state["a"], state["b"][0])]
        del state
        assert [storage.expired() for storage in storages] == [True, True]


def test_inspect_gives_each_tensor_the_stored_size_of_its_own_chunks(tmp_path):
    sizes = [0, 5, (2 << 20) + 1, 0, 1 << 20, 0]
    state = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    ckptfast.save([*state, torch.zeros(1 << 20)], tmp_path / "a.ckpt")
    *noise, zeros = (each.stored_bytes for each in ckptfast.inspect(tmp_path / "a.ckpt").tensors)
    assert noise == sizes
    assert 0 < zeros < 1 << 16


def test_a_selection_reads_only_its_pages_of_the_chunk_table(tmp_path, monkeypatch):
    ckptfast.save([torch.tensor([n]) for n in range(3 * 4096 + 1)], tmp_path / "a.ckpt")
    read, chunks = [], Container.chunks
    monkeypatch.setattr(Container, "chunks", lambda *args: read.append(args[1:]) or chunks(*args))
    loaded = ckptfast.load(tmp_path / "a.ckpt", select=[(4095,), (8192,), (3 * 4096,)])
    assert {n: tensor.item() for n, tensor in loaded.items()} == {n: n for n in (4095, 8192, 12288)}
    assert [(start // 4096, (stop - 1) // 4096) for start, stop in read] == [(0, 0), (2, 3)]
