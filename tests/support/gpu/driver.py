"""The controls of the test-only CUDA driver, which tests/native/device/fake_driver.h explains."""

import ctypes
import math
import os
import types
from collections import Counter
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_uint64
from pathlib import Path

import torch

torch.cuda.is_available()  # It asks the real driver, before this one takes that one's name.
library = ctypes.CDLL(os.environ["CKPTFAST_TEST_DRIVER"])

# What torch's own copies moved.
torch_bytes = Counter(torch_to_host_bytes=0, torch_to_device_bytes=0, torch_pageable_bytes=0)

# The bytes of the device that tensors hold, the most since ``reset_counters``, and their limit.
memory = types.SimpleNamespace(allocated=0, peak=0, capacity=math.inf)


class _Counters(ctypes.Structure):
    _fields_ = [
        (name, c_int64)
        for name in (
            *("violations", "pending_copies", "live_handles", "to_host_bytes", "to_device_bytes"),
            *("pageable_copies", "pageable_bytes", "registrations", "registered_bytes"),
            *("pinned_bytes", "refusals", "full_queues"),
        )
    ]


for _name, (_result, *_arguments) in {
    "NewStream": (c_uint64, c_int),
    "WaitForStream": (None, c_int, c_uint64, c_uint64),
    "IsIdle": (c_bool, c_int, c_uint64),
    "Synchronize": (None, c_int, c_uint64),
    "Settle": (None,),
    "IsStalling": (c_bool,),
    "Stall": (None, c_double),
    "AllocateOn": (c_uint64, c_int, c_uint64, c_uint64),
    "AllocatePinned": (c_uint64, c_uint64),
    "IsPinned": (c_bool, c_uint64),
    "CopyPinned": (None, c_int, *[c_uint64] * 4),
    "Free": (None, c_uint64),
    "Read": (None, c_int, *[c_uint64] * 4),
    "Write": (None, c_int, *[c_uint64] * 4),
    "Fail": (None, c_char_p, c_int, c_bool),
    "LimitPinning": (None, *[c_int64] * 3),
    "HideStreamContexts": (None, c_bool),
    "TakeWaitSites": (c_uint64, ctypes.c_void_p, c_uint64),
    "DropWaits": (None, c_uint64),
    "Count": (_Counters,),
}.items():
    getattr(library, _name).restype = _result
    getattr(library, _name).argtypes = _arguments

_LEVELS = "pending_copies", "live_handles", "pinned_bytes"
_start = Counter()


def _totals():
    counters = library.Count()
    return {name: getattr(counters, name) for name, _ in counters._fields_} | torch_bytes


def count():
    """The counters since ``reset_counters``. Those of ``_LEVELS`` say how things stand now."""
    return types.SimpleNamespace(**{name: n - _start[name] for name, n in _totals().items()})


def reset_counters():
    memory.peak = memory.allocated
    for name, total in _totals().items():
        if name not in _LEVELS:
            _start[name] = total


def take_violations():
    """The rules that this process or its ranks have broken since the last call."""
    log = Path(os.environ["CKPTFAST_TEST_VIOLATIONS"])
    rules = log.read_text().splitlines()
    log.write_text("")
    return rules


def fail(call, after=0, sticky=False):
    library.Fail(call and call.encode(), after, sticky)


def limit_pinning(at_once=-1, in_all=-1, refuse_after=-1):
    library.LimitPinning(at_once, in_all, refuse_after)


def take_wait_sites():
    sites = (c_uint64 * 1000)()
    return set(sites[: library.TakeWaitSites(sites, len(sites))])


hide_stream_contexts = library.HideStreamContexts
drop_waits = library.DropWaits


def behave():
    """End every failure and limit that a test has asked for, and run the work that it left."""
    fail(None)
    limit_pinning()
    hide_stream_contexts(False)
    drop_waits(0)
    memory.capacity = math.inf
    library.Settle()
