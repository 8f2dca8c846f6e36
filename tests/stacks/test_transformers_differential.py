"""Runs each script with TrainerMixin and without, and compares all that the script can see."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import ckptfast
from ckptfast.integrations.transformers import TrainerMixin, TrainerOptions, save_pretrained
from tests.support.command import run
from tests.support.trainers import DATA, TOKENS, accelerating, arguments, gpt
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings(
    "error::ckptfast.CheckpointWarning", "ignore:Training will wait for each save"
)

FORMAT = ("optimizer.ckpt", "optimizer.pt", "scheduler.pt", "ckptfast-files.json")
BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": True}  # So that it is not the last.
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}


def folder_of(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


@contextlib.contextmanager
def other_weights(model):
    """Stands for swapping in averaged or merged weights."""
    raw = [p.detach().clone() for p in model.parameters()]
    for p in model.parameters():
        p.data.mul_(0.5)
    yield
    for p, kept in zip(model.parameters(), raw, strict=True):
        p.data.copy_(kept)


class AlsoSavesEma:
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        with other_weights(self.model):
            self.model.save_pretrained(f"{output_dir}/ema")


class SwapsInSaveModel:
    def save_model(self, output_dir=None, _internal_call=False):
        with other_weights(self.model):
            super().save_model(output_dir, _internal_call)


class SwapsInSaveCheckpoint:
    def _save_checkpoint(self, model, trial):
        with other_weights(self.model):
            super()._save_checkpoint(model, trial)


class ReadsBackAndKeepsThePath:
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        saved = safetensors.torch.load_file(f"{output_dir}/model.safetensors")
        halves = {key: value.half() for key, value in saved.items()}
        safetensors.torch.save_file(halves, f"{output_dir}/model.fp16.safetensors")
        Path(output_dir).with_name("latest.txt").write_text(output_dir)


class AddsAFileAndCopiesTheFolder:
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        torch.save(model.state_dict(), folder_of(self) / "model-ema.pt")
        shutil.copytree(folder_of(self), f"{self.args.output_dir}/backup", dirs_exist_ok=True)
        assert any(folder_of(self).glob("optimizer.*"))


class HasASecondOptimizer:
    steps = 0

    def training_step(self, *args, **kwargs):
        self.steps += 1
        return super().training_step(*args, **kwargs) + self.steps

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        torch.save(self.steps, f"{output_dir}/optimizer_critic.pt")

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.steps = torch.load(f"{checkpoint}/optimizer_critic.pt")


class SavesOnlyTrainedWeights:
    def _save(self, output_dir=None, state_dict=None):
        trained = {k: p.detach() for k, p in self.model.named_parameters() if p.requires_grad}
        super()._save(output_dir, trained)


class WritesOnSave(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **kwargs):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        shutil.copy(folder / "model.safetensors", folder / "model-copy.safetensors")
        (folder / "generation_config.json").unlink()


class WritesBeforeTheSave(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if control.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            folder.mkdir(exist_ok=True)
            torch.save(model.state_dict(), folder / "model-ema.pt")


class SwapsAroundTheSave(transformers.TrainerCallback):
    def __init__(self):
        self.swap = contextlib.ExitStack()

    def on_step_end(self, args, state, control, model, **kwargs):
        if control.should_save:
            self.swap.enter_context(other_weights(model))
            model.config.saved_at = state.global_step

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.swap.close()
        model.config.saved_at = None


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def with_a_scaled_rotary_table():
    model = llama()
    model.model.rotary_emb.inv_freq.div_(4)
    return model


def experts():
    sizes = {"num_key_value_heads": 1, "head_dim": 8, "moe_intermediate_size": 8}
    config = transformers.Qwen3MoeConfig(**SIZES, **sizes, num_experts=4, num_experts_per_tok=2)
    model = transformers.Qwen3MoeForCausalLM(config)
    model.model.rotary_emb.inv_freq.div_(4)
    return model


def mostly_frozen_llava():
    """Its weights have other names on disk."""
    with torch.random.fork_rng():
        torch.manual_seed(0)  # Stands for loading the pretrained weights.
        vision = transformers.CLIPVisionConfig(**SIZES, image_size=4, patch_size=2)
        text = transformers.LlamaConfig(**SIZES)
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=text, image_token_index=99
        )
        model = transformers.LlavaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model.norm" in name)
    return model


def resized(model):
    model.resize_token_embeddings(20, mean_resizing=False)
    return model


def adapted(config, change=lambda model: model):
    def make():
        base = transformers.LlamaForCausalLM.from_pretrained("base")
        return peft.get_peft_model(change(base), dataclasses.replace(config))

    return make


def sentence_trainer(kind, options, ours):
    import datasets
    import sentence_transformers as st

    texts = [" ".join(map(str, row)) for row in TOKENS.tolist()]
    data = datasets.Dataset.from_dict({"a": texts, "b": texts[::-1]})
    if options.pop("cross"):
        model = st.CrossEncoder("encoder", device="cpu")
        base, settings = st.CrossEncoderTrainer, st.CrossEncoderTrainingArguments
        data, loss = data.add_column("label", [0.0, 1.0] * 4), None
    else:
        model = st.SentenceTransformer("encoder", device="cpu")
        base, settings = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
    return kind(base)(model, settings(**options), data, data, loss=loss, **ours)


@dataclasses.dataclass
class Script:
    model: Callable = gpt
    override: type | None = None
    callback: type | None = None
    options: dict = dataclasses.field(default_factory=dict)
    build: Callable | None = None
    stock_loads_wrongly: bool = False


LORA = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
SCRIPTS = {
    "plain": Script(options={"save_total_limit": 2, "save_steps": 1}),
    "bf16": Script(lambda: gpt().bfloat16()),
    "best model": Script(with_a_scaled_rotary_table, options=BEST | {"save_total_limit": 1}),
    "scaled rotary table": Script(with_a_scaled_rotary_table),
    "resized embeddings": Script(lambda: resized(gpt())),
    "experts": Script(experts, stock_loads_wrongly=True),
    "frozen weights": Script(
        mostly_frozen_llava, SavesOnlyTrainedWeights, stock_loads_wrongly=True
    ),
    "EMA beside the weights": Script(override=AlsoSavesEma, options={"save_total_limit": 2}),
    "EMA in save_model": Script(override=SwapsInSaveModel, options=BEST),
    "EMA in _save_checkpoint": Script(override=SwapsInSaveCheckpoint),
    "EMA in a callback": Script(callback=SwapsAroundTheSave),
    "reads back": Script(override=ReadsBackAndKeepsThePath),
    "adds a file": Script(override=AddsAFileAndCopiesTheFolder, options={"save_total_limit": 2}),
    "second optimizer": Script(override=HasASecondOptimizer),
    "writes on_save": Script(callback=WritesOnSave),
    "writes before the save": Script(callback=WritesBeforeTheSave),
    "LoRA": Script(adapted(LORA), options=BEST),
    "LoRA with added tokens": Script(adapted(LORA, resized)),
    "DoRA": Script(adapted(dataclasses.replace(LORA, use_dora=True, modules_to_save=["norm"]))),
    "IA3": Script(adapted(peft.IA3Config(task_type="CAUSAL_LM"))),
    "prompt": Script(adapted(peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))),
    "SentenceTransformer": Script(build=sentence_trainer, options=BEST | {"cross": False}),
    "CrossEncoder": Script(build=sentence_trainer, options={"cross": True}),
}


@pytest.fixture(scope="module", autouse=True)
def pretrained(tmp_path_factory):
    """Every run has the same relative paths, because the files record them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scripts"))
        llama().save_pretrained("base")
        transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained("encoder")
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({str(n): n for n in range(16)}, "1")
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="0", model_max_length=16
        ).save_pretrained("encoder")
        yield


