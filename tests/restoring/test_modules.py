import weakref

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import ckptfast
from tests.support.restoring import (
    assert_same_state,
    flip_a_bit_of,
    holder,
    network,
    refusal,
    state_of,
    train,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def test_a_bare_module_is_filled_in_place(path):
    saved, live = network(0), network(1)
    saved(torch.randn(4, 3))
    ckptfast.save(saved, path)
    addresses = [tensor.data_ptr() for tensor in live.state_dict().values()]
    report = ckptfast.restore(live, path)
    assert_same_state(live, saved)
    assert [tensor.data_ptr() for tensor in live.state_dict().values()] == addresses
    assert report.restored == tuple(saved.state_dict())


def wrap_inside(model):
    model[0] = checkpoint_wrapper(model[0])
    model[1] = torch.compile(model[1], backend="eager")
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "parallel": nn.DataParallel,
    "inside": wrap_inside,
}


@pytest.mark.parametrize("after", WRAPPERS)
@pytest.mark.parametrize("before", WRAPPERS)
def test_wrappers_are_seen_through_but_a_child_named_module_is_not(path, before, after):
    saved, live = network(0), network(1)
    saved.module, live.module = nn.Linear(2, 2), nn.Linear(2, 2)
    ckptfast.save({"model": WRAPPERS[before](saved)}, path)
    report = ckptfast.restore({"model": WRAPPERS[after](live)}, path)
    assert "model/module.weight" in report.restored
    assert all(map(torch.equal, live.parameters(), saved.parameters()))


def test_a_shape_that_would_broadcast_is_refused_before_anything_changes(path):
    ckptfast.save(holder(a=torch.ones(2), b=torch.ones(1, 4)), path)
    live = holder(a=torch.zeros(2), b=torch.zeros(3, 4))
    error = refusal(live, path, "another size", strict=False)
    assert error.report.mismatched == {"b": "shape (1, 4) in the checkpoint, (3, 4) in the target"}


def test_a_mismatch_lists_every_kind_of_fault(path):
    ckptfast.save({"m": holder(a=torch.ones(2), b=torch.ones(2))}, path)
    refusal({"m": holder(a=torch.ones(2))}, path, "strict=False")
    error = refusal({"m": holder(a=torch.ones(3), c=torch.ones(5))}, path)
    assert (error.report.missing, error.report.unexpected) == (("m/c",), ("m/b",))
    for text in (str(path), "m/a: shape (2,)", "m/b", "m/c", "another size"):
        assert text in str(error)


def test_without_strict_the_rest_is_restored_and_reported(path):
    ckptfast.save(holder(a=torch.ones(2), b=torch.ones(2)), path)
    live = holder(a=torch.zeros(2), c=torch.zeros(2))
    report = ckptfast.restore(live, path, strict=False)
    assert (report.restored, report.missing, report.unexpected) == (("a",), ("c",), ("b",))
    assert (live.a.tolist(), live.c.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("name", ["model", "other"])
def test_a_model_that_gets_nothing_is_an_error_even_without_strict(path, name):
    ckptfast.save({name: holder(a=torch.ones(2)), "epoch": 3}, path)
    live = holder(z=torch.zeros(2))
    refusal({"model": live}, path, "even with strict=False", strict=False)
    refusal({"model": live, "epoch": 0}, path, "even with strict=False", strict=False)


@pytest.mark.parametrize(
    ("saved", "live"),
    [(torch.float32, torch.bfloat16), (torch.float16, torch.float64), (torch.int32, torch.int64)],
)
def test_casts_are_made_and_reported(path, saved, live):
    ckptfast.save({"x": torch.tensor([1.3, -2]).to(saved)}, path)
    target = torch.zeros(2, dtype=live)
    report = ckptfast.restore({"x": target}, path)
    assert torch.equal(target, torch.tensor([1.3, -2]).to(saved).to(live))
    assert report.casts == {"x": (str(saved)[6:], str(live)[6:])}


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (torch.float32, torch.int32),
        (torch.int8, torch.float32),
        (torch.int64, torch.int32),
        (torch.int8, torch.uint8),
        (torch.complex64, torch.float32),
        (torch.float32, torch.float8_e4m3fn),
        (torch.uint8, torch.bool),
    ],
)
def test_other_changes_of_dtype_are_refused(path, saved, live):
    ckptfast.save({"x": torch.ones(2).to(saved)}, path)
    refusal({"x": torch.zeros(2).to(live)}, path, "x: dtype")


