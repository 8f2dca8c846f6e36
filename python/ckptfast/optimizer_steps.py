"""Tells gradients that an optimizer step has used from those that still wait for one.

torch keeps no record of that, and a program may train for hours before its first call of ckptfast.
So the global post-step hook marks one gradient in each step, from the import of ckptfast on.

A used gradient is still needed if the program carries it into the next step. Backward hooks find
that out in a job's first steps. A save that comes sooner has to assume that it is not needed, and
the job that resumes from it checks the assumption.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfast.errors import StateMismatchError
from ckptfast.step_hook import listeners

if TYPE_CHECKING:
    import torch

_ATTRIBUTE = "_ckptfast_step"
_WATCHED_STEPS = 2
"""A program that zeroes only in every n-th step carries its gradients into one of any two."""
_UNCHECKED = "unchecked_1", "unchecked_2", "unchecked_3", "unchecked_4"
"""These count a run's first steps for as long as each is the last one of its job."""
_UNTIL_NEXT_STEP = {"maybe_carried", "changed_next", "maybe_none", "dropped_zeros"}
FLAGS = "carried", "assumed_zeroed", "assumed_none", *sorted(_UNTIL_NEXT_STEP), *_UNCHECKED
"""What a save tells the job that resumes from it. docs/reference/format specifies each."""
_REMEDY = (
    "Resume from another step or start afresh, and zero or decay the gradients before each save. "
    'Or go on inexactly: pass exclude="*/gradients" when you resume.'
)
_ZEROES_IN_PLACE = (
    "This program zeroes its gradients in place. The checkpoint that it resumed from was saved "
    "before that showed, so a step has skipped parameters without a gradient, which an unbroken "
    f"run updates. {_REMEDY}"
)


class StepMark(NamedTuple):
    """The attribute that an optimizer step leaves on one of the gradients that it has used."""

    version: int
    """The gradient's version counter after the step."""
    reused: bool | None
    """Whether the program zeroes its gradients in place. Its first step cannot show that."""


def mark_of(gradient: torch.Tensor) -> StepMark | None:
    """Return what an optimizer step has left on this gradient, or ``None``."""
    mark = getattr(gradient, _ATTRIBUTE, None)
    return None if mark is None else StepMark(*mark)


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each in-place write, also to the shard of a ``DTensor``."""
    shard = getattr(tensor, "_local_tensor", tensor)
    return 0 if tensor.is_inference() else int(tensor._version + shard._version)


def mark_reused(gradient: torch.Tensor) -> None:
    """Note on a restored gradient that the program zeroes it in place, and that it is unused."""
    setattr(gradient, _ATTRIBUTE, (-1, True))


def are_zeroed_in_place(parameters: Iterable[torch.Tensor]) -> bool:
    """Return whether any of the unused gradients has outlived an optimizer step."""
    return any(each.grad is not None and mark_of(each.grad) for each in parameters)


def _is_nonzero(gradient: torch.Tensor | None) -> bool:
    """Return whether a gradient is known to hold anything but zeros."""
    import torch

    if gradient is None:
        return False
    gradient = getattr(gradient, "_local_tensor", gradient)
    if type(gradient) is not torch.Tensor:
        return (mark := mark_of(gradient)) is not None and mark.version == version_of(gradient)
    if gradient.is_meta or (gradient.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return bool((gradient._values() if gradient.is_sparse else gradient).any())


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    """Return a value that changes when a parameter's gradient is written, replaced or dropped."""
    return None if (gradient := parameter.grad) is None else (id(gradient), version_of(gradient))


def _separate_version(gradient: Any) -> None:
    """Give a gradient's shard its own version counter. FSDP2 shares one among several."""
    if getattr(getattr(gradient, "_local_tensor", None), "_base", None) is not None:
        gradient._local_tensor = gradient._local_tensor.data


