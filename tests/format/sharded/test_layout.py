"""Random shardings, saved by threads through the real engine and read back box by box."""

import itertools
import os
import random
import resource

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptfast
from ckptfast import Sharded
from ckptfast.format.boxes import tiles
from ckptfast.format.schema import CHUNK_SIZE, chunk_count
from ckptfast.format.sharded.layout import (
    Portion,
    Progressions,
    Split,
    boxes_of_cell,
    cell_count,
    cells_overlapping,
    to_progressions,
)
from ckptfast.reading.checkpoint import Request
from ckptfast.reading.handles import OPEN_AT_ONCE
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.progress import Meter
from tests.support.threaded_ranks import save_from_threads


def cut(tensor, box):
    return tensor[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))]


def random_box(rng, shape):
    starts = [rng.randrange(size) for size in shape]
    return tuple(starts), tuple(rng.randint(1, n - s) for s, n in zip(starts, shape, strict=True))


def random_tiling(rng, shape, count):
    boxes = [([0] * len(shape), list(shape))]
    while len(boxes) < count:
        offsets, sizes = rng.choice(boxes)
        dim = rng.randrange(len(shape))
        kept = rng.randint(0, sizes[dim])
        boxes.append((offsets.copy(), sizes.copy()))
        boxes[-1][0][dim] += kept
        boxes[-1][1][dim] -= kept
        sizes[dim] = kept
    return boxes


@pytest.mark.parametrize("seed", range(12))
def test_any_box_of_any_sharding_reads_back(tmp_path, seed):
    rng = random.Random(seed)
    size = rng.randint(1, 7)
    wholes, states = {}, [{} for _ in range(size)]
    for key in range(5):
        shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 3))]
        if key == 0:
            shape[rng.randrange(len(shape))] *= 4 * CHUNK_SIZE // 4 // int(np.prod(shape))
        whole = wholes[key] = torch.arange(np.prod(shape), dtype=torch.int32).view(shape)
        holders = rng.sample(range(size), rng.randint(1, size))
        boxes = random_tiling(rng, shape, rng.randint(1, len(holders)))
        for rank, box in zip(holders, itertools.cycle(boxes)):
            states[rank][key] = Sharded(cut(whole, box), shape, box[0])
    result, *_ = save_from_threads(states, tmp_path / "ckpt")
    assert result.raw_bytes == sum(whole.nbytes for whole in wholes.values())
    assert ckptfast.verify(tmp_path / "ckpt").ok

    def read_boxes(checkpoint):
        for tensor, entry in [*enumerate(checkpoint.tensors)] * 4:
            box = random_box(rng, entry.shape)
            into = torch.full(box[1], -1, dtype=torch.int32)
            assert not checkpoint.try_read([Request(tensor, into, box[0])], Meter(60))
            assert torch.equal(into, cut(wholes[entry.path[0]], box))

    with_checkpoint(tmp_path / "ckpt", read_boxes)


@pytest.mark.parametrize(
    "boxes",
    [[(0, 2), (3, 3)], [(0, 4), (3, 3)], [(0, 2), (1, 2), (4, 2)], [(0, 0), (0, 0)]],
    ids=["gap", "overlap", "both, with the right total", "all empty"],
)
def test_shards_that_do_not_tile_are_refused(tmp_path, boxes):
    states = [{"w": Sharded(torch.zeros(size), [6], [start])} for start, size in boxes]
    with pytest.raises(ckptfast.StateMismatchError, match="'w' overlap or leave a gap"):
        save_from_threads(states, tmp_path / "ckpt")
    assert not os.listdir(tmp_path)


def test_a_pinwheel_of_boxes_is_a_tiling_until_one_moves():
    boxes = [[0, 0, 1, 2], [0, 2, 2, 1], [2, 1, 1, 2], [1, 0, 2, 1], [1, 1, 1, 1]]
    assert tiles(boxes, (3, 3))
    assert not tiles([*boxes[:-1], [0, 0, 1, 1]], (3, 3))


