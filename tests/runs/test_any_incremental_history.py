"""As test_any_history.py, for runs whose steps need each other's shards. It takes the same setting.

What a step needs is read from its root by the reference reader, and not by the catalog.
"""

import itertools
from contextlib import nullcontext

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

import ckptfast
from ckptfast.format.names import ROOT_NAME, intent_name, step_of
from tests.support.histories import ANY, RunHistory, try_histories
from tests.support.increments import copy_of, links, needed_shards, nudge, shards_in, weights
from tests.support.run_folders import hearing, moments, paint
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.training import path_of

WRITERS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([1, 1, 2, 3]),
        "incremental": st.sampled_from(["delta", "delta", "reuse", "reuse", None]),
        "full_every": st.sampled_from([3, 20, None]),
        "keep_last": st.sampled_from([1, 1, 2, 3]),
        "keep_every": st.sampled_from([None, None, 4]),
    }
).map(lambda writer: writer if writer["incremental"] == "delta" else writer | {"full_every": None})
CHANGE = st.tuples(st.sampled_from(["nudge", "nudge", "draw", "remove"]), st.sampled_from("abcde"))
SAVES = {
    "advance": st.sampled_from([1, 1, 1, 1, 2, 0, 0, -2]),
    "changes": st.lists(CHANGE, max_size=3),
}
SAVE = st.fixed_dictionaries(SAVES)


def is_same(actual, expected):
    return actual.keys() == expected.keys() and all(actual[k].equal(expected[k]) for k in actual)


class History(RunHistory):
    def __init__(self, has_links):
        super().__init__()
        self.has_links = has_links
        self.state = {name: weights(4096, ord(name)) for name in "abcd"}
        self.saved = {}  # By step, in the order of the commits.
        self.stranded = set()  # A kill left these beside a root, so they go when that step does.

    @initialize(options=WRITERS, saves=st.lists(SAVE, min_size=2, max_size=3))
    def begin(self, options, saves):
        self.options = options | {"incremental": options["incremental"] or "delta"}
        self.open()
        self.train(saves)

    def open(self):
        self.linked = next(self.has_links)
        self.writer = ThreadedCheckpointer(self.run, timeout=60, **self.options)

    @rule(saves=st.lists(SAVE, min_size=1, max_size=3))
    def train(self, saves):
        for save in saves:
            self.save(**save)

    @rule(**SAVES, kill_at=ANY, resume=st.sampled_from([True, True, False]))
    def kill_a_save(self, advance, changes, kill_at, resume):
        self.save(advance, changes, kill_at)
        if resume:
            self.resume(None)

    @rule(options=st.none() | WRITERS)
    def restart(self, options):
        self.writer.close()
        self.options = options or self.options
        self.open()
        self.resume(None)

    @rule(which=ANY, save=SAVE)
    def roll_back(self, which, save):
        self.resume(list(self.saved)[which % len(self.saved)])
        self.save(**save)

    def resume(self, wanted):
        step = list(self.saved)[-1] if wanted is None else wanted
        self.state = {key: torch.zeros_like(value) for key, value in self.saved[step].items()}
        self.step = self.writer.resume(self.state, wanted)
        assert self.step == step
        assert is_same(self.state, self.saved[step])

    def change(self, what, name):
        number = next(self.numbers)
        if what == "remove":
            self.state.pop(name, None)
        elif what == "nudge" and name in self.state:
            nudge(self.state[name], number)
        else:
            self.state[name] = weights(4096 + 2 * (number % 2), number)

    def save(self, advance, changes, kill_at=None):
        step = self.step = max(0, self.step + advance)
        size = self.options["size"]
        if size > 1 and path_of(self.run, step).is_file():
            return  # A folder cannot replace a file.
        for change in changes:
            self.change(*change)
        self.state["number"] = torch.tensor(next(self.numbers))
        watching = nullcontext() if kill_at is None else moments(self.run)
        with hearing() as said, links(self.linked), watching as seen:
            self.writer.save(step, self.state, blocking=size > 1 or step % 2 == 0)
            self.writer.first.wait()
        assert all("already has" in text for text in said)
        if kill_at is None:
            self.check_steps(step, has_returned=True)
            self.check_nothing_else_stays()
        else:
            self.writer.close()
            paint(self.run, seen[-1 - kill_at % len(seen)])
            self.check_steps(step, has_returned=False)
            self.stranded |= {p for p in shards_in(self.run) if self.is_stranded(p)}
            self.open()

    def is_stranded(self, shard):
        return shard.with_name(ROOT_NAME).exists() and shard not in needed_shards(self.run)

    def check_steps(self, step, has_returned):
        with hearing() as said:
            steps = ckptfast.Checkpointer(self.run).steps()
        assert not said
        loaded = {number: ckptfast.load(self.run, step=number) for number in steps}
        if step in loaded and is_same(loaded[step], self.state):
            self.saved.pop(step, None)
            self.saved[step], every = copy_of(self.state), self.options["keep_every"]
            for number in self.saved.keys() - steps:
                assert number < step
                assert not (every and number % every == 0)
                del self.saved[number]
        else:
            assert not has_returned
        assert steps == list(self.saved)
        assert all(is_same(loaded[number], self.saved[number]) for number in steps)

    def check_nothing_else_stays(self):
        shards = set(shards_in(self.run))
        self.stranded = {shard for shard in self.stranded & shards if self.is_stranded(shard)}
        assert shards - self.stranded == needed_shards(self.run)
        lenders = {step_of(shard.parent.name) for shard in shards} - self.saved.keys()
        names = {path.name for path in self.run.iterdir() if "step-" in path.name}
        steps = {path_of(self.run, step).name for step in (*self.saved, *lenders)}
        assert names == steps | set(map(intent_name, lenders))


@pytest.mark.parametrize(
    ("has_links", "share"),
    [([True], 4), ([False], 2), ([False, True], 4)],
    ids=["links", "no links", "moved between the two"],
)
def test_every_listed_step_loads_and_every_other_shard_goes(monkeypatch, caplog, has_links, share):
    def make():
        return History(itertools.cycle(has_links))

    try_histories(make, monkeypatch, caplog, count=8, steps=8, share=share)
