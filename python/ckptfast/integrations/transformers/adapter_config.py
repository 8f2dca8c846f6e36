"""Compares the config of a PEFT adapter in a folder with that of the model that is to take it."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

from ckptfast.errors import StateMismatchError, UnsupportedFormatError
from ckptfast.storage.base import Location
from ckptfast.tools.weights.folder import ADAPTER_CONFIG_NAME, read_small

# These settings describe the adapter, steer its training, or only decide which tensors it has.
# Tensors are compared on their own. Any other setting may change what the same tensors compute.
_HARMLESS = re.compile(
    r"auto_mapping|base_model_name_or_path|inference_mode|peft_version|revision|task_type"
    r"|.*dropout.*|.*init.*|(eva|corda|loftq|lora_ga|megatron|runtime)_.*|progressbar|save_.*"
    r"|asa_.*|beta\d|deltaT|final_warmup|mask_interval|tfinal|total_step|.*_(loss|reg)_weight"
    r"|target_.*|.*_modules|modules_to_save|layers_.*|rank_pattern|fan_in_fan_out"
)
_CHANGES_THE_BASE = ("corda", "loftq", "lora_ga", "olora", "pissa")


def check_config(live: Any, folder: Location) -> None:
    """Raise if the adapter in ``folder`` was trained with settings that ``live`` does not have."""
    place = folder / ADAPTER_CONFIG_NAME
    if (text := read_small(place)) is None:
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
