"""The classes that vLLM calls: a model loader and a weight-transfer engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from vllm.distributed import get_pp_group, get_tp_group, get_world_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.platforms import current_platform

from ckptfast.errors import UnsupportedTypeError
from ckptfast.integrations.vllm.coverage import (
    Weights,
    check_reload,
    check_tied_head,
    load_completely,
)
from ckptfast.integrations.vllm.renaming import as_pretrained
from ckptfast.integrations.vllm.sources import FollowedWeights, StoredWeights, WeightSource
from ckptfast.ranks.operation import Operation
from ckptfast.runs.order import StepChoice

NAME = "ckptfast"
_log = init_logger("vllm.ckptfast")
_OPTIONS = {"step", *(field.name for field in dataclasses.fields(WeightSource))}


class _Start(NamedTuple):
    """What a model was made with. vLLM makes a new loader for each reload."""

    model: str
    """The ``model`` argument that the options came with. They do not apply to a draft model from
    elsewhere, nor after ``reload_weights(weights_path=...)``."""
    executor: object


_configured: WeakKeyDictionary[torch.nn.Module, _Start] = WeakKeyDictionary()


def register() -> None:
    register_model_loader(NAME)(CkptfastModelLoader)
    WeightTransferEngineFactory.register_engine(NAME, CkptfastTransferEngine)


def _workers(is_draft: bool = False) -> Any:
    """Return the process group of the workers that hold one replica of the model."""
    has_stages = get_pp_group().world_size > 1 and not is_draft
    group = get_world_group() if has_stages else get_tp_group()
    return group.cpu_group if group.world_size > 1 else None


@contextmanager
def _raised_once(executor: object) -> Iterator[None]:
    """Run a block that fails on all workers or none, and let only the last one report that.

    vLLM's multiprocess executor stops reading replies at the first failure, and would take those
    of the later workers for the replies to its next calls.
    """
    try:
        yield
    except Exception as error:
        group = _workers()
        if executor != "mp" or group is None or group.rank() == group.size() - 1:
            raise
        _log.error("The update of the weights has failed: %s", error)


@contextmanager
def _checked_reload(model: Any, model_config: Any, weights: Weights, source: str) -> Iterator[None]:
    """Run a block within a layerwise reload, once all workers know that the weights fit.

    Without one, layers that are packed for their kernels have no loaders. Its end puts back each
    layer that was given nothing.
    """
    if current_platform.is_cpu() and model_config.is_moe:
        raise UnsupportedTypeError(
            "On the CPU, vLLM does not pack a model's experts again after a reload, and would give "
            "wrong results. Start a new server for each step."
        )
    weights = check_tied_head(model, model_config.hf_text_config, weights, source)
    tied = []
    if getattr(model_config.hf_text_config, "tie_word_embeddings", False):
        names = (name for name, _ in model.named_parameters(remove_duplicate=False))
        tied = [name for name in names if name.endswith("lm_head.weight")]
    is_quantized = model_config.quantization is not None
    with Operation(_workers()).meet("Updating weights") as comm:
        try:
            initialize_layerwise_reload(model)
            check_reload(model, weights, source, is_quantized=is_quantized, tied=tied)
            comm.barrier()
            yield
        finally:
            finalize_layerwise_reload(model, model_config)
        comm.barrier()


def _read(stored: StoredWeights, model_config: Any) -> Generator[tuple[str, torch.Tensor]]:
    with closing(stored.read()) as weights:
        yield from as_pretrained(model_config.hf_config, stored.names, weights)


def _read_and_close(stored: StoredWeights, model_config: Any) -> Weights:
    with closing(stored):
        yield from _read(stored, model_config)


class CkptfastModelLoader(BaseModelLoader):  # type: ignore[misc]
    """Streams a checkpoint into the model. Its options are the ``model_loader_extra_config``."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._is_draft = False
        if unknown := sorted(set(load_config.model_loader_extra_config) - _OPTIONS):
            raise ValueError(
                f"The load format {NAME!r} takes the options {sorted(_OPTIONS)}, not {unknown}."
            )

    def download_model(self, model_config: Any) -> None:
        """Do nothing, since the weights are read where they are."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = super().create_model(vllm_config, model_config, prefix)
        speculative = vllm_config.speculative_config
        target = speculative.target_model_config if speculative else vllm_config.model_config
        executor = vllm_config.parallel_config.distributed_executor_backend
        _configured[model] = _Start(target.model, executor)
        self._is_draft = speculative is not None and model_config is speculative.draft_model_config
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        with (
            closing(self._open(model, model_config)) as stored,
            closing(_read(stored, model_config)) as weights,
        ):
            is_quantized = model_config.quantization is not None
            name = stored.checkpoint.name
            checked = check_tied_head(model, model_config.hf_text_config, weights, name)
            load_completely(model, checked, name, is_quantized=is_quantized)

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        """Return the weights for ``reload_weights``, which cannot recover once it has begun.

        So they are read twice: first to find any damage or mismatch, and then to be loaded.
        """
        with _raised_once(_configured[model].executor), ExitStack() as on_error:
            stored = on_error.enter_context(closing(self._open(model, model_config)))
            with (
                closing(_read(stored, model_config)) as weights,
                _checked_reload(model, model_config, weights, stored.checkpoint.name),
            ):
                pass
            on_error.pop_all()
            config, name = model_config.hf_text_config, stored.checkpoint.name
            return check_tied_head(model, config, _read_and_close(stored, model_config), name)
        return ()

    def _open(self, model: Any, model_config: Any) -> StoredWeights:
        options = {"path": model_config.model, **self.load_config.model_loader_extra_config}
        if model in _configured and _configured[model].model != model_config.model:
            options |= {"path": model_config.model, "step": None}
        step = options.pop("step", None)
        stored = StoredWeights(WeightSource(**options), step, _workers(self._is_draft))
        _log.info("Loading weights from %s", stored.checkpoint.name)
        return stored


@dataclasses.dataclass
class _UpdateInfo:
    step: StepChoice = None


class CkptfastTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Brings the model to a step of a run, reading only what has changed since the last."""

    init_info_cls, update_info_cls = WeightSource, _UpdateInfo
    supports_draft_weight_update = False
    _source: WeightSource
    _weights: FollowedWeights | None = None

    def init_transfer_engine(self, init_info: WeightSource) -> None:
        self._source, self._weights = init_info, FollowedWeights(init_info, _workers())

    def start_weight_update(self) -> None:
        """Do nothing. vLLM does not finish an update that fails, so the model must stay whole."""

    def finish_weight_update(self) -> None:
        """Do nothing, since ``receive_weights`` has done it all."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        with _raised_once(self.parallel_config.distributed_executor_backend):
            self.receive_weights(self.parse_update_info(update_info))
        torch.get_device_module(self.device).synchronize()  # The base class needs an accelerator.

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if self._weights is None:
            raise RuntimeError("Call init_weight_transfer_engine first, with the run's 'path'.")
        weights = self._weights.update(update_info.step)
        name = f"Step {self._weights.step} of {self._source.path}"
        config = self.model_config
        first, second = (as_pretrained(config.hf_config, dict(weights), weights) for _ in range(2))
        checked = check_tied_head(self.model, config.hf_text_config, second, name)
        with _checked_reload(self.model, config, first, name):
            self.model.load_weights(checked)
        _log.info("%s is being served", name)

    def shutdown(self) -> None:
        self._weights = None
