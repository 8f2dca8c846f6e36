"""``save_pretrained``: writes a model that may be sharded into a Hugging Face folder.

Transformers or PEFT decides the names and shapes, on tensors without data (see ``tracing.py``).
Each rank then writes the boxes that it holds.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.core_model_loading import build_glob_alternation, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ckptfast.arguments import byte_size
from ckptfast.errors import CoordinationError, UnsupportedTypeError
from ckptfast.format.boxes import Shape, relative, tiles
from ckptfast.format.container import digest
from ckptfast.format.schema import TensorEntry
from ckptfast.integrations.transformers import compat
from ckptfast.integrations.transformers.models import (
    has_adapters,
    is_peft,
    plain_name,
    refuse_flattened,
    shallow_copy,
    unwrap,
)
from ckptfast.integrations.transformers.stages import join_stages
from ckptfast.integrations.transformers.tracing import DeferredOp, SliceMapping, Traced
from ckptfast.pipeline.staging import cut, on_host
from ckptfast.ranks.communicator import Communicator, Scatter
from ckptfast.ranks.operation import Operation
from ckptfast.runtime.private_names import require
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage import locate
from ckptfast.tools.weights.collective import Patch, write_collectively
from ckptfast.tools.weights.folder import ConfigFiles
from ckptfast.tools.weights.layout import (
    FLOATS,
    SHARD_SIZE,
    WeightsFile,
    check_dtype,
    dtype_name,
    is_storable,
    lay_out,
)
from ckptfast.tree.dtensors import is_dtensor, local_boxes, local_tensor
from ckptfast.tree.stages import Stages, stages_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Tensors = Mapping[str, torch.Tensor]


def save_pretrained(
    model: torch.nn.Module | Stages,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    group: ProcessGroup | None = None,
) -> None:
    """Write a folder that ``from_pretrained`` opens. For a PEFT model, that is its adapter.

    >>> save_pretrained(model, "export", dtype=torch.bfloat16, group=dist.group.WORLD)

    Args:
        dtype: Cast floating-point weights to this as they are written.
        max_shard_size: The most bytes of tensors in one file: a number, or a text such as "5GB".
        group: All ranks of this process group call together, and each writes what it holds.
    """
    with Operation(group).meet("save_pretrained") as comm:
        place = locate(folder)
        require(compat.PRETRAINED, "save_pretrained", "the model's own save_pretrained")
        cast, limit = check_dtype(dtype), byte_size("max_shard_size", max_shard_size)
        for stage in stages_of(model):
            unwrap(stage)
            refuse_flattened(stage, "save_pretrained")
        if isinstance(model, Stages):
            inner, state, holders = join_stages(model, comm)
        else:
            inner, holders = unwrap(model), {}
            state = {plain_name(key): value for key, value in inner.state_dict().items()}
        plans = [
            _plan_folder(each, state, holders, limit, comm)
            for each in _trace(shallow_copy(inner), state, cast)
        ]
        for name, entries, files, configs, patches in plans:
            target = place / name if name else place
            write_collectively(target, entries, files, configs, patches, comm, TIMEOUT)


class _LocalShards(NamedTuple):
    """A tensor's whole shape and dtype, and this rank's boxes of it, each with its offsets."""

    shape: Shape
    dtype: torch.dtype
    boxes: list[tuple[torch.Tensor, Shape]]
    dtensor: Any = None


class _FolderPlan(NamedTuple):
    """One folder to write: its subfolder's name, its files, and this rank's parts of them."""

    name: str
    entries: dict[str, TensorEntry]
    files: list[WeightsFile]
    configs: ConfigFiles
    patches: Callable[[], Iterable[Patch]]


@torch.no_grad()
def _trace(model: Any, state: Mapping[str, Any], dtype: str | None) -> list[_FolderContents]:
    """Return what each folder would hold, with ``Traced`` tensors in place of the real ones."""
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    dtypes = _written_dtypes(model, tensors, dtype)
    traced = {key: Traced.of(key, value.shape, dtypes[key]) for key, value in tensors.items()}
    return list(_folder_contents(model, {**state, **traced}, dtype))


def _plan_folder(
    contents: _FolderContents,
    state: Mapping[str, Any],
    holders: Mapping[str, list[int]],
    limit: int,
    comm: Communicator,
) -> _FolderPlan:
    """Lay out one folder's files, and agree with the other ranks on who writes each box.

    ``holders`` has the ranks whose stages hold each key. Without stages, all hold every key.
    """
    state, entries = dict(state), {}
    uses: dict[str | DeferredOp, list[tuple[str, SliceMapping]]] = {}
    for name, tensor in contents.tensors.items():
        if not isinstance(tensor, Traced):  # PEFT computes the weights of a prompt.
            state[name], shards = tensor, _local_shards(name, tensor)
            tensor = Traced.of(name, shards.shape, shards.dtype)
        entries[name] = TensorEntry((name,), dtype_name(tensor.dtype), tuple(tensor.shape), "cpu")
        if not is_storable(entries[name]):
            raise UnsupportedTypeError(
                f"safetensors cannot hold {name!r}, a {tensor.dtype} tensor."
            )
        for mapping in tensor.mappings:
            uses.setdefault(mapping.source, []).append((name, mapping))
    files = lay_out(entries, {}, None if contents.configs.is_adapter else limit)
    comm.agree(
        digest(b"".join(file.header for file in files)).hex(),
        "the model's tensors, dtype and max_shard_size, whose digests are",
    )

    def shards_of(key: str) -> _LocalShards:
        if comm.rank in holders.get(key, [comm.rank]):
            return _local_shards(key, state[key])
        return _LocalShards(tuple(state[key].shape), state[key].dtype, [])

    def gather(able: set[int], key: str) -> torch.Tensor:
        """Return a whole tensor, and leave in ``able`` only the ranks that hold it."""
        able.intersection_update(holders.get(key, able))
        if not able:
            raise CoordinationError(
                f"{key!r} is converted together with tensors of another rank's stage. Cut the "
                "model between its layers."
            )
        return _gather(key, shards_of(key), comm, is_staged=bool(holders))

    sources = {key: shards_of(key) for key in uses if isinstance(key, str)}
    mine = _assign_writers(sources, comm)

    def patches() -> Iterator[Patch]:
        """Yield this rank's parts of the output tensors, gathering those that must be computed."""
        for key, values, offsets in mine:
            for name, mapping in uses[key]:
                if part := mapping.clip_to_source((offsets, tuple(values.shape))):
                    taken = cut(values, relative(part.source_box, offsets))
                    yield Patch(name, part.as_result(taken), part.at[0])
        for number, step in enumerate(key for key in uses if isinstance(key, DeferredOp)):
            whole = step.compute(functools.partial(gather, able := set(range(comm.size))))
            for name, mapping in (
                uses[step] if sorted(able)[number % len(able)] == comm.rank else ()
            ):
                yield Patch(name, mapping.as_result(cut(whole, mapping.source_box)), mapping.at[0])
            del whole

    return _FolderPlan(contents.subfolder, entries, files, contents.configs, patches)


