"""What release 0.3.0 was the first to store. The golden files of links are in test_golden.py."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfast
from tests.support import golden_0_3 as golden
from tests.support import reference_reader
from tests.support.classes import trusting
from tests.support.ranks import shared_ranks

GOLDEN = Path(__file__).parents[1] / "golden" / "0.3.0"


def items(node):
    return dict(zip(node["k"], node["v"], strict=True))


def extra_of(file):
    sections = reference_reader.read_manifest(file.read_bytes())[1]
    return {name: items(part) for name, part in items(json.loads(sections["extra"])).items()}


def test_extra_state_resumes_and_trains_on(tmp_path):
    state = golden.fine_tune()
    model = state["model"]
    with ckptfast.Checkpointer(shutil.copytree(GOLDEN / "extra", tmp_path / "run")) as ckpt:
        with pytest.warns(ckptfast.CheckpointWarning, match="model/head"):
            assert ckpt.resume(state) == 3  # Step 4 lacks a trained weight.
        assert (model.calls, model.mean.tolist()) == (3, [1.5, 1.5])
        assert (model.later_frozen.requires_grad, model.dropout.training) == (False, False)
        assert (model.head.grad.tolist(), model.outside.grad.tolist()) == ([1.75, 1.75], [3, 3])
        golden.train(state)
    assert model.head.tolist() == [-2.0625, -2.0625]


def test_attributes_that_are_stored_as_recipes_resume(tmp_path):
    assert extra_of(GOLDEN / "recipes" / "step-00000001.ckpt")["initial"] == {
        "model/warmup": "deleted",
        "model/ids": "count",
        "model/rates": "iterator",
        "model/meter": '["tests.support.golden_0_3.Meter", ["format"], "meter", true]',
    }
    with ckptfast.Checkpointer(shutil.copytree(GOLDEN / "recipes", tmp_path / "run")) as ckpt:
        ckpt.resume(state := golden.with_recipes())
    model = state["model"]
    assert (hasattr(model, "warmup"), next(model.ids), next(model.rates)) == (False, 1, 2)
    assert vars(model.meter) == {"total": 1, "format": str}


def test_the_checksum_of_a_frozen_weight_is_checked():
    state = golden.fine_tune()
    state["model"].base[1] = 2.5
    with pytest.raises(ckptfast.StateMismatchError, match="model/base: "):
        ckptfast.restore(state, GOLDEN / "extra" / "step-00000003.ckpt")


def test_the_reference_reader_finds_the_extra_state():
    file = GOLDEN / "extra" / "step-00000004.ckpt"
    extra, tensors = extra_of(file), reference_reader.read(file.read_bytes())[2]
    values = extra["values"]
    assert extra["assumed"] == {"model/base": "float32[2]:0:2:f507366480000000"}
    assert extra["initial"] == {"model/mean": "float32[2]:0:2:0000000000000000", "model/calls": ""}
    assert extra["trained"] == {"model/head": True}
    assert (values["model/calls"]["w"], values["model/dropout.training"]["w"]) == (4, False)
    assert (values["model/later_frozen.requires_grad"], values["optim/carried"]) == (False, True)
    nodes = values["model/mean"], values["model/outside.grad"], values["optim/gradients"]["v"][0]
    raw = [each[3] for each in tensors.values()]
    assert [struct.unpack("<2f", raw[id_]) for (id_,) in nodes] == [(2, 2), (4, 4), (1.875, 1.875)]


def test_the_gradient_flags_of_two_optimizers_resume(tmp_path):
    folder = shutil.copytree(GOLDEN / "adversaries", tmp_path / "run")
    assert extra_of(folder / "step-00000001.ckpt")["values"]["d/assumed_kept"] is True
    with ckptfast.Checkpointer(folder) as ckpt:
        state = golden.adversaries()
        assert ckpt.resume(state) == 1
        golden.alternate(state)
    assert [weight.item() for weight in state["model"]] == [0.546875, 0.67578125]


def test_leftovers_that_were_assumed_to_be_discarded_are_still_checked():
    values = extra_of(GOLDEN / "discarded" / "step-00000003.ckpt")["values"]
    assert (values["d/assumed_discarded"], values["d/gradients"]["v"]) == (True, [0])
    state, unbroken = golden.adversaries(), golden.adversaries()
    assert ckptfast.Checkpointer(GOLDEN / "discarded").resume(state) == 3
    for each in [state] * 2 + [unbroken] * 5:
        golden.alternate(each)
    assert torch.equal(torch.cat([*state["model"]]), torch.cat([*unbroken["model"]]))
    ckptfast.Checkpointer(GOLDEN / "discarded").resume(state := golden.adversaries())

    def keep_leftovers():
        for key in "dgd":
            (state["model"][0] * state["model"][1]).backward()
            state[key].step()
            state[key].zero_grad()

    with pytest.raises(ckptfast.StateMismatchError, match="uses the gradients"):
        keep_leftovers()


def test_leftovers_that_an_earlier_job_has_used_are_still_checked():
    assert extra_of(GOLDEN / "used" / "step-00000002.ckpt")["values"]["d/kept_and_used"] is True
    ckptfast.Checkpointer(GOLDEN / "used").resume(state := golden.adversaries())
    for _ in range(2):
        golden.alternate(state)
    with pytest.raises(ckptfast.StateMismatchError, match="discards the gradients"):
        golden.alternate(state)


def test_the_flags_of_gradients_in_no_optimizer_are_still_checked():
    values = extra_of(GOLDEN / "unoptimized" / "step-00000003.ckpt")["values"]
    flags = [values[f"model/{n}.grad_flags"] for n in (1, 2)]
    assert flags == ["assumed_discarded", "assumed_kept"]
    state = golden.with_unoptimized()
    assert ckptfast.Checkpointer(GOLDEN / "unoptimized").resume(state) == 3
    assert (state["model"][1].grad, state["model"][2].grad.item()) == (None, 3)
    golden.train_first(state)
    with pytest.raises(ckptfast.StateMismatchError, match=r"uses the gradients .* in no optimizer"):
        golden.train_first(state, zeroed=1)


def test_the_gradient_shards_of_fsdp1_restore_into_the_whole_model():
    ckptfast.restore(state := golden.accumulating(sharded=False), GOLDEN / "gradient-shards.ckpt")
    assert state["model"].weight.grad.tolist() == [[0.5, 1.5, 2.5, 3.5]]
    values = extra_of(GOLDEN / "gradient-shards.ckpt" / "root.ckpt")["values"]
    assert (values["optim/gradients"]["k"], values["optim/assumed_zeroed"]) == (
        ["model/weight"],
        True,
    )


def test_an_attribute_that_was_also_a_key_resumes_as_one_object():
    state = golden.with_shared_log()
    assert ckptfast.Checkpointer(GOLDEN / "shared").resume(state) == 1
    assert state["model"].log is state["log"]
    assert state["log"] == [7]
    assert extra_of(GOLDEN / "shared" / "step-00000001.ckpt")["initial"] == {"model/log": "shared"}


def test_a_table_with_lists_still_loads():
    rows = ckptfast.load(GOLDEN / "lists.ckpt")
    assert rows == golden.with_lists()
    assert rows[5] == {"step": 5, "ids": [0, 1], "scores": [1.25] * 3}
    summary, tree, _, _ = reference_reader.read((GOLDEN / "lists.ckpt").read_bytes())
    assert summary["features"] == ["tables", "table_lists"]
    assert tree["v"][5]["v"] == [5, {"t": "list", "v": [0, 1]}, {"t": "list", "v": [1.25] * 3}]


def test_the_device_in_a_subclass_follows_its_tensors():
    with trusting(golden.Placed):
        here, moved = (ckptfast.load(GOLDEN / "subclass.ckpt", to) for to in ("cpu", "meta"))
    assert here.contents() == ([1, 2], 0.5, torch.device("cpu"))
    assert moved.scheme == torch.device("meta")
    assert reference_reader.read((GOLDEN / "subclass.ckpt").read_bytes())[1]["a"]["device"] == "cpu"


@pytest.mark.parametrize("name", ["rollback", "local-rollback"])
def test_a_rollback_still_holds_and_the_run_goes_on(tmp_path, name):
    folder, state = shutil.copytree(GOLDEN / name, tmp_path / name), {"w": torch.tensor([0])}
    directory, local = (folder, None) if name == "rollback" else (None, folder)
    for step in 2, 3:
        with ckptfast.Checkpointer(directory, local=local) as ckpt:
            assert (ckpt.resume(state), state["w"].item()) == (step, {2: 2, 3: 30}[step])
            ckpt.save(step + 1, {"w": torch.tensor([30])})


@pytest.mark.parametrize(
    ("name", "number", "pairs"), [("rollback", 5, [[5, 2]]), ("local-rollback", 6, [[6, 2]])]
)
def test_the_reference_reader_finds_the_abandoned_steps(name, number, pairs):
    record = json.loads((GOLDEN / name / "rollback.json").read_text())
    text = json.dumps([record["abandoned"], record["rollbacks"]], separators=(",", ":"))
    assert reference_reader.digest(text.encode()).hex() == record["digest"]
    history = reference_reader.read((GOLDEN / name / "step-00000004.ckpt").read_bytes())[0][
        "history"
    ]
    assert record["abandoned"] == [[3, 3, history, number, None], [4, 4, history, number, None]]
    assert record["rollbacks"] == pairs


def test_a_row_of_an_array_is_still_resumed_as_a_view(tmp_path):
    with ckptfast.Checkpointer(shutil.copytree(GOLDEN / "aliases", tmp_path / "run")) as ckpt:
        ckpt.resume(state := {"a": np.zeros((3, 2)), "row": None})
    state["row"] *= 10
    assert state["a"].tolist() == [[0, 1], [20, 30], [4, 5]]
    row = json.loads(extra_of(GOLDEN / "aliases" / "step-00000001.ckpt")["aliases"]["row"])
    assert row == [["row"], "array", "float64", [2], [8], 16, ["a"], ["float64", [3, 2], [16, 8]]]


def resume_dtensors(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state := {"w": golden.on_a_mesh([0.0, 0.0])})
    return state["ema"].placements[0].dim, state["ema"].full_tensor().tolist()


def test_a_dtensor_of_one_rank_still_comes_back_without_a_target(tmp_path):
    folder = shutil.copytree(GOLDEN / "dtensors", tmp_path / "run")
    assert shared_ranks(1).run(resume_dtensors, folder) == [(0, [3, 4, 5])]


def test_box_sets_still_load_and_lie_where_the_specification_says():
    folder = GOLDEN / "boxes.ckpt"
    assert ckptfast.load(folder)["grid"].tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    summary, sections, _ = reference_reader.read_manifest((folder / "root.ckpt").read_bytes())
    assert summary["features"] == ["box_sets"]
    (layout,) = json.loads(sections["layouts"])
    assert layout["box_sets"] == [[[0, 0, 1, 2], [3, 0, 1, 2]], [[1, 0, 2, 2]]]
    assert reference_reader.read_incremental(folder)[0] == {
        ("grid",): struct.pack("<8f", *range(8))
    }


def test_two_stages_still_restore_into_the_whole_model():
    state = golden.pipeline("first", "second")
    ckptfast.restore(state, GOLDEN / "stages.ckpt")
    assert [weight.item() for weight in state["model"].parameters()] == [0.5, 0.75]
    assert [group["lr"] for group in state["optim"].param_groups] == [0.25, 0.125]
    assert (state["sched"].base_lrs, state["sched"].last_epoch) == ([0.5, 0.25], 1)


def test_the_reference_reader_finds_the_stages():
    entries = items(extra_of(GOLDEN / "stages.ckpt" / "root.ckpt")["stages"]["sched"]).values()
    found = [[group["v"] for group in items(entry)["groups"]["v"]] for entry in entries]
    assert found == [[["model/first.weight"] * 2], [["model/second.weight"] * 2]]
    tensors, _ = reference_reader.read_incremental(GOLDEN / "stages.ckpt")
    assert tensors["model", "second.weight"] == struct.pack("<f", 0.75)
