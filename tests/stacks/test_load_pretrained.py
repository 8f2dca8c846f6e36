"""``load_pretrained`` gives the weights that ``from_pretrained`` gives."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Interleave, Transpose, WeightConverter

import ckptfast
from ckptfast.integrations.transformers import load_pretrained, save_pretrained
from tests.support.parallel import mesh
from tests.support.pretrained import MODELS, assert_equal, shard, tensors_of, tiny
from tests.support.ranks import shared_ranks

REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "distilbert/distilbert-base-uncased": "DistilBertModel",  # A prefix, and a head to leave out.
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "google/flan-t5-small": "T5ForConditionalGeneration",  # Its config ties weights that differ.
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
    "facebook/dinov2-small": "Dinov2Model",
    "microsoft/resnet-50": "ResNetForImageClassification",
    "google/vit-base-patch16-224": "ViTForImageClassification",  # Every layer is renamed.
    "facebook/wav2vec2-base-960h": "Wav2Vec2ForCTC",  # Old names of weight norms, and a lost key.
}
DOWNLOAD = """
import sys, huggingface_hub
for name in sys.argv[1:]:
    files = [huggingface_hub.hf_hub_download(name, f) for f in ("config.json", "model.safetensors")]
    print(files[0].removesuffix("config.json"))
