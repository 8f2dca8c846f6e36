"""Plans the restore of a module: its tensors are filled, then given to its ``load_state_dict``.

Where a submodule has custom loading code, it gets new tensors instead, as from ``torch.load``, and
it decides which keys and shapes fit.
"""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.walk import (
    children,
    is_mapping,
    is_optimizer,
    tags_of,
    unwrap,
    without_wrapper,
)
from ckptfast.markers import FlatShard
from ckptfast.reading.fill import dtype_of
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, leaves, tensors
from ckptfast.restoring.buffers import AttributePlanner
from ckptfast.restoring.diagnosis import buffer_advice, mismatch_error
from ckptfast.restoring.module_loading import (
    CustomLoading,
    LoadCall,
    copy_rejected_keys,
    custom_loading,
    is_newer_than_checkpoint,
    skip_load_state_dict,
)
from ckptfast.restoring.plan import NOTHING, Deferred, Fill, LiveModule, NamedParameter, Plan, Stage
from ckptfast.restoring.stateful import is_tensor_like, match_stateful
from ckptfast.restoring.tensors import LiveTensor, live_signature, saved_signature
from ckptfast.restoring.values import STATE_DICT_TAGS, ValuePlanner, match_value, refuse_kind
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.frameworks import deepspeed, fsdp2
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.frameworks.partitions import ModuleStandIn
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    own_metadata,
    owner_of,
    prefixes_of,
)
from ckptfast.tree.refusal import restoring
from ckptfast.tree.unlisted import has_nonscalar_attributes

_CONFIGURED = nn.modules.batchnorm._NormBase, nn.modules.loss._Loss
"""The modules in which a buffer is ``None`` because of an argument, and training never sets it."""


def register_module(plan: Plan, module: nn.Module, path: KeyPath, adapters: Adapters) -> ModuleInfo:
    """Inspect a module, and enter its parameters in the plan so that optimizers can name them."""
    with restoring(path):
        info = adapters.inspect(module)
    plan.meta_devices.append(functools.cache(lambda: fsdp2.meta_devices(module)))
    for key, parameter in info.parameters.items():
        plan.name_parameter(NamedParameter((*path, key), parameter, None))
    return info


