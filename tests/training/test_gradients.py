"""A resume is exact, or raises, whenever and however a program zeroes its gradients."""

import copy
import itertools
import pickle
import random

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import Checkpointer, StateMismatchError

STEPS = 8


def decay(optim, step):
    for parameter in optim.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


HABITS = {
    "to None": lambda optim, step: optim.zero_grad(),
    "to zeros": lambda optim, step: optim.zero_grad(set_to_none=False),
    "never": lambda optim, step: None,
    "decay": decay,
    "even steps": lambda optim, step: step % 2 or optim.zero_grad(),
    "third steps": lambda optim, step: (step + 1) % 3 or optim.zero_grad(set_to_none=False),
}


class Momentum(torch.optim.Optimizer):
    """Unlike torch's own, its step compiles to one graph."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data.sub_(0.1 * parameter.grad + 0.01 * parameter.data)


ASSIGNMENTS = {
    "overwrite": lambda old, new: new,
    "blend": lambda old, new: new if old is None else old * 0.9 + new,
    "add": lambda old, new: new if old is None else old.add_(new),
}


def backward(loss, model, assigns):
    if assigns is None:
        return loss.backward()
    parameters = list(model.parameters())
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    for parameter, new in zip(parameters, found, strict=True):
        if new is not None:
            parameter.grad = ASSIGNMENTS[assigns](parameter.grad, new.clone())


def run(folder, habit, place, stop=STEPS, compiles=None, assigns=None, experts=2, **options):
    """Train two experts in turn, and return the weights. Only the last step is saved."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(1 + experts))
    optim = (Momentum if compiles in ("foreign", "one graph") else torch.optim.AdamW)(
        model.parameters(), 0.1
    )
    update = optim.step
    if compiles:
        torch.compiler.reset()
        update = torch.compile(update, backend="aot_eager", fullgraph=compiles == "one graph")
    state, zero = {"model": model, "optim": optim}, HABITS[habit]
    with Checkpointer(folder) as ckpt:
        last = ckpt.resume(state, **options)
        for step in range(0 if last is None else last + 1, stop):
            if place == "first":
                zero(optim, step)
            loss = model[1 + step % experts](model[0](torch.ones(2))).square().sum()
            backward(loss, model, assigns)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            update()
            if place == "before the save":
                zero(optim, step)
            if step == stop - 1:
                ckpt.save(step, state, blocking=True)
            if place == "after the save":
                zero(optim, step)
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def outcome(folder, habit, place, stops, **options):
    try:
        for stop in stops:
            run(folder / "run", habit, place, stop, **options)
        resumed = run(folder / "run", habit, place, **options)
    except StateMismatchError:
        return "refused"
    assert resumed == run(folder / "unbroken", habit, place, **options)
    return "exact"


@pytest.mark.parametrize("stops", [[1], [2], [1, 2], [3, 4, 5]], ids=str)
@pytest.mark.parametrize("place", ["first", "before the save", "after the save"])
@pytest.mark.parametrize("habit", ["to None", "to zeros"])
def test_a_program_that_always_zeroes_is_exact(tmp_path, habit, place, stops):
    is_unknown = (habit, place, stops[0]) == ("to zeros", "after the save", 1)
    assert outcome(tmp_path, habit, place, stops) == ("refused" if is_unknown else "exact")


@pytest.mark.parametrize("place", ["first", "before the save"])
@pytest.mark.parametrize("habit", ["never", "decay", "even steps", "third steps"])
def test_carried_gradients_are_restored_or_missed(tmp_path, habit, place):
    assert outcome(tmp_path / "late", habit, place, [3, 4, 5]) == "exact"
    for stops in [1], [2], [1, 2]:
        outcome(tmp_path / str(stops), habit, place, stops)


@pytest.mark.parametrize(("habit", "stop"), [("never", 1), ("decay", 4)])
def test_a_resume_without_the_right_gradients_raises_unless_they_are_excluded(
    tmp_path, habit, stop
):
    run(tmp_path, habit, "after the save", stop)
    with pytest.raises(StateMismatchError, match="carries gradients over"):
        run(tmp_path, habit, "after the save")
    run(tmp_path, habit, "after the save", exclude="*/gradients")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("compiles", "habit"),
    [
        ("torch", "to None"),
        ("foreign", "to None"),
        ("one graph", "to None"),
        ("one graph", "to zeros"),
        ("one graph", "never"),
    ],
)
def test_a_compiled_step_is_seen_to_use_the_gradients(tmp_path, compiles, habit):
    assert outcome(tmp_path, habit, "after the save", [3], compiles=compiles) == "exact"


