"""Refuses data loaders whose ``state_dict()`` is not enough to resume them exactly."""

from __future__ import annotations

from typing import Any

from torch.utils.data import (
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ckptfast.tree.modules import loaded_class
from ckptfast.tree.refusal import Refusal


def is_loader(value: Any) -> bool:
    """Return whether a value is torchdata's ``StatefulDataLoader``, or Accelerate's wrapper.

    Raise for a wrapper whose ``state_dict()`` is not enough to resume it.
    """
    stateful = loaded_class("torchdata.stateful_dataloader", "StatefulDataLoader")
    if not isinstance(value, loaded_class("accelerate.data_loader", "DataLoaderAdapter")):
        return isinstance(value, stateful)
    # Its state_dict() has neither the epoch nor the order, and is only right in the plainest case.
    in_order = type(value.get_sampler()) is SequentialSampler and not value.num_workers
    dispatches = isinstance(value, loaded_class("accelerate.data_loader", "DataLoaderDispatcher"))
    if dispatches or not (value.use_stateful_dataloader and in_order):
        raise Refusal(
            "the state_dict() of this loader of Accelerate is not enough to resume it. In its "
            'place, save training_state(accelerator)["loaders"], with the training_state of '
            "ckptfast.integrations.accelerate."
        )
    return True


def check_exact(value: Any, *, with_rng: bool) -> None:
    """Raise if a resumed loader would not give the same batches and random numbers.

    ``with_rng`` says that the save also has an ``RNGState``.
    """
    loader = getattr(value, "base_dataloader", value)
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        cause = f"torch's {type(sampler).__name__} does not save its order"
    elif loader.generator is None and with_rng:
        cause = "when it starts it draws a seed from torch's global generator, which shifts dropout"
    elif (
        loader.generator is not None
        and getattr(sampler, "generator", None) is loader.generator
        and not loader.num_workers
    ):
        cause = "it shares a generator with its sampler, so later epochs come in another order"
    else:
        return
    raise Refusal(
        f"this loader would not resume exactly: {cause}. Make it with "
        "generator=torch.Generator(), and in place of shuffle=True pass "
        "sampler=RandomSampler(data, generator=torch.Generator().manual_seed(0)), with the "
        "RandomSampler of torchdata.stateful_dataloader.sampler."
    )
