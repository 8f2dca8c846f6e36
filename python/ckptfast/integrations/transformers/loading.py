"""``load_pretrained``: loads a Hugging Face folder into a plain, sharded or meta model."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig

from ckptfast.errors import StateMismatchError, UnsupportedFormatError, UnsupportedTypeError, warn
from ckptfast.integrations.transformers import compat
from ckptfast.integrations.transformers.matching import (
    Matched,
    MatchedCheckpoint,
    match_adapter,
    match_model,
    resolve_ties,
)
from ckptfast.integrations.transformers.models import (
    has_adapters,
    is_peft,
    plain_name,
    refuse_flattened,
    shallow_copy,
    unwrap,
)
from ckptfast.integrations.transformers.stages import check_complete, whole_model
from ckptfast.integrations.transformers.tracing import Traced
from ckptfast.pipeline.staging import copy_bits, cut
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.fill import CPU
from ckptfast.reading.opening import with_checkpoint
from ckptfast.records import RestoreReport, describe_keys
from ckptfast.restoring.restore import restore_leniently
from ckptfast.restoring.tensors import adopt, allocate_like, may_cast
from ckptfast.runtime.private_names import require
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.storage.base import Location
from ckptfast.tools.weights.folder import ADAPTER_CONFIG_NAME, read_config
from ckptfast.tree.dtensors import local_boxes
from ckptfast.tree.frameworks.fsdp2 import meta_devices
from ckptfast.tree.stages import Stages, stages_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# These settings describe the adapter, steer its training, or only decide which tensors it has.
# Tensors are compared on their own. Any other setting may change what the same tensors compute.
_HARMLESS = re.compile(
    r"auto_mapping|base_model_name_or_path|inference_mode|peft_version|revision|task_type"
    r"|.*dropout.*|.*init.*|(eva|corda|loftq|lora_ga|megatron|runtime)_.*|progressbar|save_.*"
    r"|asa_.*|beta\d|deltaT|final_warmup|mask_interval|tfinal|total_step|.*_(loss|reg)_weight"
    r"|target_.*|.*_modules|modules_to_save|layers_.*|rank_pattern|fan_in_fan_out"
)
_CHANGES_THE_BASE = ("corda", "loftq", "lora_ga", "olora", "pissa")

_WRAP = "Wrap the base model with peft.PeftModel.from_pretrained(model, that_folder)"


def load_pretrained(
    model: torch.nn.Module | Stages,
    folder: str | os.PathLike[str],
    group: ProcessGroup | None = None,
) -> RestoreReport:
    """Give a model the weights that ``from_pretrained(folder)`` would have, in place.

    >>> print(load_pretrained(model, snapshot_download(name), group=dist.group.WORLD))

    The model may be sharded, cut into ``Stages``, or on the meta device. Each rank reads only what
    it holds. A model with adapters takes its active one, from the subfolder of that name if there
    is one.

    Args:
        group: Load on all ranks of this process group together.
    """
    with Operation(group).meet("load_pretrained") as comm:
        require(compat.PRETRAINED, "load_pretrained", "from_pretrained")
        stages = Stages(list(map(unwrap, stages_of(model))))
        for stage in stages_of(model):
            refuse_flattened(stage, "load_pretrained")
        inner = whole_model(stages[0]) if isinstance(model, Stages) else stages[0]
        if isinstance(model, Stages) and comm.size == _world_size():
            keys = [key for stage in stages for key in _live_state(stage)]
            comm.exchange(keys, lambda held: check_complete(inner, itertools.chain(*held)))
        if has_adapters(inner):
            return _load_adapter(inner, stages, folder, comm)
        if getattr(inner, "hf_quantizer", None) is not None:
            raise UnsupportedTypeError(
                "load_pretrained cannot fill a quantized model. Use from_pretrained."
            )
        generation = _generation_config(locate(folder)) if inner.can_generate() else None
        report = with_checkpoint(
            folder, lambda checkpoint: _load_model(inner, stages, checkpoint, comm)
        )
        for stage in stages if generation else ():
            stage.generation_config = generation
        return report


def _generation_config(folder: Location) -> GenerationConfig | None:
    """Return a folder's settings for ``generate``, such as its stop tokens, if it has any."""
    file = folder / "generation_config.json"
    if (data := read_config(file)) is None:
        return None
    try:
        return GenerationConfig.from_dict(json.loads(data))
    except (TypeError, ValueError) as error:
        raise UnsupportedFormatError(f"Cannot read {file}: {error}. Mend or delete it.") from None