def _gathered(parameter: torch.Tensor) -> Any:
    """Return what FSDP2 has given autograd in place of a parameter, or else the parameter."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in getattr(registry, "_module_state_mapping", {}).values():
        state = getattr(reference(), "__dict__", {})
        for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
            for each in getattr(group, "fsdp_params", ()):
                found = vars(each).get("_unsharded_param", parameter)
                if vars(each).get("sharded_param") is parameter and found.requires_grad:
                    return found
    return parameter


def _sample(gradient: torch.Tensor) -> torch.Tensor:
    """Return a copy of about 64 of a gradient's values."""
    values = getattr(gradient, "_local_tensor", gradient).detach().to_dense().flatten()
    return values[:: 1 + len(values) // 64].to("cpu", copy=True)


def _is_scaled_down(values: torch.Tensor, original: torch.Tensor) -> bool:
    """Return whether values differ from the original only as clipping or averaging makes them."""
    import torch

    size, limit, error = values.norm(), original.norm(), 4 * torch.finfo(values.dtype).eps
    is_parallel = (values * limit - original * size).norm() <= error * size * limit
    return bool(is_parallel and size <= limit * (1 + error))


def _current_pass() -> int:
    """Return a number that tells the running backward pass from all others."""
    import torch

    return torch._C._current_graph_task_id()


class _Found(NamedTuple):
    """What the backward passes since the last step have found in a gradient before adding to it."""

    is_changed: bool
    """Whether the latest one found it written to or replaced since that step."""
    is_nonzero: bool
    """Whether all of them found it nonzero."""


class Zeroing:
    """Finds out whether and how a program calls ``zero_grad()`` between two optimizer steps."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._watched: dict[int, torch.Tensor] = {}
        """The parameters that have hooks, by their ``id``."""
        self.flat: dict[torch.Tensor, list[slice]] = {}
        """FSDP1's flat parameters, which get the hooks, with the optimizer's parts of each."""
        self.restart((), ())
        self._changes = _WATCHED_STEPS - 1

    def restart(self, flags: Collection[str], parameters: Iterable[torch.Tensor]) -> None:
        """Forget what this job has seen, and take over the flags of the save that it restored."""
        self.flags, self._steps, parameters = set(flags), 0, list(parameters)
        self._marked: torch.Tensor | None = None
        """The parameter whose gradient the last step has marked."""
        self._skips = False
        """Whether the program assigns its gradients, but not all of them in each step."""
        self._keeps_zeros = "maybe_none" not in flags and are_zeroed_in_place(parameters)
        """Whether the program zeroes in place, which no mark shows once it replaces a gradient."""
        self._changes = _WATCHED_STEPS * ("changed_next" in flags)
        """Before how many steps in a row the program has changed the used gradients."""
        self.watch(parameters if self.flags & _UNTIL_NEXT_STEP - {"dropped_zeros"} else ())
        if "maybe_carried" in flags:
            self._accumulated.update(self._watched)
            self._found.update(dict.fromkeys(self._watched, _Found(False, True)))
        self._dropped: list[torch.Tensor] = []
        """The parameters whose restored zeros were taken to stand for ``None``."""
        if "dropped_zeros" in flags:
            self._dropped = [each for each in parameters if each.requires_grad]
        if "maybe_none" in flags:  # These zeros do not show that the program zeroes in place.
            for parameter in self._watched.values():
                vars(parameter.grad).pop(_ATTRIBUTE, None)

    def use_flat(self, parameters: Iterable[tuple[torch.Tensor, list[slice]]]) -> None:
        """Watch FSDP1's flat parameters in the next steps. Autograd never reaches their parts."""
        if not self.flat and (flat := dict(parameters)):
            self.flat, self._steps = flat, 0

    def flags_of_save(self, mark: StepMark | None) -> set[str]:
        """Return the flags of a save. ``mark`` is given if a step has used the gradients."""
        if mark is None and self._found and self.flags & {"changed_next", "maybe_none"}:
            self._note_change(self._found_changed)  # Only autograd.grad() has run so far.
        flags = self.flags - {"maybe_carried", "dropped_zeros"}
        if any(each.grad is None for each in self._dropped):
            flags.add("dropped_zeros")
        if mark is None and self._holds_used_gradients():
            flags.add("maybe_carried")
        if mark is not None and "carried" in flags:
            if self._changes >= _WATCHED_STEPS:
                flags.add("changed_next")
        elif mark is not None:
            flags.add("assumed_zeroed")
            if mark.reused is None:
                flags.add("maybe_none")
            if mark.reused and self._marked is not None and not self._watched:
                self.watch([self._marked])  # The program may have stopped zeroing.
        return flags if "assumed_zeroed" in flags else flags.difference(_UNCHECKED)

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Look at the gradients of these parameters in each backward pass until the next step."""
        while self._handles:
            self._handles.pop().remove()
        for each in self._watched.values():
            if not each._backward_hooks:  # Autograd would go on calling the empty dict of hooks.
                each._backward_hooks = None
        self._watched = {
            id(each): each
            for each in parameters
            if each.requires_grad and each.is_leaf and each.grad is not None
        }
        self._stamps: dict[int, tuple[int, int] | None] = {}
        self._found: dict[int, _Found] = {}
        self._accumulated: set[int] = set()
        self._computed: dict[int, torch.Tensor] = {}
        """A sample of the sum of each parameter's new gradients, while it may be needed."""
        self._found_changed = self._found_zeros = False
        """Whether the first pass found a changed gradient, and whether any found a zeroed one."""
        self._pass: int | None = None
        for key, each in self._watched.items():
            _separate_version(each.grad)
            self._stamps[key] = _stamp(each)
            # Under FSDP2 the other gradients show what one held, unless there are no others.
            reached = _gathered(each) if len(self._watched) == 1 else each
            self._handles += (
                reached.register_hook(self._hook(Zeroing._before_accumulation, key)),
                each.register_post_accumulate_grad_hook(
                    self._hook(Zeroing._after_accumulation, key)
                ),
            )

    def _hook(self, method: Callable[[Zeroing, int, Any], None], key: int) -> Any:
        """Return a tensor hook that calls a method, and keeps no parameter alive."""
        import torch

        reference = weakref.ref(self)

        def hook(tensor: Any) -> None:
            if (zeroing := reference()) is not None and key in zeroing._watched:
                method(zeroing, key, tensor)

        return torch.utils.hooks.unserializable_hook(torch.compiler.disable(hook))

    def _before_accumulation(self, key: int, new: torch.Tensor | None) -> None:
        """Note what a gradient holds. ``autograd.grad()`` calls this too, and adds nothing."""
        import torch

        if "maybe_none" in self.flags and not self._found:
            torch.autograd.Variable._execution_engine.queue_callback(self._after_first_pass)
        self._pass = _current_pass()
        self._look_at(key)
        if new is not None and self._found[key].is_nonzero and "assumed_zeroed" in self.flags:
            self._computed[key] = _sample(new) + self._computed.get(key, 0)

    def _after_first_pass(self) -> None:
        """Drop the restored zeros for which ``autograd.grad()`` has computed nothing."""
        if not self._accumulated and not self._found_changed:
            self._drop_zeros(self._watched.keys() - self._found.keys())

    def _drop_zeros(self, keys: Iterable[int]) -> None:
        """Set gradients to ``None``, as the ``zero_grad()`` after the save does by default."""
        for key in keys:
            self._dropped.append(self._watched[key])
            self._watched[key].grad = self._stamps[key] = None

    def _look_at(self, key: int) -> None:
        """Note what a gradient holds before the present backward pass has added to it."""
        parameter = self._watched[key]
        gradient = getattr(parameter, "_saved_grad_shard", parameter.grad)  # FSDP1 puts it aside.
        is_changed = _stamp(parameter) != self._stamps[key]
        if not self._found:
            self._found_changed = is_changed
        is_nonzero = key not in self._found or self._found[key].is_nonzero
        if is_nonzero := is_nonzero and "carried" not in self.flags:
            if gradient is not None and parameter in self.flat:
                is_nonzero = any(_is_nonzero(gradient[part]) for part in self.flat[parameter])
            else:
                is_nonzero = _is_nonzero(gradient)
            if not is_nonzero and gradient is not None and (mark := mark_of(gradient)):
                self._found_zeros |= mark.version != version_of(gradient)
        self._found[key] = _Found(is_changed, is_nonzero)

    def _after_accumulation(self, key: int, parameter: Any) -> None:
        """Note that a backward pass has added to a gradient."""
        if self._pass != (now := _current_pass()) and hasattr(parameter, "_local_tensor"):
            # FSDP2 calls only this hook, so the other gradients must show what this one held.
            self._pass, others = now, [each for each in self._watched if each != key]
            for other in others:
                self._look_at(other)
            mark, version = mark_of(parameter.grad), version_of(parameter.grad) - 1
            is_changed = (id(parameter.grad), version) != self._stamps[key]
            is_nonzero = any(self._found[other].is_nonzero for other in others) or bool(
                mark and mark.version == version
            )
            was_nonzero = key not in self._found or self._found[key].is_nonzero
            self._found[key] = _Found(is_changed, is_nonzero and was_nonzero)
        if not self._accumulated:
            others = [each for each in self._watched if each != key]
            is_changed = (key in self._found and self._found[key].is_changed) or any(
                _stamp(self._watched[other]) != self._stamps[other] for other in others
            )
            if "maybe_none" in self.flags and not is_changed:
                self._drop_zeros(others)
            self._note_change(is_changed and not self.flat)
        self._accumulated.add(key)

    def _note_change(self, is_changed: bool) -> None:
        """Note whether gradients changed between the step or restore and the next backward pass."""
        if "changed_next" in self.flags and not is_changed:
            raise StateMismatchError(
                "This program carries gradients over from step to step. It zeroed or changed "
                f"them after the save, and the resumed job has skipped that. {_REMEDY}"
            )
        if is_changed or self._steps:
            self.flags.difference_update(_UNCHECKED)
        self.flags -= {"changed_next", "maybe_none"}
        self._changes = self._changes + 1 if is_changed else 0

    def after_step(self, parameters: Iterable[torch.Tensor]) -> None:
        """Mark one gradient as used, and learn from the backward passes since the last step."""
        last = None if self._marked is None else self._marked.grad
        mark = None if last is None else mark_of(last)
        if last is not None and mark and mark.version == version_of(last) and not self._accumulated:
            return  # A wrapper's inner step has marked it.
        is_first = self._marked is None
        used = (each for each in parameters if each.requires_grad and each.grad is not None)
        # The same one as last time, if possible, since only its mark shows whether it was kept.
        if self._marked is None or last is None or not self._marked.requires_grad:
            if (marked := next(used, None)) is None:
                return
            self._marked = marked
        gradient: Any = self._marked.grad
        _separate_version(gradient)
        if self._found and not self._accumulated:
            self._check_assignments()
        if self._steps and self._watched:
            self._keeps_zeros = self._found_zeros and not self._accumulated
        is_kept = mark or mark_of(gradient) or self._keeps_zeros
        reused = True if is_kept else None if is_first else False
        # A plain tuple, so that a gradient can be pickled and read without ckptfast.
        setattr(gradient, _ATTRIBUTE, (version_of(gradient), reused))
        self._check_step(bool(reused))
        self._count_unchecked(reused is None)
        self._steps += 1
        if self._steps > _WATCHED_STEPS:
            self.flags -= {"assumed_zeroed", "assumed_none"}
        if self._steps <= _WATCHED_STEPS or "carried" in self.flags:
            self.watch(self.flat or [self._marked, *used])
        elif self._watched:
            self.watch(())

    def _check_assignments(self) -> None:
        """Learn from a step whose gradients the script has assigned from ``autograd.grad()``.

        Nothing shows whether it has read the used gradients, so nonzero ones count as carried.
        """
        import torch

        self._skips |= len(self._found) < len(self._watched) or "assumed_none" in self.flags
        self._note_change(self._found_changed)
        gradients: dict[int, Any] = {
            key: gradient
            for key, found in self._found.items()
            if found.is_nonzero and _is_nonzero(gradient := self._watched[key].grad)
        }
        if gradients:
            self.flags.add("carried")
        if gradients and not self._skips and gradients.keys() <= self._computed.keys():
            assigned = torch.cat([_sample(each) for each in gradients.values()])
            if _is_scaled_down(assigned, torch.cat([self._computed[key] for key in gradients])):
                self.flags.discard("assumed_zeroed")  # It has overwritten the used gradients.

    def _holds_used_gradients(self) -> bool:
        """Return whether a backward pass has added to a used gradient, with no zeroing since."""
        return any(
            found.is_nonzero and key in self._accumulated and self._watched[key].grad is not None
            for key, found in self._found.items()
        )

    def _check_step(self, is_reused: bool) -> None:
        """Note whether the step used earlier gradients. Raise if a restore assumed otherwise."""
        flags = self.flags
        if self._holds_used_gradients():
            flags.add("carried")
        if flags >= {"carried", "assumed_zeroed"}:
            raise StateMismatchError(
                "This program carries gradients over from step to step. The checkpoint that it "
                "resumed from was saved before that showed, and lacks them, so the steps since "
                f"then differ from those of an unbroken run. {_REMEDY}"
            )
        if "assumed_none" in flags and is_reused:
            raise StateMismatchError(_ZEROES_IN_PLACE)
        if any(each.grad is None for each in self._dropped):
            flags.add("assumed_none")
        flags -= _UNTIL_NEXT_STEP
        self._dropped = []

    def _count_unchecked(self, is_first: bool) -> None:
        """Count this step if no job of the run has shown yet what follows a step."""
        count = sum(number for number, flag in enumerate(_UNCHECKED, 1) if flag in self.flags)
        self.flags.difference_update(_UNCHECKED)
        if (
            is_first
            and "carried" not in self.flags
            and (count or "assumed_zeroed" not in self.flags)
        ):
            self.flags.add(_UNCHECKED[min(count, len(_UNCHECKED) - 1)])

    def check_end(self) -> None:
        """Raise if what followed the job's last step contradicts what a restore has assumed.

        Gradients that are still there prove little, since a job may stop just before its
        ``zero_grad()``. That is only an error once each of a run's first four jobs has done so.
        """
        gradient = None if self._marked is None else self._marked.grad
        if gradient is None or (mark := mark_of(gradient)) is None:
            return
        if "assumed_none" in self.flags and mark.version != version_of(gradient):
            self.flags.remove("assumed_none")
            raise StateMismatchError(_ZEROES_IN_PLACE)
        if _UNCHECKED[-1] in self.flags and _is_nonzero(gradient):
            self.flags.remove(_UNCHECKED[-1])
            raise StateMismatchError(
                "Each job of this run has made one optimizer step, and this one has ended without "
                "zeroing its gradients. Each resume has zeroed them, so if the program carries "
                f"them over, its steps differ from those of an unbroken run. {_REMEDY}"
            )


_zeroings: weakref.WeakKeyDictionary[Any, Zeroing] = weakref.WeakKeyDictionary()


def _parameters(optimizer: Any) -> Iterable[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def zeroing_of(optimizer: Any) -> Zeroing:
    """Return what is known of an optimizer's gradients. A wrapper shares it with the inner one."""
    if (zeroing := _zeroings.get(optimizer)) is None:
        groups = optimizer.param_groups
        shared = (each for other, each in _zeroings.items() if other.param_groups is groups)
        zeroing = _zeroings[optimizer] = next(shared, None) or Zeroing()
    return zeroing


def check_end_of_job() -> None:
    """Check what the resumes have assumed, where a job has made too few steps to show it."""
    for zeroing in list(_zeroings.values()):
        zeroing.check_end()


listeners.append(lambda optimizer: zeroing_of(optimizer).after_step(_parameters(optimizer)))