def launch(script, mode, resume=None):
    """The model's tensors, the losses and the files. ``mode`` is ``None`` for a plain Trainer."""

    def kind(base):
        bases = [script.override, base] if script.override else [base]
        if mode is not None:
            bases.insert(mode.endswith("below the subclass"), TrainerMixin)
        return type("Script", tuple(bases), {})

    ours = {"ckptfast_options": TrainerOptions(asynchronous="background" in mode)} if mode else {}
    options = arguments("out", logging_steps=1, **script.options)
    shutil.rmtree("out/checkpoint-6" if resume else "out", ignore_errors=True)
    torch.manual_seed(bool(resume))
    with accelerating():
        if script.build:
            trainer = script.build(kind, options, ours)
        else:
            trainer = kind(transformers.Trainer)(
                script.model(),
                transformers.TrainingArguments(**options),
                train_dataset=DATA,
                eval_dataset=DATA,
                callbacks=[script.callback()] if script.callback else None,
                **ours,
            )
        trainer.train(resume_from_checkpoint=resume)
    tensors = trainer.model.state_dict() | dict(trainer.model.named_buffers())
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert len(losses) == 6
    paths = [path for path in Path("out").rglob("*") if path.name not in FORMAT]
    return tensors, losses, {str(path): content(path) for path in sorted(paths)}


def content(path):
    if path.is_dir() or path.name == "README.md":  # A model card gives the time that training took.
        return None
    if path.name == "trainer_state.json":
        timings = ("_runtime", "_per_second")
        return json.loads(
            path.read_text(),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if not k.endswith(timings)},
        )
    if path.name == "training_args.bin":
        return torch.load(path, weights_only=False).to_json_string()
    return path.read_bytes()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_same_weights_losses_and_files(name):
    script = SCRIPTS[name]
    tensors, losses, files = launch(script, None)
    middle = min(path for path in os.listdir("out") if path.startswith("checkpoint-"))
    resumed = launch(script, None, resume=f"out/{middle}")
    if script.stock_loads_wrongly:
        resumed = tensors, losses
    modes = ["blocking", "background"] + ["background, below the subclass"] * bool(script.override)
    for mode in modes:
        ours = launch(script, mode)
        assert_same(ours[0], tensors)
        assert ours[1:] == (losses, files), mode
        run("verify", "out")
        ours = launch(script, mode, resume=f"out/{middle}")
        assert_same(ours[0], resumed[0])
        assert ours[1] == resumed[1], mode


def test_the_weights_are_not_stored_again_beside_the_optimizer():
    launch(Script(), "blocking")
    stored = ckptfast.inspect("out/checkpoint-3/optimizer.ckpt").tensors
    assert {tensor.key[-1] for tensor in stored} == {"step", "exp_avg", "exp_avg_sq"}


def test_the_best_model_is_loaded_whole_where_a_plain_trainer_would_leave_out_the_experts():
    tensors = launch(Script(experts, options=BEST), "background")[0]
    best = transformers.Qwen3MoeForCausalLM.from_pretrained("out/checkpoint-3").state_dict()
    assert_same({key: tensors[key] for key in best}, dict(best))
    assert_same(tensors["model.rotary_emb.inv_freq"], experts().model.rotary_emb.inv_freq)


def test_an_adalora_adapter_that_has_pruned_its_ranks_is_exported_as_peft_saves_it(tmp_path):
    config = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=4, target_modules=["q_proj"])
    model = peft.get_peft_model(llama(), config)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        model.base_model.update_and_allocate(step)
    save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "peft")
    ours, theirs = (
        safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("ours", "peft")
    )
    assert [len(value) for key, value in theirs.items() if key.endswith("lora_A")] == [2]
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))
