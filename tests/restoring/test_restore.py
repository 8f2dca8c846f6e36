import io
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import ckptfast
from ckptfast.reading.native import SingleCheckpoint
from ckptfast.storage.base import ReplacedError
from tests.support.restoring import (
    assert_same_state,
    flip_a_bit_of,
    holder,
    network,
    refusal,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def test_strict_applies_within_the_targets_given(path):
    saved, live = network(0), network(1)
    ckptfast.save({"model": saved, "epoch": 3}, path, metadata={"run": "a"})
    targets = {"model": live}
    report = ckptfast.restore(targets, path)
    assert_same_state(targets, {"model": saved})
    assert (report.complete, report.metadata) == (True, {"run": "a"})
    assert report.skipped == {"epoch": "not among the targets"}
    assert refusal({"model": live, "ema": network(2)}, path).report.missing == ("ema",)


def test_a_file_object_is_a_source():
    buffer, live = io.BytesIO(), {"epoch": 0}
    ckptfast.save({"epoch": 3}, buffer)
    buffer.seek(0)
    ckptfast.restore(live, buffer)
    assert live == {"epoch": 3}


def test_only_what_is_selected_is_read(path):
    saved, live = (holder(a=torch.randn(99), b=torch.randn(99)) for _ in range(2))
    ckptfast.save({"m": saved}, path)
    flip_a_bit_of(saved.b, path)
    for options in ({"select": "m/a"}, {"exclude": ("m", "b")}):
        assert ckptfast.restore({"m": live}, path, **options).restored == ("m/a",)
    assert torch.equal(live.a, saved.a)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ({}, {}, "No key matches"),
        ({"other": 0}, {"strict": False}, r"top-level keys are \['model', 'epoch'\]"),
        ({"epoch": 0}, {"select": "model"}, "No key matches"),
        ({"epoch": 0}, {"select": "epoc"}, "matches nothing"),
        ({"epoch": 0}, {"exclude": "epoc"}, "matches nothing"),
        ({"epoch": 0}, {"rename": {"mod": "x"}}, "begins no key"),
        ({"epoch": 0}, {"rename": {"0.": "x."}}, "write 'model/0.'"),
        ({"epoch": 0}, {"rename": {"model": "epoch"}}, "already has another value"),
        ({"epoch": 0}, {"rename": {"model/0.bias": "epoch"}}, "already has another value"),
        ({"epoch": 0}, {"rename": {"model/0.bias": "epoch/x"}}, "already has another value"),
    ],
)
def test_options_that_match_nothing_or_collide_are_errors(path, targets, options, message):
    ckptfast.save({"model": network(0), "epoch": 3}, path)
    refusal(targets, path, message, **options)


@pytest.mark.parametrize(
    ("targets", "rename"), [("a.ckpt", None), (3, None), ({}, ["a"]), ({"a": 0}, lambda _: None)]
)
def test_arguments_of_the_wrong_type_are_named(path, targets, rename):
    ckptfast.save({"a": 1}, path)
    with pytest.raises(TypeError, match=r"^(restore\(targets|rename)"):
        ckptfast.restore(targets, path, rename=rename)


def test_targets_that_contain_themselves_are_refused(path):
    ckptfast.save({"a": {"a": 1}}, path)
    live = {}
    live["a"] = live
    with pytest.raises(ckptfast.UnsupportedTypeError, match="contains itself"):
        ckptfast.restore(live, path)


def nested(model):
    return holder(backbone=model)


