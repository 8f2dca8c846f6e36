import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support.gpu import gpu

# The tests run several processes on few cores, where spinning OpenMP threads slow them down.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def memory_folder():
    """An empty folder on tmpfs."""
    with tempfile.TemporaryDirectory(prefix="ckptfast-test-", dir="/dev/shm") as folder:
        yield Path(folder).resolve()


def pytest_collection_modifyitems(items):
    if not gpu.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
