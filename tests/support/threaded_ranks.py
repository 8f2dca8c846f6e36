"""Ranks played by threads, for tests of formats and plans that need many of them or many cases."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

import ckptfast


class ThreadGroup:
    """The little that ckptfast asks of a process group."""

    def __init__(self, store, rank, size):
        self._store, self._rank, self._size = store, rank, size

    def get_group_store(self):
        return self._store

    def rank(self):
        return self._rank

    def size(self):
        return self._size


def save_from_threads(states, path, **options):
    """Save ``states[rank]`` collectively, and return each rank's result."""
    store = dist.HashStore()

    def save(rank):
        group = ThreadGroup(store, rank, len(states))
        return ckptfast.save(states[rank], path, group=group, timeout=60, **options)

    with ThreadPoolExecutor(len(states)) as pool:
        return list(pool.map(save, range(len(states))))
