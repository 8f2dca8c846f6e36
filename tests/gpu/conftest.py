import pytest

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
    controls.reset_counters()
    return controls


@pytest.fixture(autouse=SIMULATED)
def _no_violations():
    yield
    controls.behave()
    gpu.synchronize()
    assert not controls.take_violations(), "a rule of the driver was broken: see stderr"
