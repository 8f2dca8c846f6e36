"""Where a server's weights come from: one checkpoint, or a run that it follows.

All the workers of a group get the same step, or all raise. Nothing here imports vLLM.
"""

from __future__ import annotations

import dataclasses
import errno
import re
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import torch

from ckptfast.errors import CheckpointNotFoundError, StateMismatchError, log_and_warn, naming
from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.walk import children, find, leaves, tag_of
from ckptfast.integrations.follower import Follower
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.iterate import read_tensors, tensor_nodes
from ckptfast.reading.next_step import RunPosition, StepFinder
from ckptfast.reading.opening import open_checkpoint
from ckptfast.records import KeyPath, key_name
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import locate
from ckptfast.storage.base import ReplacedError, retry_if_replaced
from ckptfast.tree.select import prune

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_USUAL_KEYS = "model", "module", "state_dict", "model_state_dict"
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclasses.dataclass
class WeightSource:
    """The options that say where a model's weights are."""

    path: str
    key: str | None = None
    """The name of the model's state dict within the checkpoint."""
    strip_prefix: str = ""
    timeout: float = TIMEOUT
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.timeout = check_timeout(self.timeout)

    def served_name(self, name: str) -> str:
        """Return a name without the prefix, and without those of DDP and similar wrappers."""
        return _WRAPPERS.sub("", name.removeprefix(self.strip_prefix))


class StoredWeights:
    """The model's tensors in one open checkpoint, which is the same for all ranks of ``group``."""

    def __init__(self, source: WeightSource, step: StepChoice, group: ProcessGroup | None) -> None:
        self._source = source
        operation = Operation(group, source.timeout)
        retry_if_replaced(lambda: self._open(step, operation))

    def _open(self, step: StepChoice, operation: Operation) -> None:
        with ExitStack() as on_error:
            with operation.meet("Loading weights") as comm:
                self.checkpoint = checkpoint = _open_servable(self._source, step)
                on_error.callback(checkpoint.close)
                with naming(checkpoint.name):
                    self.key = _find_model(checkpoint.tree, self._source.key)
                    tree = prune(checkpoint.tree, self.key or None)
                    nodes = tensor_nodes(checkpoint, tree).items()
                self.nodes = {str(path[-1]): node for path, node in nodes if path[:-1] == self.key}
                self.names = [self._source.served_name(name) for name in self.nodes]
                differ = comm.any(comm.broadcast(checkpoint.identity) != checkpoint.identity)
            if differ:
                raise ReplacedError(
                    f"The workers see different checkpoints at {self._source.path}. Name a step, "
                    "and check that all of them reach the same storage."
                )
            on_error.pop_all()

    def read(self, device: str = "cpu") -> Generator[tuple[str, torch.Tensor]]:
        """Yield the verified tensors, under the names that the model has for them."""
        named = list(zip(self.names, self.nodes.values(), strict=True))
        return read_tensors(self.checkpoint, named, device, self._source.timeout)

    def close(self) -> None:
        self.checkpoint.close()


def _open_servable(source: WeightSource, step: StepChoice) -> Checkpoint:
    """Open the step that is asked for. If the latest has diverged, open the last finite one."""
    place = locate(source.path, timeout=source.timeout, storage_options=source.storage_options)
    checkpoint = open_checkpoint(place, step=step, timeout=source.timeout)
    if checkpoint.summary.finite:
        return checkpoint
    if step is not None or checkpoint.name == str(place):
        log_and_warn(f"{checkpoint.name} holds NaN or infinity.")
        return checkpoint
    checkpoint.close()
    finder = StepFinder(place, source.timeout, lambda file, _: open_checkpoint(file))
    if (finite := finder.look(RunPosition(), None, time.monotonic()).checkpoint) is None:
        raise _nothing_to_serve(source)
    return finite


