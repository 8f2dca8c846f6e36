"""Training programs that are composed at random from parts, for tests/training/test_any_program.py.

A program is a function of its seed. Each job that runs it builds new objects, whose trainable
weights start from other random values, as they do in a script that sets no seed.
"""

import copy
import random
from collections import defaultdict, deque
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler, swa_utils

import ckptfast

WIDTH, STEPS = 4, 9
HABITS = ["zeroes"] * 4 + ["saves first", "carries", "decays", "alternates"]


def constant(*shape):
    """Values that every job has, as it has pretrained weights."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class RunningMean(nn.Module):
    def __init__(self, kind, update, start):
        super().__init__()
        self.update = update
        if kind == "attribute":
            self.mean = start
        else:
            self.register_buffer("mean", start, persistent=kind == "persistent")

    def forward(self, x):
        batch = x.detach().mean(0)
        if self.mean is None:
            self.mean = batch
        elif self.update == "assign":
            self.mean = self.mean.lerp(batch, 0.3)
        else:
            (self.mean.data if self.update == "data" else self.mean).lerp_(batch, 0.3)
        return x - self.mean.clone()


class Table(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("table", values, persistent=False)

    def forward(self, x):
        return x * self.table[:WIDTH].cos()


class GrowingCache(Table):
    def __init__(self):
        super().__init__(torch.arange(1.0))

    def forward(self, x):
        if len(self.table) < len(x):
            self.table = torch.arange(float(len(x)))
        return x + self.table[: len(x), None].sin()


class ResetCounter(Table):
    def __init__(self):
        super().__init__(torch.zeros(WIDTH))

    def forward(self, x):
        self.table.zero_().add_((x > 0).sum(0))
        return x / (1 + self.table.clone())


class Moments:
    def __init__(self):
        self.mean, self.count = torch.zeros(WIDTH), 0


class Memory(nn.Module):
    """Keeps what it has seen in plain attributes."""

    def __init__(self, start, update):
        super().__init__()
        self.memory, self.update = start(), update

    def forward(self, x):
        return x + self.update(self, x.detach().mean(0)).float()


def assign(module, value, result):
    module.memory = value
    return result


def widen(module, x):
    module.memory = module.memory / 2 + x.double()
    return module.memory


def enqueue(module, x):
    module.memory.append(x)
    return sum(module.memory) / 4


def tally(module, x):
    module.memory[int(x.argmax())] += 1
    return x / module.memory[int(x.argmax())]


def average(module, x):
    module.memory.count += 1
    return module.memory.mean.lerp_(x, 1 / module.memory.count).clone()


def add_to_array(module, x):
    module.memory += x.numpy()
    return torch.tensor(module.memory)


def draw(module, x):
    module.memory = module.memory or torch.Generator().manual_seed(1)
    return torch.randn(WIDTH, generator=module.memory)


MEMORIES = {
    "counter": (lambda: 0, lambda m, x: assign(m, m.memory + 1, x / (m.memory + 1))),
    "number, then tensor": (lambda: 0.0, widen),
    "other dtype": (lambda: torch.zeros(WIDTH), widen),
    "other shape": (lambda: torch.zeros(()), widen),
    "tuple": (lambda: (0, 0), lambda m, x: assign(m, (x, m.memory[0]), x * m.memory[1])),
    "list": (list, enqueue),
    "deque": (lambda: deque(maxlen=3), enqueue),
    "counts": (lambda: defaultdict(int), tally),
    "helper": (Moments, average),
    "array": (lambda: np.zeros(WIDTH), add_to_array),
    "generator": (lambda: torch.Generator().manual_seed(1), draw),
    "lazy generator": (lambda: None, draw),
    "Random": (lambda: random.Random(1), lambda m, x: x * m.memory.random()),
}


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.squares = torch.zeros(2, WIDTH)

    def forward(self, x):
        batch = x.detach().mean(0)
        return x + self.total.add_(batch) - self.squares.add_(batch.tanh())


class FreezesLater(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        if len(x) == 5:
            self.weight.requires_grad_(False)
        return super().forward(x)


class Frozen(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.base = nn.Parameter(values, requires_grad=False)
        self.lora = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x @ self.base[:WIDTH] / 2 + self.lora(x)


class Views(nn.Module):
    """Two parameters in one flat buffer."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = map(nn.Parameter, torch.randn(2 * WIDTH).chunk(2))

    def forward(self, x):
        return x * self.scale + self.shift


