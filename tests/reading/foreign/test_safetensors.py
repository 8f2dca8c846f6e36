import io
import json
import struct

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast import CorruptCheckpointError
from ckptfast.reading.checkpoint import Request
from ckptfast.reading.foreign.safetensors import DTYPES
from ckptfast.reading.foreign.views import Blob
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runtime.progress import Meter
from ckptfast.storage.base import ReadHandle
from tests.support.values import assert_same, patterned


def by_name(state):
    return dict(sorted(state.items()))


def test_every_safetensors_dtype_loads_whatever_the_suffix(tmp_path):
    state = {name: patterned(getattr(torch, name), 3, 2) for name in DTYPES.values()}
    state |= {"scalar": torch.tensor(1.0), "empty": torch.ones(0, 3)}
    safetensors.torch.save_file(state, tmp_path / "m.pt", {"by": "me"})
    assert_same(by_name(ckptfast.load(tmp_path / "m.pt")), by_name(state))
    info = ckptfast.inspect(tmp_path / "m.pt")
    assert (info.format, info.metadata) == ("safetensors", {"by": "me"})


def test_a_model_is_restored_from_safetensors(tmp_path):
    old, new = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    safetensors.torch.save_file(old.state_dict(), tmp_path / "m.safetensors")
    assert ckptfast.restore(new, tmp_path / "m.safetensors").complete
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("as_file_object", [False, True])
@pytest.mark.parametrize("remote", [False, True])
def test_any_box_fills_any_target(tmp_path, monkeypatch, as_file_object, remote):
    large, path = torch.randn(7, 300, 500), tmp_path / "m.safetensors"
    safetensors.torch.save_file({"w": large}, path)
    monkeypatch.setattr(ReadHandle, "remote", remote)
    requests = [
        Request(0, torch.zeros_like(large)),
        Request(0, torch.zeros(3, 300, 500), (2, 0, 0)),
        Request(0, torch.zeros(6, 200, 7), (1, 99, 490)),
        Request(0, torch.zeros(500, 300, 7, dtype=torch.float64).permute(2, 1, 0)),
    ]

    def read(checkpoint):
        native = len(requests) if remote else 2
        checkpoint.read(requests[native:], Meter(10))
        monkeypatch.delattr(Blob, "read_into")  # The others need no read in Python.
        checkpoint.read(requests[:native], Meter(10))

    with_checkpoint(io.BytesIO(path.read_bytes()) if as_file_object else path, read)
    for _, into, offsets in requests:
        box = zip(offsets or (0, 0, 0), into.shape, strict=True)
        assert torch.equal(into.float(), large[tuple(slice(at, at + n) for at, n in box)])


def test_the_last_request_for_tied_targets_wins(tmp_path):
    state = {"a": torch.zeros(1 << 21), "b": torch.ones(1 << 21)}
    safetensors.torch.save_file(state, tmp_path / "m")
    tied = torch.empty(1 << 21)
    requests = [Request(1, tied), Request(0, tied)]
    with_checkpoint(tmp_path / "m", lambda checkpoint: checkpoint.read(requests, Meter(10)))
    assert not tied.any()


def test_a_file_that_is_rewritten_shorter_during_a_read_is_opened_again(tmp_path):
    path, opened = tmp_path / "m", []
    safetensors.torch.save_file({"w": torch.zeros(1 << 16)}, path)

    def read(checkpoint):
        opened.append(into := torch.empty(checkpoint.tensors[0].shape))
        if len(opened) == 1:
            path.write_bytes(safetensors.torch.save({"w": torch.ones(3)}))
        checkpoint.read([Request(0, into)], Meter(10))
        return into

    assert_same(with_checkpoint(path, read), torch.ones(3))


def tensor(shape, first, last, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": tensor([5], 0, 4)}, "does not match its size"),
        ({"a": tensor([-2, -2], 0, 4)}, "malformed"),
        ({"a": tensor([2**62, 2**62, 0], 0, 0)}, "malformed"),
        ({"a": tensor([4], -4, 0)}, "overlap or leave a gap"),
        ({"a": tensor([4], 0, 4), "b": tensor([2], 2, 4)}, "overlap or leave a gap"),
        ({"a": tensor([2], 0, 2)}, "2 stray bytes"),
        ({"a": tensor([2**40], 0, 2**40)}, "cut off"),
        ({"a": 1}, "malformed"),
        ({"__metadata__": {"a": 1}}, "metadata"),
        ('{"a": 1, "a": 2}', "repeated"),
        ('{"a": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_malformed_safetensors_header_is_refused(header, cause):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    with pytest.raises(CorruptCheckpointError, match=cause):
        ckptfast.load(io.BytesIO(struct.pack("<Q", len(text)) + text + bytes(4)))
