"""Checks whether a saved tensor fits a live one, and allocates memory where there is none."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import tags
from ckptfast.format.boxes import resize_strides
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.walk import unwrap
from ckptfast.markers import FlatShard, Sharded
from ckptfast.overflow import check_cast
from ckptfast.reading.fill import CPU, KEEP_DTYPE, dtype_of, new_tensor
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.plan import Deferred, Fill, Plan
from ckptfast.tree.arrays import describe_dtype
from ckptfast.tree.dtensors import (
    PLAIN_TENSORS,
    is_dtensor,
    is_sharded,
    local_boxes,
    local_parts,
    local_tensor,
    sharding_of,
)
from ckptfast.tree.index import lacks_memory, with_flags
from ckptfast.tree.placements import mesh_names, parse_whole_dtensor, placements_from

LiveTensor = torch.Tensor | Sharded

OTHER_SIZE = (
    "Shapes differ, so the checkpoint may be from a model of another size. Build the model as it "
    "was, or leave those keys out with exclude=."
)
_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_COMPLEX = frozenset((torch.complex64, torch.complex128))
_INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as a checkpoint spells it, such as ``"float32"``."""
    return str(dtype).removeprefix("torch.")


def may_cast(saved: torch.dtype, live: torch.dtype) -> bool:
    """Return whether a restore may convert a dtype: it rounds floats, and widens integers."""
    pair = {saved, live}
    if pair <= _INTEGERS:
        return torch.promote_types(saved, live) == live
    return len(pair) == 1 or pair <= _FLOATS or pair <= _COMPLEX


def shape_of(target: LiveTensor) -> tuple[int, ...]:
    """Return the shape of the whole tensor, also for one rank's shard of it."""
    return target.global_shape if isinstance(target, Sharded) else tuple(target.shape)


def is_dense(value: Any) -> bool:
    """Return whether a value is ``Sharded``, or a tensor and not sparse, quantized or nested."""
    if isinstance(value, torch.Tensor):
        return is_lazy(value) or (
            value.layout == torch.strided and not value.is_quantized and not value.is_nested
        )
    return isinstance(value, Sharded)


def is_distributed(value: Any) -> bool:
    """Return whether a value is a ``DTensor`` or a ``Sharded``."""
    return isinstance(value, Sharded) or is_dtensor(value)


def is_wrapper_subclass(value: Any) -> bool:
    """Return whether a tensor, or its local shard, keeps its value in inner tensors."""
    local = local_tensor(value)
    return type(local) not in PLAIN_TENSORS and hasattr(local, "__tensor_flatten__")


def is_placeholder(target: LiveTensor) -> bool:
    """Return whether a tensor is lazy or on the meta device, and so has no memory yet."""
    local = local_tensor(target)
    return is_lazy(local) or local.is_meta


def overlaps_itself(target: LiveTensor) -> bool:
    """Return whether a tensor is an expanded view, in which several elements share memory."""
    return any(
        size > 1 and not step
        for part in local_parts(target)
        if not part.is_contiguous()
        for size, step in zip(part.shape, part.stride(), strict=True)
    )


def can_fill(live: Any, shape: tuple[int, ...]) -> bool:
    """Return whether a value is a dense tensor of this shape, with memory for each element."""
    return (
        is_dense(live)
        and not is_placeholder(live)
        and shape_of(live) == shape
        and not any(map(lacks_memory, local_parts(live)))
        and not overlaps_itself(live)
    )


def address_of(target: Any) -> int:
    """Return a tensor's data address, or 0 if it has none. It is a cheap first test for ties."""
    local = local_tensor(target)
    has_one = type(local) in PLAIN_TENSORS or (not is_lazy(local) and local.numel())
    return local.data_ptr() if has_one else 0


def memory_key(target: LiveTensor) -> Hashable:
    """Return a key that is equal for tied tensors: those with the same memory, dtype and layout."""
    local = local_tensor(target)
    if is_lazy(local) or not local.numel():
        return id(target)
    start: Hashable = local.data_ptr()
    if local.is_meta:
        start = local.untyped_storage()._cdata, local.storage_offset()
    boxes = None
    if isinstance(target, Sharded):
        boxes = target.offsets, *((memory_key(part), at) for part, at in target.boxes[1:])
    return start or id(target), local.device, local.dtype, local.shape, local.stride(), boxes


