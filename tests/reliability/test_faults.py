"""A seeded sample of what `make reliability` tries in full."""

import errno
import os

import pytest

from tests.reliability.harness import faults, power, tiers
from tests.reliability.harness.scenarios import Scenario

LARGE = Scenario(size=5 << 20)  # Enough for write-back to begin.
DIRECT = Scenario(io="direct", first=True)
COLLECTIVE = Scenario(ranks=2)
PRUNING = Scenario("Checkpointer", ranks=2, io="direct")
LINKED = Scenario("Checkpointer", bases="linked")
REFERENCED = Scenario("Checkpointer", bases="referenced")


def has_o_direct(folder):
    probe = folder / "probe"
    probe.touch()
    try:
        os.close(os.open(probe, os.O_RDWR | os.O_DIRECT))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    finally:
        probe.unlink()
    return True


def test_the_interposer_sees_the_calls_of_python_and_of_the_extension(server, tmp_path):
    def calls(scenario, **options):
        return {fault.call for fault in server.run(faults.plan, scenario, tmp_path, **options)}

    assert calls(PRUNING) >= {"open", "write", "fsync", "close", "rename", "unlink", "mkdir"}
    assert "link" in calls(LINKED) - calls(REFERENCED)
    assert "read" in calls(LARGE, reading=True)


@pytest.mark.parametrize(
    ("scenario", "sample"),
    [(LARGE, 15), (DIRECT, None), (COLLECTIVE, 25), (PRUNING, 20)],
    ids=str,
)
def test_a_failed_call_leaves_the_old_or_the_new_and_says_which(
    outcomes, tmp_path, scenario, sample
):
    seen = outcomes(faults.run, scenario, tmp_path, faults.ERRORS, sample=sample)
    assert seen["old"]
    assert seen["new"]


@pytest.mark.parametrize("scenario", [Scenario("Checkpointer"), COLLECTIVE, PRUNING], ids=str)
def test_a_crash_at_any_call_leaves_the_old_or_the_new(outcomes, tmp_path, scenario):
    seen = outcomes(faults.run, scenario, tmp_path, ["crash"], sample=10)
    assert seen["old"]
    assert seen["new"]


@pytest.mark.parametrize("scenario", [LINKED, REFERENCED], ids=str)
def test_an_incremental_save_survives_a_fault_in_each_kind_of_call(outcomes, tmp_path, scenario):
    seen = outcomes(faults.run, scenario, tmp_path, [*faults.ERRORS, "crash"], sample=14)
    assert seen["old"]
    assert seen["new"]


@pytest.mark.parametrize("scenario", [Scenario(io="direct"), COLLECTIVE], ids=str)
def test_a_failed_read_is_a_storage_error_and_not_damage(outcomes, tmp_path, scenario):
    seen = outcomes(faults.run, scenario, tmp_path, faults.ERRORS, reading=True, sample=15)
    assert seen["raised"]


@pytest.mark.parametrize("reading", [False, True])
def test_a_mount_may_reject_o_direct_at_any_stage(outcomes, tmp_path, reading):
    if not has_o_direct(tmp_path):
        pytest.skip("this file system has no O_DIRECT")
    seen = outcomes(faults.run, Scenario(io="direct"), tmp_path, ["no-direct"], reading=reading)
    del seen["not reached"]
    # A load can be refused at open and at read; a save at fcntl and at write.
    assert seen == {"loaded" if reading else "new": 2}


def test_a_call_that_hangs_times_out_and_does_no_harm_when_it_ends(outcomes, tmp_path):
    assert outcomes(faults.run, Scenario(), tmp_path, ["hang"], sample=6)["old"]


@pytest.mark.parametrize(
    "scenario", [Scenario(), DIRECT, COLLECTIVE, PRUNING, LINKED, REFERENCED], ids=str
)
def test_a_power_cut_leaves_the_old_or_the_new_and_keeps_what_returned(
    outcomes, tmp_path, scenario
):
    assert set(outcomes(power.run, scenario, tmp_path)) == {"old", "new"}


@pytest.mark.parametrize(
    ("scenario", "needed"), [(Scenario(first=True), 3), (Scenario("Checkpointer", 1), 10)], ids=str
)
def test_leaving_out_any_fsync_is_caught(outcomes, tmp_path, scenario, needed):
    assert outcomes(power.skip_each_sync, scenario, tmp_path)["caught"] == needed


def test_a_restart_relies_on_a_commit_only_once_it_is_durable(server, outcomes, tmp_path):
    crash = server.run(power.crash_at_commit, REFERENCED, tmp_path)
    assert outcomes(power.run, REFERENCED, tmp_path, before=crash)["new"]


def test_shards_are_swept_only_once_the_root_that_replaced_them_is_durable(
    server, outcomes, tmp_path
):
    scenario = Scenario(ranks=1)
    crash = server.run(power.crash_at_commit, scenario, tmp_path)
    assert outcomes(power.run, scenario, tmp_path, before=crash)["new"]
    assert outcomes(power.skip_each_sync, scenario, tmp_path, crash)["caught"] == 5


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_job_with_a_local_tier_survives_a_fault_in_either_tier(
    outcomes, tmp_path, memory_folder, in_memory
):
    scenario = Scenario("Checkpointer", size=1 << 20) if in_memory else LINKED
    parent, actions = memory_folder if in_memory else tmp_path, [*faults.ERRORS, "crash"]
    seen = outcomes(tiers.run, scenario, parent, actions, sample=8)
    assert seen.total() > seen["not reached"]


def test_a_power_cut_keeps_the_last_commit_of_a_local_disk(outcomes, tmp_path):
    seen = outcomes(tiers.cut_power, Scenario("Checkpointer"), tmp_path, sample=30)
    assert seen["resumed a local step"]
