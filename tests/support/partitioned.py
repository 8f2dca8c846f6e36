"""A model and checks that the tests of ZeRO and FSDP1 share. Each function runs on every rank."""

import torch
import torch.distributed as dist
from torch import nn

import ckptfast
from ckptfast.saving.collective import ShardWriter
from tests.support.increments import reused_and_deltas
from tests.support.ranks import die
from tests.support.values import assert_same

MANY_WORDS = 1001
"""Enough for each rank's part of the embedding to be worth a delta."""


class Awkward(nn.Module):
    """Sizes that no number of ranks divides, a tie, a frozen layer, a buffer and extra state."""

    def __init__(self, seed, frozen=True, words=11):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(words, 7)
        self.conv = nn.Conv1d(7, 5, 3, padding=1)
        self.frozen = nn.Linear(5, 7).requires_grad_(not frozen)
        self.gain = nn.Parameter(torch.rand(1) + 1)
        self.head = nn.Linear(7, words, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(7))
        self.note = seed

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2).tanh()
        logits = self.head((self.frozen(hidden) + self.shift.to(hidden.dtype)) * self.gain)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def batch(step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randint(11, (2, 6), generator=generator)


def two_groups(model):
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [
        {"params": [p for name, p in named if "bias" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in named if "bias" in name], "lr": 0.03},
    ]


def save(state, path, **options):
    return ckptfast.save(state, path, group=dist.group.WORLD, **options)


def restore(state, path, **options):
    return ckptfast.restore(state, path, group=dist.group.WORLD, **options)


def die_while_saving(checkpointer, step, state):
    """The last rank is killed once it has written its tensors, and before the commit."""
    write = ShardWriter.write

    def write_and_die(*args):
        write(*args)
        die()

    if dist.get_rank() == dist.get_world_size() - 1:
        ShardWriter.write = write_and_die
    checkpointer.save(step, state, blocking=True)


def assert_increments_are_exact(folder, build, train):
    """Steps of deltas equal plain saves, and a run resumes from them and goes on with deltas."""
    state = build(0)
    for steps in range(3), range(3, 6):
        overlap = steps.start > 0
        with ckptfast.Checkpointer(folder / "run", incremental="delta", overlap=overlap) as ckpt:
            if overlap:
                unbroken, state = train(state, 1), build(1)
                assert ckpt.resume(state) == 2
                assert train(state, 1) == unbroken
            for step in steps:
                train(state, 1)
                save(state, folder / f"{step}.ckpt")
                ckpt.save(step, state)
    for step in range(6):
        assert_same_files(folder / "run" / f"step-{step:08}.ckpt", folder / f"{step}.ckpt")
    reused, deltas = zip(*(reused_and_deltas(folder / "run", n) for n in range(1, 6)), strict=True)
    assert all(reused)
    assert all(map(max, deltas, deltas[1:]))  # A chain of fp32 may end after one delta.


def assert_same_files(one, other):
    """Whatever order the ranks gave their keys."""
    assert_same(*(in_order(ckptfast.load(path)) for path in (one, other)))


def in_order(value):
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value, key=str)}
    return value
