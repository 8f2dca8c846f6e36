"""An untidy Hugging Face folder gives the weights that from_pretrained gives."""

import json
import shutil

import diffusers
import pytest
import safetensors.torch
import torch
from transformers import GPT2Config, GPT2Model

import ckptfast
from tests.support.values import assert_same

INDEX = "model.safetensors.index.json"


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_map(folder, change):
    edit_json(folder / INDEX, lambda index: index | {"weight_map": change(index["weight_map"])})


def stale_index(folder, other):
    safetensors.torch.save_file(other, folder / "model.safetensors")


def stale_bin(folder, other):
    torch.save(other, folder / "pytorch_model.bin")


def stale_bin_index(folder, other):
    shutil.move(folder / INDEX, folder / "pytorch_model.bin.index.json")
    stale_bin(folder, other)


def dangling_single_file(folder, _):
    (folder / "model.safetensors").symlink_to("gone")


def named_by_config(folder, other):
    safetensors.torch.save_file(other, folder / "tuned.safetensors")
    edit_json(folder / "config.json", lambda c: c | {"transformers_weights": "tuned.safetensors"})


def dotted_names(folder, _):
    edit_map(folder, lambda files: {key: f"./{name}" for key, name in files.items()})


def unlisted_tensors(folder, _):
    edit_map(
        folder, lambda files: {key: name for name, key in {n: k for k, n in files.items()}.items()}
    )


def tensors_in_two_shards(folder, other):
    for shard, key in ("a", "wte.weight"), ("z", "wpe.weight"):
        state = {key: other[key], shard: torch.ones(1)}
        safetensors.torch.save_file(state, folder / f"{shard}.safetensors")
    edit_map(folder, lambda files: files | {"a": "a.safetensors", "z": "z.safetensors"})


@pytest.mark.parametrize(
    "untidy",
    [
        stale_index,
        stale_bin,
        stale_bin_index,
        dangling_single_file,
        named_by_config,
        dotted_names,
        unlisted_tensors,
        tensors_in_two_shards,
    ],
)
def test_a_folder_reads_as_from_pretrained_reads_it(untidy, tmp_path):
    config = GPT2Config(n_layer=1, n_embd=16, n_head=1, vocab_size=64, n_positions=8)
    GPT2Model(config).save_pretrained(tmp_path, max_shard_size="8KB")
    untidy(tmp_path, GPT2Model(config).state_dict())
    expected = dict(GPT2Model.from_pretrained(tmp_path).state_dict())
    loaded = ckptfast.load(tmp_path)
    assert_same({key: loaded[key] for key in expected}, expected)


def unet(seed, **config):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks, **config)


@pytest.mark.parametrize("old_size", [None, "10KB", "5GB"])
@pytest.mark.parametrize("new_size", ["10KB", "5GB"])
def test_diffusers_opens_an_export_with_the_exported_weights(tmp_path, old_size, new_size):
    (model := unet(0)).save_pretrained(tmp_path / "source")
    if old_size:
        unet(1, layers_per_block=1).save_pretrained(tmp_path / "out", max_shard_size=old_size)
    ckptfast.convert(tmp_path / "source", tmp_path / "out", max_shard_size=new_size)
    opened = diffusers.UNet2DModel.from_pretrained(tmp_path / "out")
    assert_same(opened.state_dict(), model.state_dict())
    assert torch.equal(ckptfast.load(tmp_path / "out")["conv_in.weight"], model.conv_in.weight)
