"""Whatever training does to a module's attribute, a resume has it too, or raises with a remedy."""

import dataclasses
import datetime
import enum
import itertools
import logging
import threading
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

from ckptfast import Checkpointer, StateMismatchError
from tests.support.classes import trusting
from tests.support.ranks import shared_ranks

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
Phase = enum.Enum("Phase", "A B")
Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Stats:
    n: int = 0


class Helper:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __repr__(self):
        return repr(sorted(vars(self).items()))


def job(folder, start, step, stop, **options):
    model = nn.Linear(2, 2)
    model.n = 0
    exec(start, globals(), {"m": model})
    state = {"m": model, "optim": torch.optim.SGD(model.parameters())}
    with Checkpointer(folder) as ckpt:
        last = ckpt.resume(state, **options)
        for i in range(0 if last is None else last + 1, stop):
            exec(step, globals(), {"m": model, "i": i})
            model.n += 1
            ckpt.save(i, state)
    return model


CHANGES = [
    ("m.x = Phase.A", "if i == 0: m.x = Phase.B"),
    ("m.x = None", "if i == 0: m.x = [torch.device('cpu'), torch.half, datetime.date(2020, 1, 2)]"),
    ("m.x = None", "if i == 0: m.x = torch.distributions.Normal(0.5, 2.0)"),
    ("m.x = Stats()", "m.x = dataclasses.replace(m.x, n=m.x.n + 1)"),
    ("m.x = [Stats(), Pair(0, 0)]", "m.x += Stats(i), Pair(i, torch.ones(1))"),
    ("m.x = Helper(n=0, f=len)", "m.x = Helper(n=m.x.n + 1, f=len)"),
    ("m.x = Helper(t=torch.ones(1))", "if i == 0: m.x = Helper(t=torch.zeros(1))\nm.x.t += 3"),
    ("m.x, m.y = None, Helper(n=0)", "if i == 0: m.x = Helper(n=5)\nm.x.n += 1"),
    ("m.x, m.y = None, Helper(n=0)", "if i == 0: m.x = m.y\nm.y.n += 1"),
    ("m.x = m.y = Helper(n=0)", "if i == 0: m.x = m.y = Helper(n=5)\nm.y.n += 1"),
    ("m.x = {'n': 0, 'log': logging.getLogger('a')}", "m.x['n'] += 1"),
    ("m.x = SimpleNamespace(n=0)", "m.x.n += 1"),
    ("m.x = SimpleNamespace(n=0, f=len)", "m.x.n += 1"),
    ("m.x, m.d = 0, defaultdict(lambda: 1.0)", "m.d[i % 2] *= 3; m.x = dict(m.d)"),
    ("m.d = defaultdict(lambda: defaultdict(lambda: 1))", "m.d[0][i] += 1; m.x = dict(m.d[0])"),
    ("m.x = itertools.count(2, 0.5)", "next(m.x)"),
    ("m.x, m.rates = 0, iter(range(9))", "m.x += next(m.rates)"),
    ("m.x, m.used, m.unused = 0, m.parameters(), m.buffers(); list(m.used)", "m.x += 2"),
    ("m.x = 1", "if i == 0: del m.x"),
    ("m.x = torch.ones(2)", "if i == 0: del m.x"),
    ("m.x = Helper(warmup=[1])", "if i == 0: del m.x.warmup"),
    ("m.x = 1.0", "m.log = logging.getLogger('a'); m.lock = threading.Lock(); m.x /= 2"),
    ("m.x = 1.0", "m.mask = torch.eye(2).to_sparse(); m.mask = [m.mask]; m.x /= 2"),
]
_USED = dataclasses, datetime, itertools, logging, threading, defaultdict, SimpleNamespace


@pytest.mark.parametrize(("start", "step"), CHANGES)
def test_a_change_and_the_counter_beside_it_survive_resumes(tmp_path, start, step):
    resumed = [job(tmp_path / "a", start, step, stop) for stop in (1, 2, 4)][-1]
    unbroken = job(tmp_path / "b", start, step, 4)
    shown = [repr(getattr(each, "x", "deleted")) for each in (resumed, unbroken)]
    assert (resumed.n, shown[0]) == (4, shown[1])


@pytest.mark.parametrize(
    ("start", "step", "cause"),
    [
        ("m.x = None", "m.x = Helper(n=1)", "imports no class"),
        ("m.x = []", "m.x.append(Stats())", "imports no class"),
        ("m.x = Helper()", "m.x = Helper(n=1, f=len)", "'f' cannot be stored"),
        ("m.x = None", "m.x = defaultdict(lambda: 0, a=1)", "default_factory"),
        ("m.x = iter([1])", "m.x = iter([2, 3])", "iterator"),
        ("m.x = itertools.cycle([1, 2])", "next(m.x)", "iterator"),
        ("m.x = (n for n in range(9))", "next(m.x)", "iterator"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(tmp_path, start, step, cause):
    job(tmp_path, start, step, 1)
    with pytest.raises(StateMismatchError, match=f"(?s){cause}.*exclude='m/x'"):
        job(tmp_path, start, step, 1)
    assert job(tmp_path, start, step, 1, exclude="m/x").n == 1


def test_a_helper_may_be_of_a_registered_class(tmp_path):
    job(tmp_path, "", "m.x = Helper(n=7)", 1)
    with trusting(Helper):
        assert job(tmp_path, "", "", 1).x.n == 7


def test_the_key_of_a_cache_that_cannot_be_stored_is_left_out(tmp_path):
    step = "m.mask, m.cached_length = [torch.eye(2).to_sparse()], 2"
    model = [job(tmp_path, "m.cached_length = 0", step, 1) for _ in range(2)][-1]
    assert (model.cached_length, model.n) == (0, 1)


def keep_averages(folder):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))

    def run(name, stop, **options):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        weight = model.weight.detach()
        model.first, model.later, model.by_name = weight.clone(), None, {"w": weight.clone()}
        model.helper = Helper(by_name={})
        state = {"m": model, "optim": torch.optim.SGD(model.parameters())}
        with Checkpointer(folder / name) as ckpt:
            last = ckpt.resume(state, **options)
            for i in range(0 if last is None else last + 1, stop):
                if i == 0:
                    model.later, model.helper.by_name["w"] = weight.clone(), weight.clone()
                if name == "odd":
                    model.odd = distribute_tensor(torch.ones(1, 2, 2), mesh, [Shard(2)])
                for each in model.first, model.later, model.by_name["w"], model.helper.by_name["w"]:
                    each.to_local().add_(torch.distributed.get_rank() == mesh.size() - 1)
                ckpt.save(i, state)
        found = model.first, model.later, model.by_name["w"], model.helper.by_name["w"]
        assert all(type(each) is DTensor for each in found)
        return [each.to_local().tolist() for each in found]

    assert [run("a", stop) for stop in (1, 2, 3)][-1] == run("b", 3)
    run("odd", 1)
    if mesh.size() > 1:
        with pytest.raises(StateMismatchError, match="saved as a DTensor"):
            run("odd", 1)
        run("odd", 1, exclude="m/odd")


@pytest.mark.parametrize("size", [1, 2])
def test_dtensors_in_attributes_are_restored(tmp_path, size):
    list(shared_ranks(size).run(keep_averages, tmp_path))
