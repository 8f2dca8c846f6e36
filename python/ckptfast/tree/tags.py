"""The tags of nodes, by shape. docs/format-values.md specifies them."""

from ckptfast.format.nodes import MODULE, OPTIMIZER, PER_RANK, RANKED, RNG, STATEFUL

DICT = "dict"
ORDERED_DICT = "ordered_dict"
COUNTER = "counter"
DEFAULTDICT = "defaultdict"
NAMESPACE = "namespace"
SIMPLE_NAMESPACE = "simple_namespace"
MAPPINGS = frozenset((DICT, ORDERED_DICT, COUNTER, DEFAULTDICT, NAMESPACE, SIMPLE_NAMESPACE))

LIST = "list"
TUPLE = "tuple"
DEQUE = "deque"
SEQUENCES = frozenset((LIST, TUPLE, DEQUE))

KEY = "key"
OBJECT = "object"
OMEGACONF = "omegaconf"
VARIABLE = "variable"
WRAPPERS = frozenset((MODULE, STATEFUL, OPTIMIZER, RNG, PER_RANK, KEY, OBJECT, OMEGACONF, VARIABLE))

BYTES = "bytes"
BYTEARRAY = "bytearray"
NDARRAY = "ndarray"
GENERATOR = "generator"
PICKLE = "pickle"
SPARSE = "sparse"
QUANTIZED = "quantized"
HOST_ATOMS = frozenset((BYTES, BYTEARRAY, NDARRAY, GENERATOR))
"""Atoms whose tensors are always read into host memory."""
TENSOR_ATOMS = HOST_ATOMS | {SPARSE, QUANTIZED, PICKLE}
"""The only atoms whose parts may be tensors."""

SET = "set"
FROZENSET = "frozenset"
NAME = "name"
NUMPY_SCALAR = "numpy_scalar"
NUMPY_DTYPE = "numpy_dtype"
SIMPLE_ATOMS = frozenset(
    (
        *("int", "float", "str", "complex", "range", "slice", "numpy_str", "numpy_bytes"),
        *("path", "pure_posix_path", "pure_windows_path"),
        *("date", "time", "datetime", "timedelta", "timezone", "zoneinfo"),
        *("dtype", "layout", "memory_format", "qscheme", "device", "size", "torch_version"),
    )
)
"""Those of the table in ``atoms``."""
ATOMS = TENSOR_ATOMS | SIMPLE_ATOMS | {SET, FROZENSET, NAME, NUMPY_SCALAR, NUMPY_DTYPE, RANKED}
