"""The errors and the warning that ckptfast raises."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from ckptfast.records import KeyPath, Problem, RestoreReport

E = TypeVar("E", bound="CheckpointError")
logger = logging.getLogger("ckptfast")
on_command_line = ContextVar("on_command_line", default=False)


class CheckpointError(Exception):
    """Base class of every ckptfast error."""

    report: RestoreReport | None = None
    """What a failed ``restore`` had found or changed. ``None`` for other calls."""
    rank: int | None = None
    """The rank whose failure this passes on, or ``None`` if it arose in this process."""
    _subject = ""
    """The checkpoint that the message is known to name."""
    _from_background_save = False
    """Whether a call raises it on behalf of an earlier background save."""
    _raised_elsewhere = False
    """Whether it only says that another rank raised such an error in place of this save."""

    def _about(self: E, checkpoint: str) -> E:
        """Record that the message already names this checkpoint, and return the error itself."""
        self._subject = checkpoint
        return self


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged or incomplete. The fields are those of the first ``Problem``."""

    file: str = ""
    cause: str = ""
    key: KeyPath | None = None
    offset: int | None = None


class UnsupportedFormatError(CheckpointError):
    """The file is something else, or needs a newer ckptfast."""


class UnsupportedTypeError(CheckpointError):
    """A value cannot be saved, or cannot be rebuilt, under the settings given."""


class StateMismatchError(CheckpointError):
    """The checkpoint does not fit the targets or the selection."""


class CoordinationError(CheckpointError):
    """Another process failed, disagreed, did not answer, or holds the run folder."""


class StorageError(CheckpointError, OSError):
    """Storage failed or stopped making progress. ``errno`` gives the cause."""

    file: str = ""
    """The file or folder on which a system call failed, if it was one."""


class CommitUnknownError(CheckpointError):
    """The path holds the old checkpoint or the new one, whole, but it is not known which."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but not quite as its caller may expect."""


def corrupt(
    message: str, problem: Problem, cls: type[CorruptCheckpointError] = CorruptCheckpointError
) -> CorruptCheckpointError:
    """Return a ``CorruptCheckpointError`` with this message and the fields of ``problem``."""
    error = cls(message)
    vars(error).update(vars(problem))
    return error


def problem_of(error: CorruptCheckpointError) -> Problem:
    """Return the file, cause, key and offset of a corruption error as a ``Problem`` record."""
    return Problem(
        file=error.file, cause=error.cause or str(error), key=error.key, offset=error.offset
    )


@contextmanager
def naming(checkpoint: str) -> Iterator[None]:
    """Prefix the checkpoint's name to mismatch and type errors that are raised in this context."""
    try:
        yield
    except (StateMismatchError, UnsupportedTypeError) as error:
        if error._subject != checkpoint:
            error.args, error._subject = (f"{checkpoint}: {error}",), checkpoint
        raise


def option(name: str, value: str = "") -> str:
    """Spell an option for a message: ``--name`` on the command line, ``name=value`` in Python."""
    return f"--{name.replace('_', '-')}" if on_command_line.get() else f"{name}={value}"


def leave_out() -> str:
    """Return the advice to exclude a key, for an error about a value that cannot be loaded."""
    return f"leave this key out with {option('exclude')}"


def allow_pickles() -> str:
    """Return the advice to allow pickles, which some classes take in place of their methods."""
    where = "" if on_command_line.get() else " (to the Checkpointer or Follower, if you use one)"
    return f"pass {option('allow_pickle', 'True')}{where}"


def warn(message: str) -> None:
    """Issue a ``CheckpointWarning`` at the first caller outside this library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("ckptfast."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def log_and_warn(message: str) -> None:
    """Log a warning as well as issuing it, since a job's warnings are often filtered out."""
    logger.warning("%s", message)
    warn(message)
