"""Tells gradients that an optimizer step has used from those that still wait for one.

torch keeps no record of that, and a program may train for hours before its first call of ckptfast.
So the global post-step hook marks one gradient in each step, from the import of ckptfast on.

A used gradient is still needed if the program carries it into the next step. Backward hooks find
that out in a job's first steps. A save that comes sooner has to assume that it is not needed, and
the job that resumes from it checks the assumption.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfast.errors import StateMismatchError
from ckptfast.gradient_marks import (
    Contents,
    StepMark,
    are_zeroed_in_place,
    contents_of,
    forget_hooks,
    gathered,
    holds_earlier_values,
    holds_values,
    mark_of,
    remove_mark,
    separate_version,
    set_mark,
    version_of,
    weak_hook,
)
from ckptfast.leftovers import DISCARDED, KEPT, ONCE, USED, Leftovers, Unoptimized
from ckptfast.step_hook import listeners

if TYPE_CHECKING:
    import torch

_WATCHED_STEPS = 2
"""A program that zeroes only in every n-th step carries its gradients into one of any two."""
_UNCHECKED = "unchecked_1", "unchecked_2", "unchecked_3", "unchecked_4"
"""These count a run's first steps for as long as each is the last one of its job."""
_UNTIL_NEXT_STEP = {"maybe_carried", "changed_next", "maybe_none", "dropped_zeros"}
_ASSUMED = "assumed_zeroed", "assumed_none", DISCARDED, KEPT, USED
FLAGS = "carried", *_ASSUMED, *sorted(_UNTIL_NEXT_STEP), *_UNCHECKED
"""What a save tells the job that resumes from it. docs/reference/format specifies each."""
_REMEDY = (
    "Resume from another step or start afresh, and zero or decay the gradients before each save. "
    f'Or go on inexactly: pass exclude="*/gradients" {ONCE}'
)
_ZEROES_IN_PLACE = (
    "This program zeroes its gradients in place. The checkpoint that it resumed from was saved "
    "before that showed, so a step has skipped parameters without a gradient, which an unbroken "
    f"run updates. {_REMEDY}"
)


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    """Return a value that changes when a parameter's gradient is written, replaced or dropped."""
    return None if (gradient := parameter.grad) is None else (id(gradient), version_of(gradient))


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
        self.leftovers = Leftovers(self.flat)
        self.unoptimized: dict[int, Unoptimized] = {}
        """The watchers whose cycles this optimizer marks, by the ``id`` of each parameter."""
        self.is_latest = False
        """Whether no other optimizer has stepped since this one."""
        self.restart((), ())
        self._changes = _WATCHED_STEPS - 1

    def restart(self, flags: Collection[str], parameters: Iterable[torch.Tensor]) -> None:
        """Forget what this job has seen, and take over the flags of the save that it restored."""
        self.flags, self._steps, parameters = (
            {*flags} - {DISCARDED, KEPT, USED},
            0,
            list(parameters),
        )
        self.leftovers.restart(flags, parameters)
        self.marked: torch.Tensor | None = None
        """The parameter whose gradient the last step has marked."""
        self.used: Contents | None = None
        """What that gradient was then."""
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
                remove_mark(parameter.grad)

    def use_flat(self, parameters: Iterable[tuple[torch.Tensor, list[slice]]]) -> None:
        """Watch FSDP1's flat parameters in the next steps. Autograd never reaches their parts."""
        if not self.flat and (flat := dict(parameters)):
            self.flat.update(flat)
            self._steps = 0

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
            if mark.reused and self.marked is not None and not self._watched:
                self.watch([self.marked])  # The program may have stopped zeroing.
        return flags if "assumed_zeroed" in flags else flags.difference(_UNCHECKED)

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Look at the gradients of these parameters in each backward pass until the next step."""
        while self._handles:
            self._handles.pop().remove()
        for each in self._watched.values():
            forget_hooks(each)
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
            separate_version(each.grad)
            self._stamps[key] = _stamp(each)
            # Under FSDP2 the other gradients show what one held, unless there are no others.
            reached = gathered(each) if len(self._watched) == 1 else each
            self._handles += (
                reached.register_hook(weak_hook(self._before_accumulation, key)),
                each.register_post_accumulate_grad_hook(weak_hook(self._after_accumulation, key)),
            )

    def _before_accumulation(self, key: int, new: torch.Tensor | None) -> None:
        """Note what a gradient holds. ``autograd.grad()`` calls this too, and adds nothing."""
        import torch

        if key not in self._watched:  # A step within this backward pass has removed the hook.
            return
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
        gradient = parameter.grad
        is_changed = _stamp(parameter) != self._stamps[key]
        if not self._found:
            self._found_changed = is_changed
        is_nonzero = key not in self._found or self._found[key].is_nonzero
        if is_nonzero := is_nonzero and "carried" not in self.flags:
            is_nonzero = holds_earlier_values(parameter, self.flat.get(parameter))
            if not is_nonzero and gradient is not None and (mark := mark_of(gradient)):
                self._found_zeros |= mark.version != version_of(gradient)
        self._found[key] = _Found(is_changed, is_nonzero)

    def _after_accumulation(self, key: int, parameter: Any) -> None:
        """Note that a backward pass has added to a gradient."""
        if key not in self._watched:
            return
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
        last = None if self.marked is None else self.marked.grad
        mark = None if last is None else mark_of(last)
        if last is not None and mark and mark.version == version_of(last) and not self._accumulated:
            return  # A wrapper's inner step has marked it.
        is_first = self.marked is None
        used = (each for each in parameters if each.requires_grad and each.grad is not None)
        # The same one as last time, if possible, since only its mark shows whether it was kept.
        if self.marked is None or last is None or not self.marked.requires_grad:
            if (marked := next(used, None)) is None:
                return
            self.marked = marked
        gradient: Any = self.marked.grad
        separate_version(gradient)
        if self._found and not self._accumulated:
            self._check_assignments()
        if self._steps and self._watched:
            self._keeps_zeros = self._found_zeros and not self._accumulated
        is_kept = mark or mark_of(gradient) or self._keeps_zeros
        reused = True if is_kept else None if is_first else False
        set_mark(gradient, version_of(gradient), reused)
        self.used = contents_of(self.marked)
        self.leftovers.after_own_step(self.marked)
        self._check_step(bool(reused))
        self._count_unchecked(reused is None)
        self._steps += 1
        if self._steps > _WATCHED_STEPS:
            self.flags -= {"assumed_zeroed", "assumed_none"}
        if self._steps <= _WATCHED_STEPS or "carried" in self.flags:
            self.watch(self.flat or [self.marked, *used])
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
            if found.is_nonzero and holds_values(gradient := self._watched[key].grad)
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
        gradient = None if self.marked is None else self.marked.grad
        if gradient is None or (mark := mark_of(gradient)) is None:
            return
        if "assumed_none" in self.flags and mark.version != version_of(gradient):
            self.flags.remove("assumed_none")
            raise StateMismatchError(_ZEROES_IN_PLACE)
        if _UNCHECKED[-1] in self.flags and holds_values(gradient):
            self.flags.remove(_UNCHECKED[-1])
            raise StateMismatchError(
                "Each job of this run has made one optimizer step, and this one has ended without "
                "zeroing its gradients. Each resume has zeroed them, so if the program carries "
                f"them over, its steps differ from those of an unbroken run. {_REMEDY}"
            )


_zeroings: weakref.WeakKeyDictionary[Any, Zeroing] = weakref.WeakKeyDictionary()


def stepped_by(optimizer: Any) -> Iterable[Any]:
    """Yield the parameters of all of an optimizer's groups."""
    return (each for group in optimizer.param_groups for each in group["params"])


