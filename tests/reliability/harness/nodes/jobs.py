"""One launch of ``torchrun`` on each of some nodes, and what its ranks report."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed.run

from tests.reliability.harness.nodes import worker
from tests.reliability.harness.nodes.site import Group, Node
from tests.reliability.harness.nodes.worker import Plan
from tests.reliability.harness.tally import Violation, require
from tests.support.s3 import free_ports

Entry = dict[str, Any]

_PATIENCE = 120.0


class Job:
    """With ``restarts`` the nodes meet elastically, and otherwise take their ranks in order."""

    def __init__(
        self, nodes: Sequence[Node], plan: Plan, journal: Path, per_node: int, restarts: int
    ) -> None:
        self.nodes, self.size = list(nodes), len(nodes) * per_node
        self.plan, self._journal = replace(plan, journal=str(journal)), journal
        self._per_node, self._restarts = per_node, restarts
        (self._port,) = free_ports(1)
        journal.touch()
        self._agents = [self._launch(place) for place in range(len(nodes))]

    def replace_node(self, place: int, node: Node) -> None:
        self.nodes[place] = node
        self._agents[place] = self._launch(place, holds=[])

    def _launch(self, place: int, **changes: Any) -> Group:
        node, first = self.nodes[place], self.nodes[0].address
        options = [f"--nnodes={len(self.nodes)}", f"--nproc-per-node={self._per_node}"]
        options += [f"--local-addr={node.address}", f"--max-restarts={self._restarts}"]
        options += [f"--log-dir={self._journal}-torchrun"]
        if self._restarts:
            settings = f"is_host={int(place == 0)},keep_alive_interval=2"
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={first}:{self._port}"]
            options += [f"--rdzv-conf={settings}", "--rdzv-id=job"]
        else:
            options += [f"--node-rank={place}", f"--master-addr={first}"]
            options += [f"--master-port={self._port}"]
        plan = replace(self.plan, **changes)
        if "local_copies" in plan.options:
            plan = replace(plan, options=plan.options | {"local": str(node.local)})

        def torchrun() -> None:
            with open(f"{self._journal}.log", "a") as log:
                os.dup2(log.fileno(), sys.stdout.fileno())
                os.dup2(log.fileno(), sys.stderr.fileno())
            os.environ["GLOO_SOCKET_IFNAME"] = node.interface
            # As after a restart of the store: gloo would dial the addresses of dead ranks.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = str(int(bool(self._restarts)))
            # Forked ranks cost no imports, but would inherit the agent's handler.
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
            script = ["--run-path", worker.__file__, json.dumps(asdict(plan))]
            torch.distributed.run.main([*options, "--start-method=fork", *script])

        return node.start(torchrun)

    def entries(self, what: str, **wanted: object) -> list[Entry]:
        entries = map(json.loads, self._journal.read_text().split("\n")[:-1])
        return [e for e in entries if e["what"] == what and wanted.items() <= e.items()]

    def wait_for(self, what: str, count: int = 1, **wanted: object) -> list[Entry]:
        self._wait(lambda: len(self.entries(what, **wanted)) >= count, f"{count} {what} {wanted}")
        return self.entries(what, **wanted)

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            is_over = self._has_ended() or time.monotonic() > deadline
            if condition():
                return
            if is_over:
                raise Violation(f"the job never came to {what}. {self._account()}")
            time.sleep(0.02)

    def _has_ended(self) -> bool:
        return all(agent.status() is not None for agent in self._agents)

    def _account(self) -> str:
        failures = [f"rank {e['rank']}: {e['kind']}: {e['text']}" for e in self.entries("failed")]
        return "\n".join(failures) or Path(f"{self._journal}.log").read_text()[-3000:]

    def release(self, moment: str, step: int) -> None:
        Path(f"{self._journal}-{moment}-{step}").touch()

    def finish(self) -> Job:
        self._wait(self._has_ended, "its end")
        is_clean = not any(agent.status() for agent in self._agents)
        require(is_clean and len(self.entries("finished")) == self.size, self._account())
        return self

    def kill(self) -> Job:
        for agent in self._agents:
            agent.signal(signal.SIGSTOP)  # Or the last would have time to react to the first.
        for node in self.nodes:
            node.kill()
        return self

    def resumed(self) -> int | None:
        """The step of the last resume, which all ranks must agree on."""
        steps = {entry["step"] for entry in self.wait_for("resumed", self.size)[-self.size :]}
        require(len(steps) == 1, f"the ranks resumed from the steps {steps}")
        return steps.pop()

    def said(self, *words: str) -> bool:
        """Whether one warning has all these words."""
        return any(all(w in entry["text"] for w in words) for entry in self.entries("warned"))
