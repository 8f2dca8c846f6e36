"""The logic of the vLLM plug-in, without vLLM. tests/vllm has the real thing."""

import functools
import pkgutil
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import ckptfast
from ckptfast.integrations import vllm
from ckptfast.integrations.vllm import sources
from ckptfast.integrations.vllm.coverage import check_reload, check_tied_head, load_completely
from ckptfast.integrations.vllm.sources import FollowedWeights, StoredWeights, WeightSource
from tests.support.restoring import network, train
from tests.support.threaded_ranks import ThreadGroup
from tests.support.training import damage_tensor, path_of
from tests.support.values import assert_same


def weights(step):
    return {"q.weight": torch.full([2, 3], float(step)), "k.weight": torch.ones(1, 3)}


def write_run(folder, steps):
    with ckptfast.Checkpointer(folder) as run:
        for step, value in steps.items():
            run.save(step, {"model": weights(value), "step": step})


def read(path, step=None, group=None, **options):
    with closing(StoredWeights(WeightSource(str(path), **options), step, group)) as stored:
        return dict(stored.read())


def on_two_workers(call):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: call(ThreadGroup(store, rank, 2)), range(2)))


def test_the_entry_point_never_breaks_a_vllm_that_it_does_not_fit(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", None)
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    entry = re.search(r'"vllm.general_plugins"]\nckptfast = "(.+)"', project)[1]
    vllm.register.cache_clear()
    for _ in range(2):
        pkgutil.resolve_name(entry)()
    assert caplog.text.count("vLLM will run without") == 1


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model, optimizer: model,
        lambda model, optimizer: {"models": [optimizer, model]},
        lambda model, optimizer: (model, optimizer),
        lambda model, optimizer: model.state_dict(prefix="_orig_mod.module."),
        lambda model, optimizer: {"optimizer": optimizer, "policy": model, "seen": torch.ones(1)},
        lambda model, optimizer: {"ema": network(1), "app": {"model": model, "optim": optimizer}},
    ],
)
def test_the_model_is_found_in_a_training_state(tmp_path, arrange):
    model = network(0)
    train(model, optimizer := torch.optim.Adam(model.parameters()), [0])
    with ckptfast.Checkpointer(tmp_path) as run:
        run.save(0, arrange(model, optimizer))
    assert_same(read(tmp_path), dict(model.state_dict()))
    followed = FollowedWeights(WeightSource(str(tmp_path)), None)
    assert_same(dict(followed.update(None)), dict(model.state_dict()))


def test_two_models_need_a_key(tmp_path):
    torch.save({"actor": weights(1), "critic": weights(2)}, tmp_path / "a")
    for key in None, "actress":
        with pytest.raises(ckptfast.StateMismatchError, match="'key' to 'actor' or 'critic'"):
            read(tmp_path / "a", key=key)
    assert_same(read(tmp_path / "a", key="critic"), weights(2))


def test_a_prefix_is_stripped(tmp_path):
    safetensors.torch.save_file({f"net.{k}": v for k, v in weights(1).items()}, tmp_path / "a")
    assert read(tmp_path / "a", strip_prefix="net.").keys() == weights(1).keys()


def test_a_diverged_step_is_passed_over(tmp_path):
    with pytest.warns(ckptfast.CheckpointWarning):
        write_run(tmp_path, {1: 1, 2: "nan"})
    with pytest.warns(ckptfast.CheckpointWarning, match="NaN"):
        assert_same(read(tmp_path), weights(1))


def test_workers_take_one_step_although_the_run_goes_on_between_their_looks(tmp_path, monkeypatch):
    write_run(tmp_path, {1: 1, 2: 2})
    steps, real = [1], sources._open_servable

    def first_look_is_early(source, step):
        try:
            return real(source, steps.pop())
        except IndexError:
            return real(source, step)

    monkeypatch.setattr(sources, "_open_servable", first_look_is_early)
    assert_same(on_two_workers(lambda group: read(tmp_path, group=group)), [weights(2)] * 2)


def test_an_update_gives_every_tensor_and_damage_stops_all_workers(tmp_path):
    write_run(tmp_path, {1: 1, 2: 2, 3: 3})
    damage_tensor(path_of(tmp_path, 3))

    def follow(group):
        followed = FollowedWeights(WeightSource(str(tmp_path)), group)
        for step in 1, 2, 2:
            assert_same(dict(followed.update(step)), weights(step))
        with pytest.raises(ckptfast.CorruptCheckpointError):
            followed.update(None)
        assert_same(dict(followed.update(1)), weights(1))
        return followed.step

    assert on_two_workers(follow) == [1, 1]


def test_an_update_has_the_tensors_of_its_own_step_and_no_older_ones(tmp_path):
    with ckptfast.Checkpointer(tmp_path) as run:
        for step, exclude in (1, None), (2, "model/q*"), (3, None):
            run.save(step, {"model": weights(step)}, exclude=exclude)
    followed = FollowedWeights(WeightSource(str(tmp_path)), None)
    assert_same(dict(followed.update(1)), weights(1))
    assert dict(followed.update(2)).keys() == {"k.weight"}
    assert_same(dict(followed.update(3)), weights(3))


