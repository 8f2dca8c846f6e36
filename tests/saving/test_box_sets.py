"""Tensors of which a rank holds several boxes."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner

import ckptfast
from ckptfast import Sharded
from ckptfast.format import container
from ckptfast.integrations.dcp import StorageReader, StorageWriter
from ckptfast.pipeline.staging import cut
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same

SHAPES = [(), (7,), (5, 3), (4, 3, 6), (3, 300_001)]


def whole(more=0):
    return {str(s): torch.arange(math.prod(s)).view(s) + more for s in SHAPES}


def boxes_of(shape, generator):
    """Cut a random box in two, a few times."""
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(8 if shape else 0):
        offsets, sizes = generator.choice(boxes)
        dim = generator.randrange(len(shape))
        size = generator.randint(0, sizes[dim])
        boxes.append((later := offsets.copy(), rest := sizes.copy()))
        later[dim], rest[dim], sizes[dim] = offsets[dim] + size, sizes[dim] - size, size
    return boxes


def shards(seed, parts, more=0):
    """Deal the boxes at random. Ranks beyond ``parts`` hold what an earlier one does."""
    generator, found = random.Random(seed), {}
    rank = dist.get_rank() if dist.is_initialized() else 0
    for name, tensor in whole(more).items():
        boxes = boxes_of(tensor.shape, generator)
        own = [box for box in boxes if generator.randrange(parts) == rank % parts]
        random.Random(rank).shuffle(own)
        if own:
            found[name] = Sharded.from_boxes(
                [(cut(tensor, box), box[0]) for box in own], tensor.shape
            )
    return found


def assert_equal(one, two):
    assert_same(*({name: each.boxes for name, each in side.items()} for side in (one, two)))


def save(path, seed, parts):
    ckptfast.save(shards(seed, parts), path, group=dist.group.WORLD)


def restore(path, seed):
    targets = shards(seed, 2, more=-9)
    ckptfast.restore(targets, path, group=dist.group.WORLD, strict=False)
    assert_equal(targets, shards(seed, 2))


@pytest.mark.parametrize(("seed", "parts"), [(0, 1), (1, 2), (2, 2), (3, 4), (4, 4)])
def test_they_load_whole_and_restore_into_other_boxes(tmp_path, seed, parts):
    shared_ranks(4).run(save, tmp_path / "ckpt", seed, parts)
    assert ckptfast.verify(tmp_path / "ckpt").ok
    assert_same(
        dict(sorted(ckptfast.load(tmp_path / "ckpt").items())), dict(sorted(whole().items()))
    )
    shared_ranks(2).run(restore, tmp_path / "ckpt", seed + 10)


def save_in_background(run):
    with ckptfast.Checkpointer(run, incremental="delta") as checkpointer:
        for step, (seed, more) in enumerate([(0, 0), (0, 0), (0, 1), (1, 1)]):
            checkpointer.save(step, state := shards(seed, 2, more))
            for shard in state.values():
                for part, _ in shard.boxes:
                    part.fill_(-1)


def test_incremental_background_saves_follow_boxes_that_change(tmp_path):
    shared_ranks(2).run(save_in_background, tmp_path)
    for step, more in enumerate((0, 0, 1, 1)):
        loaded = ckptfast.load(tmp_path, step=step)
        assert all(torch.equal(loaded[name], value) for name, value in whole(more).items())


class Owner:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert all(state[name] is shard for name, shard in self.state.items())


def test_an_object_gets_every_box_filled(tmp_path):
    ckptfast.save(Owner(whole()), tmp_path / "ckpt")
    ckptfast.restore(owner := Owner(shards(0, 1, more=5)), tmp_path / "ckpt")
    assert_equal(owner.state, shards(0, 1))


def test_later_boxes_that_cannot_take_their_values_are_refused(tmp_path):
    ckptfast.save({"w": torch.arange(6.0)}, tmp_path / "ckpt")
    first, shared = torch.zeros(2), torch.zeros(2)
    for second, third, why in (shared, shared, "overlaps"), (shared, first[:1].expand(2), "expand"):
        target = Sharded.from_boxes([(first, [0]), (second, [2]), (third, [4])], [6])
        with pytest.raises(ckptfast.StateMismatchError, match=why):
            ckptfast.restore({"w": target}, tmp_path / "ckpt")


def save_rows(path, rows):
    boxes = [(torch.zeros(1, 2), (row, 0)) for row in rows[dist.get_rank()]]
    ckptfast.save({"w": Sharded.from_boxes(boxes, (4, 2))}, path, group=dist.group.WORLD)


@pytest.mark.parametrize("rows", [[[0, 2], [1]], [[0, 2], [1, 2, 3]], [[0, 2], [1, 2]]])
def test_a_gap_or_an_overlap_between_ranks_is_refused(tmp_path, rows):
    for error in shared_ranks(2).attempt(save_rows, tmp_path / "ckpt", rows):
        assert isinstance(error, ckptfast.StateMismatchError)
        assert "'w' overlap or leave a gap in its shape (4, 2): rank 0 has (1, 2) at" in str(error)


@pytest.mark.parametrize(
    ("second", "offsets", "message"),
    [
        (torch.zeros(2, 2), (1, 1), r"at offsets \(0, 0\) .* at offsets \(1, 1\) overlap"),
        (torch.zeros(2, 2).half(), (2, 0), "one dtype.*float16.*float32"),
        (torch.zeros(2, 2), (3, 0), "does not lie within"),
        (torch.zeros(2), (2, 0), "does not lie within"),
        (torch.zeros(2, 2, device="meta"), (2, 0), "meta device"),
    ],
)
def test_bad_boxes_are_refused(second, offsets, message):
    with pytest.raises(ValueError, match=message):
        Sharded.from_boxes([(second, offsets), (torch.zeros(2, 2), (0, 0))], (4, 4))


@pytest.mark.parametrize(
    "boxes", [[((0, 0), torch.eye(4))], {(0, 0): torch.eye(4)}, [torch.eye(2)]]
)
def test_boxes_must_be_pairs_of_a_tensor_and_its_offsets(boxes):
    with pytest.raises(TypeError, match=r"\(tensor, offsets\)"):
        Sharded.from_boxes(boxes, (4, 4))


def test_no_boxes_are_refused():
    with pytest.raises(ValueError, match="omit the key"):
        Sharded.from_boxes([], (4,))


def test_a_reader_without_the_feature_says_so(tmp_path, monkeypatch):
    shared_ranks(2).run(save_rows, tmp_path / "ckpt", [[0, 2], [1, 3]])
    monkeypatch.setattr(container, "FEATURES", ())
    with pytest.raises(ckptfast.CheckpointError, match=r"needs the features \['box_sets'\]"):
        ckptfast.load(tmp_path / "ckpt")


class Rows(torch.Tensor):
    """Some rows of a 4 x 2 matrix, under DCP's protocol for tensors with several shards."""

    def __new__(cls, rows):
        self = cls._make_subclass(cls, torch.empty(4, 2))
        self.rows = rows
        return self

    def __create_chunk_list__(self):
        size = torch.Size([1, 2])
        return [metadata.ChunkStorageMetadata(torch.Size([row, 0]), size) for row in self.rows]

    def __create_write_items__(self, name, _):
        properties = metadata.TensorProperties(torch.float32)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, torch.Size([4, 2])),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


def through_dcp(path, saved, loaded):
    matrix, rank = torch.arange(8.0).view(4, 1, 2), dist.get_rank() if dist.is_initialized() else 0
    dcp.save({"w": Rows({n: matrix[n] for n in saved[rank]})}, storage_writer=StorageWriter(path))
    rows = {n: torch.zeros(1, 2) for n in loaded[rank]}
    dcp.load({"w": Rows(rows)}, storage_reader=StorageReader(path))
    assert_same(rows, {n: matrix[n].clone() for n in rows})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_they_pass_through_dcp(tmp_path):
    shared_ranks(2).run(through_dcp, tmp_path / "two", [[0, 1, 3], [1, 2]], [[1, 2], [0, 3]])
    through_dcp(tmp_path / "one", [[3, 0, 1, 2]], [[1, 3]])
