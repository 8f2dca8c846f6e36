"""Train a small transformer. Kill it at any moment, run it again, and get the same weights.

    python examples/train.py runs/demo

It needs no download: the model learns to sort short lists of digits.
"""

import argparse
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import ckptfast

DIGITS, LENGTH, WIDTH = 10, 8, 48


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(DIGITS, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.embed(digits) + self.position))
        return logits


def make_data(count: int, seed: int) -> TensorDataset:
    digits = torch.randint(DIGITS, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(digits, digits.sort().values)


def shuffled_batches(size: int, batch_size: int, first_step: int) -> Iterator[list[int]]:
    """Lists of indices. They depend on the step alone, so a run can start mid-epoch."""
    first_epoch, skip = divmod(first_step, size // batch_size)
    for epoch in itertools.count(first_epoch):
        order = torch.randperm(size, generator=torch.Generator().manual_seed(epoch))
        yield from order[: size - size % batch_size].view(-1, batch_size)[skip:].tolist()
        skip = 0


def loss_of(model: nn.Module, digits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(digits).flatten(0, 1), answers.flatten())


def fingerprint(*modules: nn.Module) -> str:
    digest = hashlib.sha256()
    for module in modules:
        for tensor in module.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the checkpoints go: a folder or a URL")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--workers", type=int, default=0, help="DataLoader processes")
    parser.add_argument("--overlap", action="store_true", help="copy weights during the next step")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = Sorter().to(args.device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95)).eval()
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.OneCycleLR(optim, max_lr=3e-3, total_steps=args.steps)
    training = make_data(1000, seed=1)
    validation = [tensor.to(args.device) for tensor in make_data(64, seed=2).tensors]

    state = {"model": model, "ema": ema, "optim": optim, "sched": sched, "rng": ckptfast.RNGState()}
    with ckptfast.Checkpointer(
        args.folder,
        keep_last=2,
        keep_best=1,
        metric="val_loss",
        every_steps=args.save_every,
        save_on_sigterm=True,
        overlap=args.overlap,
    ) as ckpt:
        last = ckpt.resume(state)
        first = 0 if last is None else last + 1
        print("starting afresh" if last is None else f"resumed after step {last}", flush=True)

        loader = DataLoader(
            training,
            batch_sampler=shuffled_batches(len(training), 32, first),
            num_workers=args.workers,
            generator=torch.Generator(),  # Or starting it would draw from the restored generator.
        )
        for step, batch in zip(range(first, args.steps), loader, strict=False):
            optim.zero_grad()
            loss_of(model, *(tensor.to(args.device) for tensor in batch)).backward()
            optim.step()
            sched.step()
            ema.update_parameters(model)

            if ckpt.should_save(step) or step == args.steps - 1:
                with torch.no_grad():
                    val_loss = loss_of(ema, *validation)
                ckpt.save(step, state, metrics={"val_loss": val_loss}, force=True)
                print(f"step {step}: val_loss {val_loss:.4f}", flush=True)
            if ckpt.preempted:
                print(f"stopped by SIGTERM after step {step}", flush=True)
                return

    print(f"best: {ckpt.best}")
    print(f"weights: {fingerprint(model, ema)}", flush=True)


if __name__ == "__main__":
    main()
