"""A GPT with SwiGLU under Megatron Core's distributed optimizer, and the shims for the CPU.

Importing this changes torch for the whole process, so only the processes of ranks do.
"""

import contextlib
import sys
import typing
import warnings
from unittest import mock

import torch
import typing_extensions


def _warn(
    message, category=None, stacklevel=1, *, skip_file_prefixes=(), real=warnings.warn, **more
):
    real(message, category, stacklevel + 1, **more)


# Megatron is written for Python 3.12.
typing.override, warnings.warn = typing_extensions.override, _warn
# It always imports these Triton kernels, which a dense GPT does not run.
for kernels in "transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen":
    sys.modules[f"megatron.core.{kernels}"] = mock.Mock()

with warnings.catch_warnings(action="ignore"):  # About all the GPU libraries that are missing.
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig


class OnCPU(torch.overrides.TorchFunctionMode):
    """Makes on the CPU what is asked for on a GPU, and reports the types that Megatron expects."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = {k: v for k, v in (kwargs or {}).items() if k != "pin_memory"}
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not options:
            return function(*args).replace("torch", "torch.cuda")
        return function(*args, **options)


torch.cuda.current_device = lambda: "cpu"
torch.cuda.current_stream = torch.cpu.current_stream
torch.cuda.synchronize = torch.cpu.synchronize
torch.cuda.is_current_stream_capturing = bool
tensor_parallel.random.initialize_rng_tracker()
tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()

DEFAULT_LAYOUT = "dp_reshardable"
"""That of Megatron-LM's trainer."""


class Job:
    """One rank's model and optimizer. A new one ends the process groups of the last."""

    def __init__(self, seed, tp=1, pp=1, *, vocabulary=96, hidden=32, layers=4):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tp, pp)
        torch.manual_seed(seed)
        half = {"bf16": True, "params_dtype": torch.bfloat16}
        config = TransformerConfig(
            num_layers=layers,
            hidden_size=hidden,
            num_attention_heads=4,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            pipeline_dtype=torch.bfloat16,
            use_cpu_initialization=True,
            **half,
        )
        with OnCPU():
            self.gpt = GPTModel(
                config,
                gpt_layer_specs.get_gpt_layer_local_spec(),
                vocab_size=vocabulary,
                max_sequence_length=8,
                pre_process=parallel_state.is_pipeline_first_stage(),
                post_process=parallel_state.is_pipeline_last_stage(),
            ).to(torch.bfloat16)
            wrapping = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
            self.model = distributed.DistributedDataParallel(config, wrapping, self.gpt)
            settings = optimizer.OptimizerConfig(
                lr=0.01, clip_grad=0.0, use_distributed_optimizer=True, **half
            )
            self.optimizer = optimizer.get_megatron_optimizer(settings, [self.model])
        # Without Apex, an optimizer needs its state before it can describe it.
        self.adam = self.optimizer.optimizer
        for group in self.adam.param_groups:
            for weight in group["params"]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.adam.state[weight] = {"step": torch.zeros(()), **moments}

    def train(self, steps):
        """Return the loss of each step."""
        losses, rank = [], parallel_state.get_data_parallel_rank()
        for step in steps:
            generator = torch.Generator().manual_seed(100 * rank + step)
            tokens = torch.randint(64, (2, 9), generator=generator)
            positions, mask = torch.arange(8).repeat(2, 1), ~torch.ones(1, 1, 8, 8).tril().bool()
            with OnCPU():
                self.model.zero_grad_buffer()
                self.optimizer.zero_grad()
                loss = self.model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean()
                loss.backward()
                self.model.finish_grad_sync()
                self.optimizer.step()
            losses.append(loss.item())
        return losses

    def sharded(self, layout=DEFAULT_LAYOUT, is_loading=False):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": layout, "dp_cp_group": group}
        metadata["checkpoint_version"] = 3.1
        with OnCPU():
            state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
            state["optimizer"] = self.optimizer.sharded_state_dict(
                state, is_loading=is_loading, metadata=metadata
            )
        return state

    def take(self, loaded):
        with OnCPU():
            self.gpt.load_state_dict(loaded["model"])
            self.optimizer.load_state_dict(loaded["optimizer"])
        for state in self.adam.state.values():  # Without Apex, they all get one tensor.
            state["step"] = state["step"].clone()

    def tensors(self):
        """Return the weights, the main weights and Adam's state."""
        found = [weight.detach() for weight in self.gpt.parameters()]
        for weight, state in self.adam.state.items():
            found += [weight.detach(), *(state[name] for name in sorted(state))]
        return found