class ModuleMatch:
    """Plans the restore of one module, and later loads its state and records what it accepted."""

    def __init__(self, plan: Plan, module: nn.Module, path: KeyPath, adapters: Adapters) -> None:
        self._plan, self._module, self._path = plan, module, path
        self._info = register_module(plan, module, path, adapters)
        with restoring(path):
            deepspeed.check_module(module, self._info.submodules, restoring=True)
        # No custom loading code could work on a part of a flattened parameter.
        is_whole = not isinstance(module, ModuleStandIn)
        self._custom = custom_loading(self._info.submodules) if is_whole else {}
        self._values: dict[str, Deferred] = {}
        self._targets: list[LiveTensor] = []
        """The live tensors for which there is a saved one."""
        self._absent: list[str] = []
        """Keys that were not saved, and that the module will be asked to do without."""
        self._offered: list[str] = []
        """Saved keys that the module lacks, and that its custom loading code may translate."""
        self._new_buffers: list[str] = []
        """The keys of blank buffers, which the saved tensors replace."""
        self._wanted = self._taken = 0
        self._fitting_cases: set[Hashable] = set()
        """The pairs of signatures for which a tensor was filled with nothing to report."""

    def match(self, node: Node) -> None:
        """Pair the module's keys with the saved ones, and plan the call that loads them."""
        plan, path, state = self._plan, self._path, self._info.state
        if not isinstance(state, Mapping):
            match_stateful(plan, self._module, node, path)
            return
        if not is_mapping(node) or is_optimizer(node):
            refuse_kind(plan, path, node, self._module)
            return
        saved, absent = dict(children(node)), []
        for key, live in state.items():
            if key not in saved:
                absent.append(key)
            elif (child := plan.resolve(saved.pop(key), (*path, key), live)) is not NOTHING:
                self._wanted += 1
                self._taken += 1
                self._match_key(key, live, child)
            else:
                self._keep_live(key)
        metadata = self._saved_metadata(unwrap(node))
        custom: dict[Any, CustomLoading] = {
            key: self._custom_loading_of(key) for key in saved if type(key) is str
        }
        self._note_absent(absent, metadata, may_translate=CustomLoading.VALUES in custom.values())
        for label, child in saved.items():
            if type(label) is str and self._is_blank_buffer(label):
                own = plan.resolve(child, (*path, label))
                if own is NOTHING or self._replace_buffer(label, own):
                    continue
            offer = None
            if custom.get(label) and STATE_DICT_TAGS.isdisjoint(tags_of(child)):
                offer = functools.partial(self._offer, str(label), child)
            plan.add_unclaimed((*path, label), child, offer)
        is_partitioned = any(isinstance(each, FlatShard) for each in self._info.parameters.values())
        plan.modules.append(LiveModule(path, self._info, is_partitioned))
        _refuse_meta_tensors(plan, path, self._info, self._targets)
        plan.add_action(Stage.MODULES, path, lambda: self._load(metadata))

    def gets_something(self) -> bool:
        """Return whether at least one saved key will be passed to the module."""
        return bool(self._taken or self._offered)

    def gets_nothing(self) -> bool:
        """Return whether the module has selected keys, and the checkpoint has none for it."""
        return bool(self._wanted) and not self.gets_something()

    def _keep_live(self, key: str) -> None:
        """Pass a key's live value to ``load_state_dict``, so that it stays as it is."""
        if not is_lazy(self._info.state[key]):
            self._values[key] = functools.partial(self._info.state.__getitem__, key)

    def _match_key(self, key: str, live: Any, node: Node) -> None:
        """Plan the value of one key that both the module and the checkpoint have."""
        plan, here = self._plan, (*self._path, key)
        is_empty = plan.resumes and type(live) is torch.Tensor and not live.numel()
        if is_empty and self._is_blank_buffer(key) and self._replace_buffer(key, node, live):
            return
        is_custom = self._custom_loading_of(key) == CustomLoading.VALUES
        value: Deferred | None
        is_tensor = isinstance(live, LiveTensor) and key.rpartition(".")[2] != "_extra_state"
        if is_tensor and leaves.is_plain(live, node):
            value = self._match_tensor(key, live, unwrap(node)[0], is_custom=is_custom)
        elif is_custom or not is_tensor:
            value = match_value(plan, node, live, here)
        else:
            value = leaves.match_composite(plan, live, node, here)
            self._targets.append(live)
        if value is not None:
            self._values[key] = value

    def _is_blank_buffer(self, key: str) -> bool:
        """Return whether a resume finds a persistent buffer that is ``None`` or has no elements.

        Training gives such a buffer its shape. Custom loading code decides on its own keys.
        """
        if not self._plan.resumes or isinstance(self._module, ModuleStandIn):
            return False
        module, prefix, *_ = self._owner(key)
        live = module._buffers.get(name := key[len(prefix) :], NOTHING)
        return (
            (live is None or (type(live) is torch.Tensor and not live.numel()))
            and name not in module._non_persistent_buffers_set
            and not isinstance(module, _CONFIGURED)
            and self._custom_loading_of(key) != CustomLoading.VALUES
        )

    def _replace_buffer(self, key: str, node: Node, live: torch.Tensor | None = None) -> bool:
        """Plan to replace a blank buffer, if a dense tensor of another shape was saved for it."""
        plan, here, node = self._plan, (*self._path, key), without_wrapper(node, tags.PER_RANK)
        if type(node) is not list or (
            live is not None and (live.is_meta or live.shape == plan.saved.entry(node[0]).shape)
        ):
            return False
        planner = AttributePlanner(plan, LiveModule(self._path, self._info, is_partitioned=False))
        self._values[key] = planner.value(node, NOTHING if live is None else live, here)
        self._new_buffers.append(key)
        plan.result.matched.append(here)
        return True

    def _match_tensor(
        self, key: str, live: Any, number: int, *, is_custom: bool
    ) -> Deferred | None:
        """Plan to read a dense tensor in place, or into a new one that the module then copies.

        ``is_custom`` says that custom loading code sees the key. Returns ``None`` after a refusal.
        """
        plan, here = self._plan, (*self._path, key)
        is_parameter = self._info.parameters.get(key) is live
        entry, form = plan.saved.entry(number), None if is_custom else live_signature(live)
        fill: Fill | None
        if (case := (form, saved_signature(entry))) in self._fitting_cases:
            plan.add(fill := Fill(here, number, live))
            plan.result.matched.append(here)
        elif is_custom and not tensors.is_placeholder(live):
            fill = tensors.plan_copy(plan, here, live, number)
        elif self._needs_converting(live, number, is_parameter=is_parameter):
            fill = tensors.plan_copy(plan, here, live, number)
            if fill is not None:
                plan.preparations.append(functools.partial(self._check_converted, live, fill))
        else:
            fill = tensors.plan_fill(plan, here, live, number)
            if form and fill and not fill.allocate and key_name(here) not in plan.result.casts:
                self._fitting_cases.add(case)
        if fill is None:
            if id(live) in self._buffers and entry.shape != tensors.shape_of(live):
                plan.result.advice[buffer_advice(plan)] = None
            return None
        self._targets.append(live)
        if is_parameter:
            plan.name_parameter(NamedParameter(here, live, fill, form))
        else:
            fill.maybe_copy = id(live) not in self._buffers
        if is_custom and fill.live is not None:  # A placeholder, which has adopted the saved value.
            return lambda: live.detach().clone() if torch.is_tensor(live) else live
        return fill.value

    def _needs_converting(self, live: Any, number: int, *, is_parameter: bool) -> bool:
        """Return whether a saved tensor cannot be read into the live one, but torch can copy it."""
        entry = self._plan.saved.entry(number)
        if not isinstance(live, torch.Tensor) or is_lazy(live):
            return False
        if entry.shape != live.shape:
            return entry.shape == (1,) and not live.dim() and not live.is_meta
        dtype = dtype_of(self._plan.saved.checkpoint, entry)
        return not (is_parameter or tensors.may_cast(dtype, live.dtype) or live.is_meta)

    def _check_converted(self, live: torch.Tensor, fill: Fill) -> None:
        """Refuse a buffer's change of dtype, as from float to bool, unless it keeps every value."""
        saved = local_tensor(fill.value())
        self._plan.result.resized.pop(key_name(fill.path), None)
        if not tensors.may_cast(saved.dtype, live.dtype) and (
            saved.is_complex()
            or live.is_complex()
            or not torch.equal(saved.to(live.dtype).double(), saved.double())
        ):
            tensors.check_fit(self._plan, fill.path, live, tuple(live.shape), saved.dtype)

    @functools.cached_property
    def _buffers(self) -> set[int]:
        """The ``id`` of every registered buffer in the module."""
        return {id(t) for sub in self._info.submodules for t in sub.module._buffers.values()}

    @functools.cached_property
    def _submodules(self) -> dict[str, Submodule]:
        """The submodules, by the canonical prefix of their keys."""
        return {sub.canonical: sub for sub in self._info.submodules}

    def _owner(self, key: str) -> Submodule:
        """Return the innermost submodule that a key belongs to."""
        return owner_of(self._submodules, key)

    def _custom_loading_of(self, key: str) -> CustomLoading:
        """Return the strongest custom loading among the submodules that enclose a key."""
        if not self._custom:
            return CustomLoading.NONE
        return max(self._custom.get(prefix, CustomLoading.NONE) for prefix in prefixes_of(key))

    def _own_key(self, key: str) -> str:
        """Return a canonical key as the module spells it, with wrappers such as ``module.``."""
        if self._info.own_keys is None:
            return key
        owner = self._owner(key)
        return self._info.own_keys.get(key, owner.in_keys + key[len(owner.canonical) :])

    def _note_absent(self, absent: list[str], metadata: Deferred, *, may_translate: bool) -> None:
        """Record as missing the live keys that were not saved, unless tied, excluded or too new.

        ``may_translate`` says that custom loading code may make them from other saved keys, in
        which case the answer waits for ``load_state_dict``.
        """
        plan = self._plan
        filled = set(map(tensors.memory_key, self._targets)) if absent else set()
        for key in absent:
            here, live, owner = (*self._path, key), self._info.state[key], self._owner(key)
            if tensors.is_dense(live) and tensors.memory_key(live) in filled:
                plan.result.matched.append(here)
            elif not plan.expects(here):
                pass  # It is not selected, or was left out.
            elif is_newer_than_checkpoint(
                owner.module, key[len(owner.canonical) :], metadata().get(owner.canonical[:-1], {})
            ):
                plan.result.skipped[key_name(here)] = "the checkpoint is older than this counter"
            else:
                self._wanted += 1
                self._absent.append(key)
                is_uncertain = self._custom_loading_of(key) and (
                    may_translate or not _holds_tensors(live)
                )
                (plan.result.maybe_missing if is_uncertain else plan.result.missing)[here] = live
                continue
            self._keep_live(key)

    def _offer(self, key: str, node: Node) -> None:
        """Plan to pass a saved key that the module lacks to its custom loading code."""
        here = (*self._path, key)
        if (node := self._plan.resolve(node, here)) is not NOTHING:
            self._values[key] = ValuePlanner(self._plan).value(node, NOTHING, here)
            self._offered.append(key)
            self._plan.result.maybe_unexpected[here] = node

    def _saved_metadata(self, node: dict[str, Any]) -> Deferred:
        """Plan the saved ``state_dict()._metadata``, which has the version of each submodule."""
        if node["t"] != tags.ORDERED_DICT:
            return dict
        empty = ValuePlanner(self._plan).value({**node, "k": [], "v": []}, NOTHING, self._path)
        return lambda: getattr(empty(), "_metadata", {})

    def _load(self, saved_metadata: Deferred) -> None:
        """Give the restored values to the module, and raise if it reports keys that must match."""
        values = {key: value() for key, value in self._values.items()}
        for key in self._new_buffers:
            module, prefix, *_ = self._owner(key)
            setattr(module, key[len(prefix) :], values[key])
        if isinstance(self._module, ModuleStandIn):
            self._module.load(values)
            return
        if not (self._custom or self._absent) and skip_load_state_dict(self._module, values):
            return
        state: Any = OrderedDict((self._own_key(key), value) for key, value in values.items())
        # A submodule with no saved version follows the present layout, if its keys show that.
        uncertain = [*self._absent, *self._offered]
        unlike = {prefix[:-1] for key in uncertain for prefix in prefixes_of(key)}
        present = getattr(self._info.state, "_metadata", {})
        metadata = {prefix: entry for prefix, entry in present.items() if prefix not in unlike}
        state._metadata = own_metadata(self._module, {**metadata, **saved_metadata()})

        strict = self._plan.saved.options.strict
        own = {*values, *self._absent}.difference(self._offered)
        loading = LoadCall(self._module, set(map(self._own_key, own)), strict=strict)
        try:
            loading.run(state)
        except Exception as error:
            if self._record_answer(loading, accepted=False):
                raise mismatch_error(self._plan) from error
            raise
        self._record_answer(loading, accepted=True)
        result = self._plan.result
        if strict and (result.missing or result.unexpected):
            raise mismatch_error(self._plan)
        if self.gets_nothing():
            result.unmatched_modules.append(self._path)
            raise mismatch_error(self._plan)
        if loading.unexpected:
            before = self._info.state
            rejected = [k for k in values if k in before and self._own_key(k) in loading.unexpected]
            if rejected:
                copy_rejected_keys(self._module, before, {key: values[key] for key in rejected})

    def _record_answer(self, loading: LoadCall, *, accepted: bool) -> bool:
        """Enter the keys that ``load_state_dict`` found missing or unexpected in the plan's result.

        ``accepted`` is false if that call raised. Returns whether it objected to any key.
        """
        result = self._plan.result
        for key in self._values if loading.missing else ():
            if self._own_key(key) in loading.missing and (*self._path, key) in result.matched:
                result.matched.remove((*self._path, key))  # A hook has thrown it away.
                result.maybe_missing[(*self._path, key)] = self._info.state[key]
                self._absent.append(key)
        missing = [key for key in self._absent if self._own_key(key) in loading.missing]
        unexpected = [key for key in self._offered if self._own_key(key) in loading.unexpected]
        self._offered = [k for k in self._offered if self._own_key(k) not in loading.unexpected]
        lenient = accepted and self._plan.saved.options.strict  # It was not asked to be lenient.
        for key in (*missing, *unexpected):
            here = (*self._path, key)
            value = self._values[key]() if key in unexpected else self._info.state[key]
            if lenient and not _holds_tensors(value):
                result.skipped[key_name(here)] = (
                    "it holds no tensor, and its module does without it"
                )
            else:
                result.confirm([here])
        for key in self._absent if accepted else ():
            here = (*self._path, key)
            if self._own_key(key) in loading.missing:
                continue
            if self._offered and here in result.maybe_missing:
                result.matched.append(here)  # It has been made from the keys that were offered.
            elif _holds_tensors(self._info.state[key]):
                result.confirm([here])
            else:
                result.missing.pop(here, None)
                result.skipped[key_name(here)] = "not saved, which its module allows"
        return bool(missing or unexpected)


def _holds_tensors(value: Any) -> bool:
    """Return whether a value is or contains a tensor, an array or a stateful object."""
    return containers.contains(value, is_tensor_like)


def _refuse_meta_tensors(
    plan: Plan, path: KeyPath, info: ModuleInfo, restored: list[LiveTensor]
) -> None:
    """Refuse each tensor of a module that is on the meta device and not among ``restored``."""
    filled = set(map(id, restored))
    for module, prefix, *_ in info.submodules:
        attributes = vars(module) if has_nonscalar_attributes(module) else {}
        for name, value in itertools.chain(
            module._parameters.items(), module._buffers.items(), attributes.items()
        ):
            if id(value) in filled or not isinstance(value, torch.Tensor) or not value.is_meta:
                continue
            if key_name(here := (*path, prefix + name)) not in plan.result.mismatched:
                why = "is no part of state_dict()"
                if prefix + name in info.state:
                    why = "nothing would be restored into it"
                plan.refuse(
                    here,
                    f"it is on the meta device, and {why}",
                    "Create such tensors on a real device, or call to_empty() and initialise them, "
                    "before you restore.",
                )