@pytest.mark.parametrize("assigns", ASSIGNMENTS)
@pytest.mark.parametrize("place", ["first", "before the save", "after the save"])
@pytest.mark.parametrize("habit", ["to None", "to zeros", "never", "decay"])
def test_assigned_gradients_are_exact_or_raise(tmp_path, habit, place, assigns):
    late = outcome(tmp_path / "late", habit, place, [3, 4], assigns=assigns)
    assert late == ("refused" if (habit, place) == ("decay", "after the save") else "exact")
    outcome(tmp_path / "experts", habit, place, [1], assigns=assigns)
    early = outcome(tmp_path / "early", habit, place, [1], assigns=assigns, experts=1)
    if habit.startswith("to") or (habit, assigns) == ("never", "overwrite"):
        assert early == "exact"


@pytest.mark.parametrize("to_none", [False, True])
def test_a_backward_pass_before_zero_grad_carries_nothing_over(tmp_path, to_none):
    """A GAN's generator sends such a pass through the discriminator."""
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": (optim := torch.optim.SGD(model.parameters()))}
    for _ in range(4):
        model(torch.ones(2)).sum().backward()
        optim.zero_grad(to_none)
        model(torch.ones(2)).sum().backward()
        optim.step()
    assert model.weight._backward_hooks is None
    assert ckptfast.save(state, tmp_path / "saved").raw_bytes == 24


def accumulate(folder, habit, place, period, stop):
    """Step after every ``period`` batches, and stop just after the save of batch ``stop``."""
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": (optim := torch.optim.AdamW(model.parameters(), 0.1))}
    with Checkpointer(folder) as ckpt:
        last = ckpt.resume(state)
        for batch in range(0 if last is None else last + 1, stop + 1):
            if place == "first" and batch % period == 0:
                HABITS[habit](optim, batch)
            model(torch.full([2], batch + 1.0)).square().sum().backward()
            if steps := (batch + 1) % period == 0:
                optim.step()
            if place == "before the save" and steps:
                HABITS[habit](optim, batch)
            if batch == stop:
                ckpt.save(batch, state, blocking=True)
            elif place == "after the save" and steps:
                HABITS[habit](optim, batch)
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


ORDINARY = [
    (habit, place, period, stops)
    for habit in ["to None", "to zeros"]
    for place in ["first", "before the save", "after the save"]
    for period in [1, 2, 3]
    for count in [1, 2, 3]
    for stops in itertools.combinations(range(2 * period + 2), count)
]


@pytest.mark.parametrize(
    "case",
    [("to None", "after the save", 3, (2, 3)), *random.Random(0).sample(ORDINARY, 24)],
    ids=str,
)
def test_ordinary_accumulation_is_exact_wherever_it_stops(tmp_path, case):
    *program, stops = case
    for stop in *stops, 17:
        resumed = accumulate(tmp_path / "run", *program, stop)
    assert resumed == accumulate(tmp_path / "unbroken", *program, 17)


@pytest.mark.parametrize(
    ("habit", "place", "expected"),
    [
        ("to None", "first", "exact"),
        ("to None", "after the save", "exact"),
        ("to zeros", "first", "exact"),
        ("to zeros", "after the save", "refused"),
        ("never", "first", "refused"),
    ],
)
def test_jobs_of_one_step_each_are_exact_or_raise(tmp_path, habit, place, expected):
    assert outcome(tmp_path, habit, place, range(1, STEPS)) == expected


def test_a_job_may_stop_before_zero_grad_once_an_earlier_one_has_shown_it(tmp_path):
    program = "to None", "after the save", 1
    for stop in range(1, STEPS):
        resumed = accumulate(tmp_path / "run", *program, stop)
    assert resumed == accumulate(tmp_path / "unbroken", *program, stop)


