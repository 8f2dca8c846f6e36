"""Folders as other tools write them."""

import json

import safetensors.torch
import torch


def save_hub_folder(state, folder, suffix="safetensors"):
    """A model split as Hugging Face splits it, one tensor a file. Returns the index."""
    folder.mkdir(exist_ok=True)
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    save = safetensors.torch.save_file if suffix == "safetensors" else torch.save
    files = {}
    for number, (key, tensor) in enumerate(state.items(), 1):
        files[key] = f"{stem}-{number:05}-of-{len(state):05}.{suffix}"
        save({key: tensor}, folder / files[key])
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": files}, indent=2))
    return index


def save_dcp_in_halves(tensor, dim, folder):
    """``{"w": tensor}`` as two ranks would save it, through torch's own writer in one process."""
    from torch.distributed.checkpoint import FileSystemWriter, metadata, planner
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

    class Half:
        def __init__(self, data):
            self.data = data

        def resolve_data(self, item):
            return self.data

    halves = [half.clone() for half in tensor.chunk(2, dim)]
    plans = []
    for rank, half in enumerate(halves):
        offsets = torch.Size(rank * half.shape[dim] * (d == dim) for d in range(tensor.dim()))
        data = planner.TensorWriteData(
            metadata.ChunkStorageMetadata(offsets, half.shape),
            metadata.TensorProperties.create_from_tensor(half),
            tensor.shape,
        )
        index = metadata.MetadataIndex("w", offsets)
        item = planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
        plans.append(planner.SavePlan([item]))
    plans, described = create_default_global_save_plan(plans)
    writer = FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    plans = writer.prepare_global_plan([writer.prepare_local_plan(plan) for plan in plans])
    results = [writer.write_data(p, Half(h)).wait() for p, h in zip(plans, halves, strict=True)]
    writer.finish(described, results)
