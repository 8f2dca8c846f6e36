"""The public calls and the command line, over s3://."""

import errno
import json
import math
import os
import threading

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import ckptfast
from ckptfast.cli import main
from ckptfast.format.names import step_name
from ckptfast.ranks.operation import Operation
from ckptfast.saving.request import (
    CommitIdentity,
    Destination,
    SaveRequest,
)
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from tests.support.parallel import make_state, train, whole
from tests.support.ranks import shared_ranks
from tests.support.s3 import ENVIRONMENT, KEY, SECRET
from tests.support.storage import kill, paused_process
from tests.support.threaded_ranks import save_from_threads


def layers(seed, count=10, size=300_000):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{n}": torch.randn(size, generator=generator) for n in range(count)}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_checkpoint_survives_a_flaky_store(s3):
    state, options = layers(0), {"storage_options": s3.options}
    s3.proxy.inject((503, "SlowDown"), times=2)
    for fault, operation in [("drop", "part"), ("lose", "complete"), ("drop", "get")]:
        s3.proxy.inject(fault, operation)
    s3.proxy.inject("cut", "get", times=3, after=1)
    result = ckptfast.save(state, s3.url("x"), metadata={"step": 3}, **options)
    assert_equal(ckptfast.load(s3.url("x"), **options), state)
    assert ckptfast.verify(s3.url("x"), **options).ok
    assert ckptfast.inspect(s3.url("x"), **options).metadata == {"step": 3}
    assert all(rule.hits == rule.times for rule in s3.proxy.rules)
    stored = s3.get("x")
    assert (result.path, result.stored_bytes) == (s3.url("x"), len(stored))
    assert SECRET.encode() not in stored


def test_selecting_a_tenth_fetches_little_more(s3):
    state = layers(0)
    size = ckptfast.save_async(state, s3.url("x"), storage_options=s3.options).result().stored_bytes
    s3.proxy.reset()
    loaded = ckptfast.load(s3.url("x"), select="layer4", storage_options=s3.options)
    assert_equal(loaded, {"layer4": state["layer4"]})
    assert 0.09 * size < s3.proxy.bytes_down <= 0.15 * size


def test_a_load_that_races_a_replacement_starts_again(s3):
    for seed, key in enumerate(["x", "newer"]):
        ckptfast.save(layers(seed, 2), s3.url(key), storage_options=s3.options)
    newer = s3.get("newer")
    rule = s3.proxy.inject(lambda _: s3.put("x", newer), "get", after=2)
    assert_equal(ckptfast.load(s3.url("x"), storage_options=s3.options), layers(1, 2))
    assert rule.hits == 1


def test_a_flipped_bit_is_named(s3):
    ckptfast.save(layers(0, 1), s3.url("x"), storage_options=s3.options)
    damaged = bytearray(s3.get("x"))
    damaged[5000] ^= 1
    s3.put("x", bytes(damaged))
    with pytest.raises(ckptfast.CorruptCheckpointError, match="layer0") as caught:
        ckptfast.load(s3.url("x"), storage_options=s3.options)
    assert s3.url("x") in str(caught.value)


@pytest.mark.parametrize(
    ("fault", "code"), [((403, "AccessDenied"), errno.EACCES), ("hang", errno.ETIMEDOUT)]
)
def test_a_failed_save_keeps_the_old_checkpoint(s3, fault, code):
    ckptfast.save({"step": 1}, s3.url("x"), storage_options=s3.options)
    s3.proxy.inject(fault, "part", times=math.inf)
    with pytest.raises(ckptfast.StorageError) as caught:
        ckptfast.save(layers(0), s3.url("x"), timeout=1, storage_options=s3.options)
    assert caught.value.errno == code
    assert ckptfast.load(s3.url("x"), storage_options=s3.options) == {"step": 1}
    assert s3.open_uploads() == []


def test_a_run_killed_mid_upload_resumes_from_its_last_checkpoint(s3):
    sending = s3.proxy.inject("hang", "part", after=1)
    code = f"""
        import ckptfast, torch
        run = ckptfast.Checkpointer(
            {s3.url("run")!r}, compression="none", storage_options={s3.options!r}
        )
        run.save(1, {{"weights": torch.ones(4)}}, blocking=True)
        run.save(2, {{"weights": torch.zeros(5 << 20)}})
    """
    state = {"weights": torch.zeros(4)}
    with paused_process(code) as process:
        assert sending.reached.wait(60)
        second = ckptfast.Checkpointer(s3.url("run"), storage_options=s3.options)
        with pytest.raises(ckptfast.CoordinationError), second:
            second.save(2, state, blocking=True)
        kill(process)
    assert s3.open_uploads() == ["run/step-00000002.ckpt"]
    with ckptfast.Checkpointer(s3.url("run"), keep_last=2, storage_options=s3.options) as run:
        assert run.resume(state) == 1
        assert_equal(state["weights"], torch.ones(4))
        for step in (2, 3, 4):
            run.save(step, {"weights": torch.full((4,), float(step))})
    assert s3.objects() == ["run/step-00000003.ckpt", "run/step-00000004.ckpt"]
    assert s3.open_uploads() == []
    assert ckptfast.load(s3.url("run"), storage_options=s3.options)["weights"][0] == 4


def train_and_checkpoint(url, options):
    state = make_state("fsdp")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with ckptfast.Checkpointer(url, keep_last=1, storage_options=options) as run:
            for step in range(2):
                train(state, 1, step)
                run.save(step, state)
        resharded = make_state("tp", seed=1)
        ckptfast.restore(resharded, url, group=dist.group.WORLD, storage_options=options)
    return whole(state["model"]), whole(resharded["model"])


