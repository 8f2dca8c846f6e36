import io
import struct

import pytest
import torch

import ckptfast
from tests.support.forging import forge


@pytest.fixture(scope="module")
def data():
    file = io.BytesIO()
    ckptfast.save({"w": torch.arange(100.0)}, file, compression="none")
    return file.getvalue()


def entry(position, value):
    return lambda rows: [[*rows[0][:position], value, *rows[0][position + 1 :]]]


def field(offset, layout, value):
    size = struct.calcsize(layout)
    return lambda rows: rows[:offset] + struct.pack(layout, value) + rows[offset + size :]


def test_forging_nothing_changes_nothing(data):
    assert torch.equal(ckptfast.load(io.BytesIO(forge(data)))["w"], torch.arange(100.0))


def test_unknown_fields_of_the_summary_are_ignored(data):
    assert ckptfast.verify(io.BytesIO(forge(data, summary=lambda s: s.update(novel=1)))).ok


@pytest.mark.parametrize(
    ("changes", "fields", "cause"),
    [
        ({"version": 2}, {}, "format version 2"),
        ({}, {"features": ["telepathy"]}, "telepathy"),
        ({"tensors": entry(1, "float6")}, {}, "float6"),
        ({"tree": lambda _: {"t": "hologram"}}, {}, "hologram"),
    ],
)
def test_a_newer_file_names_the_release_to_install(data, changes, fields, cause):
    forged = forge(data, summary=lambda s: s.update(fields, writer={"ckptfast": "3.1"}), **changes)
    with pytest.raises(ckptfast.UnsupportedFormatError, match=rf"{cause}.*ckptfast>=3\.1"):
        ckptfast.load(io.BytesIO(forged))


MALFORMED = {
    "version zero": {"version": 0},
    "summary lacks a field": {"summary": lambda s: s.pop("world_size")},
    "time out of range": {"summary": lambda s: s.update(created=1e300)},
    "unknown mode": {"summary": lambda s: s.update(ranking=["loss", "mean"])},
    "section missing": {"summary": lambda s: s["sections"].pop("chunks")},
    "section over the limit": {"summary": lambda s: s["sections"]["tree"].update(size=1 << 40)},
    "section of another size": {"summary": lambda s: s["sections"]["tree"].update(size=3)},
    "index not json": {"tensors": lambda _: b"[[["},
    "index nested deeply": {"tensors": lambda _: b"[" * 100_000 + b"]" * 100_000},
    "negative size": {"tensors": entry(2, [-1])},
    "tensor over the limit": {"tensors": entry(2, [1 << 40, 1 << 40])},
    "empty tensor over the limit": {"tensors": entry(2, [0, 1 << 70])},
    "tensor longer than its chunks": {"tensors": entry(2, [101])},
    "tensor shorter than its chunks": {"tensors": entry(2, [99])},
    "tensor with no chunks": {"tensors": entry(2, [1 << 30])},
    "unknown flags": {"tensors": entry(5, 4)},
    "unknown tensor id": {"tree": lambda _: [1]},
    "chunk in the header": {"chunks": field(0, "<Q", 0)},
    "chunk past the end": {"chunks": field(0, "<Q", 2**64 - 8)},
    "chunk that grew": {"chunks": field(8, "<I", 401)},
    "chunk over the size": {"chunks": field(12, "<I", 1 << 21)},
    "chunk in another file": {"chunks": field(40, "<I", 1)},
    "unknown codec": {"chunks": field(44, "B", 200)},
    "part of a row": {"chunks": lambda rows: rows + b"\0"},
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_manifest_is_damage(data, name):
    forged = forge(data, **MALFORMED[name])
    with pytest.raises(ckptfast.CorruptCheckpointError):
        ckptfast.load(io.BytesIO(forged))
    assert not ckptfast.verify(io.BytesIO(forged)).ok


def test_a_flipped_bit_in_the_footer_is_not_called_a_cut(data):
    for at in range(len(data) - 40, len(data)):
        flipped = bytearray(data)
        flipped[at] ^= 1
        with pytest.raises(ckptfast.CorruptCheckpointError, match=r"footer|checksum") as raised:
            ckptfast.load(io.BytesIO(flipped))
        assert "cut off" not in str(raised.value)


def test_a_footer_that_is_gone_gets_each_possible_cause(data):
    for changed in data[:-40], data[:-40] + bytes(40), data + b"\n":
        with pytest.raises(ckptfast.CorruptCheckpointError, match=r"cut off.*overwritten or added"):
            ckptfast.load(io.BytesIO(changed))