def test_a_live_mixtral_gets_the_names_of_save_pretrained_and_its_folder_keeps_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    from ckptfast.integrations.vllm.renaming import as_pretrained

    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    model.save_pretrained(tmp_path)
    written = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert written.keys() != model.state_dict().keys()
    for given in model.state_dict(), written:
        found = dict(as_pretrained(model.config, given, given.items()))
        torch.testing.assert_close(found, written, rtol=0, atol=0)


class Fused(torch.nn.Module):
    """Loads as vLLM's models do: by each parameter's loader, and it reports only whole names."""

    def __init__(self, rows=3):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(rows, 3), requires_grad=False)
        self.weight.weight_loader = lambda part, value: self.weight.data[part].copy_(value)

    def load_weights(self, given):
        loaded = set()
        for name, value in given:
            self.weight.weight_loader(slice(0, 2) if name[0] == "q" else slice(2, 3), value)
            loaded.add("weight")
        return loaded


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("count", [0, 1])
def test_a_missing_part_of_a_fused_layer_is_an_error(count, is_quantized):
    model = Fused()
    model.quant_method = None
    with pytest.raises(ckptfast.StateMismatchError, match=r"a lacks all or part .*weight"):
        load_completely(model, [*weights(1).items()][:count], "a", is_quantized=is_quantized)


def test_what_a_loader_cuts_off_passes_over_or_rejects_is_an_error():
    class Linear(torch.nn.Linear):
        input_size, tp_size = 3, 2

        def load_weights(self, given):
            for name, value in given:
                if name != "a.bias":
                    self.weight.data.copy_(value.narrow(0, 0, 2))

    def load(rows, bias):
        given = [("a.weight", torch.ones(rows, 3)), ("a.bias", torch.full([rows], bias))]
        load_completely(Linear(3, 2, bias=False), given, "a", is_quantized=False)

    load(4, 0.0)
    for rows, bias, name in (6, 0.0, "a.weight"), (4, 1.0, "a.bias"), (1, 0.0, "a.weight"):
        with pytest.raises(ckptfast.StateMismatchError, match=name):
            load(rows, bias)


def test_surplus_kv_heads_are_an_error_where_workers_hold_replicas_of_one():
    model = Fused()
    model.input_size, model.tp_size, model.num_kv_head_replicas = 3, 2, 2
    model.weight.weight_loader = lambda part, value: model.weight.data[part].copy_(
        value[: part.stop - part.start]
    )
    given = {"q.weight": torch.ones(4, 3), "k.weight": torch.ones(1, 3)}
    load_completely(model, given.items(), "a", is_quantized=False)
    given["k.weight"] = torch.ones(2, 3)
    with pytest.raises(ckptfast.StateMismatchError, match=r"no place .*k\.weight"):
        load_completely(model, given.items(), "a", is_quantized=False)


def test_the_last_worker_may_hold_fewer_rows_of_a_padded_vocabulary():
    class Embedding(torch.nn.Embedding):
        input_size, tp_size, org_vocab_size = 3, 2, 7

        def load_weights(self, given):
            for _, value in given:
                self.weight.data[:3].copy_(value[4:])
                self.weight.data[3:].fill_(0)

    model = Embedding(4, 3)
    load_completely(model, [("weight", torch.ones(7, 3))], "a", is_quantized=False)
    assert model.weight[:, 0].tolist() == [1, 1, 1, 0]


def test_a_head_that_the_config_ties_must_equal_the_embeddings():
    config = SimpleNamespace(tie_word_embeddings=True, vocab_size=2)
    given = {"embed.weight": torch.ones(2, 3), "lm_head.weight": torch.ones(2, 3)}
    assert dict(check_tied_head(Fused(), config, given.items(), "a")).keys() == {"embed.weight"}
    given["lm_head.weight"][1, 2] = 2
    with pytest.raises(ckptfast.StateMismatchError, match="tie_word_embeddings"):
        list(check_tied_head(Fused(), config, given.items(), "a"))


def test_padding_and_computed_scales_are_not_missing():
    model = Fused(rows=4)
    model.weight.weight_loader_numel, model.quant_method = 9, None
    model.scale = torch.nn.Parameter(torch.ones(1))
    load_completely(model, weights(2).items(), "a", is_quantized=True)
    assert model.weight[:, 0].tolist() == [2, 2, 1, 0]


def test_the_check_before_a_reload_changes_nothing():
    model, calls = Fused(), []
    wrapper = functools.wraps(model.weight.weight_loader)(lambda *call: calls.append(call))
    model.weight.weight_loader = wrapper
    check_reload(model, weights(1).items(), "a", is_quantized=False)
    for given in {"k.weight": torch.ones(1, 3)}, weights(1) | {"k.weight": torch.ones(2, 3)}:
        with pytest.raises(ckptfast.StateMismatchError):
            check_reload(model, given.items(), "a", is_quantized=False)
    assert (model.weight.any(), model.weight.weight_loader, calls) == (False, wrapper, [])
