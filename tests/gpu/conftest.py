import io
import os

import pytest
import torch

import ckptfast
from tests.gpu.streams import STREAMS
from tests.support.gpu import GPU, SIMULATED, gpu

if SIMULATED:
    from tests.support.gpu import driver as controls


@pytest.fixture
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with STREAMS[request.param]():
            yield GPU


@pytest.fixture
def driver():
    """The test driver's counters and controls."""
    if not SIMULATED:
        pytest.skip("needs the test driver")
    ckptfast.save(torch.zeros(1 << 18, device=GPU), io.BytesIO())  # It runs the self-tests.
    controls.reset_counters()
    return controls


@pytest.fixture(autouse=SIMULATED, scope="session")
def _log_of_violations(tmp_path_factory):
    log = tmp_path_factory.mktemp("driver") / "violations"
    log.touch()
    os.environ["CKPTFAST_TEST_VIOLATIONS"] = str(log)


@pytest.fixture(autouse=SIMULATED)
def _no_violations():
    yield
    gpu.synchronize()
    controls.behave()
    assert controls.take_violations() == []
