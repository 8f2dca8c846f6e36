"""Any training program resumes bit for bit, or raises. An ordinary one never raises.

``CKPTFAST_TEST_PROGRAMS=10000`` runs more of them.
"""

import os
import shutil
from collections import Counter

import pytest

from tests.support.programs import outcome_of

COUNT, BATCH = int(os.environ.get("CKPTFAST_TEST_PROGRAMS", 200)), 100


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_a_resume_is_exact_or_raises(first, memory_folder, record_property):
    outcomes = Counter()
    for seed in range(first, first + BATCH):
        outcomes[outcome_of(seed, memory_folder / str(seed))] += 1
        shutil.rmtree(memory_folder / str(seed))
    record_property("outcomes", dict(outcomes))
    assert outcomes["exact"] > 3 * outcomes["refused"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [574, 669, 858, 2921, 9865, 9919])
def test_gradients_that_are_zeroed_in_place_stay_so_across_two_resumes(seed, memory_folder):
    """Some of their parameters get no gradient in a step, and a zero one is still stepped."""
    assert outcome_of(seed, memory_folder / "run", ["zeroes"]) == "exact"


@pytest.mark.filterwarnings("ignore")
def test_assigned_gradients_are_exact_across_a_stop_within_an_accumulation(memory_folder):
    assert outcome_of(20463, memory_folder / "run") == "exact"
