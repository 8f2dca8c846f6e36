"""A table must make no difference but speed, so most tests compare with a file that has none."""

import enum
import json
import random
import re
import struct
import warnings
from collections import Counter, OrderedDict, deque
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ckptfast
from ckptfast.format import container, tables
from ckptfast.tree.build import build
from tests.support import reference_reader
from tests.support.command import flip_in, run
from tests.support.counting import lines_run
from tests.support.forging import forge
from tests.support.threaded_ranks import ThreadedCheckpointer, save_from_threads
from tests.support.values import assert_same

NANS = struct.unpack(">2d", bytes.fromhex("7ff0000000000001fff8000000000abc"))
CELLS = [
    [0.1, -0.0, 5e-324, 1.7e308, 1.0],
    [0.5, float("inf"), -float("inf"), *NANS],
    [0, -1, 2**53 + 1, 2**63 - 1, -(2**63)],
    [2**63, -(2**63) - 1, 10**5000, 7],
    [True, False, 1, 0, 1.0, None],
    ["", "train", 'a "quoted" \\ \n\0', "[{ and some more words", "é😀", '"v":{"rows":"'],
    ["\ud83d", "\ud83d\ude00", "a"],
    [np.float32(0.1), np.float64("nan"), np.int8(-1), np.bool_(True)],
]
KEYS = ["step", "loss", "", "t", "v", "a/b", "é", "0"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


@pytest.fixture
def short(monkeypatch):
    """Short lists become tables."""
    monkeypatch.setattr(tables, "FEWEST_ROWS", 4)


@contextmanager
def no_tables():
    with mock.patch.object(tables, "FEWEST_ROWS", 1 << 60):
        yield


def log(count=1000, seed=0):
    return [{"step": n, "loss": seed + n / 7, "split": "train"} for n in range(count)]


def scored(count=1000, seed=0):
    return [row | {"scores": [row["loss"]] * (row["step"] % 4)} for row in log(count, seed)]


def features(path):
    return reference_reader.read_manifest(path.read_bytes())[0]["features"]


def random_rows(rng):
    shapes = [
        {
            key: [cell for cells in rng.sample(CELLS, rng.choice([1, 1, 2])) for cell in cells]
            for key in rng.sample(KEYS, rng.randrange(6))
        }
        for _ in range(rng.randint(1, 4))
    ]
    listed = rng.sample(KEYS, 2)

    def cell(key, cells):
        return rng.choices(cells, k=rng.randrange(5)) if key in listed else rng.choice(cells)

    rows = [
        {key: cell(key, cells) for key, cells in rng.choice(shapes).items()}
        for _ in range(rng.randint(4, 90))
    ]
    return rng.choice([list, list, tuple, deque, lambda items: deque(items, 99)])(rows)


def test_random_rows_come_back_exactly_and_stand_for_the_plain_nodes(short, tmp_path):
    ours, plain, again = (tmp_path / f"{name}.ckpt" for name in "abc")
    found = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        state = {"log": random_rows(rng)}
        ckptfast.save(state, ours)
        assert_same(ckptfast.load(ours), state, f"seed {seed}")
        live = {"log": random_rows(rng)}
        ckptfast.restore(live, ours)
        assert_same(live, state, f"seed {seed}")
        with no_tables():
            ckptfast.save(state, plain)
        trees = [json.dumps(reference_reader.read(p.read_bytes())[1]) for p in (ours, plain)]
        assert trees[0] == trees[1], seed
        assert_same(ckptfast.load(ours, select="log/2"), ckptfast.load(plain, select="log/2"))
        ckptfast.convert(plain, again)
        stored = [reference_reader.read_manifest(p.read_bytes())[1]["tree"] for p in (ours, again)]
        assert stored[0] == stored[1], seed
        again.unlink()
        found.update(features(ours))
    assert found["tables"] > 45
    assert found["table_lists"] > 25


def test_the_example_in_the_specification_is_a_table():
    page = (Path(__file__).parents[2] / "docs/reference/format/values.md").read_text()
    value, node = re.search(r"This is `(.*?)`:\s+```json(.*?)```", page, re.S).groups()
    tree = json.loads(node, object_hook=tables.reviver())
    assert_same(build(tree, [].__getitem__), json.loads(value))


class Name(str, enum.Enum):
    STEP = "step"


UNSUITED = {
    "tensor": {"step": torch.ones(2)},
    "array": {"step": np.ones(2)},
    "list among numbers": {"step": [1], "loss": 1.0, "split": "a"},
    "list of lists": {"other": [[1]]},
    "list of tensors": {"other": [torch.ones(2)]},
    "dict": {"step": {"a": 1}},
    "bytes": {"step": b"a"},
    "int key": {1: 1},
    "surrogate key": {"\ud83d\ude00": 1},
    "key that equals a string": {np.str_("step"): 1, "loss": 1.0, "split": "a"},
    "ordered": OrderedDict(step=1),
    "no dict": None,
}


@pytest.mark.parametrize("name", UNSUITED)
def test_one_unsuited_row_leaves_a_plain_list(path, name):
    rows = [*log(), UNSUITED[name]]
    ckptfast.save(rows, path)
    assert features(path) == []
    assert_same(ckptfast.load(path), rows)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (log(999), []),
        (log(1000), ["tables"]),
        ([{str(n % 256): n / 3} for n in range(1000)], ["tables"]),
        ([{str(n % 257): n / 3} for n in range(1000)], []),
        (scored(), ["tables", "table_lists"]),
        ([{"a": []} for _ in range(1000)], []),
        ([{}] * 1000, []),
        ([{"a": "[" * 20}] * 1000, []),
        (['"v":{"rows":"', {"v": {"rows": ""}}], []),
    ],
)
def test_only_a_file_with_a_table_needs_the_feature(path, rows, expected):
    ckptfast.save(rows, path)
    assert features(path) == expected
    assert_same(ckptfast.load(path), rows)


