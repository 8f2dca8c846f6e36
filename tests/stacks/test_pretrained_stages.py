"""Pipeline stages write and read the folder of the whole Transformers model."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import ConversionOps, WeightConverter

import ckptfast
from ckptfast import Stages
from ckptfast.integrations.transformers import load_pretrained, save_pretrained
from tests.stacks.test_save_pretrained import assert_same_folder
from tests.support.pretrained import assert_equal, tensors_of, tiny
from tests.support.ranks import shared_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
KINDS = ["tied", "experts", "renamed experts"]


def stage(model, number):
    """The first or the second half, with its layers under their own numbers."""
    part = copy.deepcopy(model)
    base = part.get_base_model() if isinstance(part, peft.PeftModel) else part
    base.model.layers[1 - number] = torch.nn.Identity()
    if number:
        base.model.embed_tokens = None
    else:
        base.model.norm = base.lm_head = None
    return part


def halves(model):
    return Stages([stage(model, 0), stage(model, 1)])


def assert_holds(stages, model):
    wanted = tensors_of(model)
    for found in map(tensors_of, stages):
        assert_equal(found, {key: wanted[key] for key in found})


@pytest.mark.parametrize("kind", KINDS)
def test_the_stages_of_one_process_write_and_read_the_whole_models_folder(kind, tmp_path):
    model = tiny(kind)
    save_pretrained(halves(model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    with torch.device("meta"):
        stages = halves(tiny(kind))
    report = load_pretrained(stages, tmp_path / "theirs")
    assert report.missing == report.unexpected == ()
    assert_holds(stages, model)


class Flip(ConversionOps):
    """A conversion that has to be computed, and not only moves boxes."""

    def convert(self, input_dict, source_patterns, target_patterns, **_):
        [value] = input_dict.values()
        return {target_patterns[0]: (value[0] if isinstance(value, list) else value).neg()}

    @property
    def reverse_op(self):
        return self


def through_ranks(kind, folder):
    mesh = DeviceMesh(
        "cpu", torch.arange(dist.get_world_size()).view(2, -1), mesh_dim_names=("pp", "dp")
    )

    def own(model):
        part = stage(model, mesh["pp"].get_local_rank())
        return Stages([fully_shard(part, mesh=mesh["dp"]) if mesh["dp"].size() > 1 else part])

    save_pretrained(own(tiny(kind)), folder / "ours", group=dist.group.WORLD)
    for group in dist.group.WORLD, None:
        load_pretrained(stages := own(tiny(kind, 1)), folder / "ours", group=group)
        assert_holds(stages, tiny(kind))
    model = tiny(kind)
    model._weight_conversions = [
        WeightConverter("model.norm.weight", "model.norm.weight", [Flip()])
    ]
    save_pretrained(own(model), folder / "flipped", group=dist.group.WORLD)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "theirs")


@pytest.mark.parametrize(("kind", "size"), [("tied", 2), ("tied", 4), ("renamed experts", 4)])
def test_the_stages_of_many_ranks_do_too(kind, size, tmp_path):
    shared_ranks(size).run(through_ranks, kind, tmp_path)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_equal(tensors_of(opened), tensors_of(tiny(kind)))
    assert_same_folder(tmp_path / "flipped", tmp_path / "theirs")


def test_tied_copies_that_were_trained_apart_are_both_written(tmp_path):
    stages = halves(tiny("tied"))
    stages[1].lm_head.weight.data += 1
    save_pretrained(stages, tmp_path, dtype=torch.float32)
    assert_holds(stages, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_an_adapter_on_stages_is_that_of_the_whole_model(tmp_path):
    def adapted(seed):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = tiny("tied")
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config)

    save_pretrained(halves(adapted(0)), tmp_path / "ours")
    adapted(0).save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    load_pretrained(stages := halves(adapted(1)), tmp_path / "ours")
    assert_holds(stages, adapted(0))


def with_wrong_names(call, folder, how):
    part = stage(tiny("tied"), rank := dist.get_rank())
    if how == "renumbered":
        del part.model.layers[1 - rank]
    elif rank:
        part.model.layers[0] = tiny("tied", 1).model.layers[0]
    call(Stages([part]), folder, group=dist.group.WORLD)


def test_stages_that_do_not_add_up_to_the_model_are_refused(tmp_path):
    tiny("tied").save_pretrained(tmp_path)
    for call, how, message in [
        (save_pretrained, "renumbered", "No stage has model.layers.1."),
        (load_pretrained, "renumbered", "No stage has model.layers.1."),
        (save_pretrained, "overlapping", "for different values"),
    ]:
        for error in shared_ranks(2).attempt(with_wrong_names, call, tmp_path, how):
            assert isinstance(error, ckptfast.StateMismatchError)
            assert message in str(error)
    with pytest.raises(ckptfast.StateMismatchError, match="on every rank"):
        save_pretrained(Stages([stage(tiny("tied"), 0)]), tmp_path)
