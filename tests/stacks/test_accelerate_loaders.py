"""Every kind of prepared loader resumes on the batches and random numbers of an unbroken run."""

import itertools
import os
import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import GradientState
from torch.utils import data

import ckptfast
from ckptfast.integrations.accelerate import training_state
from tests.support.ranks import shared_ranks
from tests.support.trainers import accelerating

pytestmark = pytest.mark.filterwarnings(
    "error::ckptfast.CheckpointWarning", "ignore:.*(worker processes|set_vital)"
)

SIZE = 13


class Augmented(data.Dataset):
    reads = 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        Augmented.reads += 1
        return index + (torch.rand(()).item() + random.random() + np.random.rand()) / 3


class Stream(data.IterableDataset):
    def __iter__(self):
        return (index + random.random() for index in torch.randperm(SIZE).tolist())


class Shuffled(data.Sampler):
    def __len__(self):
        return SIZE

    def __iter__(self):
        yield from random.sample(range(SIZE), SIZE)


def hub_stream():
    rows = datasets.Dataset.from_dict({"x": range(SIZE)}).to_iterable_dataset()
    return data.DataLoader(rows, 2, collate_fn=lambda rows: torch.tensor([r["x"] for r in rows]))


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


STATEFUL = {"use_stateful_dataloader": True}
SEEDABLE = STATEFUL | {"use_seedable_sampler": True}


def shuffled(**options):
    return lambda: data.DataLoader(Augmented(), 2, shuffle=True, **options)


LOADERS = {
    "default": (shuffled(), {}),
    "generator": (lambda: data.DataLoader(Augmented(), 2, True, generator=seeded()), {}),
    "workers": (shuffled(num_workers=1), {}),
    "stateful": (shuffled(), STATEFUL),
    "seedable": (shuffled(), SEEDABLE),
    "stateful workers": (shuffled(num_workers=1), SEEDABLE),
    "worker seeds": (
        lambda: data.DataLoader(Augmented(), 2, num_workers=1, generator=seeded()),
        STATEFUL,
    ),
    "persistent workers": (
        lambda: data.DataLoader(range(SIZE), 2, True, num_workers=1, persistent_workers=True),
        {},
    ),
    "own sampler": (lambda: data.DataLoader(Augmented(), 2, sampler=Shuffled()), STATEFUL),
    "dispatched": (shuffled(), STATEFUL | {"dispatch_batches": True}),
    "stream": (lambda: data.DataLoader(Stream(), 2), {}),
    "stream with workers": (lambda: data.DataLoader(Stream(), 2, num_workers=1), STATEFUL),
    "split stream": (lambda: data.DataLoader(Stream(), 4), {"split_batches": True}),
    "sharded stream": (lambda: data.DataLoader(Stream(), 2), {"dispatch_batches": False}),
    "hub stream": (hub_stream, SEEDABLE),
}


def prepare(loader, seed, **config):
    for set_seed in torch.manual_seed, random.seed, np.random.seed:
        set_seed(seed)
    GradientState._reset_state()
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    return accelerator, accelerator.prepare(torch.nn.Linear(1, 1), loader())[1]


def train(kind, steps, seed=0, source=None, folder=None, adapter=True):
    """For each step, its batch and the random number that its dropout would get."""
    with accelerating():
        accelerator, loader = prepare(LOADERS[kind][0], seed, **LOADERS[kind][1])
        state = training_state(accelerator) if adapter else None
        group = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
        if source:
            ckptfast.restore(state, source, group=group)
        seen = []
        for batch in itertools.islice((batch for _ in range(9) for batch in loader), steps):
            seen.append((batch.tolist(), torch.rand(()).item()))
            if folder:
                ckptfast.save(state, folder / f"{len(seen)}.ckpt", group=group)
        return seen


