import gc

from ckptfast.garbage import uncollected


def test_collection_is_back_on_when_one_user_leaves_as_another_enters(monkeypatch):
    first, enabled = uncollected(), gc.isenabled
    first.__enter__()
    assert not enabled()
    monkeypatch.setattr(gc, "isenabled", lambda: (enabled(), first.__exit__(None, None, None))[0])
    with uncollected():
        monkeypatch.undo()
    left_on = enabled()
    gc.enable()
    assert left_on