def test_a_graph_from_before_the_restore_is_invalid(path):
    ckptfast.save({"x": torch.ones(2)}, path)
    x = torch.zeros(2, requires_grad=True)
    loss = x.square().sum()
    ckptfast.restore({"x": x}, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_hooks_run_and_may_change_the_values(path):
    saved, live = network(0), network(1)
    ckptfast.save(saved, path)
    calls = []

    def double(module, state, prefix, *_):
        state[prefix + "bias"] = state[prefix + "bias"] * 2

    live[0].register_load_state_dict_pre_hook(double)
    live.register_load_state_dict_post_hook(lambda module, keys: calls.append(keys.missing_keys))
    ckptfast.restore(live, path)
    assert torch.equal(live[0].bias, saved[0].bias * 2)
    assert calls == [[]]


def test_without_strict_what_a_hook_leaves_over_is_unexpected(path):
    old = {"bias": torch.randn(2), "weight_g": torch.randn(2, 1), "weight_v": torch.randn(2, 3)}
    torch.save(old | {"stray": torch.ones(1)}, path)
    live = parametrizations.weight_norm(nn.Linear(3, 2))
    report = ckptfast.restore(live, path, strict=False)
    assert torch.equal(live.parametrizations.weight.original1, old["weight_v"])
    assert (report.missing, report.unexpected) == ((), ("stray",))


class Versioned(nn.Linear):
    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_sees_the_version_that_was_saved(path):
    saved, live = holder(inner=Versioned(2, 2)), holder(inner=Versioned(2, 2))
    saved.inner._version = 7
    ckptfast.save(saved, path)
    ckptfast.restore(nn.DataParallel(live), path)
    assert live.inner.seen == 7


class Copying(nn.Linear):
    def state_dict(self):
        return {key: value.clone() for key, value in super().state_dict().items()}


def test_a_module_whose_state_dict_gives_copies_is_restored(path):
    saved, live = Copying(3, 2), Copying(3, 2)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live.weight, saved.weight)


def test_a_filled_copy_is_not_reported_as_restored(path):
    saved = Copying(3, 2)
    ckptfast.save(saved, path)
    flip_a_bit_of(saved.bias, path)
    with pytest.raises(ckptfast.CorruptCheckpointError) as caught:
        ckptfast.restore(Copying(3, 2), path)
    assert caught.value.report.restored == ()


class Extra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("before", [None, torch.zeros(1), {"stale": 1}])
@pytest.mark.parametrize("extra", [None, torch.arange(3), {"seen": [1, 2], "t": torch.ones(2)}])
def test_extra_state_takes_any_form(path, before, extra):
    saved, live = Extra(2, 2), Extra(2, 2)
    saved.extra, live.extra = extra, state_of(before)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)


@pytest.mark.filterwarnings("ignore")
def test_quantized_modules_and_observers_are_restored(path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def make(seed):
        model = quantization.quantize_dynamic(network(seed), {nn.Linear})
        return model.append(quantization.PerChannelMinMaxObserver(ch_axis=1)).eval()

    saved, live, batch = make(0), make(1), torch.randn(4, 3)
    output = saved(batch)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live[3].min_val, saved[3].min_val)
    assert torch.equal(live(batch), output)


def language_model(tied=True):
    model = holder(embedding=nn.Embedding(5, 3), head=nn.Linear(3, 5, bias=False))
    if tied:
        model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_embedding_and_head_are_both_restored(path, tied):
    saved, live = language_model(), language_model(tied)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live.embedding.weight, saved.head.weight)
    assert torch.equal(live.head.weight, saved.head.weight)
    assert (live.head.weight is live.embedding.weight) == tied


