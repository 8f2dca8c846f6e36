"""A pool of real gloo processes on loopback.

    with Ranks(4) as ranks:
        assert ranks.run(add_rank, 10) == [10, 11, 12, 13]

The function, defined at the top level of a test module, runs on every rank with the default process
group initialised. ``shared_ranks(n)`` keeps one pool of each size for the whole test run.
"""

import atexit
import datetime
import gc
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_PRELOAD = [
    *("pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
    *("ckptfast.saving.collective", "ckptfast.training.checkpointer"),
]
_shared = {}


class Died(Exception):
    """Stands for the outcome of a rank whose process ended."""


class Ranks:
    """The store outlives the ranks, as under torchrun, unless rank 0 hosts it or it is a file."""

    def __init__(self, size, *, hosted=False, file=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        self.size = size
        self.store = None if hosted or file else _host_store()
        self.usable = True
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, size), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)
        if hosted:
            self._pipes[0].send(None)
        port = self._pipes[0].recv() if hosted else file or self.store.port
        for pipe in self._pipes[hosted:]:
            pipe.send(port)

    def run(self, function, *args, **kwargs):
        """Each rank's result. An exception on any rank is raised here."""
        outcomes = self.attempt(function, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                self.usable = False  # The ranks may be out of step.
                raise outcome
        return outcomes

    def attempt(self, function, *args, **kwargs):
        """Each rank's result, or the exception that it raised, or ``Died``."""
        self.start(function, *args, **kwargs)
        return self.collect()

    def start(self, function, *args, **kwargs):
        call = (inspect.getfile(function), function.__module__, function.__name__)
        for pipe in self._pipes:
            pipe.send((call, pickle.dumps((args, kwargs))))

    def collect(self, ranks=None, timeout=120):
        """The outcomes of what was started, from all ranks or from some."""
        deadline = time.monotonic() + timeout
        outcomes = []
        for rank in range(self.size) if ranks is None else ranks:
            if not self._pipes[rank].poll(max(0, deadline - time.monotonic())):
                self.close()
                raise TimeoutError(f"rank {rank} did not finish; earlier ranks gave {outcomes}")
            try:
                outcome, trace = pickle.loads(self._pipes[rank].recv_bytes())
            except (EOFError, ConnectionError):
                self.usable = False
                outcome, trace = Died(f"rank {rank} ended"), None
            if trace:
                outcome.__cause__ = Exception(f"on rank {rank}:\n{trace}")
            outcomes.append(outcome)
        return outcomes

    def wait_for_a_death(self, timeout=120):
        """Whether some rank's process ends in time."""
        return bool(wait([process.sentinel for process in self.processes], timeout))

    def close(self):
        self.usable = False
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def shared_ranks(size):
    """A pool that other tests use too. Leave its processes as you found them."""
    if size in _shared and not _shared[size].usable:
        _shared.pop(size).close()
    if size not in _shared:
        _shared[size] = Ranks(size)
        atexit.register(_shared[size].close)
    return _shared[size]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    signal.raise_signal(signal.SIGSTOP)  # Unlike kill(), it stops this thread before it goes on.


def _host_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def _serve(pipe, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    gc.freeze()  # A collection would copy every page inherited from the fork server.
    port = pipe.recv()
    if port is None:
        store = _host_store()
        pipe.send(store.port)
    elif isinstance(port, int):
        store = dist.TCPStore("127.0.0.1", port)
    else:
        store = dist.FileStore(str(port), size)
    dist.init_process_group(
        "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=60),
    )
    del store
    while True:
        try:
            call, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            function = _find(*call)
            args, kwargs = pickle.loads(arguments)
            reply = pickle.dumps((function(*args, **kwargs), None))
        except BaseException as error:
            reply = pickle.dumps((_portable(error), traceback.format_exc()))
        pipe.send_bytes(reply)


def _find(file, module_name, name):
    if module_name == "__main__":
        module_name = "__mp_main__"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, file)
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module_name])
    return getattr(sys.modules[module_name], name)


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return AssertionError(repr(error))
