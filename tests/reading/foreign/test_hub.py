"""Hugging Face folders. tests/stacks compares the same cases with from_pretrained."""

import json
import os

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast import CorruptCheckpointError, UnsupportedFormatError
from tests.support.command import weights
from tests.support.foreign import save_hub_folder
from tests.support.values import assert_same


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_split_model_loads_by_its_folder_or_its_index(suffix, tmp_path):
    index = save_hub_folder(weights(), tmp_path, suffix)
    assert_same(ckptfast.load(tmp_path), weights())
    assert_same(ckptfast.load(index, select="b"), {"b": weights()["b"]})
    assert ckptfast.inspect(tmp_path).stored_bytes == sum(
        f.stat().st_size for f in tmp_path.iterdir()
    )


def test_many_shards_do_not_hold_many_descriptors(tmp_path):
    state = weights(names=[f"w{n}" for n in range(150)])
    save_hub_folder(state, tmp_path)
    before, during = len(os.listdir("/proc/self/fd")), []
    loaded = ckptfast.load(
        tmp_path, progress=lambda *_: during.append(len(os.listdir("/proc/self/fd")))
    )
    assert_same(loaded, state)
    assert max(during) < before + 70
    assert len(os.listdir("/proc/self/fd")) <= before


def test_many_shards_that_are_replaced_during_a_load_are_not_mixed(tmp_path):
    old = weights(names=[f"w{n}" for n in range(150)])
    new = {key: value + 1 for key, value in old.items()}
    for name, state in ("model", old), ("next", new):
        (tmp_path / name).mkdir()
        save_hub_folder(state, tmp_path / name)

    def replace(*_):
        for file in (tmp_path / "next").iterdir():
            file.replace(tmp_path / "model" / file.name)

    assert_same(ckptfast.load(tmp_path / "model", progress=replace), new)


def test_a_folder_with_one_model_file_loads(tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert_same(ckptfast.load(f"{tmp_path}/"), weights())


def test_a_shard_that_is_missing_or_wrong_is_named(tmp_path):
    index = save_hub_folder(weights(), tmp_path)
    shard = tmp_path / "model-00002-of-00003.safetensors"
    safetensors.torch.save_file(weights(names="x"), shard)
    with pytest.raises(CorruptCheckpointError, match=f"{shard.name} lacks the tensor 'b'"):
        ckptfast.load(tmp_path)
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UnsupportedFormatError, match=f"{shard.name} is a Git LFS pointer"):
        ckptfast.load(tmp_path)
    shard.unlink()
    with pytest.raises(CorruptCheckpointError, match=f"{shard.name} is missing"):
        ckptfast.load(tmp_path)
    index.unlink()
    with pytest.raises(UnsupportedFormatError, match=r"no model\.safetensors\.index\.json"):
        ckptfast.load(tmp_path)


@pytest.mark.parametrize("name", ["../secret.safetensors", "{}/secret.safetensors", "", 3])
def test_an_index_cannot_name_a_file_outside_its_folder(name, tmp_path):
    safetensors.torch.save_file(weights(), tmp_path / "secret.safetensors")
    index = save_hub_folder(weights(), tmp_path / "model")
    name = name.format(tmp_path) if isinstance(name, str) else name
    index.write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(CorruptCheckpointError, match="outside its folder"):
        ckptfast.load(index)


def save(state, path):
    (torch.save if path.suffix == ".bin" else safetensors.torch.save_file)(state, path)


def marked(value, names="a"):
    return {name: torch.tensor([value]) for name in names}


def write_index(path, weight_map, encoding="utf-8"):
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}), encoding=encoding)


def test_the_files_of_a_folder_are_preferred_in_a_fixed_order(tmp_path):
    order = [
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
    ]
    for rank, name in enumerate(order):
        if name.endswith(".json"):
            write_index(tmp_path / name, {"a": f"{rank}.safetensors"})
            name = f"{rank}.safetensors"
        save(marked(rank), tmp_path / name)
    for rank, name in enumerate(order):
        assert_same(ckptfast.load(tmp_path), marked(rank))
        (tmp_path / name).unlink()


def test_the_configuration_may_name_the_weights(tmp_path):
    save(marked(0), tmp_path / "model.safetensors")
    config = tmp_path / "config.json"
    config.write_text('{"transformers_weights": "tuned.safetensors"}')
    with pytest.raises(CorruptCheckpointError, match=r"tuned\.safetensors, which is missing"):
        ckptfast.load(tmp_path)
    save(marked(1), tmp_path / "tuned.safetensors")
    assert_same(ckptfast.load(tmp_path), marked(1))
    config.write_text('{"transformers_weights": "tuned.safe')
    with pytest.raises(CorruptCheckpointError, match=r"config\.json.*not valid JSON"):
        ckptfast.load(tmp_path)
    config.write_text("")
    with pytest.raises(CorruptCheckpointError, match=r"config\.json.*not valid JSON"):
        ckptfast.load(tmp_path)
    (tmp_path / "tuned.safetensors").unlink()
    config.write_text("// Not JSON, and silent about the weights.")
    assert_same(ckptfast.load(tmp_path), marked(0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["./é.safetensors", ".//é.safetensors"])
def test_an_index_may_be_spelled_in_any_valid_way(encoding, name, tmp_path):
    save(marked(1, "ab"), tmp_path / "é.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    write_index(index, {"a": name, "b": "é.safetensors"}, encoding)
    assert_same(ckptfast.load(tmp_path), marked(1, "ab"))
    assert_same(ckptfast.load(index), marked(1, "ab"))
    assert ckptfast.inspect(index).stored_bytes == sum(f.stat().st_size for f in tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_an_index_only_chooses_the_shards(suffix, tmp_path):
    one, two = f"1.{suffix}", f"2.{suffix}"
    save(marked(1, ["twice", "moved", "unlisted"]), tmp_path / one)
    save(marked(2, ["twice"]), tmp_path / two)
    save(marked(3, ["twice", "stray"]), tmp_path / f"3.{suffix}")
    write_index(tmp_path / "model.safetensors.index.json", {"moved": two, "twice": one})
    expected = marked(1, ["moved"]) | marked(2, ["twice"]) | marked(1, ["unlisted"])
    assert_same(ckptfast.load(tmp_path), expected)
