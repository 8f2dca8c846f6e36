"""A cold load and a weight update in vLLM, with its default loader and with the plug-in.

Run it after ``make build/vllm/.installed``, with
``tests/vllm/loopback build/vllm/bin/python -m benchmarks.stacks.serving``.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

import ckptfast
from benchmarks.tables import print_table

SIZES: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
REPEATS = 5


@contextmanager
def timed_cold(folder: Path, seconds: list[float]) -> Iterator[None]:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - began)


def measure(folder: Path) -> dict[str, list[float]]:
    stock, path, times = folder / "stock", str(folder / "run"), defaultdict[str, list[float]](list)
    build: Any = transformers.AutoModelForCausalLM.from_config
    trained = build(transformers.LlamaConfig(**SIZES, num_attention_heads=8), dtype=torch.bfloat16)
    trained.save_pretrained(stock)
    with ckptfast.Checkpointer(path, incremental="delta") as run:
        for step in range(REPEATS + 1):
            run.save(step, {"model": trained}, blocking=True)
            for weight in trained.parameters():
                weight.data.view(torch.int16).flatten()[step::50] += 1
    llm = vllm.LLM(
        str(stock),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=1,
        distributed_executor_backend="uni",
        weight_transfer_config={"backend": "ckptfast"},
    )

    def update(step: int) -> None:
        llm.start_weight_update()
        llm.update_weights({"update_info": {"step": step}})
        llm.finish_weight_update()

    llm.init_weight_transfer_engine({"init_info": {"path": path}})
    update(0)
    for step in range(1, REPEATS + 1):
        with timed_cold(folder, times["update, stock"]):
            llm.collective_rpc("reload_weights")
        with timed_cold(folder, times["update, ckptfast"]):
            update(step)

    config = llm.llm_engine.vllm_config
    ours = LoadConfig(load_format="ckptfast", model_loader_extra_config={"path": path, "step": 0})
    for _ in range(REPEATS):
        for name, load_config in ("load, stock", LoadConfig()), ("load, ckptfast", ours):
            loader = get_model_loader(load_config)
            config.compilation_config.static_forward_context.clear()
            with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
                model = loader.create_model(config, config.model_config)
                with timed_cold(folder, times[name]):
                    loader.load_weights(model, config.model_config)
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder))
    rows = [
        [name, *(f"{pick(seconds):.3f}" for pick in (statistics.median, min, max))]
        for name, seconds in times.items()
    ]
    print_table("Seconds, with a cold page cache", ["Case", "Median", "Least", "Most"], rows)


if __name__ == "__main__":
    main()
