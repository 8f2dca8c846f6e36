"""torch.save files, with torch.load as the reference."""

import argparse
import collections
import io
import os
import pathlib
import pickle
import random
import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import CheckpointError, CorruptCheckpointError, UnsupportedTypeError
from ckptfast.reading.checkpoint import Request
from ckptfast.reading.foreign import filling
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.progress import Meter
from tests.support.command import flip_in, weights
from tests.support.values import assert_same, every_value

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|experimental|Sparse).*")
layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped, **options)
    return buffer.getvalue()


def load(data, *args, **options):
    return ckptfast.load(io.BytesIO(data), *args, **options)


def rezipped(data, change=lambda name, content: content, method=zipfile.ZIP_STORED):
    """The archive with changed members, and checksums that fit them."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return buffer.getvalue()


def with_pickle(data, replacement):
    return rezipped(data, lambda name, old: replacement(old) if name == "data.pkl" else old)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


class Tagged(torch.Tensor):
    pass


@layouts
def test_every_value_loads_as_torch_loads_it(zipped):
    compared = 0
    for group in every_value().values():
        for value in group.values() if isinstance(group, dict) else [group]:
            try:
                data = saved(value, zipped)
                expected = torch.load(io.BytesIO(data), weights_only=False)
            except (TypeError, AttributeError, SystemError, pickle.PicklingError):
                continue  # torch cannot do it itself.
            assert_same(load(data, allow_pickle=True), expected)
            try:
                torch.load(io.BytesIO(data), weights_only=True)
            except pickle.UnpicklingError:
                continue
            assert_same(load(data), expected)
            compared += 1
    assert compared > 30


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_values_and_common_settings_need_no_opt_in(protocol):
    state = {
        "best": np.float64(0.25),
        "counts": {np.int64(3): np.bool_(True), (1, b"k"): np.str_("é"), None: 1.5},
        "grid": np.asfortranarray(np.arange(600, dtype=np.int16).reshape(20, 30)),
        "rng": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(out=pathlib.Path("/a/b"), here=pathlib.Path(), shape={1, 2}),
        "history": collections.defaultdict(list, loss=collections.deque([1.0], 5)),
        "version": torch.__version__,
        "blob": bytes(range(256)) * 9,
    }
    assert_same(load(saved(state, pickle_protocol=protocol)), state)


@layouts
def test_ties_parameters_and_metadata_survive(zipped):
    model = tied_model()
    loaded = load(saved({"sd": model.state_dict(), "p": model[0].weight}, zipped))
    assert_same(loaded["sd"], model.state_dict())
    assert loaded["sd"]._metadata == model.state_dict()._metadata
    assert type(loaded["p"]) is nn.Parameter
    assert loaded["p"].requires_grad
    tied = loaded["sd"]["0.weight"], loaded["sd"]["2.weight"], loaded["p"]
    assert len({tensor.data_ptr() for tensor in tied}) == 1


@layouts
def test_a_run_can_switch_from_torch_save_midway(zipped, tmp_path):
    def make():
        torch.manual_seed(0)
        model = tied_model()
        optim = torch.optim.AdamW(model.parameters())
        sched = torch.optim.lr_scheduler.MultiStepLR(optim, [1, 3])
        return {"model": model, "optim": optim, "sched": sched}

    def train(state):
        for _ in range(2):
            state["optim"].zero_grad()
            state["model"](torch.arange(5)).square().sum().backward()
            state["optim"].step()
            state["sched"].step()

    first, second = make(), make()
    train(first)
    path = tmp_path / "any name.ckpt"
    path.write_bytes(saved({key: item.state_dict() for key, item in first.items()}, zipped))
    assert ckptfast.restore(second, path).complete
    train(first)
    train(second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_tensors_keep_their_device_tag():
    def to_cuda(old):
        assert old.count(b"X\x03\0\0\0cpu") == 1
        return old.replace(b"X\x03\0\0\0cpu", b"X\x07\0\0\0cuda:63")

    data = with_pickle(saved(weights()), to_cuda)
    assert {tensor.device for tensor in ckptfast.inspect(io.BytesIO(data)).tensors} == {"cuda:63"}
    with pytest.warns(ckptfast.CheckpointWarning, match="cuda:63"):
        assert_same(load(data), weights())
    assert load(data, {"cuda:63": "meta"})["a"].is_meta


@layouts
def test_no_code_runs_without_the_opt_in(zipped, tmp_path):
    marker = tmp_path / "ran"
    data = saved({"model": weights(), "extra": [MakesAFolder(marker)]}, zipped)
    with pytest.raises(UnsupportedTypeError, match=r"extra/0.*os\.makedirs.*allow_pickle=True"):
        load(data)
    assert_same(load(data, select="model"), {"model": weights()})
    assert ckptfast.verify(io.BytesIO(data)).ok
    assert len(ckptfast.inspect(io.BytesIO(data)).tensors) == 3
    assert not marker.exists()
    load(data, allow_pickle=True)
    assert marker.exists()


def test_numpy_arrays_of_objects_need_the_opt_in(tmp_path):
    data = saved(np.array([MakesAFolder(tmp_path / "ran")], dtype=object))
    with pytest.raises(UnsupportedTypeError, match="allow_pickle"):
        load(data)
    assert not (tmp_path / "ran").exists()


@layouts
def test_whole_objects_load_with_the_opt_in(zipped):
    model = tied_model().eval()
    loop = [torch.ones(2)]
    loop.append(loop)
    by_tensor = {model[0].weight: 7}
    state = [model, torch.optim.SGD(model.parameters()), loop, torch.ones(2).as_subclass(Tagged)]
    data = saved([*state, by_tensor], zipped)
    copy, optim, loop, tagged, by_tensor = load(data, allow_pickle=True)
    assert torch.equal(copy(torch.arange(5)), model(torch.arange(5)))
    assert copy[0].weight is copy[2].weight is optim.param_groups[0]["params"][0]
    assert by_tensor[copy[0].weight] == 7
    assert loop[1] is loop
    assert type(tagged) is Tagged
    assert tagged.tolist() == [1, 1]
    assert load(saved(model), "meta", allow_pickle=True)[0].weight.is_meta


def test_a_flipped_bit_is_found_by_the_crc(tmp_path):
    path = tmp_path / "m.pt"
    state = {**weights(), "large": torch.arange(100_000.0)}
    torch.save({**state, "view": state["b"][20:, 1]}, path)
    flip_in(path, state["b"])
    flip_in(path, state["large"])
    with pytest.raises(CorruptCheckpointError, match=r"m\.pt, tensor 'b', at byte \d+: .*CRC"):
        ckptfast.load(path)
    assert [p.key for p in ckptfast.verify(path).problems] == [("b",), ("large",), ("view",)]
    assert_same(ckptfast.load(path, select="c"), {"c": state["c"]})


def test_a_file_written_without_crcs_loads():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(weights())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(load(data), weights())
    assert not with_checkpoint(io.BytesIO(data), lambda checkpoint: checkpoint.checksummed)


def test_an_archive_that_was_zipped_again_loads():
    assert_same(load(rezipped(saved(weights()), method=zipfile.ZIP_DEFLATED)), weights())


def test_a_big_endian_file_loads():
    def swap(name, content):
        if name.startswith("data/"):
            return np.frombuffer(content, "<f4").astype(">f4").tobytes()
        return b"big" if name == "byteorder" else content

    state = {**weights(), "z": torch.tensor([1 + 2j, 3 - 4j])}
    assert_same(load(rezipped(saved(state), swap)), state)


def test_any_box_of_any_view_fills_any_target(monkeypatch):
    monkeypatch.setattr(filling, "BLOCK", 256)
    base = torch.arange(8 * 9 * 10.0).reshape(8, 9, 10)
    views = [base, base.permute(2, 0, 1), base[1:, ::2, 3:], base[:1].expand(6, 9, 10)]

    def check(checkpoint):
        for id_, view in enumerate(views):
            targets = (
                torch.zeros(3, 2, 4),
                torch.zeros(4, 2, 3, dtype=torch.float64).permute(2, 1, 0),
            )
            rows = torch.zeros(2, *view.shape[1:])
            requests = [Request(id_, into, (2, 1, 3)) for into in targets]
            assert not checkpoint.try_read([*requests, Request(id_, rows, (3, 0, 0))], Meter(10))
            assert all(torch.equal(into.float(), view[2:5, 1:3, 3:7]) for into in targets)
            assert torch.equal(rows, view[3:5])

    with_checkpoint(io.BytesIO(saved(views)), check)


def test_progress_reaches_the_total():
    calls = []
    load(saved([torch.ones(100_000), torch.ones(5)]), progress=lambda *call: calls.append(call))
    assert calls[-1] == (400_020, 400_020)


def test_no_flipped_bit_of_a_zip_loads_wrongly():
    state = {"w": torch.arange(4.0), "n": 3}
    data = saved(state)
    refused = 0
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        try:
            assert_same(load(flipped), state)
        except CheckpointError:
            refused += 1
    assert refused > 200


def test_a_mangled_pickle_raises_only_our_errors():
    data = saved(
        {
            "sd": nn.Linear(2, 2).state_dict(),
            "p": nn.Parameter(torch.ones(2)),
            "np": [np.float32(1), np.ones(2), {(1, 2): b"x"}, torch.Size([2]), torch.device("cpu")],
            "sparse": torch.eye(2).to_sparse(),
            "q": torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8),
        }
    )
    rng = random.Random(0)

    def mangle(old):
        new = bytearray(old)
        at = rng.randrange(len(new))
        new[at] = rng.choice([rng.randrange(256), rng.choice(old), rng.randrange(40)])
        return bytes(new)

    refused = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(400):
            try:
                load(with_pickle(data, mangle))
            except CheckpointError:
                refused += 1
    assert refused > 150


def test_a_tensor_cannot_reach_outside_its_storage():
    data = with_pickle(saved(torch.ones(3)), lambda old: old.replace(b"K\x03\x85", b"K\x09\x85"))
    with pytest.raises(CorruptCheckpointError, match="outside its storage"):
        load(data)


def test_a_small_pickle_cannot_become_a_huge_tree():
    value = b"x" * 2000
    for _ in range(40):
        value = [value, value]
    with pytest.raises(ckptfast.UnsupportedFormatError, match="repeats values"):
        load(saved(value))