class PlainList(nn.Module):
    def __init__(self):
        super().__init__()
        self.unregistered = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)]

    def forward(self, x):
        return self.unregistered[1](self.unregistered[0](x))


class Experts(nn.ModuleList):
    """Only one expert gets a gradient from each batch."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        return self[random.randrange(2)](x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def running_mean(pick):
    kind = pick(["persistent", "buffer", "buffer", "attribute"])
    starts = [torch.zeros(WIDTH), constant(WIDTH), torch.randn(WIDTH)]
    start = pick([*starts, None] if kind != "persistent" else starts)
    return RunningMean(kind, pick(["assign", "data", "in place"]), start)


LAYERS = {
    "linear": lambda pick: linear(),
    "batch norm": lambda pick: nn.BatchNorm1d(WIDTH, momentum=pick([0.1, None])),
    "dropout": lambda pick: nn.Dropout(0.2),
    "running mean": running_mean,
    "table": lambda pick: Table(constant(pick([WIDTH, 20_000]))),
    "memory": lambda pick: Memory(*MEMORIES[pick(list(MEMORIES))]),
    "two views": lambda pick: TwoViews(),
    "freezes later": lambda pick: FreezesLater(),
    "growing cache": lambda pick: GrowingCache(),
    "reset counter": lambda pick: ResetCounter(),
    "frozen": lambda pick: Frozen(constant(pick([WIDTH, WIDTH, 70_000]), WIDTH)),
    "views": lambda pick: Views(),
    "tied": lambda pick: tied(),
    "twice": lambda pick: nn.Sequential(*[linear()] * 2),
    "plain list": lambda pick: PlainList(),
    "experts": lambda pick: Experts(),
    "weight norm": lambda pick: nn.utils.parametrizations.weight_norm(linear()),
    "spectral norm": lambda pick: pick([nn.utils, nn.utils.parametrizations]).spectral_norm(
        linear()
    ),
    "checkpointed": lambda pick: checkpoint_wrapper(linear()),
}
ODD_LAYERS = {
    "unseeded table": lambda pick: Table(torch.randn(pick([WIDTH, 20_000]))),
    "unseeded base": lambda pick: Frozen(torch.randn(WIDTH, WIDTH)),
}


class ModelWrapper:
    """Like torchtitan's."""

    def __init__(self, model):
        self.parts = [model]

    def state_dict(self):
        return self.parts[0].state_dict()

    def load_state_dict(self, state):
        self.parts[0].load_state_dict(state, strict=False)


