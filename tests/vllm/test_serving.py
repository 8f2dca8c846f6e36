"""The real vLLM, which finds the plug-in by its entry point, beside its own way to load weights."""

import copy
import gc
from contextlib import contextmanager, suppress

import pytest
import torch
import transformers
import vllm

import ckptfast
from tests.support import s3
from tests.support.training import damage_tensor, path_of

SIZES = {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES),
    "tied with biases": transformers.Qwen2Config(**SIZES, tie_word_embeddings=True),
    "one KV head": transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 1}),
    "renamed experts": transformers.MixtralConfig(**SIZES, num_local_experts=4),
    "renamed head": transformers.GPTNeoXConfig(**SIZES),
    "experts": transformers.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128
    ),
}


class Training:
    """A run of whole training states, and a Hugging Face folder of each step."""

    def __init__(self, folder, kind="llama", url=None, **options):
        torch.manual_seed(0)
        config = copy.deepcopy(CONFIGS[kind])
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
        self.optimizer.step()
        self.folder, self.path, self.config = folder, url or str(folder / "run"), folder / "config"
        self.model.config.architectures = [type(self.model).__name__]
        self.model.config.save_pretrained(self.config)
        self.run = ckptfast.Checkpointer(self.path, incremental="delta", **options)
        self.save(0)

    def save(self, step, parts=("k_proj", "up_proj", "embed"), **options):
        """Change a few values, in only some parts of the fused layers."""
        for name, value in self.model.state_dict().items():
            if any(part in name for part in parts):
                value += (torch.rand(value.shape) < 0.02) * torch.randn_like(value)
        state = {"model": self.model, "optimizer": self.optimizer, "step": step}
        self.run.save(step, state, blocking=True, **options)
        self.model.save_pretrained(self.folder / str(step))

    def damage(self, step):
        folder = path_of(self.path, step)
        damage_tensor(max(folder.glob("*.shard"), key=lambda file: file.stat().st_mtime_ns))


@contextmanager
def server(model, workers=1, **options):
    llm = vllm.LLM(
        str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=128,
        tensor_parallel_size=workers,
        distributed_executor_backend="uni" if workers == 1 else "mp",
        weight_transfer_config={"backend": "ckptfast"},
        **options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()


def serve(training, workers=1, **options):
    options = {"path": training.path, **options}
    return server(
        training.config, workers, load_format="ckptfast", model_loader_extra_config=options
    )


def answer(llm):
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=4, logprobs=5, detokenize=False, ignore_eos=True
    )
    (request,) = llm.generate({"prompt_token_ids": [1, 5, 9, 200]}, sampling, use_tqdm=False)
    return [{token: p.logprob for token, p in top.items()} for top in request.outputs[0].logprobs]


def update(llm, **info):
    llm.start_weight_update()
    try:
        llm.update_weights({"update_info": info})
    except Exception:
        with suppress(RuntimeError):
            llm.finish_weight_update()
        raise
    llm.finish_weight_update()
    return answer(llm)


def stock_answers(training, steps, workers=1):
    """Those of a server that starts from the first Hugging Face folder, and reloads the others."""
    with server(training.folder / str(steps[0]), workers) as llm:
        answers = [answer(llm)]
        for step in steps[1:]:
            llm.collective_rpc(
                "reload_weights", kwargs={"weights_path": f"{training.folder}/{step}"}
            )
            answers.append(answer(llm))
    assert len(set(map(str, answers))) == len(steps)
    return answers


@pytest.mark.parametrize("kind", ["llama", "tied with biases", "renamed head"])
def test_a_start_and_each_update_equal_the_stock_ones(tmp_path, kind):
    training = Training(tmp_path, kind)
    with serve(training) as llm:
        found = [answer(llm)]
        llm.init_weight_transfer_engine({"init_info": {"path": training.path}})
        for step in 1, 2:
            training.save(step)
            found.append(update(llm))
        assert update(llm) == found[2]
        assert update(llm, step=1) == found[1]
        llm.collective_rpc("reload_weights")
        assert answer(llm) == found[2]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "0")})
        assert answer(llm) == found[0]
    assert found == stock_answers(training, [0, 1, 2])


@pytest.mark.parametrize("kind", ["experts", "renamed experts"])
def test_experts_are_served_and_their_update_is_refused_on_the_cpu(tmp_path, kind):
    training = Training(tmp_path, kind)
    with serve(training) as llm:
        llm.init_weight_transfer_engine({"init_info": {"path": training.path}})
        with pytest.raises(ckptfast.UnsupportedTypeError, match="experts"):
            update(llm)
        found = answer(llm)
    assert [found] == stock_answers(training, [0])


