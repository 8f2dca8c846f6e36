"""The streams that a caller's kernels may be on, and a way to delay them."""

import contextlib

import pytest
import torch

from tests.support.gpu import SIMULATED, gpu

if SIMULATED:
    from tests.support.gpu.driver import library

hardware = pytest.mark.skipif(SIMULATED, reason="the test device lacks this")


@contextlib.contextmanager
def green_context():
    """Here handle 0 is another stream than in the device's primary context."""
    module = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device="cuda")
    try:
        green = module.GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
    except RuntimeError as error:
        pytest.skip(f"no green contexts: {error}")
    green.set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        green.pop_context()


STREAMS = {
    "default stream": contextlib.nullcontext,
    "side stream": lambda: gpu.stream(gpu.Stream()),
} | ({} if SIMULATED else {"green context": green_context})


def keep_busy(seconds=0.3):
    """Queue a long kernel. On the test device, a synchronization by torch cuts it short."""
    if SIMULATED:
        library.Stall(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1.7e9))


@contextlib.contextmanager
def busy():
    """Nothing queued in the block runs before it ends, and then the caller's kernels go first."""
    keep_busy(20 if SIMULATED else 0.3)
    try:
        yield
        is_busy = library.IsStalling() if SIMULATED else not gpu.current_stream().query()
        assert is_busy, "the block should not wait for the GPU"
    finally:
        gpu.synchronize()


def everywhere(mark):
    """Runs a test on each stream, with ``mark``, and on the CPU, which checks the test itself."""
    places = ["cpu", *(pytest.param(name, marks=mark) for name in STREAMS)]
    return pytest.mark.parametrize("device", places, indirect=True)


def write_late(tensor, values):
    """On a GPU, whatever does not wait for the current stream comes before this write."""
    values = values.to(tensor.device)
    if tensor.is_cuda:  # On the test device, every write is late.
        keep_busy(0.05)
    tensor.copy_(values)
