"""The hash kernel compiles for real GPUs. That shows nothing about how it runs on them."""

import struct

import pytest
import torch

from ckptfast import CheckpointError
from ckptfast.pipeline import nvrtc
from ckptfast.pipeline.gpu_hashes import SOURCE


@pytest.mark.parametrize(("architecture", "built"), [(80, 80), (90, 90), (100, 100), (109, 100)])
def test_the_kernel_compiles_to_a_cubin_that_the_gpu_can_run(architecture, built):
    image = nvrtc.compile_for(SOURCE, architecture)
    assert image.startswith(b"\x7fELF")
    assert b"HashChunks" in image
    assert built in struct.unpack_from("2B", image, 48)  # The ELF header's flags.


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx_with_wide_loads_and_no_local_memory():
    ptx = nvrtc.compile_for(SOURCE, 990)
    assert b".entry HashChunks" in ptx
    assert ptx.endswith(b"\0")
    assert ptx.count(b"ld.global.v2.u64") >= 8
    assert b".local" not in ptx


@pytest.mark.parametrize("package", ["torch", "nvidia/cuda_nvrtc", "nvidia/cu77"])
def test_nvrtc_is_found_wherever_torchs_wheels_put_it(tmp_path, monkeypatch, package):
    library = tmp_path / package / "lib/libnvrtc.so.77"
    library.parent.mkdir(parents=True)
    library.symlink_to(nvrtc._load()._name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "77.0")
    assert nvrtc._load()._name == str(library)


def test_errors_name_their_cause(tmp_path, monkeypatch):
    (tmp_path / "bad.cu").write_text("__global__ void f() { missing(); }")
    with pytest.raises(CheckpointError, match=r"bad\.cu for sm_90.*missing"):
        nvrtc.compile_for(tmp_path / "bad.cu", 90)
    with pytest.raises(CheckpointError, match="for compute_30"):
        nvrtc.compile_for(SOURCE, 30)
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    with pytest.raises(CheckpointError, match=r"libnvrtc\.so\.99"):
        nvrtc.compile_for(SOURCE, 86)
