import errno
import logging
import os
import threading
import time

import pytest
import torch.distributed as dist

from ckptfast import CoordinationError, StorageError
from ckptfast.ranks import group_state
from ckptfast.ranks.communicator import Scatter
from ckptfast.ranks.group_state import default_group
from ckptfast.ranks.store_communicator import StoreCommunicator
from tests.support.ranks import Died, Ranks, die, freeze, shared_ranks


def communicator(timeout=30, subject=""):
    return StoreCommunicator(default_group(), "the test", timeout, subject)


def converse():
    with communicator() as comm:
        comm.agree({"step": 3}, "the step")
        comm.barrier()
        assert comm.union(1 << 50_000 * comm.rank).bit_count() == comm.size
        return (
            comm.broadcast(f"from {comm.rank}"),
            comm.any(comm.rank == 2),
            comm.any(False),
            comm.exchange(comm.rank, lambda ranks: Scatter(rank * 10 for rank in ranks)),
        )


def test_ranks_exchange_values():
    assert shared_ranks(4).run(converse) == [("from 0", True, False, 10 * r) for r in range(4)]


def fetch_after_a_failure():
    fetched = None
    with pytest.raises(CoordinationError, match="too late"), communicator() as comm:  # noqa: PT012
        comm.barrier()
        if comm.rank == 0:
            comm.post("orders", 7)
            raise CoordinationError("too late")
        while not comm._client.peek(comm._round_key("out"))[0]:
            time.sleep(0.01)
        fetched = comm.fetch("orders", 0)
        comm.barrier()
    return fetched


def test_what_was_posted_before_a_failure_can_still_be_fetched():
    assert shared_ranks(2).run(fetch_after_a_failure) == [None, 7]


def disagree():
    with communicator() as comm:
        comm.agree("b" if comm.rank == 3 else "a", "the path")


def test_a_disagreement_is_raised_on_all_with_both_values():
    for error in shared_ranks(4).attempt(disagree):
        assert isinstance(error, CoordinationError)
        assert "the path: rank 0 has 'a', but rank 3 has 'b'" in str(error)


def fail_on(rank, error):
    with communicator() as comm:
        if comm.rank == rank:
            raise error
        comm.barrier()


@pytest.mark.parametrize("rank", [0, 2])
def test_an_error_keeps_its_class_and_errno_on_the_other_ranks(rank):
    outcomes = shared_ranks(4).attempt(fail_on, rank, StorageError(errno.ENOSPC, "no room"))
    assert all(type(e) is StorageError and e.errno == errno.ENOSPC for e in outcomes)
    assert f"failed on rank {rank}: no room" in str(outcomes[1])


def test_a_foreign_error_becomes_a_coordination_error():
    outcomes = shared_ranks(4).attempt(fail_on, 1, KeyError("oops"))
    assert [type(e) for e in outcomes] == [CoordinationError, KeyError, *[CoordinationError] * 2]
    assert "rank 1: KeyError('oops')" in str(outcomes[0])


def send_large():
    with communicator() as comm:
        value = os.urandom(9 << 20).hex() if comm.rank == 1 else ""
        return len(comm.exchange(value, lambda values: values[1]))


def test_values_may_exceed_the_limit_of_the_store():
    assert shared_ranks(2).run(send_large) == [18 << 20] * 2


def test_keys_are_deleted_after_successes_and_failures():
    ranks = shared_ranks(4)
    ranks.run(converse)
    before = ranks.store.num_keys()
    for rank in range(4):
        ranks.run(converse)
        ranks.attempt(disagree)
        ranks.attempt(fail_on, rank, ValueError())
    assert ranks.store.num_keys() == before


def wait_without(absent, subject=""):
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("ckptfast").addHandler(handler)
    try:
        if dist.get_rank() not in absent:
            with communicator(0.5, subject) as comm:
                comm.barrier()
    except CoordinationError as error:
        return str(error), records
    finally:
        logging.getLogger("ckptfast").removeHandler(handler)


@pytest.mark.parametrize("first_call", [False, True])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_calls_is_named_and_the_next_call_works(absent, first_call):
    ranks = shared_ranks(2)
    ranks.run(forget_session if first_call else converse)
    message, records = ranks.run(wait_without, [absent], "the one left out")[1 - absent]
    assert f"nothing was heard from rank {absent}" in message
    assert f"waiting for rank {absent}" in records[0]
    assert ranks.run(converse)[1][0] == "from 0"


def test_a_rank_that_comes_too_late_raises_and_the_next_call_works():
    ranks = shared_ranks(2)
    ranks.run(converse)
    ranks.run(wait_without, [1], "step 1")
    assert "nothing was heard from rank 1" in ranks.run(wait_without, [0], "step 1")[1][0]
    assert ranks.run(converse)[1][0] == "from 0"


def forget_session():
    group_state._states.clear()


def test_keys_left_by_an_earlier_life_of_the_group_are_ignored():
    ranks = shared_ranks(2)
    ranks.run(forget_session)
    ranks.run(wait_without, [1])  # Leaves its name, and an error for the first call.
    ranks.run(forget_session)
    assert ranks.run(converse)[1][0] == "from 0"


def work_slowly():
    with communicator(0.5) as comm:
        comm.barrier()
        end = time.monotonic() + 1.2
        while comm.rank == 1 and time.monotonic() < end:
            threading.Event().wait(0.01)
            comm.heartbeat()
        return comm.any(True)


def test_a_rank_that_makes_progress_may_outlast_the_timeout():
    assert shared_ranks(2).run(work_slowly) == [True, True]


def stop_on(rank, stop):
    converse()
    with communicator(1) as comm:
        if comm.rank == rank:
            stop()
        comm.barrier()


@pytest.mark.parametrize("stop", [die, freeze])
def test_the_loss_of_the_stores_host_is_raised(stop):
    with Ranks(2, hosted=True) as ranks:
        ranks.start(stop_on, 0, stop)
        (error,) = ranks.collect([1], timeout=30)
        assert isinstance(error, CoordinationError)
        assert "rank 0" in str(error)
        assert stop is freeze or isinstance(ranks.collect([0])[0], Died)


def test_something_that_is_no_group_is_refused():
    with pytest.raises(TypeError, match="process group that this process belongs to"):
        StoreCommunicator(-100, "the test", 1)
