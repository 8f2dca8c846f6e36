"""Lets a test watch, delay or fail the calls that ckptfast makes to a file system."""

import contextlib
import errno
import functools
import itertools
import threading
from unittest import mock

import ckptfast
from ckptfast.storage.local import LocalLocation
from ckptfast.storage.local_writer import LocalWriter

WRITES = "create", "hard_link", "commit"
_METHODS = "kind", "children", "open", "create", "hard_link", "remove", "sweep", "sync"

ckptfast.Checkpointer  # noqa: B018  # This imports the local tier's subclass of LocalLocation.


@contextlib.contextmanager
def intercepted(hook):
    """Call ``hook(action, path)`` before each storage call, on the thread that makes the call.

    The action is the name of the method. A file's commit is followed by the action "committed".
    """

    def wrap(action, method):
        @functools.wraps(method)
        def wrapper(self, *args, **kwargs):
            path = self.name if action == "commit" else str(self)
            hook(action, path)
            result = method(self, *args, **kwargs)
            if action == "commit":
                hook("committed", path)
            return result

        return wrapper

    locations = LocalLocation, *LocalLocation.__subclasses__()
    methods = [(kind, name) for kind in locations for name in _METHODS if name in vars(kind)]
    with contextlib.ExitStack() as stack:
        for kind, name in *methods, (LocalWriter, "commit"):
            stack.enter_context(mock.patch.object(kind, name, wrap(name, getattr(kind, name))))
        yield


def is_step_in(folder, path):
    """Return whether ``path`` is a step of ``folder``, a file in one, or a step's intent file."""
    return path.startswith((f"{folder}/step-", f"{folder}/.step-"))


def before_writing_steps(folder, call):
    """Return a context in which ``call()`` precedes each new file of a step in ``folder``."""
    return intercepted(
        lambda action, path: (
            action in ("create", "hard_link") and is_step_in(folder, path) and call()
        )
    )


def after_commit_of(file, call):
    """Return a context in which ``call()`` follows each commit of ``file``."""
    return intercepted(lambda action, path: (action, path) == ("committed", str(file)) and call())


def interrupt():
    raise KeyboardInterrupt


def interrupt_at(nth, is_caller=lambda: threading.current_thread() is threading.main_thread()):
    """Return a context that raises ``KeyboardInterrupt`` at the caller's ``nth`` storage call."""
    calls = itertools.count()
    return intercepted(lambda action, path: is_caller() and next(calls) == nth and interrupt())


def fills_up(folder, room):
    """Return a context in which every write to a step of ``folder`` fails after ``room`` writes."""
    writes = itertools.count()

    def hook(action, path):
        if action in WRITES and is_step_in(folder, path) and next(writes) >= room:
            raise ckptfast.StorageError(errno.ENOSPC, f"Cannot write {path}: No space left")

    return intercepted(hook)