class OptimizerWrapper:
    def __init__(self, inner, hides):
        self.inner, self.hides = inner, hides
        self.step, self.zero_grad = inner.step, inner.zero_grad

    def state_dict(self):
        return {**self.inner.state_dict(), "state": {}} if self.hides else self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Sharpness(torch.optim.Optimizer):
    """Like SAM, it shares its groups with an inner optimizer whose moments it does not save."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, 0.02),
    lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, nesterov=True, foreach=True),
    lambda p: torch.optim.AdamW(p, 0.02),
    lambda p: torch.optim.Adam(p, 0.02, amsgrad=True, fused=True),
    lambda p: torch.optim.Adafactor(p, 0.02),
    lambda p: torch.optim.RMSprop(p, 0.01, centered=True),
]
SCHEDULERS = [
    lambda o: None,
    lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.8)], [2]
    ),
]


class Job:
    """One launch of the program of a seed. ``parts`` names what it was composed from."""

    def __init__(self, seed, launch, folder, habits=HABITS):
        self.parts, self._choices = [], random.Random(seed)
        torch.manual_seed(launch)
        random.seed(launch)
        self.is_ordinary = self.pick([True] * 5 + [False])
        self._make_model()
        self._make_optimizers()
        self._make_rest()
        self.options, self.save_options = self._checkpointer_options(folder), self._save_options()
        self.habit = self.pick(habits)
        by_hand = ["adds by hand", "assigns a sum"] if habits is HABITS else []
        self.assigns = self.pick(["backward"] * 4 + by_hand)
        # A save in the first steps cannot know these habits, so a resume from it may raise.
        self.may_raise = not self.is_ordinary or (self.habit != "zeroes" and self.accumulation > 1)

    def pick(self, options):
        chosen = self._choices.choice(options)
        if isinstance(chosen, str):
            self.parts.append(chosen)
        return chosen

    def _make_model(self):
        makers = LAYERS if self.is_ordinary else LAYERS | ODD_LAYERS
        layers = [makers[self.pick(list(makers))](self.pick) for _ in range(self.pick([2, 3, 5]))]
        self.model = nn.Sequential(linear(), *layers)
        self.temperature = self.pick([None, nn.Parameter(torch.rand(()) + 1)])
        wrappers = {"bare": lambda m: m, "data parallel": nn.DataParallel, "wrapped": ModelWrapper}
        self.state = {"model": wrappers[self.pick(list(wrappers))](self.model)}

    def modules(self):
        lists = (getattr(module, "unregistered", []) for module in self.model.modules())
        return nn.ModuleList([self.model, *(module for each in lists for module in each)])

    def _make_optimizers(self):
        trained = [each for each in self.modules().parameters() if each.requires_grad]
        self.trained = trained = trained + [self.temperature] * (self.temperature is not None)
        self.optimizers, self.schedulers = [], []
        for number, parameters in enumerate(self.pick([[trained], [trained[:1], trained[1:]]])):
            inner = optimizer = self.pick(OPTIMIZERS)(parameters)
            kinds = ["plain optimizer"] * 3 + ["optimizer wrapper", "sharpness"]
            kind = self.pick(kinds if self.is_ordinary else [*kinds, "hidden moments"])
            if kind == "sharpness":
                inner = optimizer = Sharpness(inner)
            scheduler = self.pick(SCHEDULERS)(inner)
            if kind in ("optimizer wrapper", "hidden moments"):
                optimizer = OptimizerWrapper(inner, hides=kind == "hidden moments")
            self.optimizers.append(optimizer)
            self.schedulers += [scheduler] * (scheduler is not None)
            self.state[f"optim{number}"] = optimizer

    def _make_rest(self):
        self.accumulation = self.pick([1, 1, 2, 3])
        self.zeroing = self.pick(["zero before", "zero after"])
        self.to_none = self.pick(["to None", "to zeros"]) == "to None"
        self.clips = self.pick([False, True])
        self.state |= {"schedulers": self.schedulers, "rng": ckptfast.RNGState(), "losses": []}
        head = self.model[0]
        self.ema = self.pick(["no EMA", "averaged model", "copied module", "EMA tensors"])
        if self.ema == "averaged model":
            self.state["ema"] = swa_utils.AveragedModel(head)
        elif self.ema == "copied module":
            self.state["ema"] = copy.deepcopy(head).requires_grad_(False)
        elif self.ema == "EMA tensors":
            self.state["ema"] = [each.detach().clone() for each in head.parameters()]

    def _checkpointer_options(self, folder):
        pick = self.pick
        return {
            **pick([{}, {"every_steps": 2}, {"every_steps": 3}, {"every_seconds": 1e-6}]),
            **pick([{}, {"keep_last": 1}, {"keep_every": 4}, {"keep_best": 1, "metric": "loss"}]),
            **pick([{}, {}, {"incremental": "reuse"}, {"incremental": "delta", "full_every": 3}]),
            **pick([{}] * 3 + [{"local": folder / "local", "durable_every": pick([1, 2])}]),
            "overlap": pick([False, True]),
            "compression": pick(["auto", "none", "fast", "max"]),
            "replicas": pick(["verify", "trust"]),
            "allow_pickle": pick([False, False, True]),
        }

    def _save_options(self):
        """A function of the step."""
        options = {"blocking": self.pick([False, True])}
        has_base = any(isinstance(module, Frozen) for module in self.model)
        if has_base and self.pick(["without the base", "with the base"]) == "without the base":
            options["exclude"] = "model/*.base"
        period = 0 if self.is_ordinary else self.pick([0, 1, 2])
        return lambda step: options | ({"select": "model"} if period and step % period == 0 else {})

    def train(self, step, save=lambda: None):
        if self.zeroing == "zero before" and step % self.accumulation == 0:
            self._zero(step)
        output = self.model(torch.randn(3 + step, WIDTH))
        loss = (output if self.temperature is None else output * self.temperature).tanh().std()
        self._backward(loss)
        self.state["losses"].append(loss.item())
        if (step + 1) % self.accumulation:
            save()
            return
        if self.clips:
            nn.utils.clip_grad_norm_(self.trained, 0.1)
        for stepped in (*self.optimizers, *self.schedulers):
            stepped.step()
        self._update_ema()
        if self.habit == "saves first":
            save()
        if self.zeroing == "zero after":
            self._zero(step)
        if self.habit != "saves first":
            save()

    def _backward(self, loss):
        if self.assigns == "backward":
            loss.backward()
            return
        trained = [each for each in self.trained if each.requires_grad]
        found = torch.autograd.grad(loss, trained, allow_unused=True)
        for each, new in zip(trained, found, strict=True):
            if new is not None and each.grad is None:
                each.grad = torch.empty_like(each).copy_(new)
            elif new is not None:
                each.grad = (
                    each.grad.add_(new) if self.assigns == "adds by hand" else each.grad + new
                )

    def _zero(self, step):
        if self.habit == "decays":
            for gradient in (each.grad for each in self.trained if each.grad is not None):
                gradient.mul_(0.5)
        elif self.habit != "alternates" or step // self.accumulation % 2:
            for optimizer in self.optimizers[self.habit == "carries" :]:
                optimizer.zero_grad(set_to_none=self.to_none)

    def _averages(self):
        ema = self.state.get("ema", [])
        return ema if isinstance(ema, list) else list(ema.parameters())

    def _update_ema(self):
        if self.ema == "averaged model":
            self.state["ema"].update_parameters(self.model[0])
        else:
            for average, parameter in zip(
                self._averages(), self.model[0].parameters(), strict=False
            ):
                average.lerp_(parameter.detach(), 0.5)

    def run(self, folder, stop):
        with ckptfast.Checkpointer(folder / "run", **self.options) as ckpt:
            last = ckpt.resume(self.state)
            for step in range(0 if last is None else last + 1, stop):
                self.train(step, partial(self._save, ckpt, step))
        return self

    def _save(self, ckpt, step):
        metrics = {"loss": self.state["losses"][-1]}
        ckpt.save(step, self.state, metrics=metrics, **self.save_options(step))

    def outcome(self):
        tensors = [*self.trained, *self._averages(), *self.modules().state_dict().values()]
        return [torch.tensor(self.state["losses"]), *(each.detach() for each in tensors)]


def outcome_of(seed, folder, habits=HABITS):
    """Stop a program twice and resume it. Returns "exact" or "refused", and raises otherwise."""
    unbroken = Job(seed, 0, folder, habits)
    # A resumed job needs three optimizer steps to show that a save has assumed wrongly.
    end = STEPS + 3 * unbroken.accumulation * (unbroken.habit != "zeroes")
    for step in range(end):
        unbroken.train(step)
    stops = sorted(random.Random(seed).sample(range(4, STEPS), 2))
    try:
        for launch, stop in enumerate([*stops, end]):
            resumed = Job(seed, launch, folder, habits).run(folder, stop)
    except ckptfast.CheckpointError as error:
        if not unbroken.may_raise:
            raise AssertionError(f"program {seed} of {unbroken.parts} raised: {error}") from error
        return "refused"
    torch.testing.assert_close(
        resumed.outcome(),
        unbroken.outcome(),
        rtol=0,
        atol=0,
        equal_nan=True,
        msg=lambda text: f"program {seed} of {unbroken.parts}, stopped at {stops}: {text}",
    )
    return "exact"
