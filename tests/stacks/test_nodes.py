"""A pass through the scenarios on three real nodes. `make reliability ARGS=nodes` plays all."""

import warnings

import pytest

from tests.reliability.harness import nodes

SCENARIOS = [
    "torchrun replaces a node",
    "a node is lost while it fetches, with none",
    "two nodes go on, with a directory",
    "the directory freezes",
    "a node is cut off while it fetches, with a directory",
    "a shard is damaged, with none",
]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def tallies(tmp_path_factory):
    if (isolation := nodes.best_isolation()) == nodes.LOOPBACK:
        warnings.warn("no namespaces here, so the nodes are only folders on loopback", stacklevel=1)
    return nodes.run(SCENARIOS, tmp_path_factory.mktemp("nodes"), isolation)


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_continues_bit_for_bit(tallies, name):
    assert tallies[name].violations == []
    assert tallies[name].outcomes == {"continued bit for bit": 1}
