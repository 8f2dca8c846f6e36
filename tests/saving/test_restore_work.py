"""Where a chain of deltas ends."""

from itertools import pairwise

import pytest

from ckptfast import Checkpointer
from tests.support.increments import assert_all_load, copy_of, nudge, weights

SIZE = 256 << 10


def whole_saves(folder, state, shares, count, restart_at=None, blocking=True, **options):
    """The saves that stored at least SIZE bytes whole. ``shares(step)`` says what changes."""
    saved, whole = {}, []
    for first, last in pairwise(sorted({0, restart_at or 0, count})):
        with Checkpointer(folder, incremental="delta", keep_last=1, **options) as ckpt:
            ckpt.resume(state)
            for step in range(first, last):
                for key, share in shares(step).items():
                    nudge(state[key], step, share)
                saved[step] = copy_of(state)
                ckpt.save(step, state, blocking=blocking)
                whole += [step] * (ckpt.wait().written_bytes > SIZE // 2)
    assert_all_load(folder, saved)
    return whole


@pytest.mark.parametrize(
    ("share", "expected"), [(0.001, [0, 20]), (0.02, [0, 5, 10]), (0.25, [0, 2, 4])]
)
def test_the_more_changes_the_sooner_a_chain_ends(tmp_path, share, expected):
    state = {"w": weights(SIZE, 0)}
    assert whole_saves(tmp_path, state, lambda _: {"w": share}, expected[-1] + 1) == expected


def test_a_restart_does_not_move_the_end(tmp_path):
    state = {"w": weights(SIZE, 0)}
    assert whole_saves(tmp_path, state, lambda _: {"w": 0.02}, 9, restart_at=3) == [0, 5]


def test_full_every_is_kept_whatever_a_restore_costs(tmp_path):
    state = {"w": weights(SIZE, 0)}
    assert whole_saves(tmp_path, state, lambda _: {"w": 0.25}, 13, full_every=12) == [0, 12]


def test_tensors_without_deltas_leave_more_time_for_the_others(tmp_path):
    state = {"w": weights(SIZE, 0), "frozen": weights(SIZE, 1)}
    assert whole_saves(tmp_path, state, lambda _: {"w": 0.02}, 13) == [0, 10]


def test_saves_that_change_nothing_neither_end_a_chain_nor_hide_it(tmp_path):
    state = {"w": weights(SIZE, 0)}
    whole = whole_saves(tmp_path, state, lambda step: {"w": 0.25 * (step % 3 == 1)}, 6)
    assert whole == [0, 4]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_costly_chain_that_stops_growing_makes_way_for_others(tmp_path, blocking):
    state = {"early": weights(SIZE, 0), "late": weights(SIZE, 1)}

    def shares(step):
        return {"early": 0.25 * (step == 1), "late": 0.02}

    # "early" is stored whole at step 4. The chain of "late" then has all the time.
    assert whole_saves(tmp_path, state, shares, 12, blocking=blocking) == [0, 2, 4]
