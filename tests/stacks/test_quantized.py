"""Adapters, quantized weights and 8-bit optimizers resume exactly, with no pickle."""

import bitsandbytes as bnb
import peft
import pytest
import torch
import torchao.optim
import transformers
from torch import nn
from torchao import quantization

import ckptfast
from tests.support.resuming import AFTER, BEFORE, assert_every_route_is_exact, same, state_dicts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::ckptfast.CheckpointWarning")


@pytest.fixture
def path(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        yield tmp_path / "a.ckpt"


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def advance(run, steps):
    """It ends with an output, which depends on the frozen weights too."""
    model = run["model"]

    def output():
        if isinstance(model, peft.PeftModel):
            return model(torch.randint(32, (2, 4))).logits
        return model(torch.randn(4, 64, dtype=model[-1].weight.dtype))

    for step in steps:
        torch.manual_seed(step)
        output().square().mean().backward()
        run["optim"].step()
        run["optim"].zero_grad()
    torch.manual_seed(0)
    return [tensor.detach().clone() for tensor in (output(), *trainable(model))]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Two pretrained models of one size."""
    folder = tmp_path_factory.mktemp("bases")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    for seed in 0, 1:
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / str(seed))
    return [folder / "0", folder / "1"]


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
ADAPTERS = {
    "lora": (None, {"lora_dropout": 0.1, "modules_to_save": ["lm_head"]}),
    "dora": (None, {"use_dora": True}),
    "lora over int8": ({"load_in_8bit": True}, {}),
    "qlora": (NF4, {}),
    "qlora with nested scales": (NF4 | {"bnb_4bit_use_double_quant": True}, {}),
}


def adapted(kind, base, seed):
    bits, settings = ADAPTERS[kind]
    options = bits and {"quantization_config": transformers.BitsAndBytesConfig(**bits)}
    model = transformers.LlamaForCausalLM.from_pretrained(base, device_map="cpu", **options or {})
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)).train()
    return {"model": model, "optim": torch.optim.AdamW(trainable(model), lr=0.01)}


@pytest.mark.parametrize("kind", ["lora", "dora", "lora over int8"])
def test_an_adapted_model_resumes_exactly(path, bases, kind):
    warm = kind != "lora over int8"  # Once it has run, that layer refuses any state_dict.
    assert_every_route_is_exact(lambda seed: adapted(kind, bases[seed], seed), advance, path, warm)


@pytest.mark.parametrize(("kind", "base"), [("qlora", 1), ("qlora with nested scales", 0)])
def test_qlora_resumes_where_a_strict_load_state_dict_refuses(path, bases, kind, base):
    first = adapted(kind, bases[0], 0)
    advance(first, BEFORE)
    ckptfast.save(first, path)
    by_load, by_restore = adapted(kind, bases[0], 1), adapted(kind, bases[base], 1)
    with pytest.raises(RuntimeError, match=r"Unexpected.*absmax"):
        adapted(kind, bases[0], 1)["model"].load_state_dict(state_dicts(first)["model"])
    saved = ckptfast.load(path)
    by_load["model"].load_state_dict(saved["model"], strict=False)
    by_load["optim"].load_state_dict(saved["optim"])
    ckptfast.restore(by_restore, path)
    unbroken = advance(first, AFTER)
    assert same(advance(by_load, AFTER), unbroken)
    assert same(advance(by_restore, AFTER), unbroken)


def test_scales_of_another_base_that_cannot_be_put_back_are_an_error(path, bases):
    ckptfast.save(adapted("qlora with nested scales", bases[0], 0), path)
    with pytest.raises(ckptfast.StateMismatchError, match="quant_state"):
        ckptfast.restore(adapted("qlora with nested scales", bases[1], 0), path)


@pytest.mark.parametrize("kind", ["dora", "qlora"])
def test_a_save_of_the_adapters_alone_resumes_exactly(path, bases, kind):
    first, second = adapted(kind, bases[0], 0), adapted(kind, bases[0], 1)
    advance(first, BEFORE)
    ckptfast.save(first, path, select=["model/*lora_*", "optim"])
    names = ["".join(map(str, tensor.key)) for tensor in ckptfast.inspect(path).tensors]
    assert all("lora_" in name or name.endswith("inv_freq") for name in names)
    assert any("base_layer" in key for key in ckptfast.restore(second, path).skipped)
    assert same(advance(second, AFTER), advance(first, AFTER))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 2))


WEIGHTS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
}


def quantized(kind, seed):
    model = network(seed)
    quantization.quantize_(model[:1], WEIGHTS[kind]())
    return {"model": model, "optim": torch.optim.AdamW(trainable(model))}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_of_torchao_are_filled_in_place(path, kind):
    assert_every_route_is_exact(lambda seed: quantized(kind, seed), advance, path)
    run = quantized(kind, 1)
    address = run["model"][0].weight.qdata.data_ptr()
    ckptfast.restore(run, path)
    assert run["model"][0].weight.qdata.data_ptr() == address


def test_weights_that_were_quantized_in_another_way_are_refused_first(path):
    ckptfast.save(quantized("int8", 0), path)
    with pytest.raises(ckptfast.StateMismatchError, match="Quantize or convert") as caught:
        ckptfast.restore(quantized("float8", 1), path)
    assert not caught.value.report.changed


OPTIMIZERS = {
    "torchao 8 bits": torchao.optim.AdamW8bit,
    "torchao 4 bits": torchao.optim.AdamW4bit,
    "torchao float8": torchao.optim.AdamWFp8,
    "bitsandbytes AdamW": bnb.optim.AdamW8bit,
    "bitsandbytes Lion": bnb.optim.Lion8bit,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_with_quantized_state_resumes_exactly(path, kind):
    def build(seed):
        model = network(seed)
        return {"model": model, "optim": OPTIMIZERS[kind](model.parameters(), lr=0.01)}

    assert_every_route_is_exact(build, advance, path)
    assert any(t.dtype.startswith(("uint8", "float8")) for t in ckptfast.inspect(path).tensors)
