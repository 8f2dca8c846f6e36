"""Converts NumPy values, bytes, and sparse and quantized tensors to and from dense tensors."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ckptfast.format import limits
from ckptfast.tree.atoms import torch_name
from ckptfast.tree.refusal import NeedsPickle, Refusal

_SHARED_DTYPES = {
    np.dtype(name).str: getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_TYPE_STRING = re.compile(r"[<>|][biufcSUVMm]\d+(\[\w+\])?")
_FIELD_NESTING = 8


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A dtype as JSON. One that would not come back equal is refused."""
    description = _describe(dtype)
    try:
        exact = not dtype.hasobject and not dtype.metadata and parse_dtype(description) == dtype
    except (TypeError, ValueError):
        exact = False
    if not exact:
        raise NeedsPickle(
            f"the NumPy dtype {str(dtype)!r} is not plain data",
            "Convert it with tolist() or astype()",
        )
    return description


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    return {
        "fields": [[name, _describe(field), offset] for name, field, offset in fields],
        "itemsize": dtype.itemsize,
    }


def parse_dtype(description: Any, room: int = _FIELD_NESTING) -> np.dtype[Any]:
    """The inverse of ``describe_dtype``. It never gives a dtype that holds pointers."""
    spec: Any
    match description:
        case str() if _TYPE_STRING.fullmatch(description):
            spec = description
        case [base, list(shape)] if room:
            spec = (parse_dtype(base, room - 1), tuple(shape))
        case {"fields": list(fields), "itemsize": int(itemsize)} if room:
            spec = {
                "names": [name for name, _, _ in fields],
                "formats": [parse_dtype(field, room - 1) for _, field, _ in fields],
                "offsets": [offset for _, _, offset in fields],
                "itemsize": itemsize,
            }
        case _:
            raise ValueError("it has an impossible dtype")
    dtype: np.dtype[Any] = np.dtype(spec)
    return dtype


def array_to_tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """A view where torch can make one. A dtype that torch lacks becomes bytes, in one dimension."""
    if array.dtype.str not in _SHARED_DTYPES:
        return bytes_to_tensor(array.tobytes())
    if not (array.flags.writeable and array.flags.aligned) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.str))


def array_from_tensor(tensor: torch.Tensor, description: Any, shape: Any) -> npt.NDArray[Any]:
    dtype = parse_dtype(description)
    if dtype.subdtype is not None or tensor.dtype != _SHARED_DTYPES.get(dtype.str, torch.uint8):
        raise ValueError("its dtype is not that of its tensor")
    if math.prod(checked_shape(shape)) * dtype.itemsize != tensor.nbytes:
        raise ValueError("its shape is not that of its tensor")
    data = tensor.detach().cpu().numpy()
    if dtype.str in _SHARED_DTYPES:
        return data.reshape(shape)
    if not dtype.itemsize and dtype.kind in "SU":  # NumPy would widen it, and allocate.
        raise ValueError("it has an impossible dtype")
    return np.ndarray(shape, dtype, np.ascontiguousarray(data))