def check_fit(
    plan: Plan, path: KeyPath, live: LiveTensor, shape: tuple[int, ...], dtype: torch.dtype
) -> bool:
    """Return whether a saved shape and dtype fit a live tensor. Records the cast or the refusal."""
    local = local_tensor(live)
    if not is_lazy(local) and shape != shape_of(live):
        why = f"shape {shape} in the checkpoint, {shape_of(live)} in the target"
        plan.refuse(path, why, OTHER_SIZE)
        return False
    if dtype != local.dtype:
        names = dtype_name(dtype), dtype_name(local.dtype)
        if not may_cast(dtype, local.dtype):
            plan.refuse(
                path,
                f"dtype {names[0]} in the checkpoint, {names[1]} in the target",
                "Only floats of 16 bits or more are rounded, and integers only widened. Give the "
                "target the saved dtype, or convert the result of load() yourself.",
            )
            return False
        plan.result.casts[key_name(path)] = names
    return True


def check_range(plan: Plan, path: KeyPath, live: LiveTensor, value: Deferred) -> None:
    """Plan to refuse a new tensor that will be copied into ``live``, if it would overflow there."""

    def check() -> None:
        for saved in local_parts(value()):
            if not torch.is_tensor(saved) or is_wrapper_subclass(saved) or saved.is_quantized:
                continue
            if saved.layout != torch.strided:
                saved = (saved.coalesce() if saved.is_sparse else saved).values()
            check_cast(saved, local_tensor(live).dtype, path, KEEP_DTYPE)

    plan.checks.append(check)


def check_geometry(live: LiveTensor, path: KeyPath) -> None:
    """Raise ``UnsupportedTypeError`` for a ``DTensor`` whose placements cannot be restored."""
    if is_dtensor(live):
        try:
            local_boxes(live)
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"Cannot restore {key_name(path)!r}: {error}") from None


def plan_fill(plan: Plan, path: KeyPath, live: LiveTensor, number: int) -> Fill | None:
    """Plan to read a saved tensor into a live one. Returns ``None`` after a refusal.

    A meta or lazy target gets new memory, and stays the same object.
    """
    entry = plan.saved.entry(number)
    dtype = dtype_of(plan.saved.checkpoint, entry)
    is_plain = type(live) in PLAIN_TENSORS
    local = local_tensor(live)
    if not (is_plain and local.dtype is dtype and local.shape == entry.shape):
        if not check_fit(plan, path, live, entry.shape, dtype):
            return None
        check_geometry(live, path)
    fill = Fill(path, number, live)
    if local.is_meta if is_plain else is_placeholder(live):
        tensor: Any = live.local if isinstance(live, Sharded) else live
        if not is_lazy(tensor) and (weakref.getweakrefs(tensor) or tensor._use_count() > 1):
            why = "it is on the meta device, and a view, graph or weak reference holds on to it"
            plan.refuse(path, why, "Call to_empty() on the module before you restore it.")
            return None
        device = device_for(plan, entry, live)
        fill.allocate = functools.partial(allocate_like, live, entry.shape, None, device)
    elif any(map(lacks_memory, local_parts(live))):
        plan.refuse(
            path,
            "the target has no memory for its elements",
            "If its storage was freed by sharding or offloading, gather it first.",
        )
        return None
    elif overlaps_itself(live):
        plan.refuse(path, "the target is an expanded view", "Clone expanded targets first.")
        return None
    plan.add(fill)
    plan.result.matched.append(path)
    return fill


def plan_copy(plan: Plan, path: KeyPath, live: LiveTensor, number: int) -> Fill | None:
    """Plan to read a saved tensor into a new one, which ``load_state_dict`` copies to ``live``."""
    entry = plan.saved.entry(number)
    allocate = allocator_near(plan, path, live, number)
    if allocate is None:
        return None
    if entry.dtype != (dtype := dtype_name(local_tensor(live).dtype)):
        plan.result.casts[key_name(path)] = entry.dtype, dtype
    fill = Fill(path, number, allocate=allocate, copied_into=live)
    plan.add(fill)
    check_range(plan, path, live, fill.value)
    plan.result.matched.append(path)
    return fill


