import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast import CorruptCheckpointError, UnsupportedFormatError
from ckptfast.format.container import END_MAGIC
from ckptfast.format.sniff import identify
from ckptfast.storage import fileobj

STATE = {"w": torch.arange(2000.0)}


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(*names):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in names:
                archive.writestr(name, "x")

    return written(write)


def tarred(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def kind_of(data):
    return identify(fileobj.reader(io.BytesIO(data), 10))


KNOWN = {
    "ckptfast": lambda: written(lambda f: ckptfast.save(STATE, f)),
    "torch zip": lambda: written(lambda f: torch.save(STATE, f)),
    "torch legacy": lambda: written(
        lambda f: torch.save(STATE, f, _use_new_zipfile_serialization=False)
    ),
    "safetensors": lambda: safetensors.torch.save(STATE),
}


@pytest.mark.parametrize("name", KNOWN)
def test_each_readable_format_is_known_by_its_content(name):
    assert kind_of(KNOWN[name]()) == name.split()[0]


def test_an_index_is_known_even_after_long_metadata():
    index = {"metadata": {"note": "x" * 9000}, "weight_map": {}}
    assert kind_of(json.dumps(index, indent=2).encode()) == "safetensors-index"


def test_a_checkpoint_with_a_damaged_start_is_still_ours():
    assert kind_of(b"\0" + KNOWN["ckptfast"]()[1:]) == "ckptfast"


def test_tensor_data_that_looks_like_our_footer_does_not_mislead():
    data = safetensors.torch.save({"b": torch.tensor(list(END_MAGIC), dtype=torch.uint8)})
    assert data.endswith(END_MAGIC)
    assert kind_of(data) == "safetensors"


OTHERS = {
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\nsize 5\n",
    "git-annex pointer": b"/annex/objects/SHA256E-s5--ab.pt\n",
    "HTML page.*download": b"\n<!DOCTYPE html>\n<html><body>404</body></html>",
    "XML document": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "index of a TensorFlow checkpoint": b"\0\0\x06\x08\x01" * 20
    + b"\x57\xfb\x80\x8b\x24\x75\x47\xdb",
    "TensorFlow's list": b'model_checkpoint_path: "ckpt-4"\n',
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "GGUF": b"GGUF\3\0\0\0",
    r"NumPy \.npy": written(lambda f: np.save(f, np.ones(3))),
    r"NumPy \.npz": written(lambda f: np.savez(f, a=np.ones(3))),
    "gzip": gzip.compress(b"x"),
    "tar archive": written(tarred),
    "TorchScript": zipped("m/data/0", "m/data.pkl", "m/constants.pkl"),
    "zip archive, which torch.save did not write": zipped("readme.txt"),
    "plain pickle": pickle.dumps({"a": 1}),
    "JSON document": b'{"error": "Invalid username or password."}',
    "text file, beginning b'Entry not found'": b"Entry not found",
    "no known format": bytes(range(200, 256)),
}


@pytest.mark.parametrize("what", OTHERS)
def test_anything_else_is_named_for_what_it_is(what, tmp_path):
    (tmp_path / "model.ckpt").write_bytes(OTHERS[what])
    with pytest.raises(UnsupportedFormatError, match=rf"model\.ckpt is .*{what}"):
        ckptfast.load(tmp_path / "model.ckpt")


@pytest.mark.parametrize(("data", "what"), [(b"", "empty file"), (bytes(9000), "zero bytes")])
def test_a_file_without_content_is_damage(data, what):
    with pytest.raises(CorruptCheckpointError, match=what):
        kind_of(data)


@pytest.mark.parametrize("name", KNOWN)
def test_a_download_that_stopped_anywhere_is_called_cut_off(name):
    data = KNOWN[name]()
    for length in [*range(24, len(data), 97), len(data) - 1]:
        with pytest.raises(CorruptCheckpointError, match="cut off"):
            ckptfast.load(io.BytesIO(data[:length]))
