"""Compiles CUDA C++ with the NVRTC library that torch's CUDA builds come with."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from itertools import product
from pathlib import Path

import torch

from ckptfast.errors import CheckpointError


def _load() -> ctypes.CDLL:
    """Load the NVRTC of torch's major version of CUDA, from a wheel or else from the system."""
    major = (torch.version.cuda or "").partition(".")[0]
    # It is in nvidia/cuda_nvrtc for CUDA 12, nvidia/cu13 for 13, and torch in some aarch64 wheels.
    folders = Path(torch.__file__).parents[1], *map(Path, filter(None, sys.path))
    for folder, package in product(folders, ["torch", "nvidia/*"]):
        for library in folder.glob(f"{package}/lib/libnvrtc.so.{major}*"):
            # NVRTC opens these by name, and has no search path that leads to them.
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(library))
    return ctypes.CDLL(f"libnvrtc.so.{major}")


@functools.cache
def compile_for(source: Path, architecture: int) -> bytes:
    """Return a cubin for a compute capability, such as 90 for 9.0.

    If NVRTC is older than the GPU's whole generation, it returns PTX, which the driver compiles.
    """
    try:
        nvrtc = _load()
    except OSError as error:
        raise CheckpointError(f"NVRTC cannot be loaded: {error}") from None
    nvrtc.nvrtcGetErrorString.restype = c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := getattr(nvrtc, f"nvrtc{name}")(*arguments):
            raise CheckpointError(f"NVRTC failed with {nvrtc.nvrtcGetErrorString(status).decode()}")

    def output(kind: str) -> bytes:
        call(f"Get{kind}Size", program, byref(size := c_size_t()))
        call(f"Get{kind}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    call("GetNumSupportedArchs", byref(count := c_int()))
    call("GetSupportedArchs", known := (c_int * count.value)())
    # A cubin for 10.0 also runs on 10.3.
    fitting = [each for each in (architecture, architecture // 10 * 10) if each in known]
    target = f"sm_{fitting[0]}" if fitting else f"compute_{min(max(known), architecture)}"
    options = (c_char_p * 2)(f"--gpu-architecture={target}".encode(), b"--std=c++17")
    program = c_void_p()
    call("CreateProgram", byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = output("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise CheckpointError(f"NVRTC cannot compile {source.name} for {target}: {log}")
        return output("CUBIN" if fitting else "PTX")
    finally:
        call("DestroyProgram", byref(program))