def test_only_the_shards_that_hold_a_box_are_opened(tmp_path):
    rows = torch.arange(CHUNK_SIZE, dtype=torch.int32).view(4, -1)
    states = [{"cut": Sharded(rows[r : r + 1], rows.shape, [r, 0]), "all": rows} for r in range(4)]
    save_from_threads(states, tmp_path / "ckpt")
    for rank, shard in enumerate(sorted((tmp_path / "ckpt").glob("*.shard"))):
        if rank != 2:
            shard.unlink()

    def read_third_row(checkpoint):
        into = torch.zeros(2, 1, rows.shape[1], dtype=torch.int32)
        assert not checkpoint.try_read([Request(n, into[n], (2, 0)) for n in (0, 1)], Meter(60))
        return into

    assert (with_checkpoint(tmp_path / "ckpt", read_third_row) == rows[2]).all()


def test_there_may_be_more_shards_than_descriptors(tmp_path):
    size = 2 * OPEN_AT_ONCE
    states = [
        [Sharded(torch.tensor([rank]), [size], [rank]), ckptfast.PerRank(rank)]
        for rank in range(size)
    ]
    save_from_threads(states, tmp_path / "ckpt")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir("/proc/self/fd")) + OPEN_AT_ONCE + 24
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        whole, by_rank = ckptfast.load(tmp_path / "ckpt")
        assert ckptfast.verify(tmp_path / "ckpt").ok
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert whole.tolist() == list(by_rank.values()) == list(range(size))


def test_shards_on_an_object_store_read_back(tmp_path):
    url = f"memory://{tmp_path.name}/ckpt"
    save_from_threads([Sharded(torch.tensor([rank]), [5], [rank]) for rank in range(5)], url)
    assert ckptfast.load(url).tolist() == [0, 1, 2, 3, 4]
    assert ckptfast.verify(url).ok


def test_small_replicated_tensors_stay_in_one_shard(tmp_path):
    save_from_threads([[torch.tensor(n) for n in range(9)]] * 4, tmp_path / "ckpt")
    for shard in sorted((tmp_path / "ckpt").glob("*.shard"))[1:]:
        shard.unlink()
    assert ckptfast.load(tmp_path / "ckpt") == list(range(9))


@given(st.lists(st.integers(0, 40), min_size=1, unique=True))
def test_runs_give_back_their_values(values):
    runs = Progressions(to_progressions(values), 41)
    assert list(runs) == runs[:] == values
    assert [runs.find(value) for value in values] == list(range(len(values)))


def test_regular_ranks_take_one_run():
    assert to_progressions(range(3, 80_000, 8)) == [[3, 10_000, 8]]


@given(
    st.tuples(st.integers(1, 20), st.integers(1, 6)),
    st.lists(st.builds(Split, st.integers(0, 1), st.integers(2, 4), st.booleans()), max_size=3),
)
def test_writers_and_readers_cut_a_tensor_alike(shape, splits):
    held = {
        (cell, box)
        for cell in range(cell_count(splits))
        for box, _ in boxes_of_cell(shape, splits, cell)
    }
    assert set(cells_overlapping(shape, splits, ((0, 0), shape))) == held
    assert tiles([[*offsets, *sizes] for _, (offsets, sizes) in held], shape)


@given(st.lists(st.integers(1, 20 * CHUNK_SIZE), min_size=1, max_size=8), st.integers(1, 9))
def test_holders_divide_a_pool_evenly_to_within_a_chunk(sizes, copies):
    written = [0] * copies
    for before, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        shares = [Portion(before, size, sum(sizes)).share(n, size, copies) for n in range(copies)]
        assert [*itertools.chain(*shares)] == [*range(chunk_count(size))]
        for holder, share in enumerate(shares):
            written[holder] += sum(min(CHUNK_SIZE, size - chunk * CHUNK_SIZE) for chunk in share)
    assert all(abs(count - sum(sizes) / copies) <= CHUNK_SIZE for count in written)