def test_the_hooks_change_no_pickle_or_copy_of_a_model():
    model = nn.Linear(2, 2)
    optim, size = torch.optim.SGD(model.parameters()), len(pickle.dumps(copy.deepcopy(model)))
    for _ in range(4):
        optim.zero_grad()
        model(torch.ones(2)).sum().backward()
        optim.step()
        assert len(pickle.dumps(model)) == size
        assert copy.deepcopy(model).weight._backward_hooks is None


def play(state, habit, place, steps, period=1):
    """Train a GAN whose generator steps in each ``period``. The last step ends at a save."""
    generator, critic, of_generator, of_critic = state.values()

    def zero():
        HABITS[habit](of_generator, step), HABITS[habit](of_critic, step)

    for step in steps:
        noise = torch.full((2, 2), step + 1.0)
        if place == "first":
            zero()
        critic(generator(noise).detach()).square().mean().backward()
        of_critic.step()
        if place != "first":
            HABITS[habit](of_critic, step)
        if (step + 1) % period == 0:
            critic(generator(noise)).mean().backward()
            of_generator.step()
        if place == "after the save" and step != steps[-1]:
            zero()
    with torch.no_grad():
        return critic(generator(torch.ones(2, 2))).tolist()


def players(wrap=lambda module: module):
    torch.manual_seed(0)
    models = {name: wrap(nn.Linear(2, 2)) for name in ("generator", "critic")}
    return models | {f"of {k}": torch.optim.AdamW(v.parameters(), 0.1) for k, v in models.items()}


def gan_outcome(path, habit, place, stops, period=1, build=players, **options):
    unbroken = play(build(), habit, place, range(stops[-1] + 4), period)
    state = build()
    try:
        for first, stop in itertools.pairwise([0, *stops]):
            play(state, habit, place, range(first, stop), period)
            ckptfast.save(state, path / str(stop), **options)
            ckptfast.restore(state := build(), path / str(stop), **options)
        resumed = play(state, habit, place, range(stop, stop + 4), period)
    except StateMismatchError as error:
        return "refused" if "discards the gradients" in str(error) else str(error)
    return "exact" if resumed == unbroken else "wrong"


@pytest.mark.parametrize("habit", ["to None", "to zeros"])
@pytest.mark.parametrize("place", ["first", "after the save"])
@pytest.mark.parametrize(
    ("stops", "period"), [([1], 1), ([1, 2], 1), ([2], 1), ([5, 6, 7], 1), ([6], 3)], ids=str
)
def test_gradients_that_a_gan_discards_are_not_restored(tmp_path, habit, place, stops, period):
    is_unknown = (place, stops[0]) == ("after the save", 1)
    expected = "refused" if is_unknown else "exact"
    assert gan_outcome(tmp_path, habit, place, stops, period) == expected


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("stop", [1, 3, 4, 8, 10])
def test_an_optimizer_that_steps_less_often_keeps_its_gradients(tmp_path, stop, to_none):
    def train(state, steps):
        first, second, often, seldom = state.values()
        for step in steps:
            if step % 7 == 0:  # A new epoch drops what has accumulated.
                seldom.zero_grad(to_none)
            second(first(torch.full([2], step + 1.0))).square().sum().backward()
            for optim in [seldom, often] if step % 3 == 2 else [often]:
                optim.step()
                optim.zero_grad(to_none)
        return second.weight.tolist()

    train(state := players(), range(stop))
    ckptfast.save(state, tmp_path / "saved")
    ckptfast.restore(state := players(), tmp_path / "saved")
    assert train(state, range(stop, 20)) == train(players(), range(20))


def probe(state, owner, place, to_none, steps):
    """Clip all gradients, also those in no optimizer. The last step ends at a save."""
    model, optim = state.values()
    zero = {"model": model, "optim": optim, "part": model[1]}[owner].zero_grad
    for step in steps:
        if place == "first":
            zero(to_none), optim.zero_grad(to_none)
        model(torch.full((2, 2), step + 1.0)).square().mean().backward()
        if hasattr(model, "clip_grad_norm_"):
            model.clip_grad_norm_(0.1)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optim.step()
        if place == "after the save" and step != steps[-1]:
            zero(to_none), optim.zero_grad(to_none)
    with torch.no_grad():
        return model(torch.ones(2, 2)).tolist()