def resume_at_many_steps(kind, folder, epoch):
    steps = 2 * epoch + 2
    unbroken = train(kind, steps, folder=folder)
    for stop in 1, epoch - 1, epoch, epoch + 2:
        again = folder / f"from-{stop}"
        assert train(kind, steps - stop, 1, folder / f"{stop}.ckpt", again) == unbroken[stop:], stop
    assert train(kind, steps - 2, 2, folder / "from-1" / "1.ckpt") == unbroken[2:]
    if "worker" not in kind or not LOADERS[kind][1]:  # Accelerate starts those before its sampler.
        assert train(kind, steps, adapter=False) == unbroken


@pytest.mark.parametrize("kind", LOADERS)
def test_one_process_resumes_exactly(tmp_path, kind):
    resume_at_many_steps(kind, tmp_path, 4 if kind == "split stream" else 7)


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if "worker" not in kind])
def test_two_ranks_resume_exactly(tmp_path, kind):
    shared_ranks(2).run(resume_at_many_steps, kind, tmp_path, 4)


def test_a_stateful_loader_does_not_read_the_used_batches_again(tmp_path, monkeypatch):
    train("seedable", 4, folder=tmp_path)
    monkeypatch.setattr(Augmented, "reads", 0)
    train("seedable", 1, source=tmp_path / "4.ckpt")
    assert Augmented.reads == 6  # The last used batch, the next, and the one fetched ahead.


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return (float(int.from_bytes(os.urandom(4))) for _ in range(SIZE))


def test_a_stream_that_cannot_be_repeated_is_refused_with_a_remedy(tmp_path):
    with accelerating():
        accelerator, loader = prepare(lambda: data.DataLoader(Unseeded(), 2), 0)
        state = training_state(accelerator)
        next(iter(loader))
        ckptfast.save(state, tmp_path / "a.ckpt")
        ckptfast.restore(state, tmp_path / "a.ckpt")
        with pytest.raises(ckptfast.StateMismatchError, match=r'exclude="loaders/\*/position"'):
            next(iter(loader))
        accelerator, loader = prepare(lambda: data.DataLoader(Unseeded(), 2), 0)
        ckptfast.restore(
            training_state(accelerator), tmp_path / "a.ckpt", exclude="loaders/*/position"
        )
        assert len(list(loader)) == 7


def test_a_program_that_skips_batches_itself_loses_none_of_the_next_epoch(tmp_path):
    train("default", 3, folder=tmp_path)
    with accelerating():
        accelerator, loader = prepare(shuffled(), 0)
        ckptfast.restore(training_state(accelerator), tmp_path / "3.ckpt")
        assert [len(list(each)) for each in (skip_first_batches(loader, 3), loader)] == [4, 7]


def test_the_position_that_an_earlier_release_saved_is_resumed(tmp_path):
    with accelerating():
        accelerator, loader = prepare(lambda: data.DataLoader(range(SIZE), 2), 0, **STATEFUL)
        next(iter(loader))
        position = ckptfast.PerRank(loader.state_dict())
        old = {"loaders": [{"order": {"epoch": 0}, "position": position}]}
        ckptfast.save(old, tmp_path / "a.ckpt")
        ckptfast.restore({"loaders": training_state(accelerator)["loaders"]}, tmp_path / "a.ckpt")
        assert next(iter(loader)).tolist() == [2, 3]


@pytest.mark.parametrize("kind", ["default", "seedable", "stateful workers", "hub stream"])
def test_a_prepared_loader_that_cannot_resume_by_itself_is_refused(tmp_path, kind):
    with accelerating():
        accelerator, loader = prepare(LOADERS[kind][0], 0, **LOADERS[kind][1])
        with pytest.raises(ckptfast.UnsupportedTypeError, match="training_state"):
            ckptfast.save({"loader": loader}, tmp_path / "a.ckpt")
        ckptfast.save({"loader": training_state(accelerator)["loaders"]}, tmp_path / "a.ckpt")


def test_the_loader_is_still_a_data_loader_that_can_be_pickled():
    with accelerating():
        accelerator, loader = prepare(lambda: data.DataLoader(range(SIZE), 2), 0)
        first, second = (training_state(accelerator)["loaders"][0] for _ in range(2))
        assert first is second
        assert isinstance(loader, data.DataLoader)
        assert len(list(pickle.loads(pickle.dumps(loader)))) == len(loader) == 7
