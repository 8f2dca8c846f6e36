"""A torch device whose memory and streams are those of the test-only driver.

Each operator runs torch's CPU kernel on a copy of what it reads. What it writes is queued on the
current stream, and so arrives only once something waits for it.
"""

import ctypes
import os
import weakref

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ckptfast.pipeline import devices
from tests.support.gpu import streams
from tests.support.gpu.driver import library, memory, torch_bytes

NAME = "testgpu"
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_setup_privateuseone_for_python_backend(NAME, streams)
devices.GPU = NAME
_DEVICE = torch.device(NAME, 0)


def _stream():
    return streams.current_stream().cuda_stream


def _span(size, stride):
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if all(size) else 0


def _free(address, nbytes, pid):
    if pid == os.getpid():
        memory.allocated -= nbytes
        library.Free(address)


def _point(tensor, storage, offset, size, stride):
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, offset, size, stride
    )


def _allocate(nbytes):
    if memory.allocated + nbytes > memory.capacity:
        raise torch.OutOfMemoryError(f"The test device has no room for {nbytes} bytes.")
    memory.allocated += nbytes
    memory.peak = max(memory.peak, memory.allocated)
    address = library.AllocateOn(0, _stream(), nbytes) if nbytes else 0
    storage = torch._C._construct_storage_from_data_pointer(address, _DEVICE, nbytes)
    if address:
        weakref.finalize(storage, _free, address, nbytes, os.getpid()).atexit = False
    return storage


def _empty_strided(size, stride, dtype=None, **_):
    tensor = torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype())
    return _point(tensor, _allocate(_span(size, stride) * tensor.itemsize), 0, size, stride)


def _empty(size, dtype=None, memory_format=None, **_):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, stride, dtype)


def _empty_anywhere(*args, pin_memory=False, empty=torch.empty, **kwargs):
    """``torch.empty``, since a device written in Python has no allocator of pinned memory."""
    tensor = empty(*args, **kwargs)
    if not pin_memory or not tensor.nbytes:
        return tensor
    address = library.AllocatePinned(tensor.nbytes)
    buffer = (ctypes.c_byte * tensor.nbytes).from_address(address)
    weakref.finalize(buffer, _free, address, 0, os.getpid()).atexit = False
    return torch.frombuffer(buffer, dtype=tensor.dtype).view(tensor.shape)


def _clone_anywhere(storage, clone=torch.UntypedStorage.clone):
    """Nor has it an allocator of its own memory, which ``deepcopy`` would call."""
    if storage.device != _DEVICE:
        return clone(storage)
    return _allocate(storage.nbytes()).copy_(storage)


torch.empty, torch.UntypedStorage.clone = _empty_anywhere, _clone_anywhere


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        assert not tensor.numel(), "the test device resizes only empty tensors"
        fresh = _empty(size, tensor.dtype, memory_format)
        _point(tensor, fresh.untyped_storage(), 0, size, fresh.stride())
    return tensor


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _is_plain(tensor):
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _move(call, tensor, host):
    if nbytes := _span(tensor.shape, tensor.stride()) * tensor.itemsize:
        call(0, _stream(), tensor.data_ptr(), nbytes, host.data_ptr())


def _read(tensor, needed=True):
    """A CPU tensor with the same layout, and with what a kernel would find in this one."""
    host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    if needed:
        _move(library.Read, tensor, host)
    return host


def _upload(host):
    tensor = _empty_strided(host.shape, host.stride(), host.dtype)
    _move(library.Write, tensor, host)
    return tensor


def _copy(source, target, non_blocking=False):
    crosses = source.device != target.device
    if crosses:
        host = target if target.is_cpu else source
        plain = source.dtype == target.dtype and source.shape == target.shape
        plain = plain and _is_plain(source) and _is_plain(target)
        pinned = plain and library.IsPinned(
            host.data_ptr()
        )  # Else torch uses a pageable temporary.
        torch_bytes[f"torch_to_{'host' if target.is_cpu else 'device'}_bytes"] += target.nbytes
        torch_bytes["torch_pageable_bytes"] += 0 if pinned else target.nbytes
        if pinned and non_blocking:
            library.CopyPinned(0, _stream(), target.data_ptr(), source.data_ptr(), target.nbytes)
            return target
    values = _read(source) if _is_ours(source) else source
    if _is_ours(target):
        host = _read(target, needed=not target.is_contiguous())  # Gaps keep their bytes.
        _move(library.Write, target, host.copy_(values))
    else:
        target.copy_(values)
    if crosses and (target.is_cpu or not non_blocking):
        streams.current_stream().synchronize()
    return target


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_CPU, *args, **kwargs)
    hosts, originals = {}, {}

    def lower(value):
        if _is_ours(value):
            if id(value) not in hosts:
                hosts[id(value)] = _read(value)
                originals[id(hosts[id(value)])] = value
            return hosts[id(value)]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _upload(value)

    def write(value):
        if _is_ours(value):
            host = hosts[id(value)]
            if host.shape != value.shape:
                host = _read(_resize(value, host.shape), needed=False).copy_(host)
            _move(library.Write, value, host)

    result = op(*tree_map(lower, args), **tree_map(lower, kwargs))
    for position, formal in enumerate(op._schema.arguments):
        # Batch norm updates its statistics, though its schema does not say so.
        if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running_"):
            tree_map(write, args[position] if position < len(args) else kwargs.get(formal.name))
    if isinstance(result, int | float | complex):
        streams.current_stream().synchronize()
    return tree_map(lift, result)


_kernels = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "resize_": _resize,
    "_copy_from": _copy,
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")
for _key in "Conjugate", "Negative":  # Torch would resolve these bits with another copy.
    _kernels.impl("_copy_from", torch.library.fallthrough_kernel, _key)
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