def allocator_near(
    plan: Plan, path: KeyPath, live: LiveTensor, number: int
) -> Callable[[], LiveTensor] | None:
    """Return a function that allocates for a saved tensor with the device and sharding of ``live``.

    It returns ``None``, after a refusal, if ``live`` is sharded and has another shape.
    """
    entry = plan.saved.entry(number)
    device, dtype = device_for(plan, entry, live), dtype_of(plan.saved.checkpoint, entry)
    if entry.shape != shape_of(live):
        if is_sharded(live):
            check_fit(plan, path, live, entry.shape, dtype)
            return None
        plan.result.resized[key_name(path)] = shape_of(live), entry.shape
    elif is_distributed(live):
        check_geometry(live, path)
        return functools.partial(allocate_like, live, entry.shape, dtype, device)
    return functools.partial(new_tensor, plan.saved.checkpoint, number, device)


def view_of_array(plan: Plan, live: Any, node: Node) -> torch.Tensor | None:
    """Return a tensor over a live NumPy array, if the saved array can be read straight into it."""
    match unwrap(node):
        case {"t": tags.NDARRAY, "p": [[number]], "a": {"dtype": dtype, "shape": shape}} if (
            type(live) is np.ndarray
            and live.flags.writeable
            and live.flags.aligned
            and (live.flags.c_contiguous or live.flags.f_contiguous)
            and min(live.strides, default=0) >= 0
            and live.dtype.isnative
        ):
            entry = plan.saved.entry(number)
            if (
                (entry.dtype, entry.shape) == (live.dtype.name, live.shape)
                and shape == list(live.shape)
                and dtype == describe_dtype(live.dtype)
            ):
                return torch.from_numpy(live)
    return None


def device_for(plan: Plan, entry: TensorEntry, live: Any = None) -> torch.device:
    """Return the device that the live tensor has, or that its sharded model expects it on.

    Without one, return the saved tensor's, or the CPU if that is absent.
    """
    if isinstance(live, LiveTensor):
        if not local_tensor(live).is_meta:
            return local_tensor(live).device
        for expected in plan.meta_devices:
            if id(live) in expected():
                return expected()[id(live)]
    if is_dtensor(live):
        return torch.device(live.device_mesh.device_type)
    kind, _, index = entry.device.partition(":")
    if kind == "cpu":
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type == kind:
        # The index in a collective checkpoint is that of whichever rank described the tensor.
        if plan.saved.size > 1 or plan.saved.checkpoint.summary.world_size > 1 or not index:
            return torch.device(kind, torch.accelerator.current_device_index())
        if index.isdecimal() and int(index) < torch.accelerator.device_count():
            return torch.device(kind, int(index))
    plan.result.warnings[
        f"{plan.saved.checkpoint.name} holds tensors from a device that this process lacks. "
        "Those without a live tensor to fill are restored to the CPU."
    ] = None
    return CPU


def allocate_like(
    model: LiveTensor, shape: tuple[int, ...], dtype: torch.dtype | None, device: torch.device
) -> LiveTensor:
    """Return an empty tensor that is sharded and laid out like ``model``, if that has the shape."""
    if isinstance(model, Sharded):
        local = torch.empty_like(model.local, dtype=dtype, device=device)
        if isinstance(model, FlatShard):
            return FlatShard(local, model.shape, model.start)
        further = [
            (torch.empty_like(t, dtype=dtype, device=device), at) for t, at in model.boxes[1:]
        ]
        return Sharded.from_boxes([(local, model.offsets), *further], model.global_shape)
    if is_lazy(model) or tuple(model.shape) != shape:
        return torch.empty(shape, dtype=dtype or model.dtype, device=device)
    is_strided = type(model) in (torch.Tensor, torch.nn.Parameter) and model.layout == torch.strided
    if is_strided and model.is_meta and model.is_contiguous():  # There empty_like runs in Python.
        return torch.empty_strided(shape, model.stride(), dtype=dtype or model.dtype, device=device)
    return torch.empty_like(model, dtype=dtype, device=device)


