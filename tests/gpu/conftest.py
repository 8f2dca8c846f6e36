import pytest

from tests.gpu.streams import STREAMS


@pytest.fixture
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with STREAMS[request.param]():
            yield "cuda"