"""


@pytest.fixture(scope="module")
def real_folders():
    """Another process downloads them, since this one is offline."""
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    output = subprocess.check_output([sys.executable, "-c", DOWNLOAD, *REAL], env=online, text=True)
    return dict(zip(REAL, output.splitlines(), strict=True))


def on_meta(model):
    with torch.device("meta"):
        return type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)


def ties_of(model):
    return sorted(name for name, _ in model.named_parameters())


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_loads_and_saves_as_transformers_does(name, real_folders, tmp_path):
    cls, folder = getattr(transformers, REAL[name]), real_folders[name]
    expected, info = cls.from_pretrained(folder, output_loading_info=True)
    report = load_pretrained(model := on_meta(expected), folder)
    assert set(report.missing) == set(info["missing_keys"])
    assert set(report.unexpected) == set(info["unexpected_keys"])
    fresh = {key: model.get_parameter(key) for key in report.missing}
    assert_equal(tensors_of(model), tensors_of(expected) | fresh)
    assert ties_of(model) == ties_of(expected)
    save_pretrained(model, tmp_path, max_shard_size="60MB")
    assert_equal(tensors_of(cls.from_pretrained(tmp_path)), tensors_of(model))
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.mark.parametrize("kind", MODELS)
def test_a_plain_model_is_filled_in_place_and_in_its_own_dtype(kind, tmp_path):
    tiny(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="3KB")
    model = tiny(kind, 1)
    before, generator = [p.data_ptr() for p in model.parameters()], torch.get_rng_state()
    report = load_pretrained(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [p.data_ptr() for p in model.parameters()] == before
    assert sorted(report.restored) == sorted(report.casts) == sorted(model.state_dict())
    expected = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert_equal(tensors_of(model), tensors_of(expected))


def load_on_ranks(kind, how, folder):
    expected = tiny(kind)
    model = tiny(kind, 1) if how == "columns" else on_meta(expected)
    shard(model, shard_placement_fn=lambda p: Shard(p.dim() - 1 if how == "columns" else 0))
    if how == "to_empty":
        model.to_empty(device="cpu")
        for buffer in model.buffers():
            buffer.fill_(7)
    load_pretrained(model, folder, dist.group.WORLD)
    assert_equal(tensors_of(model), tensors_of(expected))
    inputs = torch.ones(1, 3, 8, 8) if kind == "renamed" else torch.arange(5)[None]
    torch.testing.assert_close(model(inputs).logits, expected(inputs).logits)


@pytest.mark.parametrize("how", ["meta", "to_empty", "columns"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_sharded_model_is_filled_and_runs(kind, how, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    shared_ranks(2).run(load_on_ranks, kind, how, tmp_path)


def load_rearranged(folder):
    class Woven(transformers.LlamaForCausalLM):
        pass

    table = [
        WeightConverter("woven.weight", "q_proj.weight", [Interleave(0)]),
        WeightConverter("turned.weight", "up_proj.weight", [Transpose()]),
    ]
    register_checkpoint_conversion_mapping("Woven", table, overwrite=True)
    torch.manual_seed(0)
    expected = Woven(tiny("tied").config)
    save_pretrained(expected, folder, group=dist.group.WORLD)
    assert sum("woven" in key or "turned" in key for key in ckptfast.load(folder)) == 4
    load_pretrained(model := shard(on_meta(expected)), folder, dist.group.WORLD)
    assert_equal(tensors_of(model), tensors_of(expected))


def test_a_table_of_the_sharded_class_applies_whatever_it_computes(tmp_path):
    shared_ranks(2).run(load_rearranged, tmp_path)


def load_with_new_head(folder):
    with torch.device("meta"):
        model = transformers.LlamaForSequenceClassification(
            transformers.AutoConfig.from_pretrained(folder)
        )
    torch.manual_seed(dist.get_rank())
    with pytest.warns(ckptfast.CheckpointWarning, match="lacks .*score.weight"):
        assert load_pretrained(model, folder, dist.group.WORLD).missing == ("score.weight",)
    assert_equal(tensors_of(model.model), tensors_of(tiny("tied").model))
    return model.score.weight.tolist()


def test_a_new_head_is_initialised_alike_on_all_ranks(tmp_path):
    tiny("tied").model.save_pretrained(tmp_path)
    first, second = shared_ranks(2).run(load_with_new_head, tmp_path)
    assert first == second
    assert 0.01 < torch.tensor(first).std() < 0.04


class Extended(transformers.LlamaForCausalLM):
    def __init__(self, config, scale):
        super().__init__(config)
        self.register_buffer("scale", torch.tensor([scale]), persistent=False)


def test_a_model_may_have_its_own_constructor_buffers_and_wrapped_layers(tmp_path):
    (expected := tiny("experts")).save_pretrained(tmp_path / "experts")
    layers = (model := on_meta(expected)).model.layers
    layers[0], layers[1] = torch.compile(layers[0]), checkpoint_wrapper(layers[1])
    load_pretrained(model, tmp_path / "experts")
    save_pretrained(model, tmp_path / "again")
    assert_equal(ckptfast.load(tmp_path / "again"), ckptfast.load(tmp_path / "experts"))

    (expected := tiny("tied")).save_pretrained(tmp_path)
    load_pretrained(model := Extended(expected.config, 5), tmp_path)
    assert_equal(tensors_of(model), tensors_of(expected) | {"scale": torch.tensor([5])})
    with torch.device("meta"):
        model = Extended(expected.config, 5)
    with pytest.raises(ckptfast.StateMismatchError, match="scale: it is on the meta device"):
        load_pretrained(model, tmp_path)


def load_into_sharded_tie(folder):
    with pytest.raises(ckptfast.StateMismatchError, match="a parameter of its own"):
        load_pretrained(shard(tiny("tied")), folder, dist.group.WORLD)


def test_a_tie_takes_either_name_and_is_undone_if_the_values_differ(tmp_path):
    state = {key: value.clone() for key, value in tiny("tied").state_dict().items()}
    only_head = {key: value for key, value in state.items() if "embed" not in key}
    for stored in state, only_head:
        torch.save(stored, tmp_path / "pytorch_model.bin")
        load_pretrained(model := tiny("tied", 1), tmp_path)
        assert_equal(model.state_dict(), state)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    state["lm_head.weight"][-1, -1] += 1
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.warns(ckptfast.CheckpointWarning, match="no longer tied"):
        load_pretrained(model, tmp_path)
    assert_equal(model.state_dict(), state)
    shared_ranks(2).run(load_into_sharded_tie, tmp_path)


def with_lora(seed):
    model = tiny("tied")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def load_adapter(folder):
    model = shard(with_lora(2))
    assert not load_pretrained(model, folder, dist.group.WORLD).missing
    assert_equal(tensors_of(model), tensors_of(with_lora(1)))


def test_a_sharded_peft_model_takes_its_adapter(tmp_path):
    with_lora(1).save_pretrained(tmp_path / "adapter")
    shared_ranks(2).run(load_adapter, tmp_path / "adapter")
    tiny("tied").save_pretrained(tmp_path / "base")
    with pytest.raises(ckptfast.StateMismatchError, match="before get_peft_model"):
        load_pretrained(with_lora(2), tmp_path / "base")


def with_named_adapters(way, names, seed):
    model = tiny("tied")
    torch.manual_seed(seed)
    for number, name in enumerate(names):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        if way == "transformers":
            model.add_adapter(config, name)
        elif number:
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    return model


@pytest.mark.parametrize("way", ["peft", "transformers"])
@pytest.mark.parametrize("names", [["default"], ["french"], ["default", "french"]], ids="+".join)
def test_each_exported_adapter_is_loaded_by_its_name(way, names, tmp_path):
    (earlier := with_named_adapters(way, names, 0)).set_adapter(names[0])
    save_pretrained(earlier, tmp_path)
    save_pretrained(saved := with_named_adapters(way, names, 1), tmp_path)
    model = with_named_adapters(way, names, 2)
    for name in names:
        model.set_adapter(name)
        load_pretrained(model, tmp_path)
    assert_equal(tensors_of(model), tensors_of(saved))


@pytest.mark.parametrize("writer", ["peft", "transformers"])
@pytest.mark.parametrize("reader", ["peft", "transformers"])
def test_a_named_adapter_that_its_library_saved_is_loaded(writer, reader, tmp_path):
    (saved := with_named_adapters(writer, ["french"], 1)).save_pretrained(tmp_path)
    load_pretrained(model := with_named_adapters(reader, ["french"], 2), tmp_path)
    tokens = torch.arange(4)[None]
    assert torch.equal(model.eval()(tokens).logits, saved.eval()(tokens).logits)


def adapted(**settings):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    return peft.get_peft_model(tiny("tied"), config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_alpha": 32}, "lora_alpha is 8 there, and 32 in the model"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["q_proj"]}, "no place for it"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(settings, message, tmp_path):
    adapted(init_lora_weights=False).save_pretrained(tmp_path)
    before = copy.deepcopy(tensors_of(model := adapted(**settings)))
    with pytest.raises(ckptfast.StateMismatchError, match=message):
        load_pretrained(model, tmp_path)
    assert_equal(tensors_of(model), before)


def test_a_base_model_is_told_how_to_take_an_adapter(tmp_path):
    (saved := adapted(init_lora_weights=False)).save_pretrained(tmp_path)
    with pytest.raises(ckptfast.StateMismatchError, match=r"PeftModel\.from_pretrained"):
        load_pretrained(tiny("tied"), tmp_path)
    model = peft.PeftModel.from_pretrained(tiny("tied"), tmp_path)
    assert_equal(tensors_of(model), tensors_of(saved))


def test_settings_that_only_steer_training_may_differ_from_the_adapters(tmp_path):
    (saved := adapted(init_lora_weights=False)).save_pretrained(tmp_path)
    model = adapted(lora_dropout=0.1, target_modules=".*[qv]_proj", task_type="CAUSAL_LM")
    load_pretrained(model, tmp_path)
    assert_equal(tensors_of(model), tensors_of(saved))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda key, value: None if "experts.4.up" in key else value, "do not fit together"),
        (lambda key, value: None if "experts.4." in key else value, r"shape \(10, "),
        (lambda key, value: value.to(torch.float8_e4m3fn), "may be quantized"),
        (lambda key, value: None, "unexpected"),
    ],
)
def test_a_folder_that_does_not_fit_changes_nothing(edit, message, tmp_path):
    tiny("experts").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    state = {key: edit(key, value) for key, value in ckptfast.load(file).items()}
    state = {key: value for key, value in state.items() if value is not None}
    safetensors.torch.save_file(state | {"other": torch.ones(1)}, file)
    with pytest.raises(ckptfast.StateMismatchError, match=message) as caught:
        load_pretrained(model := tiny("experts", 1), tmp_path)
    assert not caught.value.report.changed
    assert_equal(tensors_of(model), tensors_of(tiny("experts", 1)))


def one_step(model, optimizer):
    tokens = torch.arange(9)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


def test_the_generation_config_survives_a_load_and_a_save(tmp_path):
    (source := tiny("tied")).generation_config.eos_token_id = [2, 7]
    source.save_pretrained(tmp_path / "source")
    load_pretrained(model := tiny("tied"), tmp_path / "source")
    save_pretrained(model, tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 7]
    load_pretrained(model, tmp_path / "source/model.safetensors")
    (tmp_path / "source/generation_config.json").write_text("{")
    with pytest.raises(ckptfast.UnsupportedFormatError, match=r"generation_config\.json"):
        load_pretrained(model, tmp_path / "source")


def follow_recipe(source, destination):
    page = (Path(__file__).parents[2] / "docs/guide/distributed.md").read_text()
    names = {"source": source, "destination": destination, "mesh": mesh(2), "train": one_step}
    exec(page.split("## Start from a Hugging")[1].split("```python")[1].split("```")[0], names)


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_the_recipe_gives_the_model_that_one_process_would_train(kind, tmp_path):
    (model := tiny(kind)).save_pretrained(tmp_path / "source")
    shared_ranks(2).run(follow_recipe, tmp_path / "source", tmp_path / "trained")
    one_step(model, torch.optim.AdamW(model.parameters()))
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert_equal(trained.state_dict(), model.bfloat16().state_dict())
