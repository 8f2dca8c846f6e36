"""Long lists in ``select``, ``exclude`` and ``rename``."""

import pytest
import torch

import ckptfast
from tests.support.counting import lines_run
from tests.support.restoring import assert_same_state, holder, network, state_of, step_randomly

SPELLINGS = {
    "name": "model/e{}.w".format,
    "keys": lambda number: ("model", f"e{number}.w"),
    "glob": "model/e{}.*".format,
    "ending": "*/e{}.w".format,
}


def experts(count, letter="e"):
    model = holder(**{f"{letter}{n}": holder(w=torch.randn(2)) for n in range(count)})
    optimizer = torch.optim.AdamW(model.parameters())
    step_randomly(optimizer)
    return {"model": model, "optim": optimizer}


def assert_linear(path, call):
    def work(count):
        state = experts(count)
        ckptfast.save(state, path)
        return lines_run(lambda: call(state, range(0, count, 2)))

    work(4)  # For the imports.
    assert work(128) < 4.2 * work(32)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("argument", ["select", "exclude"])
def test_patterns_take_linear_time(tmp_path, argument, spelling):
    path = tmp_path / "a.ckpt"

    def call(state, numbers):
        patterns = {argument: list(map(SPELLINGS[spelling], numbers))}
        ckptfast.load(path, **patterns)
        ckptfast.restore(state, path, **patterns)
        ckptfast.save(state, path, **patterns)
        ckptfast.restore(state, path)

    assert_linear(path, call)


def test_names_that_match_nothing_take_linear_time(tmp_path):
    def call(state, numbers):
        with pytest.raises(ckptfast.StateMismatchError, match=r"nearest keys are 'model/e0\.w'"):
            ckptfast.restore(state, tmp_path / "a", exclude=[f"model/e{n}.x" for n in numbers])
        with pytest.raises(ckptfast.StateMismatchError, match=r"so write 'model/e0'"):
            ckptfast.restore(state, tmp_path / "a", rename={f"e{n}": f"f{n}" for n in numbers})

    assert_linear(tmp_path / "a", call)


def test_renaming_takes_linear_time(tmp_path):
    def call(state, numbers):
        other = experts(numbers.stop, "f")
        rename = {f"model/e{n}": f"model/f{n}" for n in range(numbers.stop)}
        ckptfast.restore(other, tmp_path / "a", rename=rename)
        assert torch.equal(other["model"].f3.w, state["model"].e3.w)
        with pytest.raises(ckptfast.StateMismatchError, match="missing"):
            ckptfast.restore(other, tmp_path / "a", rename=dict(list(rename.items())[::2]))

    assert_linear(tmp_path / "a", call)


def test_patterns_may_come_from_an_iterator(tmp_path):
    ckptfast.save({"a": network(0), "b": network(1)}, tmp_path / "a.ckpt")
    state = {"a": network(2), "b": network(3)}
    expected = state_of({"a": network(0), "b": state["b"]})
    ckptfast.restore(state, tmp_path / "a.ckpt", exclude=iter(["b"]))
    assert_same_state(state, expected)
