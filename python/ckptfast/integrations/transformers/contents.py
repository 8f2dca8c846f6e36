"""What Transformers or PEFT would write for a model: its tensors as files name them, and config."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.core_model_loading import build_glob_alternation, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ckptfast.errors import UnsupportedTypeError
from ckptfast.integrations.transformers.models import has_adapters, is_peft, plain_name
from ckptfast.tools.weights.casting import FLOATS, dtype_name
from ckptfast.tools.weights.folder import Papers
from ckptfast.tree.dtensors import is_dtensor

Tensors = Mapping[str, torch.Tensor]


class Contents(NamedTuple):
    subfolder: str
    tensors: Tensors
    papers: Papers


def contents_of(model: Any, state: Tensors, dtype: str | None) -> Iterator[Contents]:
    """One for a whole model, or one for each adapter."""
    if is_peft(model):
        for name in model.peft_config:
            yield _adapter(model, state, name)
    elif has_adapters(model):
        for name, config in model.peft_config.items():
            tensors = model.get_adapter_state_dict(name, state_dict=dict(state))
            tensors = {f"base_model.model.{key}": value for key, value in tensors.items()}
            # Of several, each has a subfolder, so that none is stale after another became active.
            folders = [name] * (len(model.peft_config) > 1)
            for folder in folders + [""] * (name == model.active_adapters()[0]):
                yield Contents(folder, tensors, Papers(_written(config.save_pretrained)))
    else:
        yield _whole(model, state, dtype)


def dtypes_of(model: Any, state: Tensors, dtype: str | None) -> dict[str, torch.dtype]:
    """The dtype in which each tensor is written. Some models need a few to stay in float32."""
    dtypes = {key: tensor.dtype for key, tensor in state.items()}
    if dtype is None:
        return dtypes
    plan = {} if is_peft(model) else model._get_dtype_plan(getattr(torch, dtype))
    kept = build_glob_alternation(list(plan))[0] if plan else None
    for key, old in dtypes.items():
        if dtype_name(old) in FLOATS:
            dtypes[key] = torch.float32 if kept and kept.search(key) else getattr(torch, dtype)
    return dtypes


def _whole(model: Any, state: Tensors, dtype: str | None) -> Contents:
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedTypeError(
            "ckptfast's save_pretrained cannot write a quantized model, only its adapter. Use the "
            "model's own save_pretrained, or ckptfast.save."
        )
    live = {plain_name(k): v for k, v in model.named_parameters(remove_duplicate=False)}
    dropped = set(model._keys_to_ignore_on_save or ())
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if source in state and source not in dropped and live.get(target, 0) is live.get(source):
            dropped.add(target)
    tensors = revert_weight_conversion(model, {k: v for k, v in state.items() if k not in dropped})

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype or dtype_name(model.dtype)
    for key in config.sub_configs if dtype else ():
        if isinstance(part := getattr(config, key, None), PreTrainedConfig):
            part.dtype = dtype

    def write(folder: str) -> None:
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    return Contents("", tensors, Papers(_written(write), model.num_parameters()))


def _adapter(model: Any, state: Tensors, name: str) -> Contents:
    from peft import get_peft_model_state_dict

    state = dict(state)
    if model.peft_config[name].peft_type == "ADALORA":
        # PEFT drops the pruned ranks with a mask, which it can apply only to real tensors.
        for key, value in model.state_dict().items():
            if ".lora_" in key:
                whole = value.full_tensor() if is_dtensor(value) else value
                state[plain_name(key)] = whole.to(state[plain_name(key)].dtype)
    tensors = get_peft_model_state_dict(model, state_dict=state, adapter_name=name)
    config, base = copy.copy(model.peft_config[name]), model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    )
    auto = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    files = _written(
        lambda folder: config.save_pretrained(
            folder, auto_mapping_dict=None if config.task_type else auto
        )
    )
    return Contents("" if name == "default" else name, tensors, Papers(files))


def _written(write: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
