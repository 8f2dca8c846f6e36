"""Roots and shards whose checksums are right, but whose tables are not."""

import copy
import json
import os
import random
import warnings
from contextlib import closing, suppress

import numpy as np
import pytest
import torch

import ckptfast
from ckptfast import PerRank, Sharded
from ckptfast.format.container import HEADER_SIZE, Container, encode_manifest
from ckptfast.format.json_text import encode_json
from ckptfast.format.sharded.index import SHARD
from ckptfast.storage import locate
from tests.support.shortcuts import without_shortcuts
from tests.support.threaded_ranks import save_from_threads

ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 2**20, 2**44, 2**70, 0.5, "", "x", [], [0], [[]], {}]


def state_of(rank):
    grid = torch.arange(12.0).view(3, 4)
    boxes = [(0, 0, 1, 4), (1, 0, 2, 1), (1, 1, 2, 3)]
    top, left, height, width = boxes[rank]
    return {
        "rows": Sharded(grid[rank : rank + 1], (3, 4), (rank, 0)),
        "boxes": Sharded(grid[top : top + height, left : left + width], (3, 4), (top, left)),
        "same": grid,
        "differs": torch.full([2], rank),
        "own": PerRank([rank, torch.ones(rank)]),
    }


class Forger:
    def __init__(self, path, state_of=state_of):
        save_from_threads([state_of(rank) for rank in range(3)], path)
        self.path = path
        self.files = {"root": path / "root.ckpt", "shard": min(path.glob("*.shard"))}
        self.parts = {}
        for role, file in self.files.items():
            with closing(locate(file).open()) as handle:
                container = Container(handle)
                sections = {name: container.section(name) for name in container.section_names()}
                self.parts[role] = handle.read(0, container.data_end), container.summary, sections

    def section(self, role, name):
        return self.parts[role][2][name]

    def forge(self, role, name, data):
        """Write the original checkpoint, but for one section."""
        changes = {"root": {}, "shard": {}, role: {name: data}}
        size, digest = self._write("shard", changes["shard"])
        shards = np.frombuffer(self.section("root", "shards"), SHARD).copy()
        shards[0] = size, digest
        self._write("root", {"shards": shards.tobytes(), **changes["root"]})

    def _write(self, role, changes):
        body, summary, sections = self.parts[role]
        manifest, digest = encode_manifest(
            body[:HEADER_SIZE], len(body), summary, sections | changes
        )
        return self.files[role].write_bytes(body + manifest), digest


@pytest.fixture
def forger(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptfast.CheckpointWarning)
        yield Forger(tmp_path / "ckpt")


def mutate_json(rng, value):
    value, places = [copy.deepcopy(value)], []
    pending = [value]
    while pending:
        parent = pending.pop()
        for key in list(parent) if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                pending.append(parent[key])
    parent, key = rng.choice(places)
    if parent is not value and rng.random() < 0.15:
        del parent[key]
    else:
        other, other_key = rng.choice(places)
        parent[key] = copy.deepcopy(rng.choice([*ODD_VALUES, *[other[other_key]] * 4]))
    return value[0]


def mutate_bytes(rng, data):
    if rng.random() < 0.15:
        return rng.choice([data[: rng.randrange(len(data))], data * 2, b""])
    at = rng.randrange(len(data))
    return data[:at] + bytes([rng.choice([0, 1, 2, 3, 127, 128, 255])]) + data[at + 1 :]


def test_the_forger_itself_changes_nothing(forger):
    forger.forge("shard", "slots", forger.section("shard", "slots"))
    assert ckptfast.verify(forger.path).ok


@pytest.mark.parametrize(
    ("role", "name"),
    [
        *[("root", name) for name in ("tree", "tensors", "slots", "layouts", "ranks", "shards")],
        *[("shard", name) for name in ("tree", "tensors", "slots", "extents")],
    ],
)
def test_a_mutated_section_loads_or_gets_a_named_error(forger, role, name):
    rng, original, refused = random.Random(f"{role}/{name}"), forger.section(role, name), 0
    for _ in range(int(os.environ.get("CKPTFAST_FUZZ_ROUNDS", 40))):
        if name in ("slots", "shards", "extents"):
            forger.forge(role, name, mutate_bytes(rng, original))
        else:
            forger.forge(role, name, encode_json(mutate_json(rng, json.loads(original))))
        for read in ckptfast.inspect, ckptfast.verify:
            with suppress(ckptfast.CheckpointError):
                read(forger.path)
        try:
            ckptfast.load(forger.path, "cpu")
        except (ckptfast.CheckpointError, MemoryError):
            refused += 1
    assert refused


@pytest.mark.parametrize(
    "change",
    [
        {"holders": [[0, 2**40, 1]]},
        {"holders": [[1, 3, 1]]},
        {"bounds": [[0, 4, 0]]},
        {"cuts": [[[0, 2**40, 1]], [[0, 2, 4]]]},
        {"cuts": [[[0, 4, 2]], [[0, 2, 4]]]},
        {"splits": [[0, 3, True], *[[1, 2**20, False]] * 60]},
        {"splits": [[2, 3, True]]},
    ],
)
def test_an_impossible_layout_is_refused(forger, change):
    layouts = json.loads(forger.section("root", "layouts"))
    forger.forge("root", "layouts", encode_json([layouts[0] | change, *layouts[1:]]))
    with pytest.raises(ckptfast.CorruptCheckpointError):
        ckptfast.load(forger.path)


def test_boxes_that_leave_elements_unread_are_refused(forger):
    layouts = json.loads(forger.section("root", "layouts"))
    layouts[1]["boxes"][1] = layouts[1]["boxes"][0]
    forger.forge("root", "layouts", encode_json(layouts))
    with pytest.raises(ckptfast.CorruptCheckpointError, match="does not tile"):
        ckptfast.load(forger.path)


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
def test_shortcuts_read_forged_tables_as_the_long_way_does(tmp_path):
    def alike(rank):
        return [
            [torch.full([2], number), Sharded(torch.full([1], number + rank), (3,), (rank,))]
            for number in range(6)
        ]

    def outcome():
        try:
            return repr(ckptfast.load(forger.path))
        except ckptfast.CheckpointError as error:
            return type(error), str(error)

    forger, rng, loaded = Forger(tmp_path / "ckpt", alike), random.Random(0), 0
    tables = [("root", name) for name in ("tensors", "layouts", "slots")]
    for role, name in [*tables, ("shard", "slots"), ("shard", "extents")] * 60:
        data = forger.section(role, name)
        if name in ("tensors", "layouts"):
            forger.forge(role, name, encode_json(mutate_json(rng, json.loads(data))))
        else:
            forger.forge(role, name, mutate_bytes(rng, data))
        quick = outcome()
        with without_shortcuts():
            assert outcome() == quick, (role, name)
        loaded += type(quick) is str
    assert 10 < loaded < 290
