"""Loaders and metrics resume exactly, or the save gives a remedy that makes them."""

import re
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptfast
from tests.support.ranks import shared_ranks

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
DATA = range(10)


def documented(workers=0):
    page = (Path(__file__).parents[2] / "docs/reference/values.md").read_text()
    exec(re.search(r"test_loaders.py runs it -->\n```python\n(.*?)```", page, re.S)[1], names := {})
    return names["make_state"](DATA, workers)


def batches(make, path, stop):
    """Each step's batch and dropout, from the checkpoint if there is one."""
    torch.manual_seed(0)
    loader, state = make()
    state["step"], seen = 0, {}
    if path.exists():
        ckptfast.restore(state, path)
    while True:
        for batch in loader:
            seen[state["step"]] = batch.tolist(), torch.rand(()).item()
            state["step"] += 1
            if state["step"] == stop:
                ckptfast.save(state, path)
                return seen


def resumes_exactly(make, folder, stop):
    unbroken = batches(make, folder / "a", 13)
    return batches(make, folder / "b", stop) | batches(make, folder / "b", 13) == unbroken


@pytest.mark.parametrize(("workers", "stop"), [(0, 3), (0, 5), (0, 7), (1, 7)])
def test_the_documented_loader_resumes_exactly(tmp_path, workers, stop):
    assert resumes_exactly(lambda: documented(workers), tmp_path, stop)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda own: {}, "global generator"),
        (lambda own: {"shuffle": True, "generator": own}, "shares a generator"),
        (lambda own: {"sampler": torch.utils.data.RandomSampler(DATA), "generator": own}, "order"),
    ],
)
def test_a_loader_that_would_diverge_is_refused(tmp_path, options, cause):
    def make():
        loader = StatefulDataLoader(DATA, 2, **options(torch.Generator().manual_seed(0)))
        return loader, {"loader": loader, "rng": ckptfast.RNGState()}

    with pytest.raises(ckptfast.UnsupportedTypeError, match=f"'loader'.*{cause}"):
        batches(make, tmp_path / "a", 7)


def save_and_restore_a_position_for_each_rank(path):
    loader = documented()[0]
    order = [batch.tolist() for batch in documented()[0]]
    used = iter(loader)
    for _ in range(dist.get_rank() + 1):
        next(used)
    ckptfast.save({"loader": loader}, path, group=dist.group.WORLD)
    ckptfast.restore({"loader": (fresh := documented()[0])}, path, group=dist.group.WORLD)
    assert [batch.tolist() for batch in fresh] == order[dist.get_rank() + 1 :]


def test_a_position_is_not_handed_to_another_number_of_ranks_unnoticed(tmp_path):
    shared_ranks(2).run(save_and_restore_a_position_for_each_rank, tmp_path / "a")
    with pytest.raises(ckptfast.StateMismatchError, match="loader"):
        ckptfast.restore({"loader": documented()[1]["loader"]}, tmp_path / "a")


def test_a_prepared_loader_is_refused_unless_it_is_stateful(tmp_path):
    def make(stateful=True):
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
        plain = torch.utils.data.DataLoader(DATA, 2, generator=torch.Generator())
        loader = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(plain)
        return loader, {"loader": loader, "rng": ckptfast.RNGState()}

    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"'loader'.*training_state"):
        ckptfast.save(make(stateful=False)[1], tmp_path / "a")
    assert resumes_exactly(make, tmp_path, 3)


def test_a_metric_within_a_model_keeps_its_counts(tmp_path):
    def state(metric):
        model = torch.nn.ModuleDict({"total": metric, "layer": torch.nn.Linear(1, 1)})
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    metric, fresh = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    metric.update(3.0)
    ckptfast.save(state(metric), tmp_path / "a")
    ckptfast.restore(state(fresh), tmp_path / "a")
    fresh.update(1.0)
    assert fresh.compute() == 4
