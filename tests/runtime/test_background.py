"""The exit status of a process whose background save has failed."""

import json
import subprocess
import sys

from tests.support.training import PATIENCE

# One interpreter imports torch, and each case is a process forked from it.
CASES = """
import atexit, json, multiprocessing, os, sys, threading, torch, ckptfast
good, bad = sys.argv[1:]

def commits():
    ckptfast.save_async(1, good)

def uncollected():
    ckptfast.save_async(1, bad)

def collected():
    try:
        ckptfast.save_async(1, bad).result()
    except ckptfast.StorageError:
        pass

def collected_by_a_thread():
    threading.Thread(target=lambda: (threading.main_thread().join(), collected())).start()
    commits()

def exits_with(status):
    return lambda: (uncollected(), sys.exit(status))

def raised_by_a_handler():
    atexit.register(ckptfast.save_async(1, bad).result)

def in_script(call):
    if not (child := os.fork()):
        call()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def in_child(call):
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join()
    return child.exitcode

print(json.dumps({
    "handler commits": in_script(lambda: atexit.register(commits)),
    "handler fails": in_script(lambda: atexit.register(uncollected)),
    "handler raises": in_script(raised_by_a_handler),
    "child commits": in_child(commits),
    "child fails": in_child(uncollected),
    "child collects": in_child(collected),
    "child's thread collects": in_child(collected_by_a_thread),
    "child exits with 0": in_child(exits_with(0)),
    "child exits with 3": in_child(exits_with(3)),
}))
"""


def test_a_failure_that_nobody_could_act_on_gives_a_non_zero_status(tmp_path):
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", CASES, tmp_path / "a.ckpt", tmp_path / "file" / "a.ckpt"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == {
        "handler commits": 0,
        "handler fails": 1,
        "handler raises": 1,
        "child commits": 0,
        "child fails": 1,
        "child collects": 0,
        "child's thread collects": 0,
        "child exits with 0": 1,
        "child exits with 3": 3,
    }