def checked_shape(shape: Any) -> list[int]:
    if (
        type(shape) is not list
        or len(shape) > limits.DIMENSIONS
        or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise ValueError("it has an impossible shape")
    return shape


def scalar_from_bytes(description: Any, data: bytes) -> Any:
    dtype = parse_dtype(description)
    if dtype.itemsize != len(data) or dtype.subdtype is not None or dtype.kind in "SU":
        raise ValueError("its bytes do not fit its dtype")
    return np.ndarray((), dtype, bytearray(data))[()]


def bytes_to_tensor(data: bytes | bytearray) -> torch.Tensor:
    """A copy: torch has no read-only tensors, and a view would keep a bytearray from growing."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def bytes_from_tensor(tensor: torch.Tensor) -> bytes:
    if tensor.dtype != torch.uint8 or tensor.dim() != 1:
        raise ValueError("its tensor does not hold bytes")
    return tensor.detach().cpu().numpy().tobytes()


_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_QUANTIZED = {
    "qint8": (torch.int8, 1),
    "quint8": (torch.uint8, 1),
    "qint32": (torch.int32, 1),
    "quint4x2": (torch.uint8, 2),
    "quint2x4": (torch.uint8, 4),
}
"""The dtype of the stored integers, and the number of elements in each."""

Decomposition = tuple[dict[str, Any], dict[str, Any]]
"""Parts by name, and attributes."""


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.is_sparse or torch_name(tensor.layout) in _COMPRESSED


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return {"indices": tensor._indices(), "values": tensor._values()}
    names = (*_COMPRESSED[torch_name(tensor.layout)], "values")
    return {name: getattr(tensor, name)() for name in names}


def split_sparse(tensor: torch.Tensor) -> Decomposition:
    parts = sparse_parts(tensor)
    attributes: dict[str, Any] = {"layout": torch_name(tensor.layout), "shape": list(tensor.shape)}
    if tensor.is_sparse:
        attributes["coalesced"] = tensor.is_coalesced()
    try:
        join_sparse(list(parts.values()), attributes)
    except (RuntimeError, ValueError) as error:
        raise Refusal(
            f"the sparse tensor breaks the rules of its layout, so it would not load ({error}). "
            "Rebuild it with check_invariants=True, or save to_sparse_coo() of it."
        ) from error
    return parts, attributes


def join_sparse(parts: list[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    """Checks every index, since torch's kernels trust them."""
    *indices, values = (part.detach() for part in parts)
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
        raise ValueError("its indices are not integers")
    if values.device.type != "cpu":
        # On a GPU a failed check is a device assertion, which is the end of the process.
        if not values.is_meta and not any(index.is_meta for index in indices):
            blank = torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)
            _sparse([index.cpu() for index in indices], blank, attributes, check=True)
        return _sparse([i.to(values.device) for i in indices], values, attributes, check=False)
    return _sparse([index.cpu() for index in indices], values, attributes, check=True)


def _sparse(
    indices: list[torch.Tensor], values: torch.Tensor, attributes: dict[str, Any], *, check: bool
) -> torch.Tensor:
    shape = checked_shape(attributes["shape"])
    options: dict[str, Any] = {"device": values.device, "check_invariants": check}
    match attributes, indices:
        case {"layout": "sparse_coo", "coalesced": bool(coalesced)}, [index]:
            return torch.sparse_coo_tensor(index, values, shape, is_coalesced=coalesced, **options)
        case {"layout": str(layout)}, [compressed, plain] if layout in _COMPRESSED:
            return torch.sparse_compressed_tensor(
                compressed.contiguous(),
                plain.contiguous(),
                values,
                shape,
                layout=getattr(torch, layout),
                **options,
            )
    raise ValueError("its parts do not fit its layout")


def split_quantized(tensor: torch.Tensor) -> Decomposition:
    attributes: dict[str, Any] = {"dtype": torch_name(tensor.dtype), "shape": list(tensor.shape)}
    parts: dict[str, Any] = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        if not math.isfinite(tensor.q_scale()):
            raise Refusal(f"its scale is {tensor.q_scale()}. Quantize it with a finite one.")
        parts |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        parts["scales"] = tensor.q_per_channel_scales()
        parts["zero_points"] = tensor.q_per_channel_zero_points()
        attributes["axis"] = tensor.q_per_channel_axis()
    return parts, attributes


def join_quantized(parts: list[Any], attributes: dict[str, Any]) -> torch.Tensor:
    values, scale, zero_point = parts
    shape = checked_shape(attributes["shape"])
    stored, packing = _QUANTIZED[attributes["dtype"]]
    if values.dtype != stored or values.numel() != -(-math.prod(shape) // packing):
        raise ValueError("its integers do not fit its dtype and shape")
    if values.is_meta:  # torch has no quantized tensors on that device.
        return torch.empty(shape, dtype=stored, device="meta")
    options = {"dtype": getattr(torch, attributes["dtype"]), "device": values.device}
    match scale, zero_point, attributes.get("axis"):
        case float(), int(), None:
            tensor = torch._empty_affine_quantized(
                shape, scale=scale, zero_point=zero_point, **options
            )
        case torch.Tensor(), torch.Tensor(), int(axis) if 0 <= axis < len(
            shape
        ) and scale.shape == zero_point.shape == (shape[axis],):
            tensor = torch._empty_per_channel_affine_quantized(
                shape,
                scales=scale.detach().to(values.device),
                zero_points=zero_point.detach().to(values.device),
                axis=axis,
                **options,
            )
        case _:
            raise ValueError("its scales do not fit its shape")
    memory = values.new_empty(0).set_(tensor.untyped_storage())
    memory[: values.numel()].copy_(values.reshape(-1))
    return tensor