@pytest.mark.parametrize(
    ("save_as", "restore_as"),
    [
        (lambda m: {"net": m}, lambda m: {"model": m}),
        (lambda m: m, lambda m: {"model": m}),
        (lambda m: {"model": m}, lambda m: {"model": nested(m)}),
        (lambda m: {"model": nested(m)}, lambda m: {"model": m}),
        (lambda m: {"a": {"b": m}, "step": 1}, lambda m: {"model": m, "step": 0}),
        (lambda m: {"nets": [nested(m)]}, lambda m: {"nets": [m]}),
        (lambda m: holder(x=m[0], y=m[1], z=m[2]), lambda m: holder(x=m[0], v=m[1], w=m[2])),
    ],
)
def test_the_suggested_rename_works(path, save_as, restore_as):
    saved, live = network(0), network(1)
    ckptfast.save(save_as(saved), path)
    targets = restore_as(live)
    with pytest.raises(ckptfast.StateMismatchError) as caught:
        ckptfast.restore(targets, path)
    rename = dict(re.findall(r"'(.*?)': '(.*?)'", re.search("rename={.*}", str(caught.value))[0]))
    ckptfast.restore(targets, path, rename=rename)
    assert_same_state(live, saved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["query", "key", "value"], ["q", "k", "v"]),
        (["query", "key"], ["q"]),
        (["query"], ["q", "k"]),
        (["fc0", "fc2", "fc4"], ["fc0", "fc1", "fc2"]),
    ],
)
def test_no_rename_is_suggested_that_would_be_a_guess(path, old, new):
    saved, live = (holder(**{name: nn.Linear(2, 2) for name in names}) for names in (old, new))
    ckptfast.save(saved, path)
    assert "rename={" not in str(refusal(live, path))


def test_a_bare_module_is_told_which_key_holds_it(path):
    ckptfast.save({"model": network(0), "epoch": 3}, path)
    refusal(network(1), path, r"pass \{'model': target\}")


def test_another_depth_is_not_taken_for_a_prefix(path):
    def stack(depth):
        return holder(layers=nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))))

    ckptfast.save(stack(3), path)
    assert "prefix" not in str(refusal(stack(2), path, "another number of layers"))


def test_a_rename_may_swap_keys_and_leaves_longer_words_alone(path):
    ckptfast.save({"a": 1, "b": 2, "ab": 3}, path)
    live = dict.fromkeys(["a", "b", "ab"])
    ckptfast.restore(live, path, rename={"a": "b", "b": "a"})
    assert live == {"a": 2, "b": 1, "ab": 3}


def test_damage_midway_raises_with_what_has_changed(path):
    saved, live = (holder(a=torch.randn(99), b=torch.randn(99)) for _ in range(2))
    ckptfast.save({"m": saved, "epoch": 3}, path)
    flip_a_bit_of(saved.b, path)
    targets = {"m": live, "epoch": 0}
    with pytest.raises(ckptfast.CorruptCheckpointError, match="m/b") as caught:
        ckptfast.restore(targets, path)
    report = caught.value.report
    assert (report.restored, report.damaged, report.complete) == (("m/a",), ("m/b",), False)
    assert torch.equal(live.a, saved.a)
    assert targets["epoch"] == 0


def test_damage_to_a_new_tensor_changes_nothing(path):
    extra = torch.randn(99)
    ckptfast.save({"model": network(0), "extra": extra}, path)
    flip_a_bit_of(extra, path)
    refusal({"model": network(1), "extra": None}, path, kind=ckptfast.CorruptCheckpointError)


def test_a_missing_checkpoint_has_an_empty_report(path):
    error = refusal({"epoch": 0}, path, kind=ckptfast.CheckpointNotFoundError)
    assert error.report.path == str(path)


def replace_after_first_read(monkeypatch, path, state):
    read = SingleCheckpoint.try_read

    def read_then_lose(self, requests, meter):
        monkeypatch.setattr(SingleCheckpoint, "try_read", read)
        read(self, requests, meter)
        ckptfast.save(state, path)
        raise ReplacedError("replaced")

    monkeypatch.setattr(SingleCheckpoint, "try_read", read_then_lose)