def _nothing_to_serve(source: WeightSource) -> CheckpointNotFoundError:
    message = f"{source.path} has no step that is whole and finite. `ckptfast ls` shows its steps."
    return CheckpointNotFoundError(errno.ENOENT, message)


def _find_model(tree: Node, key: str | None) -> KeyPath:
    """Return the key path of the model's state dict, among the dicts that hold tensors."""
    paths = [path for path, node in leaves(tree, into_tables=False) if type(node) is list and path]
    if key is not None:
        fitting = [path[:-1] for path in paths if key_name(path[:-1]) == (key or key_name(()))]
        if fitting:
            return fitting[0]
    # Parameters have dotted names, and an optimizer's moments and other values do not.
    found = list(dict.fromkeys(path[:-1] for path in paths if "." in str(path[-1])))
    likely = [path for path in found if path and path[-1] in _USUAL_KEYS] or found
    if key is None and len(likely) == 1:
        return likely[0]
    if not found:
        raise StateMismatchError("It holds no model's state dict. Save the model, or its own.")
    fact = "It holds several state dicts" if key is None else f"It has no state dict {key!r}"
    choices = " or ".join(repr(key_name(path)) for path in found[:8])
    raise StateMismatchError(f"{fact}. Set the option 'key' to {choices}.")


class FollowedWeights:
    """A host copy of the model in a run, to which each update applies only what has changed."""

    def __init__(self, source: WeightSource, group: ProcessGroup | None) -> None:
        self._source, self._group = source, group
        self._follower: Follower | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._key: KeyPath = ()
        self.step: int | None = None
        """The step that the copy holds, or ``None`` if that is not known."""

    def update(self, step: StepChoice) -> list[tuple[str, torch.Tensor]]:
        """Take a step, and return all its tensors, since a part of a fused layer cannot be set.

        After a failure the copy may hold no one step, so the next call checks all of it again.
        """
        try:
            try:
                self._take(self._follower or self._follow(step), step)
            except StateMismatchError:  # The step has other tensors than the copy.
                self._take(self._follow(step), step)
        except BaseException:
            self._follower = self.step = None
            raise
        if self.step is None:
            raise _nothing_to_serve(self._source)
        return [(self._source.served_name(name), tensor) for name, tensor in self._tensors.items()]

    def _take(self, follower: Follower, step: StepChoice) -> None:
        self._follower = follower
        if (report := follower.update(step=step)) is None:
            return
        for path in ((*self._key, name) for name in self._tensors if report.skipped):
            if any(key_name(path[: end + 1]) in report.skipped for end in range(len(path))):
                raise StateMismatchError(
                    f"The save of {report.path} left out {key_name(path)!r}. Save the whole model."
                )
        self.step = report.step

    def _follow(self, step: StepChoice) -> Follower:
        """Lay out the copy as the step is, keeping the tensors that fit. Return its follower."""
        source = self._source
        with closing(StoredWeights(source, step, self._group)) as stored:
            key, old = stored.key, self._tensors
            self._key, self._tensors = key, {}
            for name, (_, like) in zip(stored.nodes, stored.read("meta"), strict=True):
                kept = old.pop(name, None)
                if kept is None or (kept.shape, kept.dtype) != (like.shape, like.dtype):
                    kept = torch.empty_like(like, device="cpu")
                self._tensors[name] = kept
            saved = children(find(stored.checkpoint.tree, key))
        targets: Any = self._tensors
        for end in reversed(range(len(key))):
            parent = find(stored.checkpoint.tree, key[:end])
            if tag_of(parent) in (tags.LIST, tags.TUPLE):
                targets = [targets if i == key[end] else None for i, _ in children(parent)]
            else:
                targets = {key[end]: targets}
        return Follower(
            source.path,
            targets,
            self._group,
            select=key or None,
            exclude=[(*key, name) for name, _ in saved if name not in self._tensors] or None,
            timeout=source.timeout,
            storage_options=source.storage_options,
        )