def shard_untargeted(plan: Plan) -> None:
    """Make each new tensor that was saved as a ``DTensor`` one again, like a target cut alike.

    Without such a target, one that was stored whole gets its saved placements on a target's mesh.
    """
    if not (plan.untargeted and plan.continues_training):
        return
    saved = plan.saved

    @functools.cache
    def cut_of(number: int) -> Hashable:
        text = saved.whole_dtensors.get(key_name(saved.entry(number).path))
        return text or saved.checkpoint.layout_of(number)

    def likenesses(fill: Fill) -> list[Hashable]:
        cut, shape = cut_of(fill.tensor), saved.entry(fill.tensor).shape
        return [(cut, shape, fill.path[-1:]), (cut, shape), (cut, len(shape))] if cut else []

    guides: dict[Hashable, Any] = {}
    by_mesh: dict[Hashable, Any] = {}
    for fill in plan.fills:
        if is_dtensor(live := fill.copied_into if fill.live is None else fill.live):
            by_mesh.setdefault(live.device_mesh, live)
            for key in likenesses(fill):
                guides.setdefault(key, live)
    for fill in plan.untargeted if by_mesh else ():
        entry, cut = saved.entry(fill.tensor), cut_of(fill.tensor)
        guide = next((guides[key] for key in likenesses(fill) if key in guides), None)
        placements = getattr(guide, "placements", None)
        if guide is None and isinstance(cut, str):
            names, stored = parse_whole_dtensor(cut)
            guide = next((each for each in by_mesh.values() if mesh_names(each) == names), None)
            placements = None if guide is None else placements_from(stored, guide, entry.shape)
        if placements is not None:
            kind = dtype_of(saved.checkpoint, entry), device_for(plan, entry)
            fill.allocate = functools.partial(_flagged_dtensor, guide, entry, placements, *kind)


def _flagged_dtensor(
    guide: Any, entry: TensorEntry, placements: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """Allocate a ``DTensor`` with a saved tensor's flags. It is laid out as a like guide is."""
    if (guide.shape, guide.placements) == (entry.shape, placements):
        return with_flags(torch.empty_like(guide, dtype=dtype, device=device), entry.flags)
    return with_flags(new_dtensor(guide, entry, placements, dtype, device), entry.flags)


def new_dtensor(
    guide: Any, entry: TensorEntry, placements: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """Allocate an empty ``DTensor`` of the saved shape and layout on the mesh of ``guide``."""
    from torch.distributed.tensor import distribute_tensor  # It is slow to import.

    mesh, whole = guide.device_mesh, torch.empty(entry.shape, device="meta")
    shape = local_tensor(distribute_tensor(whole, mesh, placements, src_data_rank=None)).shape
    strides = functools.partial(resize_strides, entry.shape, entry.strides)
    local = torch.empty_strided(shape, strides(shape), dtype=dtype, device=device)
    return type(guide).from_local(
        local, mesh, placements, shape=whole.shape, stride=strides(entry.shape)
    )


def adopt(placeholder: LiveTensor, memory: LiveTensor) -> None:
    """Give a meta or lazy tensor memory. It stays one object, so ties and optimizers keep it."""
    tensor: Any = placeholder.local if isinstance(placeholder, Sharded) else placeholder
    new = (memory.local if isinstance(memory, Sharded) else memory).detach()
    if is_lazy(tensor) and tensor.is_meta:
        tensor.materialize((0,))
    if is_lazy(tensor):
        tensor.materialize((0,), device=new.device)
        tensor.data = new
    elif tensor.is_meta:
        new.requires_grad_(tensor.requires_grad)
        if not is_dtensor(tensor):
            new = torch.Tensor._make_subclass(type(tensor), new, tensor.requires_grad)
        vars(new).update(vars(tensor))
        torch.utils.swap_tensors(tensor, new)


def saved_signature(entry: TensorEntry) -> Hashable:
    """Return all of a saved tensor's description but its key, for use in a cache key."""
    return entry[1:]


def live_signature(live: Any) -> tuple[Any, ...] | None:
    """Return all that planning looks at in a dense tensor or ``DTensor``, or else ``None``.

    A large model has many tensors of few kinds, so a decision is cached under the signatures of the
    live and the saved tensor. A new check must look at nothing else, or add to these.
    """
    cls = type(live)
    if cls in PLAIN_TENSORS:
        if live.layout is not torch.strided or live.is_nested or live.is_quantized:
            return None
        return cls, live.dtype, live.shape, live.stride(), live.device, lacks_memory(live)
    if is_dtensor(live) and type(local := local_tensor(live)) in PLAIN_TENSORS:
        form = live_signature(local)
        return form and (cls, form, live.dtype, live.stride(), sharding_of(live))
    return None


class TensorFactory:
    """Allocates many like tensors: the first with ``make``, and the rest faster, from the first."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._first: Any = None

    def __call__(self) -> Any:
        first = self._first
        if type(first) is torch.Tensor:
            return torch.empty_like(first)
        if is_dtensor(first) and type(local := local_tensor(first)) is torch.Tensor:
            cls: Any = type(first)  # Its own empty_like takes several times as long.
            return cls(torch.empty_like(local), first._spec, requires_grad=False)
        self._first = self._make()
        return self._first
