import pytest


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def local(memory_folder):
    return memory_folder / "local"