def test_the_checkpoints_of_a_run_are_listed_concurrently(s3):
    steps = [5, 1, 4, 2]
    for sequence, step in enumerate(steps):
        target = locate(s3.url(f"run/{step_name(step)}"), storage_options=s3.options)
        identity = CommitIdentity(step=step, sequence=sequence)
        save_now(step, SaveRequest(Operation(), [Destination(target)], identity=identity))
    together = threading.Barrier(len(steps), timeout=20)
    s3.proxy.inject(lambda _: together.wait(), lambda r: r.key.endswith(".ckpt"), times=len(steps))
    assert ckptfast.Checkpointer(s3.url("run"), storage_options=s3.options).steps() == steps
    assert not together.broken


def test_ranks_checkpoint_together_and_reshard(s3):
    outcomes = shared_ranks(2).run(train_and_checkpoint, s3.url("run"), s3.options)
    trained = outcomes[0][0]
    for _, resharded in outcomes:
        assert_equal(resharded, trained)
    plain = make_state("plain", seed=2)
    assert ckptfast.restore(plain, s3.url("run"), storage_options=s3.options).complete
    assert_equal(whole(plain["model"]), trained)
    assert [os.path.dirname(key) for key in s3.objects()] == ["run/step-00000001.ckpt"] * 3


def test_a_collective_save_commits_with_its_root_or_not_at_all(s3):
    def save(value):
        rows = [ckptfast.Sharded(torch.full((2, 3), value), (4, 3), (2 * n, 0)) for n in range(2)]
        save_from_threads([{"w": part} for part in rows], s3.url("x"), storage_options=s3.options)

    def stored():
        return ckptfast.load(s3.url("x"), storage_options=s3.options)["w"]

    def publishes_root(request):
        return request.operation == "put" and request.key == "x/root.ckpt"

    save(1.0)
    s3.proxy.inject((403, "AccessDenied"), publishes_root)
    with pytest.raises(ckptfast.CheckpointError, match="AccessDenied"):
        save(2.0)
    assert_equal(stored(), torch.full((4, 3), 1.0))
    s3.proxy.inject("lose", publishes_root)
    save(3.0)
    assert_equal(stored(), torch.full((4, 3), 3.0))
    assert len(s3.objects()) == 3


def test_every_command_takes_a_url(s3, tmp_path):
    flags = [f"--storage-option={name}={value}" for name, value in s3.options.items()]

    def command(*arguments, code=0):
        result = CliRunner().invoke(main, [*arguments, *flags])
        assert result.exit_code == code, result.output
        assert KEY not in result.output
        assert SECRET not in result.output
        return result.output

    state, first = layers(0, 2, 100), s3.url("run/step-00000007.ckpt")
    torch.save(state, tmp_path / "x.pt")
    command("convert", str(tmp_path / "x.pt"), first)
    for suffix in ("safetensors", "pt"):
        command("convert", first, s3.url(f"x.{suffix}"))
        command("diff", first, s3.url(f"x.{suffix}"))
        assert_equal(ckptfast.load(s3.url(f"x.{suffix}"), storage_options=s3.options), state)
    command("salvage", first, s3.url("salvaged.ckpt"))
    command("verify", s3.url("run"), s3.url("salvaged.ckpt"))
    assert "layer1" in command("inspect", first)
    assert first in json.dumps(json.loads(command("ls", s3.url("run"), "--json")))
    assert "Create the bucket" in command("inspect", "s3://no-such-bucket/x", code=1)


@pytest.mark.parametrize("incremental", [None, "delta"])
def test_a_run_works_with_the_listings_of_a_directory_bucket(s3, incremental):
    def unsupported(request):
        query = request.query
        return request.operation == "list" and (
            not query["prefix"].endswith("/")
            or query.get("delimiter", "/") != "/"
            or "start-after" in query
        )

    s3.proxy.inject((400, "InvalidRequest"), unsupported, times=math.inf)
    state, served, options = layers(0, 1), layers(1, 1), {"storage_options": s3.options}
    follower = ckptfast.Follower(s3.url("run"), served, **options)
    for step in range(3):
        with ckptfast.Checkpointer(
            s3.url("run"), keep_last=2, incremental=incremental, **options
        ) as run:
            assert run.resume(state) == (step - 1 if step else None)
            state["layer0"][:100] += 1
            run.save(step, state)
        assert follower.update().step == step
        assert_equal(served, state)
    folder = locate(s3.url("run"), **options)
    assert folder.children_like("step-00000002") == [step_name(2)]
    assert {path[:13] for path in folder.version_tags("step-", "step-00000002")} == {
        "step-00000002"
    }


def test_iter_tensors_gives_no_mixture_of_an_object_that_is_replaced(s3, monkeypatch):
    monkeypatch.setattr("ckptfast.reading.iterate.BATCH_BYTES", 1 << 20)
    old, new = ([torch.randn(1 << 18) for _ in range(12)] for _ in range(2))
    ckptfast.save(old, s3.url("a"), storage_options=s3.options)
    tensors = ckptfast.iter_tensors(s3.url("a"), storage_options=s3.options)
    assert torch.equal(next(tensors)[1], old[0])
    ckptfast.save(new, s3.url("a"), storage_options=s3.options)
    found = {}
    with pytest.raises(ckptfast.StorageError, match="replaced"):
        found.update(tensors)
    assert all(torch.equal(tensor, old[int(name)]) for name, tensor in found.items())
    found = dict(ckptfast.iter_tensors(s3.url("a"), storage_options=s3.options))
    assert torch.equal(torch.stack(list(found.values())), torch.stack(new))