def test_a_reader_without_the_feature_says_that_the_file_is_too_new(path, monkeypatch):
    ckptfast.save(log(), path)
    monkeypatch.setattr(container, "FEATURES", (container.LARGE_TREE,))
    with pytest.raises(ckptfast.UnsupportedFormatError, match=r"needs the features \['tables'\]"):
        ckptfast.load(path)


@pytest.mark.parametrize("options", [{}, {"exclude": "other"}])
@pytest.mark.parametrize("depth", [20, 23, 96, 97])
def test_deep_rows_are_saved_as_deep_as_any(short, path, depth, options):
    value = log(4)
    for _ in range(depth):
        value = [value]
    ckptfast.save({"deep": value, "other": 1}, path, **options)
    assert_same(ckptfast.load(path)["deep"], value)


def test_a_row_that_appears_twice_loads_as_one(path):
    ckptfast.save(log(1) * 1000, path)
    assert len(set(map(id, ckptfast.load(path)))) == 1


def test_a_list_in_a_row_keeps_its_other_references(path):
    rows = scored()
    rows[9]["scores"] = rows[2]["scores"]
    ckptfast.save({"log": rows, "best": rows[3]["scores"]}, path)
    assert "table_lists" in features(path)
    loaded = ckptfast.load(path)
    assert_same(loaded["log"], rows)
    assert loaded["log"][9]["scores"] is loaded["log"][2]["scores"]
    assert loaded["best"] is loaded["log"][3]["scores"]

    live = {"log": scored(seed=1)}
    held = live["log"][5]["scores"]
    ckptfast.restore(live, path)
    assert_same(live["log"], rows)
    assert live["log"][5]["scores"] is held


class History:
    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_python_does_no_work_for_each_row(path):
    def work(count):
        def state():
            return {"log": log(count), "object": History(scored(count)), "w": torch.ones(2)}

        saved, live, other = state(), state(), state()
        ckptfast.save(saved, path)
        calls = [
            lambda: ckptfast.load(path),
            lambda: ckptfast.load(path, exclude="w"),
            lambda: ckptfast.restore(live, path),
            lambda: ckptfast.restore(other, path, exclude="w", rename={"w": "w"}),
            lambda: ckptfast.verify(path),
        ]
        return np.array(list(map(lines_run, calls)))

    work(1000)  # Imports.
    assert (work(5000) - work(1000) < 2000).all()


def test_reading_another_key_parses_no_table(path, monkeypatch):
    ckptfast.save({"log": log(), "w": torch.ones(2)}, path)
    monkeypatch.delattr(tables.Table, "_parse")
    assert list(ckptfast.load(path, select="w")) == ["w"]
    assert list(ckptfast.load(path, exclude="log")) == ["w"]
    assert ckptfast.restore({"w": torch.zeros(2)}, path).restored == ("w",)
    assert ckptfast.restore({"w": torch.zeros(2), "log": []}, path, select="w").restored == ("w",)
    assert len(ckptfast.inspect(path).tensors) == 1
    assert "1,000 values" in run("inspect", path, "--depth", 1).out


