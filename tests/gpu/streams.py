"""The streams that a caller's kernels may be on, and a way to delay them."""

import contextlib

import pytest
import torch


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
    "side stream": lambda: torch.cuda.stream(torch.cuda.Stream()),
    "green context": green_context,
}


def keep_busy(seconds=0.3):
    torch.cuda._sleep(int(seconds * 1.7e9))


def everywhere(mark):
    """Runs a test on each stream, with ``mark``, and on the CPU, which checks the test itself."""
    places = ["cpu", *(pytest.param(name, marks=mark) for name in STREAMS)]
    return pytest.mark.parametrize("device", places, indirect=True)


def write_late(tensor, values):
    """On a GPU, whatever does not wait for the current stream comes before this write."""
    values = values.to(tensor.device)
    if tensor.is_cuda:
        keep_busy(0.05)
    tensor.copy_(values)
