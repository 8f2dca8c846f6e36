import pytest
import torch
from torch import nn

from ckptfast import CheckpointWarning
from ckptfast.tree.flatten import flatten

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


@pytest.mark.parametrize(
    "hide",
    [lambda m: [m], lambda m: {"a": m}, lambda m: (1, [m]), lambda m: [m.weight]],
)
def test_weights_in_a_plain_container_are_reported_at_the_callers_line(hide):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].heads = hide(nn.Linear(1, 1))
    with pytest.warns(CheckpointWarning, match=r"'model'.*'0\.heads'.*ModuleList") as caught:
        flatten({"model": model})
    assert caught[0].filename == __file__


def test_a_container_set_before_the_module_is_initialised_is_found():
    class Early(nn.Module):
        def __init__(self):
            self.heads = [nn.Linear(1, 1)]
            super().__init__()

    with pytest.warns(CheckpointWarning, match="'heads'"):
        flatten(Early())


def test_containers_that_lose_nothing_are_not_reported():
    model, apart = nn.Sequential(nn.Linear(1, 1), nn.LSTM(1, 1)), nn.Linear(1, 1)
    model.order = [model[0], nn.ReLU()]
    model.teacher = [nn.Linear(1, 1).requires_grad_(False)]
    model.apart = [apart]
    model[0].parent = [model]
    flatten({"model": model, "apart": apart})
    flatten({"model": model, "apart": apart.state_dict()})
    flatten(model[0])


@pytest.mark.parametrize("saved", [lambda m: m, nn.Module.state_dict])
def test_an_optimizer_that_trains_unsaved_parameters_is_reported(saved):
    body, head = nn.Linear(2, 2), nn.Linear(2, 3, bias=False)
    optim = torch.optim.SGD([*body.parameters(), *head.parameters()])
    with pytest.warns(CheckpointWarning, match=r"'optim' trains 1 of 3 .*\(3, 2\)"):
        flatten({"body": saved(body), "optim": optim})
    flatten({"body": saved(body), "head": saved(head), "optim": optim})
    flatten({"body": saved(body), "head": head.weight, "optim": optim})
    flatten({"optim": optim})


def test_transformers_and_lightning_models_raise_no_alarm():
    lightning = pytest.importorskip("lightning")
    transformers = pytest.importorskip("transformers")

    class Task(lightning.LightningModule):
        def __init__(self, backbone):
            super().__init__()
            self._set_hparams({"backbone": backbone})
            self._hparams_initial = {"backbone": nn.Linear(1, 1)}  # A deep copy, in Lightning.
            self.backbone = backbone

    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=4)
    model = Task(transformers.GPT2LMHeadModel(config))
    flat = flatten({"model": model, "optim": torch.optim.AdamW(model.parameters())})
    assert len(flat.entries) == len(list(model.parameters()))
