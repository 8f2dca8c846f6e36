"""What ``torch.cuda`` is for a real GPU, this module is for the test device."""

import contextlib
import threading

from tests.support.gpu.driver import library

_thread = threading.local()
_streams = []


class Stream:
    def __init__(self, device=None):
        self.cuda_stream = library.NewStream(0) if _streams else 0
        _streams.append(self)

    def query(self):
        return library.IsIdle(0, self.cuda_stream)

    def synchronize(self):
        library.Synchronize(0, self.cuda_stream)

    def wait_stream(self, other):
        library.WaitForStream(0, self.cuda_stream, other.cuda_stream)


Stream()


def default_stream(device=None):
    return _streams[0]


def current_stream(device=None):
    return getattr(_thread, "stream", _streams[0])


@contextlib.contextmanager
def stream(chosen):
    before, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    """Unlike a real one, it leaves the engine's streams alone, unless torch's wait for them."""
    for each in current_stream(), *_streams:
        each.synchronize()


def device(index):
    return contextlib.nullcontext()


def is_available():
    return True


def is_initialized():
    return True


def is_current_stream_capturing():
    return False


def device_count():
    return 1


def current_device():
    return 0


def manual_seed_all(seed):
    """Random numbers come from the CPU's generator."""


def _is_in_bad_fork():
    return False
