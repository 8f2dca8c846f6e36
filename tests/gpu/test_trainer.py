"""The Transformers Trainer under FSDP2, on a group of one rank: `pytest -m gpu`."""

import functools

import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import ckptfast
from tests.gpu.streams import hardware
from tests.support.values import assert_same

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, hardware])]
)


@pytest.fixture
def trainers(device, monkeypatch):
    """The helpers, which need PEFT and are slow to import, with a group to train on."""
    trainers = pytest.importorskip("tests.support.trainers", exc_type=ModuleNotFoundError)
    names = {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in names.items():
        monkeypatch.setenv(name, value)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1
    )
    yield trainers
    trainers.AcceleratorState._reset_state(reset_partial_state=True)
    dist.destroy_process_group()


def train(trainers, folder, device, resume=None, **options):
    model = functools.partial(trainers.gpt, attn_implementation="eager")  # It is deterministic.
    options |= {"model": model, "use_cpu": device == "cpu", **trainers.FSDP2}
    with trainers.accelerating(fsdp=device == "cpu"):
        trainer = trainers.make_trainer(folder, **options)
        trainer.train(resume_from_checkpoint=resume)
        assert {(type(p), p.device.type) for p in trainer.model.parameters()} == {(DTensor, device)}
        return trainers.whole_weights(trainer.model)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["blocking", "background"])
def test_a_run_resumes_bit_for_bit(trainers, tmp_path, device, asynchronous):
    unbroken = train(trainers, tmp_path, device, asynchronous=asynchronous)
    middle = tmp_path / "checkpoint-3"
    assert ckptfast.verify(middle).ok
    assert_same(train(trainers, tmp_path / "resumed", device, str(middle), seed=1), unbroken)
