from ckptfast.ranks.store_communicator import StoreCommunicator
from ckptfast.saving.commit import CollectiveCommit
from tests.reliability.harness.tally import Tally
from tests.reliability.simulation import schedules
from tests.reliability.simulation.schedules import Play, Schedule
from tests.reliability.simulation.world import Fault


def violations(program, faults):
    """Of two ranks that make blocking saves, with each of the faults in turn."""
    tally = Tally()
    for seed, fault in enumerate(faults):
        play = Play(Schedule(seed, 2, program, False, False, False, (fault,)))
        tally.add(fault, lambda play=play: play.run().judge())
    return tally.violations


def test_no_schedule_of_a_sample_breaks_a_promise():
    tally = schedules.run(range(100))
    assert not tally.violations, "\n".join(tally.violations)
    assert tally.outcomes["recovered from a failed save"] > 30


def test_a_seed_decides_the_whole_run():
    def history(seed):
        play = Play(Schedule.drawn(seed)).run()
        return play.world.now, play.world.struck, play.disk.committed

    assert [history(seed) for seed in range(3)] == [history(seed) for seed in range(3)]


def test_a_checkpointer_recovers_if_only_some_ranks_hear_how_its_first_meeting_ended():
    assert not violations("Checkpointer", [Fault("cut off", 1, at, 1.5) for at in range(10, 18)])


def guesses_that_it_left_out_the_call(comm):
    """Version 0.1.0's rule: the others gave up on this call, and have gone on to one like it."""
    link = comm._client
    if not any("absent" in v.get("failure", ()) for v in link.peek(comm._key("1/out"))[0]):
        return False
    return link.peek(comm._key("subject", comm._call.number + 1))[0] == [comm._subject]


def test_guessing_which_call_a_rank_is_in_is_caught(monkeypatch):
    late = [Fault("late", 1, 1, 1.5)]
    assert not violations("one path", late)
    join = StoreCommunicator._join

    def join_and_guess(comm, patience):
        join(comm, patience)
        while guesses_that_it_left_out_the_call(comm):
            comm._leave(comm._call.number)
            comm.group_state.skip_to(comm._call, comm._call.number + 1)

    monkeypatch.setattr(StoreCommunicator, "_join", join_and_guess)
    assert "shards of different calls" in violations("one path", late)[0]
    assert any("shards of different calls" in v for v in map(_violation, range(200)))


def _violation(seed):
    is_on_one_path = Schedule.drawn(seed).program == "one path"
    return "".join(schedules.run([seed] * is_on_one_path).violations)


def test_taking_silence_for_a_failed_commit_is_caught(monkeypatch):
    monkeypatch.setattr(CollectiveCommit, "_is_in_doubt", lambda *_: False)
    found = violations("one path", [Fault("freeze", 0, at, 1.5) for at in range(50, 90, 2)])
    assert any("was deleted" in v or "without a shard" in v for v in found)