def _world_size() -> int:
    """Return the number of ranks in the job, all of which may hold stages."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def _live_state(model: Any) -> dict[str, Any]:
    """Return the model's own parameters and buffers, by their keys without wrapper prefixes."""
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


def _load_model(
    model: Any, stages: Stages, checkpoint: Checkpoint, comm: Communicator
) -> RestoreReport:
    """Load a model's weights, fixing its ties and initializing what the folder lacks.

    They go into ``stages``, which are parts of the model, or just the model itself.
    """
    own = list(map(_live_state, stages))
    state = own[0] if stages[0] is model else _live_state(model)
    with comm.metered(None, "Comparing", 0, TIMEOUT) as meter:
        matched = match_model(shallow_copy(model), state, checkpoint)
        changes = resolve_ties(model, state, matched, checkpoint, meter)
        _check_matched(matched, state, checkpoint)
        missing = [k for k in dict.fromkeys(itertools.chain(*own)) if k not in matched.tensors]
        # Every rank has passed its checks by now, and all give a new head the same values.
        is_new = missing or not matched.tensors.keys() >= state.keys()
        seed = comm.broadcast(int(torch.randint(1 << 62, (), device="cpu")) if is_new else 0)
        for change in changes:
            change()
        for stage, live in zip(stages, own, strict=True):
            _initialize_missing(stage, live, list(filter(live.__contains__, missing)), seed)
    report = restore_leniently(stages, MatchedCheckpoint(checkpoint, matched.tensors), comm)
    for stage in stages:
        compat.set_conversions(stage, matched.conversions)
    absent, unexpected = compat.keys_to_report(model, set(missing), matched.unexpected)
    ignored = {*missing, *matched.unexpected} - absent - unexpected
    skipped = dict.fromkeys(sorted(ignored), f"{type(model).__name__} does not load it")
    return _finish_report(report, sorted(absent), sorted(unexpected), skipped)


def under_live_names(
    model: torch.nn.Module, checkpoint: Checkpoint, folder: Location
) -> tuple[Checkpoint, bool]:
    """Return a view of the weights under the model's own keys, and whether they are an adapter.

    It changes nothing in the model, and leaves it to a restore to report keys that do not match.
    """
    try:
        inner = unwrap(model)
    except TypeError:  # Trainer saves any other module under the keys of its state_dict().
        return checkpoint, False
    require(compat.PRETRAINED, "Follower", "from_pretrained")
    if is_peft(inner):
        _check_adapter_config(inner.active_peft_config, folder)
        return _matched_adapter(inner, [inner], inner.active_adapter, checkpoint), True
    if (folder / ADAPTER_CONFIG_NAME).kind() is not None:
        raise StateMismatchError(
            f"{folder} holds a PEFT adapter, and the model is not a PeftModel. {_WRAP}, and "
            "follow with the result."
        )
    state = _live_state(inner)
    matched = match_model(shallow_copy(inner), state, checkpoint)
    if matched.mismatched:
        _check_matched(matched, state, checkpoint)
    stored = {id(state[key]): tensor for key, tensor in matched.tensors.items()}
    tied = {key: stored[id(live)] for key, live in state.items() if id(live) in stored}
    spare = {key: Traced((0,), torch.float32, []) for key in sorted(matched.unexpected)}
    return MatchedCheckpoint(checkpoint, tied | matched.tensors | spare), False