def test_a_damaged_or_incomplete_step_leaves_the_old_weights_serving(tmp_path):
    training = Training(tmp_path)
    state = training.model.state_dict()
    with ckptfast.Checkpointer(tmp_path / "partial") as partial:
        partial.save(1, {k: v + 1 for k, v in state.items() if "1.self_attn.k_proj" not in k})
    with server(tmp_path / "0") as llm:
        old = answer(llm)
        llm.init_weight_transfer_engine({"init_info": {"path": str(tmp_path / "partial")}})
        with pytest.raises(ckptfast.StateMismatchError, match=r"layers\.1\.self_attn\.qkv_proj"):
            update(llm)
        assert answer(llm) == old
        llm.init_weight_transfer_engine({"init_info": {"path": training.path}})
        assert update(llm) == old
        training.save(1)
        training.damage(1)
        with pytest.raises(ckptfast.CorruptCheckpointError):
            update(llm)
        assert answer(llm) == old
    with serve(training, step=0) as llm:
        with pytest.raises(ckptfast.CorruptCheckpointError):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": training.path})
        assert answer(llm) == old


def test_another_model_is_refused_and_the_old_weights_go_on_serving(tmp_path):
    training = Training(tmp_path)
    others = {
        r"mlp\.gate_proj\.weight": {"intermediate_size": 1024},
        r"k_proj\.weight": {"num_key_value_heads": 4},
        r"q_proj\.bias": {"attention_bias": True},
        r"mlp\.gate_proj": {"intermediate_size": 256},
        r"embed_tokens": {"vocab_size": 504},
        r"layers\.2": {"num_hidden_layers": 3},
        r"lm_head": {"tie_word_embeddings": False},
    }
    config = {**SIZES, "tie_word_embeddings": True, "architectures": ["LlamaForCausalLM"]}
    for step, changes in enumerate([{}, *others.values()]):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | changes))
        if changes.get("attention_bias"):
            torch.nn.init.ones_(model.model.layers[0].self_attn.q_proj.bias)
        with ckptfast.Checkpointer(tmp_path / "others") as run:
            run.save(step, {"model": model})
    transformers.LlamaConfig(**config).save_pretrained(training.config)
    with serve(training, path=str(tmp_path / "others"), step=0) as llm:
        old = answer(llm)
        llm.init_weight_transfer_engine({"init_info": {"path": str(tmp_path / "others")}})
        for step, name in enumerate(others, 1):
            with pytest.raises(ckptfast.StateMismatchError, match=name):
                update(llm, step=step)
            path = str(path_of(tmp_path / "others", step))
            with pytest.raises(ckptfast.StateMismatchError, match=name):
                llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
            assert answer(llm) == old
        assert update(llm, step=0) == old


@pytest.mark.parametrize("missing", ["k_proj", "down_proj", "lm_head"])
def test_missing_weights_stop_the_start(tmp_path, missing):
    training = Training(tmp_path)
    ckptfast.save(training.model, tmp_path / "a.ckpt", exclude=f"*{missing}*")
    with (
        pytest.raises(ckptfast.StateMismatchError, match="lacks all or part"),
        serve(training, path=str(tmp_path / "a.ckpt")),
    ):
        pass


def test_a_run_on_s3(tmp_path, monkeypatch):
    for name, value in s3.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with s3.moto_server() as port:
        s3.direct_client(port).create_bucket(Bucket="runs")
        options = {"storage_options": s3.options_for(port)}
        training = Training(tmp_path, url="s3://runs/a", **options)
        with training.run, serve(training, **options) as llm:
            found = [answer(llm)]
            llm.init_weight_transfer_engine({"init_info": {"path": training.path, **options}})
            training.save(1)
            found.append(update(llm))
    assert found == stock_answers(training, [0, 1])


def test_two_workers(tmp_path):
    training, other = Training(tmp_path, "one KV head"), Training(tmp_path / "two KV heads")
    with serve(training, workers=2) as llm:
        found = [answer(llm)]
        llm.init_weight_transfer_engine({"init_info": {"path": other.path}})
        with pytest.raises(RuntimeError, match=r"no place .*k_proj"):
            update(llm)
        llm.init_weight_transfer_engine({"init_info": {"path": training.path}})
        training.save(1)
        found.append(update(llm))
        training.save(2)
        training.damage(2)
        with pytest.raises(RuntimeError, match="fails its checksum"):
            update(llm)
        with pytest.raises(RuntimeError, match="fails its checksum"):
            llm.collective_rpc("reload_weights")
        assert answer(llm) == found[1]
        assert update(llm, step=0) == found[0]
    assert found == stock_answers(training, [0, 1], workers=2)
