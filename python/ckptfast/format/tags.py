"""The tags of nodes, by shape. docs/reference/format/values.md specifies them."""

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

MODULE = "module"
"""Wraps the ``state_dict()`` of an ``nn.Module``, with DDP and similar wrappers seen through."""
STATEFUL = "stateful"
"""Wraps the ``state_dict()`` of any other object."""
OPTIMIZER = "optimizer"
"""Wraps the ``state_dict()`` of an optimizer.

A parameter that was found in a module of the same tree is identified, in the keys of ``state`` and
in each group's ``params``, by a string: ``key_name`` of its key path, as in ``"model/fc.weight"``.
Any other parameter keeps torch's integer.
"""
RNG = "rng"
"""Wraps the state of an ``RNGState``. It always stands directly inside a ``PER_RANK`` node."""
PER_RANK = "per_rank"
"""Wraps the value of a ``PerRank``, in a single file or a shard."""
KEY = "key"
OBJECT = "object"
OMEGACONF = "omegaconf"
VARIABLE = "variable"
INSTANCE = "instance"
"""Wraps the dict of the fields of a dataclass or named tuple that has no registered coding.

Its attributes are ``class`` and ``kind``. The kind ``object`` stands for any other trusted class,
and wraps the parts of its ``__reduce_ex__``. ``tree/instances.py`` says how a reader uses it.
"""
LOCAL = "local"
"""Wraps the local tensor of a sharded ``DTensor`` that cannot be cut anew, such as a ``SUBCLASS``.

It always stands directly inside a ``PER_RANK`` node, whose reason is then ``SHARD``. It fits only
a ``DTensor`` for which ``dtensors.describe_shard`` equals its attributes. ``build`` gives the local
tensor. A ``DTensor`` that is not sharded is saved as its local tensor alone.
"""
WRAPPERS = frozenset(
    (MODULE, STATEFUL, OPTIMIZER, RNG, PER_RANK, KEY, OBJECT, OMEGACONF, VARIABLE, INSTANCE, LOCAL)
)

BYTES = "bytes"
BYTEARRAY = "bytearray"
NDARRAY = "ndarray"
GENERATOR = "generator"
PICKLE = "pickle"
SPARSE = "sparse"
QUANTIZED = "quantized"
SUBCLASS = "subclass"
"""A subclass of ``Tensor``: its context, then its inner tensors. See ``tree/subclasses.py``."""
OPEN_ATOMS = frozenset((PICKLE, SUBCLASS))
"""Atoms whose parts after the first are nodes of any tensors, which other values may share."""
HOST_ATOMS = frozenset((BYTES, BYTEARRAY, NDARRAY, GENERATOR))
"""Atoms whose tensors are always read into host memory."""
TENSOR_ATOMS = HOST_ATOMS | OPEN_ATOMS | {SPARSE, QUANTIZED}
"""The only atoms whose parts may be tensors."""

RANKED = "ranked"
"""An atom of a root's tree that stands for a value that each rank keeps in its own shard.

Its attributes are ``why``, a ``Reason``, and what ``Checkpoint.rank_node`` needs to find them.
"""
SET = "set"
FROZENSET = "frozenset"
NAME = "name"
ENUM = "enum"
"""A member of an enum that has no registered coding. See ``tree/instances.py``."""
RANDOM = "random"
"""A ``random.Random`` or a generator of NumPy. See ``tree/rng.py``."""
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
ATOMS = frozenset(
    (*TENSOR_ATOMS, *SIMPLE_ATOMS, SET, FROZENSET, NAME, ENUM, RANDOM, NUMPY_SCALAR, NUMPY_DTYPE)
) | {RANKED}


class Reason:
    """Why each rank keeps its own value for a ``RANKED`` node."""

    PER_RANK = "per_rank"
    RNG = "rng"
    SHARD = "shard"
    """It is a ``LOCAL`` node, of no use to another number of ranks."""
    BUFFER = "buffer"
    """A module's buffer differed between ranks. The lowest rank's value can stand for all."""
    DIVERGED = "diverged"
    """Any other value differed between ranks."""