def _load_adapter(
    model: Any, stages: Stages, folder: str | os.PathLike[str], comm: Communicator
) -> RestoreReport:
    """Load the model's one active PEFT adapter, after checking the folder's adapter config."""
    name, *others = model.active_adapters if is_peft(model) else model.active_adapters()
    if others:
        raise UnsupportedTypeError(
            "load_pretrained fills one adapter, and this model has several active ones. Call "
            "set_adapter and load_pretrained for each in turn."
        )
    place = locate(folder)
    if place.kind() == "file":
        place = place.parent
    elif (place / name / ADAPTER_CONFIG_NAME).kind() == "file":  # As save_pretrained writes it.
        place, folder = place / name, os.path.join(folder, name)
    _check_adapter_config(model.peft_config[name], place)
    report = with_checkpoint(
        folder,
        lambda stored: restore_leniently(
            stages, _matched_adapter(model, stages, name, stored), comm
        ),
    )
    return _finish_report(report, [], [], {})


def _matched_adapter(
    model: Any, stages: Sequence[Any], name: str, checkpoint: Checkpoint
) -> MatchedCheckpoint:
    """Return a view of an adapter's file under the model's keys. Raise if it does not fit."""
    if any(
        getattr(module, "merged_adapters", None) for each in stages for module in each.modules()
    ):
        raise StateMismatchError(
            "The model's adapter is merged into its base weights, so new values would have no "
            "effect. Call model.unmerge_adapter() first."
        )
    state = _live_state(model)
    matched = match_adapter(model, name, state, checkpoint)
    if not matched.tensors:
        raise StateMismatchError(
            f"{checkpoint.name} holds nothing of this model's adapter. If it is the base model, "
            "load it before get_peft_model() or add_adapter()."
        )
    matched.mismatched |= dict.fromkeys(sorted(matched.unexpected), "the model has no place for it")
    _check_matched(matched, state, checkpoint)
    return MatchedCheckpoint(checkpoint, matched.tensors)


