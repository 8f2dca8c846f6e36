"""Every public call reads its arguments alike: usual spellings work, and doubtful ones raise."""

import inspect
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfast
from ckptfast import Checkpointer, Follower, arguments
from ckptfast.integrations import dcp
from tests.support.command import run

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


def state(value=0.0):
    return {"w": torch.full((1 << 19,), value), "frozen": torch.arange(1 << 19)}


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("run", metric="loss") as ckpt:
        for step in 1, 2:
            ckpt.save(step, state(float(step)), metrics={"loss": step})


def of_a_checkpointer(method, *args):
    def call(**options):
        with Checkpointer("new") as ckpt:
            method(ckpt, *args, state(), **options)

    return method, call


def with_arguments(function, *args):
    return function, lambda **options: function(*args, **options)


CALLS = [
    with_arguments(ckptfast.save, {}, "a.ckpt"),
    with_arguments(ckptfast.save_async, {}, "a.ckpt"),
    with_arguments(ckptfast.load, "run"),
    with_arguments(ckptfast.restore, state(), "run"),
    with_arguments(ckptfast.verify, "run"),
    with_arguments(ckptfast.inspect, "run"),
    with_arguments(ckptfast.convert, "run", "a.pt"),
    with_arguments(ckptfast.average, ["run", "run"], "a.pt"),
    with_arguments(Checkpointer, "new"),
    with_arguments(Follower, "run", state()),
    with_arguments(dcp.StorageWriter, "new"),
    with_arguments(dcp.StorageReader, "run"),
    of_a_checkpointer(Checkpointer.save, 1),
    of_a_checkpointer(Checkpointer.resume),
]
FLAGS = [
    pytest.param(call, name, id=f"{function.__qualname__}-{name}")
    for function, call in CALLS
    for name, parameter in inspect.signature(function).parameters.items()
    if parameter.annotation in ("bool", "bool | None", "Progress")
]


@pytest.mark.parametrize(("call", "name"), FLAGS)
def test_text_is_refused_for_every_flag(call, name):
    with pytest.raises(TypeError, match=f"{name} must be .*'false'"):
        call(**{name: "false"})
    assert not list(Path().glob("a.*"))


def test_numbers_are_flags_too():
    ckptfast.save({"f": Fraction(1, 2)}, "a.ckpt", allow_pickle=1)
    for yes in np.True_, 1, torch.tensor(True):
        assert ckptfast.load("a.ckpt", allow_pickle=yes) == {"f": Fraction(1, 2)}
    for no in np.False_, 0, None:
        with pytest.raises(ckptfast.UnsupportedTypeError):
            ckptfast.load("a.ckpt", allow_pickle=no)
    with Checkpointer("new", every_steps=100) as ckpt:
        assert ckpt.save(1, state(), force=torch.tensor(1.0) < 2) is True
        assert ckpt.save(2, state(), force=np.False_) is False


@pytest.mark.parametrize(("given", "shrinks"), [("FAST", True), (None, False), ("None", False)])
def test_compression(given, shrinks):
    result = ckptfast.save(state(), "a.ckpt", compression=given, replicas="Trust")
    assert (result.stored_bytes < result.raw_bytes) == shrinks


@pytest.mark.parametrize(("given", "reuses"), [("Delta", True), (True, True), (False, False)])
def test_incremental(given, reuses):
    with Checkpointer("new", incremental=given, compression=None) as ckpt:
        for step in 1, 2:
            ckpt.save(step, state(float(step)))
        assert (ckpt.wait().written_bytes < state()["frozen"].nbytes) == reuses


def test_mode():
    with Checkpointer("run", metric="loss", mode="MAX") as ckpt:
        assert ckpt.best.endswith("2.ckpt")


@pytest.mark.parametrize(
    ("given", "dtype"), [("BF16", torch.bfloat16), ("half", torch.half), ("double", torch.double)]
)
def test_dtype_and_format(given, dtype):
    ckptfast.convert("run", "a", dtype=given, to="Torch")
    run("convert", "run", "b", "--dtype", given, "--to", "CKPTFAST", "--compression", "FAST")
    assert (torch.load("a")["w"].dtype, ckptfast.load("b")["w"].dtype) == (dtype, dtype)


@pytest.mark.parametrize(("given", "step"), [("latest", 2), ("BEST", 1), (np.int64(1), 1)])
def test_step(given, step):
    assert ckptfast.load("run", step=given)["w"][0] == step
    assert ckptfast.inspect("run", step=given).step == step
    assert ckptfast.restore(state(), "run", step=given).step == step
    assert ckptfast.verify("run", step=given).path.endswith(f"{step}.ckpt")
    assert run("inspect", "run", "--step", given, "--json").json["step"] == step
    with Checkpointer("run", metric="loss") as ckpt:
        assert ckpt.resume(state(), step=given) == step


@pytest.mark.parametrize("time", [np.int64(60), np.float32(60), timedelta(minutes=1)])
def test_seconds(time):
    with Checkpointer("new", every_seconds=time, timeout=time) as ckpt:
        assert not ckpt.save(1, state())
    assert Follower("run", state(), poll_seconds=time, timeout=time).update(time).step == 2
    assert ckptfast.verify("run", timeout=time).ok
    ckptfast.average("run", "mean.ckpt", last=np.int64(2), timeout=time)
    assert ckptfast.load("mean.ckpt", timeout=time)["w"][0] == 1.5


def test_sizes_and_urls(monkeypatch):
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", "5GB")
    ckptfast.save_async(state(3.0), f"FILE://{Path.cwd()}/a.ckpt").result()
    assert ckptfast.load("a.ckpt")["w"][0] == 3
    assert run("bench", ".", "--size", "1MiB", "--repeats", 1, "--json").json["raw_bytes"] > 10**6


@pytest.mark.parametrize(
    ("given", "count"),
    [("5GB", 5 * 10**9), (" 1.5 mib ", 3 << 19), ("2K", 2000), (np.int64(7), 7), (2e9, 2 * 10**9)],
)
def test_a_size_counts_bytes(given, count):
    assert arguments.byte_size("size", given) == count


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (arguments.flag, ["true", "", 2, 0.5, [], torch.ones(2)]),
        (arguments.seconds, ["5", True, 0, -1, float("nan"), None]),
        (arguments.byte_size, ["5 GBit", "1,5GB", "-1", 0, True, None]),
        (lambda *given: arguments.choice(*given, ["fast"]), ["quick", None, True, ["fast"]]),
    ],
)
def test_a_doubtful_value_is_refused_by_name(read, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=r"^the_name must be"):
            read("the_name", value)