def with_head(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))))
    return {"model": model, "optim": torch.optim.SGD(model[2].parameters(), 0.5)}


def probe_outcome(folder, owner, place, to_none, stops, build=with_head, **options):
    program, end = (owner, place, to_none), stops[-1] + 4
    try:
        for stop in *stops, end:
            with Checkpointer(folder) as ckpt:
                first = ckpt.resume(state := build(), **options) or 0
                resumed = probe(state, *program, range(first, stop))
                if stop != end:
                    ckpt.save(stop, state, blocking=True)
    except StateMismatchError as error:
        return "refused" if "in no optimizer" in str(error) else str(error)
    return "exact" if resumed == probe(build(), *program, range(end)) else "wrong"


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("place", ["first", "after the save"])
@pytest.mark.parametrize("owner", ["model", "optim", "part"])
@pytest.mark.parametrize("stops", [(1,), (1, 2), (2,), (4, 5, 6)], ids=str)
def test_gradients_in_no_optimizer_are_kept_or_discarded(tmp_path, owner, place, to_none, stops):
    is_unknown = owner != "optim" and (place, stops[0]) == ("after the save", 1)
    expected = "refused" if is_unknown else "exact"
    assert probe_outcome(tmp_path, owner, place, to_none, stops) == expected


def test_the_remedy_for_gradients_in_no_optimizer_is_exact(tmp_path):
    assert (
        probe_outcome(tmp_path, "model", "after the save", True, [1], exclude="*.grad") == "exact"
    )


@pytest.mark.parametrize("owner", ["model", "optim"])
def test_gradients_in_no_optimizer_are_checked_if_the_first_job_had_no_resume(tmp_path, owner):
    program = owner, "after the save", True
    probe(state := with_head(), *program, range(4))
    ckptfast.save(state, tmp_path / "saved")
    ckptfast.restore(state := with_head(), tmp_path / "saved")
    if owner == "model":
        with pytest.raises(StateMismatchError, match=r"in no optimizer.*that one resume only"):
            probe(state, *program, range(4, 8))
    else:
        assert probe(state, *program, range(4, 8)) == probe(with_head(), *program, range(8))


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize(("stop", "expected"), [(1, "refused"), (2, "refused"), (8, "exact")])
def test_leftovers_may_be_discarded_after_some_steps_and_used_after_others(
    tmp_path, to_none, stop, expected
):
    def train(state, steps):
        """Nothing is detached, so the generator's step uses the last of the critic's passes."""
        generator, critic, of_generator, of_critic = state.values()
        for step in steps:
            for optim in [of_critic, of_generator] if step % 3 == 2 else [of_critic]:
                critic(generator(torch.full([2], step + 1.0))).square().sum().backward()
                optim.step()
                critic.zero_grad(to_none)
            if step != steps[-1]:
                generator.zero_grad(to_none)
        return generator.weight.tolist()

    with Checkpointer(tmp_path) as ckpt:
        ckpt.resume(state := players())
        train(state, range(stop))
        ckpt.save(stop, state, blocking=True)
        ckpt.resume(state := players())
    if expected == "refused":
        with pytest.raises(StateMismatchError, match="discards the gradients"):
            train(state, range(stop, 18))
    else:
        assert train(state, range(stop, 18)) == train(players(), range(18))


@pytest.mark.parametrize(("order", "jobs"), [(1, 3), (-1, 2)])
def test_a_later_resume_does_not_forget_leftovers_that_an_earlier_job_has_used(
    tmp_path, order, jobs
):
    def train(state, steps):
        generator, critic, of_generator, of_critic = state.values()
        for step in steps:
            for optim in (
                [of_critic] if (step + jobs) % 2 == 0 else [of_generator, of_critic][::order]
            ):
                critic(generator(torch.full([2], step + 1.0))).square().sum().backward()
                optim.step()
                critic.zero_grad()
            if step != steps[-1]:
                generator.zero_grad(set_to_none=False)

    for step in range(jobs):
        with Checkpointer(tmp_path) as ckpt:
            ckpt.resume(state := players())
            train(state, [step])
            ckpt.save(step, state, blocking=True)
    Checkpointer(tmp_path).resume(state := players())
    with pytest.raises(StateMismatchError, match="discards the gradients"):
        train(state, range(jobs, 12))
