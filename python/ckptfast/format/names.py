"""The names of the files in a collective checkpoint and in a run folder."""

import re

ROOT_NAME = "root.ckpt"


def shard_name(save_id: bytes, rank: int) -> str:
    return f"{save_id.hex()}-{rank:05}.shard"


def parse_shard_name(name: str) -> tuple[bytes, int] | None:
    match = re.fullmatch(r"([0-9a-f]{32})-([0-9]{5,7})\.shard", name)
    return (bytes.fromhex(match[1]), int(match[2])) if match else None


def step_name(step: int) -> str:
    return f"step-{step:08}.ckpt"


def parse_step_name(name: str) -> int | None:
    match = re.fullmatch(r"step-([0-9]{8,})\.ckpt", name)
    return int(match[1]) if match else None
