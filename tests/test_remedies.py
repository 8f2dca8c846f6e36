"""An error's remedy fits its cause, and works when it is followed."""

import textwrap
import threading

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import StateMismatchError, UnsupportedTypeError


class Vocabulary:
    pass


def trained(layers):
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(layers)])
    optim = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optim.step()
    return {"model": model, "optim": optim}


def test_a_run_allows_pickles_through_its_checkpointer(tmp_path):
    state = {"words": Vocabulary()}
    remedy = "allow_pickle=True.*to the Checkpointer"
    with ckptfast.Checkpointer(tmp_path) as run, pytest.raises(UnsupportedTypeError, match=remedy):
        run.save(1, state)
    with ckptfast.Checkpointer(tmp_path, allow_pickle=True) as run:
        run.save(1, state)
    with ckptfast.Checkpointer(tmp_path) as run, pytest.raises(UnsupportedTypeError, match=remedy):
        run.resume(state)
    with ckptfast.Checkpointer(tmp_path, allow_pickle=True) as run:
        assert run.resume(state) == 1


def test_a_removed_layer_is_not_taken_for_a_missing_parameter_group(tmp_path):
    ckptfast.save(trained(2), tmp_path / "a")
    with pytest.raises(StateMismatchError, match="model has changed on purpose") as caught:
        ckptfast.restore(trained(1), tmp_path / "a")
    assert "add_param_group" not in str(caught.value)


def test_the_code_that_registers_a_class_names_none_that_cannot_be_imported(tmp_path):
    with pytest.raises(UnsupportedTypeError) as caught:
        ckptfast.save([threading.Lock(), Vocabulary()], tmp_path / "a")
    code = str(caught.value).partition("the state:\n")[2].partition("To save")[0]
    registered = []
    exec(textwrap.dedent(code).replace("ckptfast.register", "add"), {"add": registered.append})
    assert registered == [Vocabulary]


def test_a_plain_loader_is_told_what_saves_a_position(tmp_path):
    with pytest.raises(UnsupportedTypeError, match="position, use torchdata's StatefulDataLoader"):
        ckptfast.save({"loader": torch.utils.data.DataLoader([1])}, tmp_path / "a")


def test_a_model_that_was_pickled_whole_is_taken_from_load(tmp_path):
    saved, target = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save(saved, path := tmp_path / "a.pt")
    with pytest.raises(StateMismatchError, match=r"load\(path, allow_pickle=True\)"):
        ckptfast.restore(target, path)
    target.load_state_dict(ckptfast.load(path, allow_pickle=True).state_dict())
    assert torch.equal(target.weight, saved.weight)