def _check_matched(matched: Matched, state: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Raise, before the model has changed, if a matched tensor has the wrong shape or dtype."""
    for key, tensor in matched.tensors.items():
        live = state[key]
        if tensor.shape != live.shape:
            why = f"shape {tuple(tensor.shape)} in the folder, {tuple(live.shape)} in the model"
            matched.mismatched[key] = why
        elif tensor.dtype == live.dtype or may_cast(tensor.dtype, live.dtype):
            continue
        elif isinstance(live, torch.nn.Parameter):
            why = f"{tensor.dtype} in the folder, which may be quantized, {live.dtype} in the model"
            matched.mismatched[key] = why
        else:  # Masks and indices have changed their dtypes between versions of Transformers.
            matched.tensors[key] = Traced(tensor.shape, live.dtype, tensor.mappings)
    if matched.mismatched or not matched.tensors:
        report = RestoreReport(
            path=checkpoint.name,
            mismatched=matched.mismatched,
            unexpected=tuple(sorted(matched.unexpected)),
        )
        remedy = "Build the model from the config in that folder."
        if not matched.tensors and any(k.startswith("base_model.") for k in matched.unexpected):
            remedy = f"That is a PEFT adapter. {_WRAP}."
        error = StateMismatchError(f"{report}\n{remedy}")
        error.report = report
        raise error


def _finish_report(
    report: RestoreReport, missing: list[str], unexpected: list[str], skipped: dict[str, str]
) -> RestoreReport:
    """Warn of missing and unexpected keys, and return the report with those and ``skipped``."""
    if missing:
        keys = describe_keys([(key,) for key in missing])
        warn(f"{report.path} lacks {keys}. They were initialised afresh, and need training.")
    if unexpected:
        keys = describe_keys([(key,) for key in unexpected])
        warn(f"The model has no place for {keys} of {report.path}.")
    return dataclasses.replace(
        report, missing=tuple(missing), unexpected=tuple(unexpected), skipped=skipped, unsaved={}
    )


def _initialize_missing(
    model: Any, state: Mapping[str, Any], missing: Collection[str], seed: int
) -> None:
    """Initialize the ``missing`` keys, and the unsaved buffers such as rotary tables, in place.

    Transformers computes the values in a copy of the model, which has memory for nothing else.
    """
    buffers = {plain_name(key): value for key, value in model.named_buffers(remove_duplicate=False)}
    wanted = {key: value for key, value in buffers.items() if key not in state}
    wanted |= {key: state[key] for key in missing if torch.is_tensor(state[key])}
    if not wanted:
        return
    # Whatever the class leaves alone differs between two runs that start from other values.
    first, second = _initial_values(model, wanted, seed)
    devices = meta_devices(model)
    for key, value in first.items():
        live = wanted[key]
        if not torch.equal(value, second[key]) and not (live.is_meta and key in state):
            continue
        if live.is_meta:
            adopt(live, allocate_like(live, tuple(live.shape), None, devices.get(id(live), CPU)))
        for view, offsets in local_boxes(live):
            copy_bits(view, cut(value, (offsets, tuple(view.shape))))


def _initial_values(
    model: Any, wanted: Mapping[str, torch.Tensor], seed: int
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the ``wanted`` tensors after ``initialize_weights()``: from zeros, and from ones."""
    needed = set(map(id, wanted.values()))

    def placeholder(live: torch.Tensor, start: int) -> torch.Tensor:
        """Return a tensor like ``live``, with memory only if it is to be initialized."""
        device = "cpu" if id(live) in needed else "meta"
        value: Any = torch.full(live.shape, start, dtype=live.dtype, device=device)
        if isinstance(live, torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        compat.set_initialized(value, id(live) not in needed)
        return value  # type: ignore[no-any-return]

    clone = shallow_copy(model)
    places: list[tuple[dict[str, Any], str, torch.Tensor]] = []
    holders: dict[int, Any] = {}  # The modules that have a wanted tensor in or below them.
    for module in reversed(list(clone.modules())):
        compat.set_initialized(module, True)
        for owner in module._buffers, module._parameters:
            for name, live in reversed(list(owner.items())):
                if id(live) in needed:
                    places.append((owner, name, live))
                    holders[id(module)] = module
                elif live is not None:
                    owner[name] = placeholder(live, 0)
        if not holders.keys().isdisjoint(map(id, module._modules.values())):
            holders[id(module)] = module
    for start in 0, 1:
        for module in holders.values():
            compat.set_initialized(module, False)
        for owner, name, live in places:
            owner[name] = placeholder(live, start)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            clone.initialize_weights()
        # Of a tied tensor, this keeps the model's first place.
        found = {id(live): owner[name].detach() for owner, name, live in places}
        yield {key: found[id(live)] for key, live in wanted.items() if id(live) in found}


def _check_adapter_config(live: Any, folder: Location) -> None:
    """Raise if the adapter in ``folder`` was trained with settings that ``live`` does not have."""
    place = folder / ADAPTER_CONFIG_NAME
    if (text := read_config(place)) is None:
        return
    try:
        saved = dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UnsupportedFormatError(f"{place} is not a config ({error}). Copy it again.") from None
    current = json.loads(json.dumps(live.to_dict(), default=sorted))
    differences = []
    for field in dataclasses.fields(live):
        default = None if field.default is dataclasses.MISSING else field.default
        old, new = saved.get(field.name, default), current.get(field.name, default)
        if field.name == "init_lora_weights":
            matters = any(str(value).lower().startswith(_CHANGES_THE_BASE) for value in (old, new))
        else:
            matters = not _HARMLESS.fullmatch(field.name)
        if matters and (old or None) != (new or None):
            differences.append(f"{field.name} is {old!r} there, and {new!r} in the model")
    if differences:
        raise StateMismatchError(
            f"The adapter would compute something else than {place} describes: "
            f"{'; '.join(differences)}. Make the adapter from the config that "
            "PeftConfig.from_pretrained() reads from that folder."
        )