def outcome(call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = call()
        except ckptfast.CheckpointError as error:
            result = type(error).__name__, str(error)
    return result, [str(warning.message) for warning in warned]


def assert_no_difference(scenario):
    ours = outcome(scenario)
    with no_tables(), mock.patch("ckptfast.restoring.containers._FEW_ROWS", 1 << 60):
        assert_same(ours, outcome(scenario))


PATTERNS = ["log", "log/3", "log/3/loss", "log/*/loss", "*/step", ("log", 5, "step")]


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@pytest.mark.parametrize("option", ["select", "exclude"])
@pytest.mark.parametrize("when", ["save", "read"])
def test_patterns_reach_into_rows(short, path, when, option, pattern):
    saving, reading = ({option: pattern}, {}) if when == "save" else ({}, {option: pattern})

    def scenario():
        ckptfast.save({"log": log(70), "n": 1}, path, **saving)
        live = {"log": [row | {"own": 1} for row in log(72, seed=1)], "n": 2}
        report = outcome(lambda: vars(ckptfast.restore(live, path, **reading)))
        return ckptfast.load(path, **reading), live, report

    assert_no_difference(scenario)


@pytest.mark.parametrize(
    "rename",
    [
        {"log": "new"},
        {"log/": "new/"},
        {"log/3/loss": "log/3/error"},
        {"log/3/loss": "new"},
        {"n": "log/3/n"},
        {"n": "log/3/loss"},
        {"n": "log/70"},
        {"log/3/lost": "n"},
        lambda name: name.replace("loss", "error"),
    ],
)
def test_rename_reaches_into_rows(short, path, rename):
    def scenario():
        ckptfast.save({"log": log(70), "n": 1}, path)
        live = {"log": [], "new": None, "n": 2}
        return vars(ckptfast.restore(live, path, rename=rename, strict=False)), live

    assert_no_difference(scenario)


@pytest.mark.parametrize("count", [0, 70, 80, 90])
@pytest.mark.parametrize("last", [torch.zeros(()), np.zeros(()), [1], 1.0], ids=type)
def test_live_values_in_rows_are_found(short, path, count, last):
    def scenario():
        ckptfast.save({"log": log(80)}, path)
        live = {"log": log(count, seed=1)}
        for row in live["log"][-1:]:
            row["loss"] = deepcopy(last)
        return vars(ckptfast.restore(live, path)), live

    assert_no_difference(scenario)


def test_the_class_of_a_live_key_serves_for_a_saved_one(path):
    rows = [*log(100), {Name.STEP: 1}]
    ckptfast.save({"log": rows}, path)
    live = {"log": deepcopy(rows)}
    ckptfast.restore(live, path)
    assert next(iter(live["log"][-1])) is Name.STEP


@pytest.mark.parametrize("kind", [list, deque])
def test_other_references_to_a_log_and_to_its_rows_see_the_saved_values(path, kind):
    rows = kind(log())
    ckptfast.save({"log": rows, "again": rows}, path)
    mine = kind(log(1100, seed=1))
    live, first, best, dropped = {"log": mine, "again": mine}, mine[0], mine[500], mine[1050]
    mine[7] = mine[6]
    ckptfast.restore(live, path)
    assert live["log"] is live["again"] is mine
    assert_same(mine, rows)
    assert mine[0] is first
    assert mine[500] is best
    assert dropped == log(1100, seed=1)[1050]


def test_the_commands_reach_into_rows(short, tmp_path):
    a, b = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    changed = log(9)
    changed[4]["loss"] = float("nan")

    def scenario():
        ckptfast.save({"log": log(8)}, a)
        ckptfast.save({"log": changed}, b)
        shown = run("inspect", b).out
        return (
            run("diff", a, b, code=1).out,
            run("inspect", b, "--json").json["values"],
            shown[shown.index("\nlog") :],
        )

    assert "log/4/loss" in scenario()[0]
    assert_no_difference(scenario)


def test_convert_and_salvage_keep_the_rows(path, tmp_path):
    state = {"log": log(), "w": torch.randn(100)}
    ckptfast.save(state, path, compression="none")
    ckptfast.convert(path, tmp_path / "b.pt")
    assert_same(torch.load(tmp_path / "b.pt"), state)
    ckptfast.convert(tmp_path / "b.pt", tmp_path / "c.ckpt", exclude="log/*/split")
    assert features(tmp_path / "c.ckpt") == ["tables"]
    assert ckptfast.load(tmp_path / "c.ckpt")["log"][7] == {"step": 7, "loss": 1.0}
    flip_in(path, state["w"])
    run("salvage", path, tmp_path / "d.ckpt", code=1)
    assert_same(ckptfast.load(tmp_path / "d.ckpt"), {"log": log()})


def test_ranks_share_equal_logs_and_keep_their_own(short, path):
    def scenario():
        states = [
            {
                "same": log(5),
                "own": ckptfast.PerRank(log(5, rank)),
                "differs": log(5, rank),
                "once pruned": [row | {"time": 1.0} if rank else row for row in log(5)],
                "beside a tensor": [*log(5), {"step": torch.ones(1) if rank else 1}],
            }
            for rank in range(3)
        ]
        save_from_threads(states, path, exclude="*/time")
        assert ckptfast.verify(path).ok
        return ckptfast.load(path)

    loaded = outcome(scenario)[0]
    assert features(path / "root.ckpt") == ["tables"]
    assert loaded["same"] == loaded["once pruned"] == log(5)
    assert loaded["own"] == loaded["differs"] == {rank: log(5, rank) for rank in range(3)}
    assert_no_difference(scenario)


@pytest.mark.parametrize("size", [1, 2])
def test_a_growing_log_is_saved_incrementally_followed_and_resumed(tmp_path, size):
    def state(rows, own):
        return {"w": torch.ones(1 << 18), "log": rows, "own": ckptfast.PerRank(own)}

    def save(ckpt):
        ckpt.save(step, state(log(step), log(1000, ranks.ranks.index(ckpt))), blocking=True)

    def resume(ckpt):
        live = state([], None)
        ckpt.resume(live)
        return live["log"], live["own"].value

    ranks = ThreadedCheckpointer(tmp_path, size, incremental="delta", timeout=60)
    follower = ckptfast.Follower(tmp_path, live := {"log": []})
    for step in 999, 1000, 1001:
        ranks.on_all(save)
        assert follower.update(timeout=60).complete
        assert live["log"] == log(step)
    assert ranks.on_all(resume) == [(log(1001), log(1000, rank)) for rank in range(size)]
    ranks.close()


def column(text):
    return {"rows": "00", "groups": [[["a"], [text]]]}


WIDE = '["' + "a" * 40 + '"]'
MALFORMED = {
    "no rows": {"groups": []},
    "empty": {"rows": "", "groups": []},
    "further field": column(WIDE) | {"more": 1},
    "no such group": column(WIDE) | {"rows": "01"},
    "half a row": column(WIDE) | {"rows": "000"},
    "space": column(WIDE) | {"rows": "00  "},
    "too few values": column(WIDE) | {"rows": "0000"},
    "too many rows for its size": {"rows": "00" * 100, "groups": [[[], []]]},
    "key twice": {"rows": "00", "groups": [[["a", "a"], [WIDE, WIDE]]]},
    "int key": {"rows": "00", "groups": [[[1], [WIDE]]]},
    "no column": {"rows": "00", "groups": [[["a", "b"], [WIDE]]]},
    "column is a list": column([1]),
    "cut JSON": column(WIDE[:-1]),
    "not base64": column("AAAAAAAA4D8!"),
    "part of a float": column("AAAAAAAA"),
    "negative length": {
        "rows": "0000",
        "groups": [[["a"], [{"lengths": "[2,-1]", "items": WIDE + " " * 40}]]],
    },
    "length is no integer": column({"lengths": "[true]", "items": WIDE}),
    "too few items": column({"lengths": "[2]", "items": WIDE}),
    "no items": column({"lengths": "[0]"}),
    "lists of lists": column({"lengths": "[1]", "items": {"lengths": "[1]", "items": WIDE}}),
    "tensor": column("[[0]]" + " " * 40),
    "container": column('[{"t":"list","v":[]}]' + " " * 40),
}


def with_table(path, table):
    ckptfast.save({"log": log(), "w": torch.ones(2)}, path)
    tree = {"t": "dict", "k": ["log", "w"], "v": [{"t": "list", "v": table}, [0]]}
    path.write_bytes(forge(path.read_bytes(), tree=lambda _: tree))


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_table_is_damage(path, tmp_path, name):
    with_table(path, MALFORMED[name])
    live = {"w": torch.zeros(2), "log": []}
    for call in (
        lambda: ckptfast.load(path),
        lambda: ckptfast.load(path, select="log/0"),
        lambda: ckptfast.restore(live, path),
        lambda: ckptfast.convert(path, tmp_path / "b.ckpt"),
    ):
        with pytest.raises(ckptfast.CorruptCheckpointError, match=r"a\.ckpt.*a table of the tree"):
            call()
    assert not live["w"].any()
    assert "a table of the tree" in run("verify", path, code=1).out


def test_a_malformed_atom_in_a_table_is_named_by_its_key(path):
    with_table(path, column('[{"t":"int","p":["' + "z" * 40 + '"]}]'))
    with pytest.raises(ckptfast.CorruptCheckpointError, match="'log/0/a' is malformed"):
        ckptfast.load(path)


def test_a_table_without_the_feature_is_damage(path):
    ckptfast.save(log(), path)
    path.write_bytes(forge(path.read_bytes(), summary=lambda fields: fields.update(features=[])))
    with pytest.raises(ckptfast.CorruptCheckpointError, match="lacks its list of children"):
        ckptfast.load(path)