def test_a_replacement_midway_restores_the_new_save_whole(path, monkeypatch):
    ckptfast.save({"model": network(0), "step": 1}, path)
    newer, live = {"model": network(1), "step": 2}, {"model": network(2), "step": 0}
    replace_after_first_read(monkeypatch, path, newer)
    assert ckptfast.restore(live, path).damaged == ()
    assert_same_state(live, newer)


def test_a_replacement_never_leaves_a_silent_mix_of_two_saves(path, monkeypatch):
    ckptfast.save({"a": torch.ones(2), "b": torch.ones(2)}, path)
    replace_after_first_read(monkeypatch, path, {"a": torch.ones(2)})
    with pytest.raises(ckptfast.StateMismatchError, match=r"b: .* replaced") as caught:
        ckptfast.restore({"a": torch.zeros(2), "b": torch.zeros(2)}, path, strict=False)
    assert caught.value.report.damaged == ("a", "b")


def test_a_report_reads_well():
    report = ckptfast.RestoreReport(
        path="a.ckpt",
        step=4,
        complete=True,
        restored=("x", "y"),
        missing=("\x1b[2J", *"abcdefghi"),
        casts={"x": ("float32", "bfloat16")},
    )
    assert str(report).splitlines() == [
        "Restored 2 keys from a.ckpt (step 4)",
        "  missing from the checkpoint (10):",
        r"    \x1b[2J",
        *(f"    {letter}" for letter in "abcdefg"),
        "    and 2 more",
        "  cast (1):",
        "    x: float32 -> bfloat16",
    ]


def test_a_report_needs_no_torch():
    code = "import sys, ckptfast; ckptfast.RestoreReport; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_restoring_in_place_allocates_no_second_copy(path):
    def make():
        model = nn.Linear(1024, 1024).bfloat16()
        adam = torch.optim.Adam(model.parameters())
        for p in model.parameters():
            moments = {key: torch.randn(p.shape) for key in ("exp_avg", "exp_avg_sq")}
            adam.state[p] = {"step": torch.tensor(1.0), **moments}
        return {"model": model, "optim": adam}

    saved, live = make(), make()
    ckptfast.save(saved, path)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        ckptfast.restore(live, path)
        torch.empty(1000, dtype=torch.uint8)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert 1000 <= allocated < 100_000
    assert_same_state(live, saved)


def resized(start, left):
    tensor = torch.zeros(start + 1000)[start:]
    tensor.untyped_storage().resize_(left)
    return tensor


WITHOUT_MEMORY = {
    "freed": lambda: resized(0, 0),
    "freed view": lambda: resized(8, 0),
    "shrunk": lambda: resized(0, 3996),
    "zero": lambda: torch._efficientzerotensor(1000),
    "fake": lambda: FakeTensorMode().from_tensor(torch.zeros(1000)),
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_a_target_without_memory_is_refused_and_state_without_it_is_replaced(path, kind):
    class Average:
        value = WITHOUT_MEMORY[kind]()

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    ckptfast.save({"mean": {"value": torch.ones(1000)}}, path)
    with pytest.raises(ckptfast.StateMismatchError, match="no memory"):
        ckptfast.restore({"mean": {"value": WITHOUT_MEMORY[kind]()}}, path)
    average = Average()
    ckptfast.restore({"mean": average}, path)
    assert average.value.tolist() == [1] * 1000


def test_views_that_overlap_are_restored_side_by_side(path, monkeypatch):
    monkeypatch.setenv("CKPTFAST_THREADS", "8")
    seeded = torch.Generator().manual_seed(0)
    words = torch.randint(200, (1000,), dtype=torch.uint8, generator=seeded)
    text = words[torch.randint(990, (1 << 17, 1), generator=seeded) + torch.arange(8)].flatten()
    ckptfast.save([text[start:] for start in range(100)], path, compression="fast")
    live = torch.zeros_like(text)
    for _ in range(4):
        ckptfast.restore([live[start:] for start in range(100)], path)
    assert torch.equal(live, text)