def test_tied_targets_need_equal_saved_values(path, monkeypatch):
    monkeypatch.setattr("ckptfast.restoring.apply._COMPARED_BYTES", 16)
    saved, live = language_model(tied=False), language_model()
    saved.head.weight.data.copy_(saved.embedding.weight)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live.head.weight, saved.head.weight)

    saved.head.weight.data[-1, -1] += 1
    ckptfast.save(saved, path)
    refusal(language_model(), path, "head.weight: it is tied to embedding.weight")
    ckptfast.restore(live, path, exclude="embedding.*")
    assert torch.equal(live.embedding.weight, saved.head.weight)


def test_a_tied_key_that_safetensors_dropped_is_not_missing(path):
    saved, live = language_model(), language_model()
    save_model(saved, path)
    assert ckptfast.restore(live, path).missing == ()
    assert torch.equal(live.head.weight, saved.head.weight)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
@pytest.mark.parametrize("write", [torch.save, save_file])
def test_a_foreign_prefix_gets_the_rename_that_fixes_it(path, write, prefix):
    saved, live = network(0), network(1)
    write({prefix + key: value for key, value in saved.state_dict().items()}, path)
    assert f"rename={ {prefix: ''}!r}" in str(refusal(live, path))
    ckptfast.restore(live, path, rename={prefix: ""})
    assert_same_state(live, saved)


def trained():
    model = network(0)
    adam = optim.AdamW(model.parameters())
    train(model, adam, range(2))
    return {"model": model, "optim": adam}


def assert_trains_like_the_saved(model, adam):
    expected = trained()
    train(*expected.values(), [2])
    train(model, adam, [2])
    assert_same_state({"model": model, "optim": adam}, expected)


def test_a_meta_module_is_materialised_under_its_optimizer(path):
    ckptfast.save(trained(), path)
    with torch.device("meta"):
        model = network(1)
    model[0].weight.note = "kept"
    adam = optim.AdamW(model.parameters())
    ckptfast.restore({"model": model, "optim": adam}, path)
    assert adam.param_groups[0]["params"][0] is model[0].weight
    assert (type(model[0].weight), model[0].weight.note) == (nn.Parameter, "kept")
    assert_trains_like_the_saved(model, adam)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_lazy_module_is_materialised_under_its_optimizer(path, device):
    ckptfast.save(trained(), path)
    with torch.device(device):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    adam = optim.AdamW(model.parameters())
    ckptfast.restore({"model": model, "optim": adam}, path)
    assert_trains_like_the_saved(model, adam)


def test_meta_tensors_keep_their_ties_and_stay_frozen(path):
    saved = language_model()
    ckptfast.save(saved, path)
    with torch.device("meta"):
        live = language_model().requires_grad_(False)
    ckptfast.restore(live, path)
    assert live.head.weight is live.embedding.weight
    assert torch.equal(live.head.weight, saved.head.weight)
    assert not live.head.weight.requires_grad


@pytest.mark.parametrize("obstacle", ["buffer", "attribute", "missing", "reference"])
def test_a_meta_tensor_that_cannot_be_materialised_is_refused(path, obstacle):
    ckptfast.save(nn.Linear(2, 2), path)
    live, table = nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta")
    if obstacle == "reference":
        live.reference = weakref.ref(live.bias)
    elif obstacle == "attribute":
        live.table = table
    else:
        live.register_buffer("table", table, persistent=obstacle == "missing")
    with pytest.raises(ckptfast.StateMismatchError, match=r"(table|bias): it is on the meta"):
        ckptfast.restore(live, path, strict=False)
    assert live.weight.is_meta


def test_an_averaged_model_goes_on_averaging(path):
    def make():
        decay = optim.swa_utils.get_ema_multi_avg_fn(0.9)
        return optim.swa_utils.AveragedModel(network(0), multi_avg_fn=decay)

    saved, live = make(), make()
    for seed in (1, 2):
        saved.update_parameters(network(seed))
    ckptfast.save({"ema": saved}, path)
    ckptfast.restore({"ema": live}, path)
    for average in (saved, live):
        average.update_parameters(network(3))
    assert_same_state(live, saved)
