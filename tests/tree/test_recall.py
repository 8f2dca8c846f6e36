"""A walk that recalls the last one must give just what a fresh walk gives."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast.tree import recall
from ckptfast.tree.flatten import flatten
from ckptfast.tree.index import TensorIndex


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(recall, "RUN", 4)
    monkeypatch.setattr(recall, "_last", [{}])


def training_state():
    model = nn.Sequential(*(nn.Linear(3, 2) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    loose = [torch.randn(2, 3) for _ in range(12)]
    tables = [{1: torch.ones(2)} if n > 7 else {"a": torch.ones(2)} for n in range(12)]
    return {"model": model, "optim": optimizer, "loose": loose, "tables": tables}


def outcome(state, **options):
    try:
        flat = flatten(state, **options)
    except ckptfast.UnsupportedTypeError as error:
        return str(error)
    tensors = [(t.dtype, t.shape, t.tolist()) for t in flat.tensors]
    return repr((flat.tree, flat.entries, tensors, flat.per_rank, flat.bulk, flat.left_out))


def without_memory():
    tensor = torch.ones(2, 3)
    tensor.untyped_storage().resize_(8)
    return tensor


def replacements(state):
    return [
        lambda: torch.randn(2, 3),
        lambda: torch.randn(3, 2),
        lambda: torch.randn(3, 2).t(),
        lambda: torch.randn(2, 3).half(),
        lambda: torch.randn(2, 3).requires_grad_(),
        lambda: torch.randn(4, 3)[2:],
        lambda: nn.Parameter(torch.randn(2, 3), requires_grad=False),
        lambda: torch.empty(2, 3, device="meta"),
        lambda: torch.empty(0),
        lambda: torch.randn(2, 3).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(2, 3), random.random() + 1, 0, torch.qint8),
        lambda: state["loose"][0],
        lambda: state["loose"][-1],
        lambda: state["model"][0].weight.detach(),
        without_memory,
        lambda: 7,
    ]


def change(state, rng):
    """Make a random change, and return what undoes it."""
    layer = rng.choice(state["model"])
    moments = rng.choice(list(state["optim"].state.values()))
    value = rng.choice(replacements(state))()
    holder, key = rng.choice(
        [
            (state["loose"], rng.randrange(12)),
            (moments, "exp_avg"),
            (state["tables"][rng.randrange(8)], "a"),
            (layer._parameters, "weight"),
            (state["tables"], rng.randrange(12)),
            (state, "loose"),
        ]
    )
    before = holder[key]
    if holder is layer._parameters:
        if rng.random() < 0.3:  # The same key and tensor, but no longer a weight.
            layer._buffers["bias"] = bias = layer._parameters.pop("bias").detach()
            return lambda: layer.__setattr__("bias", nn.Parameter(bias))
        value = value if isinstance(value, torch.Tensor) else None
    elif holder is state["tables"]:
        value = {rng.choice(["b", True, 1.0, 1]): torch.ones(2)}
    elif holder is state:
        value = rng.choice([ckptfast.PerRank(before), tuple(before), before[::-1], before[1:]])
    holder[key] = value
    return lambda: holder.__setitem__(key, before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_any_change_between_saves_is_seen(seed):
    rng, state = random.Random(seed), training_state()
    for _ in range(100):
        options = rng.choice([{}, {}, {"exclude": "model/3.*"}])
        flatten(state, recall=True)
        undo = change(state, rng)
        expected = outcome(state, **options)
        assert outcome(state, recall=True, **options) == expected
        assert outcome(state, recall=True, **options) == expected
        undo()
        assert outcome(state, recall=True) == outcome(state)


def test_only_the_run_that_changed_is_walked_again(monkeypatch):
    state = training_state()
    del state["tables"]
    flatten(state, recall=True)
    walked, add_dense = [], TensorIndex.add_dense

    def spy(self, tensor, path, *rest):
        walked.append(path)
        return add_dense(self, tensor, path, *rest)

    monkeypatch.setattr(TensorIndex, "add_dense", spy)
    state["loose"][5] = torch.ones(9)
    flatten(state, recall=True)
    assert walked == [("loose", n) for n in range(4, 8)]


def test_no_tensor_is_kept_alive():
    state = training_state()
    flatten(state, recall=True)
    tensor = weakref.ref(state["loose"][0])
    del state
    gc.collect()
    assert tensor() is None


def test_a_later_save_has_the_new_values_at_their_new_addresses(tmp_path):
    state = training_state()
    ckptfast.save_async(state, tmp_path / "a").result()
    for parameter in state["model"].parameters():
        parameter.data = torch.full_like(parameter, 5)
    pending = ckptfast.save_async(state, tmp_path / "b")
    state["model"].double()  # Assigns .data of another dtype while the save goes on.
    pending.result()
    saved = ckptfast.load(tmp_path / "b")["model"].values()
    assert all(value.dtype == torch.float32 and (value == 5).all() for value in saved)