def _local_shards(key: str, value: Any) -> _LocalShards:
    """Return this rank's boxes of a tensor. Raise if it is not dense, or is on the meta device."""
    local = local_tensor(value) if isinstance(value, torch.Tensor) else value
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
        raise UnsupportedTypeError(
            f"safetensors holds only dense tensors, and {key!r} is a {type(local).__name__}. "
            "Use ckptfast.save."
        )
    if local.is_meta:
        raise UnsupportedTypeError(
            f"{key!r} is on the meta device, so it has no values to save. Load the model first, "
            "with none of it offloaded."
        )
    return _LocalShards(
        tuple(value.shape), value.dtype, local_boxes(value), value if is_dtensor(value) else None
    )


def _assign_writers(
    sources: dict[str, _LocalShards], comm: Communicator
) -> list[tuple[str, torch.Tensor, Shape]]:
    """Agree on one writer for each box, and return this rank's as (key, values, offsets).

    Of the ranks that hold a box, the one with least to write takes it. Raise if the ranks together
    lack part of a tensor.
    """
    boxes = [(key, *box) for key, shards in sources.items() for box in shards.boxes]
    numbers = {key: number for number, key in enumerate(sources)}

    def decide(offers: list[list[list[int]]]) -> Any:
        """On rank 0, return for each rank the positions of the offered boxes that it writes."""
        holders: dict[tuple[int, ...], dict[int, int]] = {}
        for rank, offer in enumerate(offers):
            for position, box in enumerate(offer):
                holders.setdefault(tuple(box), {})[rank] = position
        covers: list[list[list[int]]] = [[] for _ in sources]
        loads, assigned = [0] * len(offers), Scatter([] for _ in offers)
        for (number, *box), ranks in holders.items():
            rank = min(ranks, key=loads.__getitem__)
            loads[rank] += math.prod(box[len(box) // 2 :])
            assigned[rank].append(ranks[rank])
            covers[number].append(box)
        for (key, shards), cover in zip(sources.items(), covers, strict=True):
            if not tiles(cover, shards.shape):
                raise CoordinationError(
                    f"{key!r} is sharded, and the ranks in this call do not hold all of it. Call "
                    "save_pretrained on every rank, with group=torch.distributed.group.WORLD."
                )
        return assigned

    offer = [[numbers[key], *offsets, *values.shape] for key, values, offsets in boxes]
    return [boxes[position] for position in sorted(comm.exchange(offer, decide))]


def _gather(key: str, shards: _LocalShards, comm: Communicator, *, is_staged: bool) -> torch.Tensor:
    """Return a whole tensor on the CPU, for the few conversions that do more than move boxes."""
    if shards.dtensor is not None and comm.size < shards.dtensor.device_mesh.size():
        raise CoordinationError(f"{key!r} is sharded over more ranks than group= has.")
    if is_staged or shards.dtensor is not None:
        comm.barrier()  # A rank that has failed would never join the collective.
    if shards.dtensor is None and not shards.boxes:  # Another rank's result will be written.
        return torch.zeros(shards.shape, dtype=shards.dtype, device="cpu")
    whole = shards.boxes[0][0] if shards.dtensor is None else shards.dtensor.detach().full_tensor()
    return on_host(whole)


class _FolderContents(NamedTuple):
    """The tensors, under their names in files, and the configs of one model or adapter."""

    subfolder: str
    tensors: Tensors
    configs: ConfigFiles


def _folder_contents(model: Any, state: Tensors, dtype: str | None) -> Iterator[_FolderContents]:
    """Yield what Transformers or PEFT would write: one folder for a model, or one per adapter."""
    if is_peft(model):
        for name in model.peft_config:
            yield _adapter_contents(model, state, name)
    elif has_adapters(model):
        for name, config in model.peft_config.items():
            tensors = model.get_adapter_state_dict(name, state_dict=dict(state))
            tensors = {f"base_model.model.{key}": value for key, value in tensors.items()}
            # Of several, each has a subfolder, so that none is stale after another became active.
            folders = [name] * (len(model.peft_config) > 1)
            for folder in folders + [""] * (name == model.active_adapters()[0]):
                yield _FolderContents(
                    folder, tensors, ConfigFiles(_files_written_by(config.save_pretrained))
                )
    else:
        yield _model_contents(model, state, dtype)


def _written_dtypes(model: Any, state: Tensors, dtype: str | None) -> dict[str, torch.dtype]:
    """Return the dtype in which to write each tensor. Some models keep a few in float32."""
    dtypes = {key: tensor.dtype for key, tensor in state.items()}
    if dtype is None:
        return dtypes
    plan = [] if is_peft(model) else compat.dtype_plan(model, getattr(torch, dtype))
    kept = build_glob_alternation(plan)[0] if plan else None
    for key, old in dtypes.items():
        if dtype_name(old) in FLOATS:
            dtypes[key] = torch.float32 if kept and kept.search(key) else getattr(torch, dtype)
    return dtypes


def _model_contents(model: Any, state: Tensors, dtype: str | None) -> _FolderContents:
    """Return the tensors and configs that a whole model's own ``save_pretrained`` would write."""
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedTypeError(
            "ckptfast's save_pretrained cannot write a quantized model, only its adapter. Use the "
            "model's own save_pretrained, or ckptfast.save."
        )
    live = {plain_name(k): v for k, v in model.named_parameters(remove_duplicate=False)}
    dropped = compat.keys_not_saved(model)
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

    return _FolderContents(
        "", tensors, ConfigFiles(_files_written_by(write), model.num_parameters())
    )


def _adapter_contents(model: Any, state: Tensors, name: str) -> _FolderContents:
    """Return the tensors and config that PEFT would write for the adapter ``name``."""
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
    files = _files_written_by(
        lambda folder: config.save_pretrained(
            folder, auto_mapping_dict=None if config.task_type else auto
        )
    )
    return _FolderContents("" if name == "default" else name, tensors, ConfigFiles(files))


def _files_written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    """Call ``write`` on a temporary folder, and return the bytes of each file that it made."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
