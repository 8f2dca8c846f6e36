"""Loads weights through a vLLM model's own ``load_weights``, and finds those that do not fit.

vLLM's own check goes by names and exempts linear layers. It would not notice a checkpoint without
``k_proj``, whose part of the fused ``qkv_proj`` keeps whatever was in that memory. So this counts
the elements that are written to each parameter. Its loaders also cut a tensor that is too large,
and pass over a bias that the model lacks, so this counts those that are read too. Nothing here
imports vLLM.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ckptfast.errors import StateMismatchError
from ckptfast.records import describe_keys

Weights = Iterable[tuple[str, torch.Tensor]]

_WRITES = torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_
# A quantized layer may compute its other parameters, such as scales, or have defaults for them.
_ALWAYS_STORED = "weight", "qweight", "weight_packed", "bias"


class _WriteCounter(TorchDispatchMode):
    """Counts the elements that are written to some storages. A dry run skips those writes.

    ``layers`` gives the layer whose parameter each storage is.
    """

    def __init__(self, layers: Mapping[torch.UntypedStorage, Any], is_dry_run: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written = dict.fromkeys(layers, 0)
        self.last: str | None = None
        self._layers, self._is_dry_run = layers, is_dry_run
        self._names = WeakKeyDictionary[torch.UntypedStorage, str]()
        self._sizes: dict[str, int] = {}
        self._read: dict[str, float] = {}

    def watch(self, weights: Weights) -> Weights:
        """Yield the weights, and count what all workers read of them. Nothing keeps them alive."""
        for name, tensor in weights:
            self.last = name
            if not name.endswith(".bias") or tensor.any():
                self._names[tensor.untyped_storage()], self._sizes[name] = name, tensor.numel()
            yield name, tensor
            del tensor

    def left_over(self) -> list[str]:
        """Return the tensors that were read in part, and the unread biases of loaded layers."""
        return [
            name
            for name, size in self._sizes.items()
            if self._read.get(name, 0) < size
            and (name in self._read or name.removesuffix("bias") + "weight" in self._read)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in () if func.is_view else tree_leaves(args):
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            if is_dense and (name := self._names.get(value.untyped_storage())):
                shards = math.inf  # What any other operation uses of it is unknown.
                if func.overloadpacket is torch.ops.aten.copy_:
                    shards = _shard_count(self._layers.get(args[0].untyped_storage()), args[0])
                self._read[name] = self._read.get(name, 0) + max(value.numel(), 1) * shards
        if func.overloadpacket in _WRITES and args[0].untyped_storage() in self.written:
            self.written[args[0].untyped_storage()] += args[0].numel()
            if self._is_dry_run:
                if func.overloadpacket is torch.ops.aten.copy_:
                    args[1].expand_as(args[0])  # This raises where the copy would.
                return args[0]
        return func(*args, **(kwargs or {}))


def load_completely(
    model: Any,
    weights: Weights,
    source: str,
    *,
    is_quantized: bool,
    tied: Collection[str] = (),
    is_dry_run: bool = False,
) -> None:
    """Call ``model.load_weights``, and raise unless that has filled every parameter.

    ``tied`` names parameters that get their values through others.
    """
    parameters = {name: (p, p.untyped_storage()) for name, p in model.named_parameters()}
    sizes: dict[str, int] = {}
    needed = Counter[torch.UntypedStorage]()
    for name, (parameter, storage) in parameters.items():
        if name not in tied and _must_be_stored(model, name, is_quantized):
            sizes[name] = getattr(
                parameter, "weight_loader_numel", parameter.numel()
            )  # No padding.
            needed[storage] += sizes[name]
    layers = {s: model.get_submodule(n.rpartition(".")[0]) for n, (_, s) in parameters.items()}
    with _WriteCounter(layers, is_dry_run) as counter:
        try:
            loaded = model.load_weights(counter.watch(weights)) or ()
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if counter.last is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise StateMismatchError(
                f"vLLM cannot load {counter.last!r} of {source}. Check that the model's config is "
                "that of the checkpoint. If a name is unknown, serve what save_pretrained writes. "
                "The option 'strip_prefix' shortens names, and a LoRA model needs "
                f"merge_and_unload() before its save. vLLM says: {error!r}"
            ) from error

    def is_missing(name: str) -> bool:
        storage = parameters[name][1]
        written, size = counter.written[storage], parameters[name][0].element_size()
        if not written and name in loaded:  # The model has assigned it in some other way.
            return False
        return bool(written < min(needed[storage], storage.nbytes() // size))

    if missing := [name for name in sizes if is_missing(name)]:
        keys = describe_keys([(name,) for name in missing])
        raise StateMismatchError(
            f"{source} lacks all or part of the weights for {keys}. Check that "
            "the model's config is that of the checkpoint, and that the save left nothing out."
        )
    if unused := [n for n in counter.left_over() if not (n.endswith("bias") and n in loaded)]:
        keys = describe_keys([(name,) for name in unused])
        raise StateMismatchError(
            f"The model has no place for all or part of {keys} in {source}. "
            "Check that the model's config is that of the checkpoint."
        )


def _shard_count(layer: Any, part: torch.Tensor) -> float:
    """Return how many different shards the workers hold of a part of a linear layer.

    Other layers may be split in any way. A vocabulary is padded before it is split, so its shards
    are unequal, and vLLM checks its size. Workers that outnumber the KV heads hold replicas of
    them, after the query heads at the start of the fused parameter.
    """
    if not hasattr(layer, "input_size") or hasattr(layer, "org_vocab_size"):
        return math.inf
    replicas = getattr(layer, "num_kv_head_replicas", 1) if part.storage_offset() else 1
    return getattr(layer, "tp_size", math.inf) / replicas


def check_tied_head(model: Any, config: Any, weights: Weights, source: str) -> Weights:
    """Return the weights, which raise at their end if the model ties a head that they do not.

    vLLM would pass over that head. A state dict also names a tied one, which is left out for a
    model that does not know the name. Call this outside a layerwise reload, which undoes ties.
    """
    head = "lm_head.weight"
    has_own = any(name.endswith(head) for name, _ in model.named_parameters())
    if has_own or not getattr(config, "tie_word_embeddings", False):
        return weights
    is_known = any(
        name.endswith(head) for name, _ in model.named_parameters(remove_duplicate=False)
    )

    def checked() -> Weights:
        heads, embeddings = set[bytes](), set[bytes]()
        for name, tensor in weights:
            if tensor.ndim == 2 and len(tensor) == config.vocab_size:
                digest = xxhash.xxh3_128_digest(tensor.contiguous().view(torch.uint8).numpy().data)
                (heads if name.endswith(head) else embeddings).add(digest)
            if is_known or not name.endswith(head):
                yield name, tensor
            del tensor
        if heads and embeddings and not heads & embeddings:
            raise StateMismatchError(
                f"The model's config ties {head} to the embeddings, but they differ in {source}. "
                "Start vLLM with hf_overrides={'tie_word_embeddings': False}."
            )

    return checked()


def _must_be_stored(model: Any, name: str, is_quantized: bool) -> bool:
    owner, _, last = name.rpartition(".")
    if not is_quantized or not hasattr(model.get_submodule(owner), "quant_method"):
        return True
    return last.endswith(_ALWAYS_STORED)


def check_reload(model: Any, weights: Weights, source: str, **options: Any) -> None:
    """Raise if the weights do not fit a model whose layerwise reload has begun. Change nothing.

    That reload wraps each parameter's loader, to replace a layer as soon as it is complete. The
    dry run calls the loaders inside those wrappers.
    """
    wrapped = [(p, p.weight_loader) for p in model.parameters() if hasattr(p, "weight_loader")]
    try:
        for parameter, loader in wrapped:
            parameter.weight_loader = inspect.unwrap(loader)
        load_completely(model, weights, source, is_dry_run=True, **options)
    finally:
        for parameter, loader in wrapped:
            parameter.weight_loader = loader
