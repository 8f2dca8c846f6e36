"""Saves, verifies and reloads a model with ckptfast, beside torch.save.

python examples/demo.py                          # a built-in model; no download
python examples/demo.py openai-community/gpt2    # needs transformers
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import ckptfast

State = dict[str, torch.Tensor]

ROUNDS = 3


def built_in_model(layers: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(layers)))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model.bfloat16()


def downloaded_model(name: str) -> nn.Module:
    try:
        from transformers import AutoModel

        model: nn.Module = AutoModel.from_pretrained(name, dtype="auto")
    except ModuleNotFoundError as error:
        raise SystemExit(f"To load {name}, first run: pip install transformers") from error
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load the Hugging Face model {name}: {error}") from error
    return model


def durable_torch_save(state: State, path: Path) -> None:
    """ckptfast.save returns only once the file would survive a power cut, so this does too."""
    torch.save(state, path)
    for entry in (path, path.parent):
        descriptor = os.open(entry, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_from_page_cache(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def identical(a: State, b: State) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().view(-1).view(torch.uint8)

    return a.keys() == b.keys() and all(
        (a[key].dtype, a[key].shape) == (b[key].dtype, b[key].shape)
        and torch.equal(bits(a[key]), bits(b[key]))
        for key in a
    )


def round_trip(
    save: Callable[[State, Path], object], load: Callable[[Path], State], state: State, path: Path
) -> tuple[float, float, float]:
    """Megabytes stored, seconds to save, and seconds to load from the disk."""
    start = time.perf_counter()
    save(state, path)
    saving = time.perf_counter() - start
    drop_from_page_cache(path)
    start = time.perf_counter()
    loaded = load(path)
    loading = time.perf_counter() - start
    if not identical(loaded, state):
        raise SystemExit(f"{path} did not load as it was saved")
    return path.stat().st_size / 1e6, saving, loading


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare ckptfast with torch.save on one model.")
    parser.add_argument("model", nargs="?", help="a Hugging Face model name (default: built in)")
    parser.add_argument("--dir", type=Path, default=".", help="a folder on the disk to use")
    parser.add_argument("--layers", type=int, default=16, help="depth of the built-in model")
    options = parser.parse_args()
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is not a folder")

    model = downloaded_model(options.model) if options.model else built_in_model(options.layers)
    # Cloned, since downloaded weights may still be a mapped file that nothing has read.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    state = model.state_dict()
    name = options.model or "A built-in transformer (bf16, random weights)"
    print(f"{name}: {sum(p.numel() for p in model.parameters()) / 1e6:,.0f} million parameters\n")

    ours, theirs = [], []
    with tempfile.TemporaryDirectory(prefix="ckptfast-demo-", dir=options.dir) as folder:
        for index in range(ROUNDS):
            path = Path(folder, f"{index}.ckpt")
            ours.append(round_trip(ckptfast.save, ckptfast.load, state, path))
            if not (report := ckptfast.verify(path)):
                raise SystemExit(str(report))
            path = path.with_suffix(".pt")
            theirs.append(round_trip(durable_torch_save, torch.load, state, path))

    print(f"{'':<20}{'size':>10}{'durable save':>15}{'cold load':>12}")
    for label, rounds in (("ckptfast", ours), ("torch.save + fsync", theirs)):
        size, saving, loading = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label:<20}{size:>7,.0f} MB{saving:>13.3f} s{loading:>10.3f} s")
    print(f"\nMedians of {ROUNDS}. Checksums verified; every tensor came back bit for bit.")


if __name__ == "__main__":
    main()
