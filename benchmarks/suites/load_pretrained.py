"""A warm `load_pretrained` into a live model, beside safetensors on the same files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import files, workloads
from benchmarks.measure import Figures, interleave, timed
from benchmarks.settings import Outcome, Settings
from benchmarks.tensors import copy_into, wait_for_device
from tests.support.identical import check_identical

_TENSORS = 290  # As in a Llama of 32 layers.


def run(settings: Settings, workload: str) -> Outcome:
    from safetensors.torch import load_file

    from benchmarks.calls.states import Spec
    from benchmarks.calls.transformers import llama
    from ckptfast.integrations.transformers import load_pretrained

    count = min(_TENSORS, settings.small_count)
    model = llama(Spec(settings.size * 1e9, count, torch.bfloat16, "contiguous", None))
    model.save_pretrained(folder := settings.folder / "model")
    files.make_durable(folder)
    live = model.to(settings.device).state_dict()
    expected = {key: tensor.clone() for key, tensor in live.items()}

    def with_safetensors(device: str) -> None:
        for file in sorted(folder.glob("*.safetensors")):
            loaded = load_file(file, device)
            copy_into({key: live[key] for key in loaded}, loaded)

    def measure(load: Callable[[], object]) -> Figures:
        for tensor in live.values():
            tensor.fill_(1)
        files.fill_cache(folder)
        wait_for_device(settings.device)
        seconds = timed(load) + timed(partial(wait_for_device, settings.device))
        check_identical(live, expected)
        return {"warm_live_s": seconds}

    loads: dict[str, Callable[[], object]] = {"ckptfast": partial(load_pretrained, model, folder)}
    for device in dict.fromkeys(["cpu", settings.device]):
        loads[f"safetensors, by way of {device}"] = partial(with_safetensors, device)
    contestants = {name: partial(measure, load) for name, load in loads.items()}
    interleave(contestants, 1)  # Imports, and the pinning of buffers.
    rows = interleave(contestants, settings.repeats)
    return Outcome(rows, workloads.nbytes(live), description="a Llama of random weights, in bf16")
