import math
import re

import torch

import ckptfast
from tests.support.command import make_run, run, weights
from tests.support.threaded_ranks import save_from_threads
from tests.support.values import every_value


def row(ran, key):
    (line,) = [line for line in ran.out.splitlines() if re.match(rf"[│├└─ ]*{key}  ", line)]
    return re.split(r"\s{2,}", line.lstrip("│├└─ "))[1:]


def test_it_shows_a_tree_with_sizes_ties_values_and_metadata(tmp_path):
    zeros = torch.zeros(500, 500, dtype=torch.bfloat16)
    state = {"model": {"emb": zeros, "head": zeros}, "lr": 0.5, "best": math.inf, "betas": (1, 2)}
    ckptfast.save(state, tmp_path / "a", compression="fast", metadata={"git": "abc"})
    ran = run("inspect", tmp_path / "a")
    assert row(ran, "emb")[:2] == ["bfloat16 [500, 500]", "500.0 kB"]
    assert row(ran, "head") == ["bfloat16 [500, 500]", "tied to model/emb"]
    assert row(ran, "model")[:2] == ["1 tensor", "500.0 kB"]
    assert [row(ran, key) for key in ("lr", "best", "betas")] == [["0.5"], ["inf"], ["(1, 2)"]]
    assert row(ran, "metadata") == ['git: "abc"']

    emb, head = run("inspect", tmp_path / "a", "--json").json["tensors"]
    assert (emb["key"], emb["shape"], emb["raw_bytes"]) == (["model", "emb"], [500, 500], 500_000)
    assert 0 < emb["stored_bytes"] < 100_000
    assert (head["name"], head["tied_to"]) == ("model/head", "model/emb")


def test_depth_and_select_narrow_the_tree(tmp_path):
    ckptfast.save({"model": weights(names=["inner"]), "epoch": 3}, tmp_path / "a")
    assert "inner" not in run("inspect", tmp_path / "a", "--depth", 1).out
    assert "epoch" not in run("inspect", tmp_path / "a", "--select", "model").out
    assert "inner" not in run("inspect", tmp_path / "a", "--exclude", "model").out


def test_json_is_strict_when_a_metric_is_not_finite(tmp_path):
    make_run(tmp_path, {1: {}, 2: {"loss": math.nan, "ppl": math.inf}})
    document = run("inspect", tmp_path, "--json").json
    assert (document["step"], document["metrics"]) == (2, {"loss": "NaN", "ppl": "Infinity"})


def test_a_sharded_checkpoint_shows_whole_shapes_and_each_ranks_values(tmp_path):
    states = [
        {
            "w": ckptfast.Sharded(torch.ones(2, 3), (4, 3), (2 * rank, 0)),
            "seed": ckptfast.PerRank(7 + rank),
        }
        for rank in (0, 1)
    ]
    save_from_threads(states, tmp_path / "s")
    ran = run("inspect", tmp_path / "s")
    assert row(ran, "ranks") == ["2"]
    assert row(ran, "w") == ["float32 [4, 3]", "48 B", "48 B"]
    assert [row(ran, "0"), row(ran, "1")] == [["7"], ["8"]]


def test_every_kind_of_value_and_a_bare_tensor_can_be_shown(tmp_path):
    ckptfast.save(every_value(), tmp_path / "all")
    assert "sparse_coo [4, 6]" in run("inspect", tmp_path / "all").out
    assert len(run("inspect", tmp_path / "all", "--json").json["values"]) > 30
    ckptfast.save(torch.ones(2), tmp_path / "bare")
    assert row(run("inspect", tmp_path / "bare"), "<root>")[0] == "float32 [2]"


def test_a_pickled_object_is_named_without_being_run(tmp_path):
    torch.save({"net": torch.nn.Linear(2, 2)}, tmp_path / "a.pt")
    shown = row(run("inspect", tmp_path / "a.pt"), "net")
    assert shown[:2] == ["pickle of torch.nn.modules.linear.Linear", "24 B"]
