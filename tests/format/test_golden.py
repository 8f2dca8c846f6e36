from pathlib import Path

import pytest
import torch

import ckptfast
from ckptfast.tree.build import build
from tests.support import reference_reader
from tests.support.classes import trusting
from tests.support.golden import compressible, permuted, with_classes, with_tables
from tests.support.values import assert_same, every_value, raw_bytes

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"


def test_every_kind_of_value_still_loads():
    loaded, expected = ckptfast.load(GOLDEN / "values.ckpt"), every_value()
    assert len(loaded) >= 11
    assert_same(loaded, {key: expected[key] for key in loaded})


@pytest.mark.parametrize("name", ["fast", "max"])
def test_every_codec_still_loads(name):
    assert_same(ckptfast.load(GOLDEN / f"{name}.ckpt"), compressible())
    assert ckptfast.verify(GOLDEN / f"{name}.ckpt").ok


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_checkpoint_from_a_gpu_and_another_torch_loads_without_one():
    assert ckptfast.inspect(GOLDEN / "cuda.ckpt").writer["torch"] == "2.11.0+cu130"
    with pytest.warns(ckptfast.CheckpointWarning, match="cuda:0") as warned:
        assert_same(ckptfast.load(GOLDEN / "cuda.ckpt"), compressible())
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "where", ["cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, tag: storage]
)
def test_map_location_takes_the_forms_that_torch_load_does(where):
    assert_same(ckptfast.load(GOLDEN / "cuda.ckpt", where), compressible())


@pytest.mark.parametrize("name", ["fast", "max", "cuda"])
def test_a_reader_written_from_the_specification_agrees(name):
    summary, tree, tensors, codecs = reference_reader.read((GOLDEN / f"{name}.ckpt").read_bytes())
    device = "cuda:0" if name == "cuda" else "cpu"
    assert tensors == {
        (key,): (str(t.dtype)[6:], tuple(t.shape), device, raw_bytes(t))
        for key, t in compressible().items()
    }
    assert tree["k"] == list(compressible())
    assert summary["metadata"] == {"golden": name}
    assert codecs == ({1, 2} if name == "max" else {2})


def test_strides_and_omissions_still_load_and_that_reader_finds_them():
    expected, data = permuted(), (GOLDEN / "permuted.ckpt").read_bytes()
    loaded = ckptfast.load(GOLDEN / "permuted.ckpt")
    assert_same(loaded, expected | {"frozen": {}})
    strides = {(key,): expected[key].stride() for key in ("channels last", "columns")}
    assert {path: loaded[path[0]].stride() for path in strides} == strides
    assert reference_reader.read_additions(data) == (strides, [("frozen", "weight")])
    summary, _, tensors, _ = reference_reader.read(data)
    assert tensors["columns",][3] == raw_bytes(expected["columns"].contiguous())
    assert summary["features"] == []


def test_classes_and_generators_still_load_and_that_reader_finds_them():
    with trusting():
        loaded, expected = ckptfast.load(GOLDEN / "classes.ckpt"), with_classes()
    assert loaded.pop("subclass").contents() == expected.pop("subclass").contents()
    for key in "python", "numpy":
        assert loaded.pop(key).random() == expected.pop(key).random()
    assert list(map(type, loaded.values())) == list(map(type, expected.values()))
    assert loaded == expected
    _, tree, tensors, _ = reference_reader.read((GOLDEN / "classes.ckpt").read_bytes())
    tags = [node["t"] for node in tree["v"]]
    assert tags == ["subclass", "instance", "enum", "instance", "random", "random"]
    assert tensors["subclass", "codes"] == ("int8", (2, 3), "cpu", bytes(range(6)))


def test_tables_still_load_and_that_reader_finds_their_rows():
    assert_same(ckptfast.load(GOLDEN / "tables.ckpt"), with_tables())
    summary, tree, _, _ = reference_reader.read((GOLDEN / "tables.ckpt").read_bytes())
    assert summary["features"] == ["tables"]
    assert_same(build(tree, [].__getitem__), with_tables())


def test_links_still_load_and_that_reader_finds_them():
    loaded = ckptfast.load(GOLDEN / "links.ckpt")
    loaded["flat"] += 1
    assert loaded["tail"].tolist() == [3, 4]
    assert loaded["again"][0] is loaded["log"]
    assert loaded["parameter"].no_decay is True
    assert reference_reader.read_links((GOLDEN / "links.ckpt").read_bytes()) == {
        "views": {("flat",): [[["flat"], 0, [1]], [["tail"], 8, [1]]]},
        "same": {("log",): ["again", 0]},
        "attributes": {("parameter",): {"no_decay": [True], "hook": []}},
    }


def test_that_reader_finds_every_dtype():
    _, _, tensors, codecs = reference_reader.read((GOLDEN / "values.ckpt").read_bytes())
    for name, tensor in every_value()["dtypes"].items():
        assert tensors["dtypes", name] == (name, (2, 3), "cpu", raw_bytes(tensor))
    assert codecs == {0}


@pytest.mark.parametrize("mode", ["buffered", "direct"])
def test_that_reader_reads_what_is_written_today(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTFAST_IO", mode)
    state = compressible() | {str(n): torch.full((3,), n) for n in range(5000)}
    ckptfast.save(state, tmp_path / "a")
    _, _, tensors, _ = reference_reader.read((tmp_path / "a").read_bytes())
    assert {key: raw for (key,), (*_, raw) in tensors.items()} == {
        key: raw_bytes(tensor) for key, tensor in state.items()
    }
