"""Metrics resume exactly. A loader does so too, or is refused with a remedy that makes it."""

import pytest
import torch
import torchmetrics
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

import ckptfast
from tests.support.resuming import (
    AFTER,
    BEFORE,
    assert_every_route_is_exact,
    put,
    same,
    through_torch,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::ckptfast.CheckpointWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


DATA = range(40)
METRICS = {
    "sums": lambda: torchmetrics.MeanSquaredError(),
    "lists": lambda: torchmetrics.SpearmanCorrCoef(),
    "collection": lambda: torchmetrics.MetricCollection(
        [torchmetrics.MeanSquaredError(), torchmetrics.PearsonCorrCoef()]
    ),
}


def measure(run, steps):
    for step in steps:
        run["metric"].update(*torch.randn(2, 8, generator=torch.Generator().manual_seed(step)))
    result = run["metric"].compute() if steps == AFTER else {}
    return list(result.values()) if isinstance(result, dict) else [result]


@pytest.mark.parametrize("kind", METRICS)
def test_a_metric_resumes_as_it_is(path, kind):
    measure(first := {"metric": METRICS[kind]()}, BEFORE)
    ckptfast.save(first, path)
    ckptfast.restore(second := {"metric": METRICS[kind]()}, path)
    assert same(measure(second, AFTER), measure(first, AFTER))


@pytest.mark.parametrize("kind", METRICS)
def test_a_persistent_metric_resumes_by_every_route(path, kind):
    def build(seed):
        metric = METRICS[kind]()
        metric.persistent(True)
        return {"metric": metric}

    assert_every_route_is_exact(build, measure, path)
    assert not ckptfast.restore(build(1), path).unsaved


def loading(**options):
    torch.manual_seed(0)
    return {"loader": StatefulDataLoader(DATA, 2, **options), "rng": ckptfast.RNGState()}


def draw(batches, steps):
    """Each batch, and what a dropout would draw."""
    return [item for _ in steps for item in (next(batches), torch.rand(1))]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_once_it_has_a_generator(path, workers):
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"generator=torch\.Generator"):
        ckptfast.save(loading(shuffle=True), path)

    def build():
        sampler = RandomSampler(DATA, generator=torch.Generator().manual_seed(0))
        return loading(sampler=sampler, generator=torch.Generator(), num_workers=workers)

    first = build()
    batches = iter(first["loader"])
    draw(batches, BEFORE)
    ckptfast.save(first, path)
    stock, _ = through_torch(first)
    unbroken = draw(batches, AFTER)
    for resume in (
        lambda run: put(run, stock()),
        lambda run: put(run, ckptfast.load(path)),
        lambda run: ckptfast.restore(run, path),
    ):
        resume(run := build())
        assert same(draw(iter(run["loader"]), AFTER), unbroken)
