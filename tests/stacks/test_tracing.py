"""Traced operations put every value where the real ones do."""

import random

import pytest
import torch

from ckptfast.integrations.transformers.tracing import Traced
from ckptfast.pipeline.staging import cut

MOVES = [
    lambda x, d, n: x.transpose(d, -1).contiguous(),
    lambda x, d, n: x.permute(*range(1, x.dim()), 0),
    lambda x, d, n: torch.cat([x, x.narrow(d, 0, 1), x], d),
    lambda x, d, n: torch.stack([x, x.clone()], d),
    lambda x, d, n: x.chunk(2, d)[-1],
    lambda x, d, n: x.split([n - 1, 1], d)[1].squeeze(d).unsqueeze(0),
    lambda x, d, n: x[..., -2:],
    lambda x, d, n: torch.stack(x.unbind(d)[::-1]),
    lambda x, d, n: x.select(d, -1)[..., None],
]
OTHERS = [
    lambda x, d, n: x.reshape(-1, n),
    lambda x, d, n: x[..., ::2],
    lambda x, d, n: x * 2 + torch.ones(1),
    lambda x, d, n: x.double(),
]


def chain(seed, operations):
    choose = random.Random(seed)
    real = source = torch.arange(24.0).view(2, 3, 1, 4)
    traced = Traced.of("source", source.shape, source.dtype)
    for operation in choose.choices(operations, k=5):
        dim = choose.randrange(-real.dim(), real.dim())
        real, traced = (operation(x, dim, real.shape[dim]) for x in (real, traced))
    return source, real, traced


@pytest.mark.parametrize("operations", [MOVES, MOVES + OTHERS], ids=["moves", "any"])
def test_the_result_is_the_real_one(operations):
    for seed in range(100):
        source, real, traced = chain(seed, operations)
        assert torch.equal(traced.compute({"source": source}.get), real), seed


def test_moves_lead_straight_to_the_source_from_any_part_of_it():
    for seed in range(100):
        source, real, traced = chain(seed, MOVES)
        result = torch.full(real.shape, -1.0)
        for mapping in traced.mappings:
            assert mapping.source == "source"
            for half in ((0, 0, 0, 0), (2, 1, 1, 4)), ((0, 1, 0, 0), (2, 2, 1, 4)):
                if part := mapping.clip_to_source(half):
                    part.as_source(cut(result, part.at)).copy_(cut(source, part.source_box))
        assert torch.equal(result, real), seed
