"""Gives a Transformers model's ``state_dict()`` the names that ``save_pretrained`` would write.

For some models, such as Mixtral, vLLM knows only those. Nothing here imports vLLM.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from ckptfast.integrations.vllm.coverage import Weights


def as_pretrained(config: Any, names: Iterable[str], weights: Weights) -> Weights:
    """Return the weights, converted one at a time if ``names`` are all those of the live model.

    vLLM itself takes fused experts, so a model whose save renames nothing needs no copies.
    """
    architecture = (config.architectures or [""])[0]
    tables = map(get_checkpoint_conversion_mapping, (architecture, config.model_type))
    table = [row for rows in tables for row in rows or ()]
    is_renamed = any(isinstance(row, WeightRenaming) for row in table)
    joins_tensors = any(len(row.target_patterns) > 1 for row in table)
    cls = getattr(transformers, architecture, None)
    if not is_renamed or joins_tensors or type(config) is not getattr(cls, "config_class", None):
        return weights
    with torch.device("meta"):
        model = cls(copy.deepcopy(config))  # type: ignore[misc]
    if not model.state_dict().keys() >= set(names):
        return weights

    def converted() -> Weights:
        for name, tensor in weights:
            yield from revert_weight_conversion(model, {name: tensor}).items()
            del tensor

    return converted()
