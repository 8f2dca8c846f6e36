"""torchtitan's own Trainer and Llama model, set up for a pool of gloo ranks.

torchtitan 0.4 is written for GPUs and torch 2.15, so ``library`` fills in what is missing here.
"""

import dataclasses
import functools
import json
import os
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

WORDS = 200


def _attend(query, key, value, starts, *_, scale=None, enable_gqa=False, **__):
    """Causal attention within each of the documents that begin at ``starts``."""
    documents = (torch.arange(len(query))[:, None] >= starts).sum(1)
    visible = torch.tril(documents[:, None] == documents)
    heads_first = [each.movedim(1, 0) for each in (query, key, value)]
    mixed = scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=enable_gqa)
    return mixed.movedim(0, 1)


def _fill_in_torch():
    from torch._library import opaque_object
    from torch.distributed import fsdp, pipelining

    pipelining.PipelineStageInfo = pipelining.analyze_pipeline_activation_liveness = object
    opaque_object.CustomClassBase = opaque_object.OpaqueBase
    policy, divide = fsdp.MixedPrecisionPolicy.__init__, fsdp.FSDPModule.set_gradient_divide_factor

    def older_policy(self, *, param_dtype_override_fn=None, **options):
        policy(self, **options)

    def divide_after_the_sum(self, factor):  # gloo cannot do both at once.
        divide(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    fsdp.MixedPrecisionPolicy.__init__ = older_policy
    fsdp.FSDPModule.set_gradient_divide_factor = divide_after_the_sum


@functools.cache
def library():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    torch._dynamo.config.disable = True
    _fill_in_torch()
    from torchtitan.tools import utils

    device = mock.Mock(**{"memory_stats.return_value": {}, "get_device_name.return_value": "cpu"})
    device.get_device_properties().total_memory = 2**30
    device.current_device.return_value = 0
    utils.device_type, utils.device_module = "cpu", device
    utils.get_local_device = functools.partial(torch.device, "cpu")

    import torchtitan.distributed.fsdp
    import torchtitan.distributed.utils

    torchtitan.distributed.utils.set_pg_timeouts = mock.Mock()
    torchtitan.distributed.fsdp.resolve_fsdp_mesh = lambda context, **_: (
        context.get_mesh("dp_shard"),
        None,
    )

    import torchtitan.models.common.attention.attention as attention
    import torchtitan.trainer

    attention.varlen_attn = _attend
    clock = {**vars(torchtitan.trainer.time), "sleep": mock.Mock()}  # It sleeps when it is done.
    torchtitan.trainer.time = types.SimpleNamespace(**clock)
    return torchtitan


def write_assets(folder):
    """A tokenizer whose words are numbers, and some documents of those."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    ends = {"bos_token": "<begin>", "eos_token": "<end>"}
    vocabulary = [*map(str, range(WORDS)), *ends.values()]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(ends.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(ends))
    rows = torch.randint(WORDS, (300, 10), generator=torch.Generator().manual_seed(0)).tolist()
    lines = (json.dumps({"text": " ".join(map(str, row))}) for row in rows)
    (folder / "documents.jsonl").write_text("\n".join(lines) + "\n")
    return folder


def trainer_config(assets, dump_folder, checkpointer, *, layers=1, steps=6):
    library()
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    config = llama3_debugmodel(seq_len=8, parallelism=ParallelismConfig())
    config.checkpointer, config.dump_folder = checkpointer, str(dump_folder)
    config.hf_assets_path, config.activation_remat, config.debug.seed = str(assets), None, 1
    config.model.layers = config.model.layers[:1] * layers
    config.model.local_compile_regions = []
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param = "float32"  # It is much faster on a CPU.
    loader, source = config.dataloader, (str(assets / "documents.jsonl"),)
    texts = dataclasses.replace(
        loader.dataset.dataset, source=IndexedJsonlSource.Config(patterns=source)
    )
    loader.dataset = dataclasses.replace(loader.dataset, dataset=texts)
    loader.max_num_documents = None
    return config
