import pytest

from ckptfast.storage.local import LocalLocation
from tests.reliability.harness import disks, kills, soak
from tests.reliability.harness.scenarios import Scenario

SCENARIOS = [Scenario("save_async"), Scenario(ranks=2), Scenario("Checkpointer")]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_kills_lose_nothing_and_leave_nothing_for_long(outcomes, tmp_path, scenario):
    assert outcomes(kills.run, scenario, tmp_path, 6).total() == 6


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_readers_that_race_writers_get_whole_checkpoints(outcomes, tmp_path, scenario):
    writers = 1 if scenario.call == "Checkpointer" else 2
    seen = outcomes(kills.race, scenario, tmp_path, 8, writers)
    assert seen["saves"] == 8 * writers
    assert seen["reads"]


@pytest.mark.parametrize(
    "scenario",
    [Scenario(io="direct"), Scenario(ranks=2), Scenario("Checkpointer", ranks=2)],
    ids=str,
)
def test_a_full_disk_keeps_the_old_checkpoint_and_gets_its_space_back(outcomes, tmp_path, scenario):
    if not disks.can_mount(tmp_path, "tmpfs"):
        pytest.skip("needs the right to mount a tmpfs")
    assert set(outcomes(disks.fill, scenario, tmp_path, "tmpfs", 4)) == {"old", "new"}


@pytest.mark.parametrize("ranks", [0, 2])
def test_nothing_grows_with_the_number_of_saves(server, tmp_path, ranks):
    before, after = server.run(soak.run, tmp_path, 45, ranks)
    assert not soak.growth(before, after), (before, after)


def test_a_run_that_moves_on_just_after_it_is_listed_still_has_a_latest(tmp_path, monkeypatch):
    scenario, children = Scenario("Checkpointer"), LocalLocation.children
    monkeypatch.setenv("CKPTFAST_IO", scenario.io)  # So that it is put back afterwards.
    scenario.save(tmp_path, 1)

    def list_and_move_on(folder):
        names = children(folder)
        monkeypatch.setattr(LocalLocation, "children", children)
        scenario.save(tmp_path, 2)
        return names

    monkeypatch.setattr(LocalLocation, "children", list_and_move_on)
    assert scenario.load(tmp_path) == 2
