"""A tolerant ``load_state_dict`` cannot hide that tensors were not restored, or were dropped."""

import numpy as np
import pytest
import torch
from torch import nn

import ckptfast
from tests.support.restoring import assert_same_state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


class Wrapper:
    def __init__(self, layers):
        self.model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))

    def state_dict(self):
        return dict(self.model.state_dict())

    def load_state_dict(self, state):
        self.model.load_state_dict(state, strict=False)


class Copies(Wrapper):
    def state_dict(self):
        return {"_parts": {k: v.numpy().copy() for k, v in super().state_dict().items()}}

    def load_state_dict(self, state):
        super().load_state_dict({k: torch.from_numpy(v) for k, v in state["_parts"].items()})


class Zips(Wrapper):
    def state_dict(self):
        return {"shadow": list(super().state_dict().values())}

    def load_state_dict(self, state):
        for parameter, saved in zip(self.model.parameters(), state["shadow"], strict=False):
            parameter.data.copy_(saved)


THIRD = {Wrapper: "2.weight", Copies: "_parts/2.weight", Zips: "shadow/2"}


@pytest.mark.parametrize("cls", THIRD)
@pytest.mark.parametrize(("saved", "live", "field"), [(2, 3, "missing"), (3, 2, "unexpected")])
def test_another_number_of_layers_is_an_error(path, cls, saved, live, field):
    ckptfast.save(cls(saved), path)
    with pytest.raises(ckptfast.StateMismatchError, match=THIRD[cls]) as caught:
        ckptfast.restore(cls(live), path)
    for report in caught.value.report, ckptfast.restore(cls(live), path, strict=False):
        assert getattr(report, field) == (THIRD[cls],)
        assert not report.skipped


def test_keys_with_another_prefix_are_not_taken_for_translated(path):
    ckptfast.save({f"module.{k}": v for k, v in Wrapper(1).state_dict().items()}, path)
    with pytest.raises(ckptfast.StateMismatchError, match=r"0\.weight"):
        ckptfast.restore(Wrapper(1), path)


def test_what_is_left_out_on_purpose_is_neither_missing_nor_unexpected(path):
    ckptfast.save(Wrapper(3), path, exclude="1.*")
    assert ckptfast.restore(Wrapper(2), path, exclude="2.*").complete


def test_an_object_may_translate_old_keys(path):
    class Translates(Wrapper):
        def load_state_dict(self, state):
            self.model[0].weight.data.copy_(state["old"])

    ckptfast.save({"old": torch.ones(2, 2)}, path)
    live = Translates(1)
    for _ in "new values", "the same values":
        assert not ckptfast.restore(live, path).missing
        assert live.model[0].weight.sum() == 4


class Cache:
    def __init__(self, keys):
        self.state = {
            "by_name": {key: torch.randn(2) for key in keys},
            "recent": [np.random.rand(2) for _ in keys],
            "best": torch.randn(2) if keys else None,
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("saved", ["", "a", "abc"])
@pytest.mark.parametrize("live", ["", "ab", "x"])
def test_a_cache_grows_and_shrinks(path, saved, live):
    saved, live = Cache(saved), Cache(live)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)


def test_an_object_with_no_tensors_yet_may_keep_the_saved_ones_for_later(path):
    class Defers(Cache):
        def load_state_dict(self, state):
            self.pending = state

    ckptfast.save(Cache("ab"), path)
    assert ckptfast.restore(Defers(""), path).complete
