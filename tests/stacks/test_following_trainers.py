"""A ``Follower`` on a ``Trainer``'s output folder gives its model the weights that were trained."""

import copy

import peft
import pytest
import torch
import transformers

import ckptfast
from ckptfast.integrations.transformers import TrainerMixin
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(4, 4)]


class Ours(TrainerMixin, transformers.Trainer):
    pass


def build(kind, seed, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], **options)
    return peft.get_peft_model(model, config)


def train(model, folder, trainer=transformers.Trainer, steps=2):
    options = {"max_steps": steps, "save_steps": 1, "learning_rate": 0.1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    trainer(model, arguments, train_dataset=DATA).train()
    return model.state_dict()


@pytest.mark.parametrize("trainer", [transformers.Trainer, Ours])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("mixtral", {}), ("gpt_neox", {}), ("llama", {"tie_word_embeddings": True})],
)
def test_weights_that_are_stored_under_other_names_arrive(tmp_path, trainer, kind, options):
    trained, served = train(build(kind, 0, **options), tmp_path, trainer), build(kind, 1, **options)
    report = ckptfast.Follower(tmp_path, served).update()
    assert (report.step, report.missing, report.unexpected) == (2, (), ())
    assert_same(served.state_dict(), trained)
    assert (served.lm_head.weight is served.get_input_embeddings().weight) == bool(options)


@pytest.mark.parametrize("trainer", [transformers.Trainer, Ours])
def test_each_step_of_an_adapter_arrives(tmp_path, trainer):
    served = with_lora(build("llama", 0))
    follower = ckptfast.Follower(tmp_path, torch.compile(served))
    for steps in 1, 2:
        trained = train(with_lora(build("llama", 0)), tmp_path, trainer, steps)
        report = follower.update()
        assert (report.step, report.missing) == (steps, ())
        assert_same(served.state_dict(), trained)


def test_a_model_that_cannot_take_the_adapter_is_refused_with_a_remedy(tmp_path):
    trained = train(with_lora(build("llama", 0)), tmp_path)
    merged = with_lora(build("llama", 0))
    merged.merge_adapter()
    for model, remedy in (
        (build("llama", 0), "PeftModel.from_pretrained"),
        (with_lora(build("llama", 0), lora_alpha=3), "lora_alpha"),
        (merged, "unmerge_adapter"),
    ):
        with pytest.raises(ckptfast.StateMismatchError, match=remedy):
            ckptfast.Follower(tmp_path, model, strict=False).update()
    base = peft.PeftModel.from_pretrained(build("llama", 0), tmp_path / "checkpoint-1")
    assert ckptfast.Follower(tmp_path, base).update().step == 2
    assert_same(base.state_dict(), trained)


def test_strict_and_exclude_go_by_the_live_names(tmp_path):
    trained = train(build("gpt_neox", 0, num_hidden_layers=2), tmp_path)
    served = build("gpt_neox", 1)
    head = copy.deepcopy(served.lm_head.weight)
    with pytest.raises(ckptfast.StateMismatchError, match=r"layers\.1"):
        ckptfast.Follower(tmp_path, served).update()
    ckptfast.Follower(tmp_path, served, exclude=["*.layers.1.*", "lm_head.*"]).update()
    expected = {key: trained[key] for key in served.state_dict()} | {"lm_head.weight": head.data}
    assert_same(dict(served.state_dict()), expected)
