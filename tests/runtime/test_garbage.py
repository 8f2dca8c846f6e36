import gc
import os

from ckptfast.runtime.garbage import gc_paused


def test_collection_is_back_on_when_one_user_leaves_as_another_enters(monkeypatch):
    first, enabled = gc_paused(), gc.isenabled
    first.__enter__()
    assert not enabled()
    monkeypatch.setattr(gc, "isenabled", lambda: (enabled(), first.__exit__(None, None, None))[0])
    with gc_paused():
        monkeypatch.undo()
    left_on = enabled()
    gc.enable()
    assert left_on


def collects_in_a_child():
    if not (child := os.fork()):
        os._exit(gc.isenabled())
    return bool(os.waitpid(child, 0)[1])


def test_a_child_that_is_forked_in_a_pause_collects_unless_the_program_does_not():
    with gc_paused():
        assert collects_in_a_child()
    gc.disable()
    try:
        with gc_paused():
            assert not collects_in_a_child()
    finally:
        gc.enable()
