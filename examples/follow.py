"""A trainer that publishes bf16 weights as deltas, and followers that keep up with it.

    python examples/follow.py train runs/policy &
    python examples/follow.py follow runs/policy &
    python examples/follow.py follow runs/policy

Followers may start before the trainer or at any time after it. Each prints what its model answers,
which is exactly what the trainer's published weights answered at that step.
"""

import argparse
import copy
import time

import torch

import ckptfast


def make_model() -> torch.nn.Module:
    layers = torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 64)
    return torch.nn.Sequential(*layers)


@torch.no_grad()
def answer(model: torch.nn.Module) -> float:
    return float(model(torch.ones(64, dtype=torch.bfloat16)).double().sum())


def train(run: str, steps: int, pause: float) -> None:
    model = make_model()
    optim = torch.optim.AdamW(model.parameters(), lr=1e-5)
    published = copy.deepcopy(model).bfloat16()
    with ckptfast.Checkpointer(run, incremental="delta", full_every=20, keep_last=2) as ckpt:
        for step in range(steps):
            inputs = torch.randn(16, 64)
            optim.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            optim.step()
            published.load_state_dict(model.state_dict())
            ckpt.save(step, {"model": published})
            result = ckpt.wait()
            assert result is not None
            print(f"step {step}: {answer(published)!r}, wrote {result.written_bytes} bytes")
            time.sleep(pause)


def follow(run: str, steps: int) -> None:
    model = make_model().bfloat16()
    for report in ckptfast.Follower(run, {"model": model}, poll_seconds=0.05):
        print(f"step {report.step}: {answer(model)!r}, {len(report.restored)} tensors changed")
        if report.step == steps - 1:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train, or follow the trainer.")
    parser.add_argument("role", choices=["train", "follow"])
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between steps")
    args = parser.parse_args()
    if args.role == "train":
        train(args.run, args.steps, args.pause)
    else:
        follow(args.run, args.steps)
