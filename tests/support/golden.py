"""What the golden files hold. `python -m tests.support.golden FOLDER` writes those that it lacks.

A golden file is never rewritten: it stands for the checkpoints that users already have.
"""

import hashlib
import random
import sys
from pathlib import Path

import numpy as np
import torch

import ckptfast
from tests.support.classes import Mode, Recipe, Scaled, Span, Vocabulary, trusting
from tests.support.values import every_value


def bell(count, name):
    """Roughly normal numbers that depend on no library's generator or rounding."""
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(8 * count), "<u2")
    sums = noise.reshape(count, 4).astype(np.int64).sum(axis=1) - 2 * 65535
    return torch.from_numpy(sums / 2**21)


def compressible(device="cpu"):
    state = {
        "bfloat16": bell(8200, "a").bfloat16().reshape(82, 100),
        "float16": bell(8200, "b").half(),
        "float32": bell(4100, "c").square().float(),
        "upcast": bell(4100, "d").bfloat16().float(),
        "float8": (bell(16400, "e") * 64).float().to(torch.float8_e4m3fn),
        "repeating": torch.arange(9000) % 7,
        "two chunks": torch.zeros(300_000),
    }
    return {name: tensor.to(device) for name, tensor in state.items()}


def permuted():
    return {
        "channels last": bell(24, "f").view(1, 2, 3, 4).to(memory_format=torch.channels_last),
        "columns": bell(6, "g").view(2, 3).t(),
        "frozen": {"weight": torch.ones(2)},
    }


def with_classes():
    return {
        "subclass": Scaled(torch.arange(6, dtype=torch.int8).view(2, 3), torch.tensor(0.5), "row"),
        "dataclass": Recipe(0.5, Span(1, 2)),
        "enum": Mode.EVAL,
        "object": Vocabulary(["a", "b"]),
        "python": random.Random(1),
        "numpy": np.random.Generator(np.random.PCG64(1)),
    }


def with_tables():
    odd = [None, True, 1, 1.0, -0.0, float("nan"), -(2**70), "é[", "\ud83d\ude00", np.float32(2)]
    log = [{"step": n, "loss": n % 8 / 4 or float("inf")} for n in range(1000)]
    return {"log": [{}, {"loss": 0.5, "step": 0}, *log, *({"odd": value} for value in odd)]}


def with_links():
    flat, log, parameter = torch.arange(4.0), [1], torch.nn.Parameter(torch.ones(1))
    parameter.no_decay, parameter.hook = True, lambda: None
    return {"flat": flat, "tail": flat[2:], "log": log, "again": [log], "parameter": parameter}


if __name__ == "__main__":
    files = {
        "values": (every_value, "none"),
        "fast": (compressible, "fast"),
        "max": (compressible, "max"),
        "tables": (with_tables, "none"),
        "links": (with_links, "none"),
    }
    if torch.cuda.is_available():
        files["cuda"] = (lambda: compressible("cuda"), "fast")
    for name, (make, compression) in files.items():
        path = Path(sys.argv[1], f"{name}.ckpt")
        if not path.exists():
            ckptfast.save(make(), path, compression=compression, metadata={"golden": name})
    if not (path := Path(sys.argv[1], "permuted.ckpt")).exists():
        ckptfast.save(permuted(), path, exclude="frozen/weight")
    if not (path := Path(sys.argv[1], "classes.ckpt")).exists():
        with trusting():
            ckptfast.save(with_classes(), path)
