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
    """Return a NumPy dtype as JSON data. Raise if it would not come back equal."""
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
    """Return a NumPy dtype as JSON data, with its fields and subarrays, and check nothing."""
    if dtype.subdtype is not None:
        return [_describe(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    return {
        "fields": [[name, _describe(field), offset] for name, field, offset in fields],
        "itemsize": dtype.itemsize,
    }


def parse_dtype(description: Any, depth: int = _FIELD_NESTING) -> np.dtype[Any]:
    """Return the dtype that ``describe_dtype`` has described, and never one that holds pointers.

    ``depth`` is the number of levels of nested fields that are still allowed.
    """
    spec: Any
    match description:
        case str() if _TYPE_STRING.fullmatch(description):
            spec = description
        case [base, list(shape)] if depth:
            spec = (parse_dtype(base, depth - 1), tuple(shape))
        case {"fields": list(fields), "itemsize": int(itemsize)} if depth:
            spec = {
                "names": [name for name, _, _ in fields],
                "formats": [parse_dtype(field, depth - 1) for _, field, _ in fields],
                "offsets": [offset for _, _, offset in fields],
                "itemsize": itemsize,
            }
        case _:
            raise ValueError("it has an impossible dtype")
    dtype: np.dtype[Any] = np.dtype(spec)
    return dtype


def array_to_tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """Return an array as a tensor, over the same memory where torch allows that.

    An array whose dtype torch lacks becomes a flat tensor of bytes.
    """
    if array.dtype.str not in _SHARED_DTYPES:
        return bytes_to_tensor(array.tobytes())
    if not (array.flags.writeable and array.flags.aligned) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.copy()
    return torch.from_numpy(array.view(array.dtype.str))


def array_from_tensor(tensor: torch.Tensor, description: Any, shape: Any) -> npt.NDArray[Any]:
    """Return the array of a stored dtype and shape that a tensor holds. Raise if they differ."""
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
    """Return a shape that was read from a file, or raise ``ValueError`` if it is not valid."""
    if (
        type(shape) is not list
        or len(shape) > limits.DIMENSIONS
        or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    ):
        raise ValueError("it has an impossible shape")
    return shape


def scalar_from_bytes(description: Any, data: bytes) -> Any:
    """Return the NumPy scalar that has these bytes and the described dtype."""
    dtype = parse_dtype(description)
    if dtype.itemsize != len(data) or dtype.subdtype is not None or dtype.kind in "SU":
        raise ValueError("its bytes do not fit its dtype")
    return np.ndarray((), dtype, bytearray(data))[()]


def bytes_to_tensor(data: bytes | bytearray) -> torch.Tensor:
    """Return a copy of bytes as a tensor.

    It is no view, since torch has no read-only tensors, and a ``bytearray`` could no longer grow.
    """
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def bytes_from_tensor(tensor: torch.Tensor) -> bytes:
    """Return the bytes that ``bytes_to_tensor`` has put in a tensor."""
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
"""The dense parts of a tensor by name, and the attributes of its node."""


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.is_sparse or torch_name(tensor.layout) in _COMPRESSED


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the dense tensors of a sparse tensor's indices and values, by name."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return {"indices": tensor._indices(), "values": tensor._values()}
    names = (*_COMPRESSED[torch_name(tensor.layout)], "values")
    return {name: getattr(tensor, name)() for name in names}


def split_sparse(tensor: torch.Tensor) -> Decomposition:
    """Return a sparse tensor's dense parts and attributes. Raise if they would not load again."""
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
    """Rebuild a sparse tensor from its parts. Each index is checked, since kernels trust them."""
    *indices, values = (part.detach() for part in parts)
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
        raise ValueError("its indices are not integers")
    if values.device.type != "cpu":
        # On a GPU a failed check is a device assertion, which is the end of the process.
        if not values.is_meta and not any(index.is_meta for index in indices):
            blank = torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)
            _make_sparse([index.cpu() for index in indices], blank, attributes, check=True)
        return _make_sparse([i.to(values.device) for i in indices], values, attributes, check=False)
    return _make_sparse([index.cpu() for index in indices], values, attributes, check=True)


def _make_sparse(
    indices: list[torch.Tensor], values: torch.Tensor, attributes: dict[str, Any], *, check: bool
) -> torch.Tensor:
    """Call torch's constructor for the layout in ``attributes``, with or without its checks."""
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
    """Return a quantized tensor's integers, scales and zero points, and its attributes."""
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
    """Rebuild a quantized tensor from the parts and attributes that ``split_quantized`` gave."""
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