def zeroing_of(optimizer: Any) -> Zeroing:
    """Return what is known of an optimizer's gradients. A wrapper shares it with the inner one."""
    if (zeroing := _zeroings.get(optimizer)) is None:
        groups = optimizer.param_groups
        shared = (each for other, each in _zeroings.items() if other.param_groups is groups)
        zeroing = _zeroings[optimizer] = next(shared, None) or Zeroing()
    return zeroing


def watcher_of(parameter: torch.Tensor) -> Unoptimized | None:
    """Return what watches the gradient of a parameter in no optimizer, if anything does."""
    found = (each.unoptimized.get(id(parameter)) for each in _zeroings.values())
    return next(filter(None, found), None)


def has_just_stepped() -> bool:
    """Return whether the gradients of the last optimizer step are still as it has left them."""
    latest = (each for each in _zeroings.values() if each.is_latest and each.used)
    return any(contents_of(each.marked) == each.used for each in latest)


def check_end_of_job() -> None:
    """Check what the resumes have assumed, where a job has made too few steps to show it."""
    for zeroing in list(_zeroings.values()):
        zeroing.check_end()


def _after_step(optimizer: Any) -> None:
    used = (own := zeroing_of(optimizer)).used
    own.after_step(stepped_by(optimizer))
    if used and own.used == used and own.is_latest:
        return  # A wrapper's inner step has been counted.
    for other in list(_zeroings.values()):
        other.is_latest = other is own
        if other is not own:
            other.leftovers.after_other_step(other.used)
        for each in other.unoptimized.values():
            each.after_step(other is own)


listeners.append(_after_step)
