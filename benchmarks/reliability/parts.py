"""The parts of the long run. Each gives the rows of one table, and notes its violations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.reliability import rivals, scale
from tests.reliability.harness import (
    corruption,
    disks,
    faults,
    fuzzing,
    kills,
    limits,
    nodes,
    portability,
    power,
    soak,
    tiers,
)
from tests.reliability.harness.interposer import Action
from tests.reliability.harness.processes import Server
from tests.reliability.harness.scenarios import Scenario, scratch
from tests.reliability.harness.tally import Tally
from tests.reliability.simulation import restarts, schedules

Rows = Iterator[Sequence[str]]

SAMPLE = "a seeded sample"

_SERIES = ("Series", "Cases", "Outcomes", "Violations")
_WAYS = (
    Scenario(),
    Scenario(ranks=2),
    Scenario("Checkpointer"),
    Scenario("Checkpointer", ranks=2),
)
_INCREMENTAL = (
    Scenario("Checkpointer", bases="linked"),
    Scenario("Checkpointer", bases="referenced"),
)
_FIRST = (Scenario("save_async", first=True), Scenario(ranks=2, first=True))


@dataclass
class Session:
    server: Server
    folder: Path
    seed: int
    share: float
    pythons: Sequence[Path]
    violations: list[str] = field(default_factory=list)
    total: Tally = field(default_factory=Tally)

    def count(self, full: int) -> int:
        return max(2, round(full * self.share))

    def row(self, name: object, *tallies: Tally, sample: int | None = None) -> Sequence[str]:
        """`sample` is the most cases that each tally was allowed."""
        total = Tally()
        for tally in tallies:
            total.merge(tally)
        self.total.merge(total)
        self.violations += [f"{name}: {violation}" for violation in total.violations]
        if sample is not None and any(tally.cases >= sample for tally in tallies):
            name = f"{name} ({SAMPLE})"
        return str(name), f"{total.cases:,}", outcomes(total), str(len(total.violations))

    def inject(
        self,
        scenario: Scenario,
        actions: Sequence[Action],
        reading: bool = False,
        most: int = 500,
    ) -> Sequence[str]:
        sample = self.count(most)
        options = {"reading": reading, "seed": self.seed, "sample": sample}
        tally = self.server.run(faults.run, scenario, self.folder, actions, **options)
        name = f"{f'load after {scenario}' if reading else scenario}, {scenario.io}"
        return self.row(name, tally, sample=sample)


def outcomes(tally: Tally) -> str:
    return ", ".join(f"{n:,} {outcome}" for outcome, n in tally.outcomes.most_common())


def _both_modes(*scenarios: Scenario) -> list[Scenario]:
    return [replace(s, io=mode) for s in scenarios for mode in ("buffered", "direct")]


def _injected(*scenarios: Scenario, most: int = 500) -> Callable[[Session], Rows]:
    def part(session: Session) -> Rows:
        for scenario in _both_modes(*scenarios):
            yield session.inject(scenario, (*faults.ERRORS, "crash"), most=most)

    return part


def _reads(session: Session) -> Rows:
    for scenario in _both_modes(*_WAYS[:3]):
        yield session.inject(scenario, faults.ERRORS, reading=True)


def _hangs(session: Session) -> Rows:
    for reading in False, True:
        for scenario in Scenario(io="direct"), Scenario(ranks=2):
            yield session.inject(scenario, ["hang"], reading)


def _power(session: Session) -> Rows:
    run, folder = session.server.run, session.folder
    scenarios = (*_WAYS, *_FIRST, *_INCREMENTAL)
    yield session.row(
        "modelled cuts", *(run(power.run, s, folder) for s in _both_modes(*scenarios))
    )
    alone = [replace(scenario, ranks=min(scenario.ranks, 1)) for scenario in scenarios]
    crashes = {scenario: run(power.crash_at_commit, scenario, folder) for scenario in alone}
    yield session.row(
        "modelled cuts after a crash at the commit",
        *(run(power.run, scenario, folder, before=crash) for scenario, crash in crashes.items()),
    )
    yield session.row(
        "one fsync left out",
        *(run(power.skip_each_sync, scenario, folder) for scenario in alone),
        run(power.skip_each_sync, alone[1], folder, crashes[alone[1]]),
    )


def _tiers(session: Session) -> Rows:
    run, actions = session.server.run, (*faults.ERRORS, "crash")
    sample = session.count(150)
    options = {"sample": sample, "seed": session.seed}
    plain, first = _WAYS[2], replace(_WAYS[2], first=True)
    for scenario in plain, first, _WAYS[3], *_INCREMENTAL:
        tally = run(tiers.run, scenario, session.folder, actions, **options)
        yield session.row(f"{scenario}, on a disk", tally, sample=sample)
    for scenario in plain, _INCREMENTAL[0]:
        large = replace(scenario, size=1 << 20)  # Enough for its pages to be reused.
        tally = run(tiers.run, large, Path("/dev/shm"), actions, **options)
        yield session.row(f"{scenario}, on tmpfs", tally, sample=sample)
    cuts = (
        run(tiers.cut_power, s, session.folder, **options) for s in (plain, first, *_INCREMENTAL)
    )
    yield session.row("modelled cuts", *cuts, sample=sample)


def _disks(session: Session) -> Rows:
    run, folder, scenarios = session.server.run, session.folder, _both_modes(*_WAYS)
    for kind in "tmpfs", "ext4":
        if not disks.can_mount(folder, kind):
            yield kind, "0", "skipped: it needs the right to mount", ""
            continue
        steps = session.count(12)
        yield session.row(
            f"full {kind}", *(run(disks.fill, s, folder, kind, steps) for s in scenarios)
        )
        if kind == "ext4":
            yield session.row(
                "ext4 stopped dead", *(run(disks.cut, s, folder, 3) for s in scenarios)
            )


def _kills(session: Session) -> Rows:
    for scenario in Scenario("save_async"), *_WAYS:
        modes = _both_modes(replace(scenario, size=1 << 20))
        arguments = session.folder, session.count(100), session.seed
        yield session.row(scenario, *(session.server.run(kills.run, s, *arguments) for s in modes))


def _races(session: Session) -> Rows:
    for scenario in _WAYS:
        writers = 1 if scenario.call == "Checkpointer" else 2
        saves = session.count(200) // writers
        yield session.row(
            scenario, session.server.run(kills.race, scenario, session.folder, saves, writers)
        )


def _corruption(session: Session) -> Rows:
    settings = max(1, round(1 / session.share)), session.seed
    for name in corruption.SAMPLES:
        for damage in "flip", "cut":
            tally = session.server.run(corruption.run, name, session.folder, damage, *settings)
            yield session.row(f"{name}: {damage}", tally)


def _fuzzing(session: Session) -> Rows:
    for role in fuzzing.ROLES:
        cases = session.count(1000)
        yield session.row(
            role, session.server.run(fuzzing.run, role, session.folder, cases, session.seed)
        )


def _limits(session: Session) -> Rows:
    for name in limits.CASES:
        size, _, seconds, memory = session.server.run(limits.refuse, name, session.folder)
        yield name, f"{size:,}", f"{seconds * 1000:,.0f}", f"{memory / 1e6:,.0f}"


def _scale(session: Session) -> Rows:
    for measure, full, unit in (
        (scale.by_bytes, 16 * 10**9, "bytes"),
        (scale.by_count, 10**5, "tensors"),
    ):
        sizes = session.count(full // 10), session.count(full)
        small, large = (session.server.run(measure, size, session.folder) for size in sizes)
        for call in small:
            times = f"{small[call]:.3g}", f"{large[call]:.3g}", f"{large[call] / small[call]:.1f}"
            yield f"{call}, {sizes[0]:,} {unit}", *times


def _soak(session: Session) -> Rows:
    for ranks, saves in (0, 10_000), (2, 2000):
        name = f"{ranks} ranks" if ranks else "one process"
        before, after = session.server.run(soak.run, session.folder, session.count(saves), ranks)
        session.violations += [f"{name}: {what} grew" for what in soak.growth(before, after)]
        yield from ((f"{name}: {what}", f"{before[what]:,}", f"{after[what]:,}") for what in before)


def _peers(session: Session) -> Rows:
    flips, count = session.count(200), session.count(20)
    for name in rivals.MODULES:
        try:
            wrong, lost, survived = session.server.run(
                rivals.run, name, session.folder, flips, count, session.seed
            )
        except RuntimeError as error:
            if name == "ckptfast":
                raise
            yield name, str(error).strip().splitlines()[-1], "", ""
            continue
        yield name, f"{wrong} of {flips}", f"{lost} of {count}", "yes" if survived else "no"
        if name == "ckptfast" and (wrong or lost or not survived):
            session.violations.append("ckptfast failed a test that it shares with its peers")


def _simulation(session: Session) -> Rows:
    count = session.count(10_000)
    first = session.seed * count
    yield session.row("schedules", schedules.run(range(first, first + count)))
    seeds = range(first, first + session.count(300))
    yield session.row("runs on real ranks", session.server.run(restarts.run, seeds, session.folder))


def _nodes(session: Session) -> Rows:
    isolation = nodes.best_isolation()
    yield "The nodes were kept apart by", "", isolation, ""
    tallies = nodes.run([], session.folder, isolation, session.seed, session.count(20))
    for name, tally in tallies.items():
        yield session.row(name, tally)


def _portability(session: Session) -> Rows:
    with scratch(session.folder) as folder, ThreadPoolExecutor(2) as pool:
        wheel = pool.submit(portability.build_wheel, folder)
        pythons = session.pythons or portability.make_environments(folder)
        versions = []
        for number, python in enumerate(pythons):
            portability.install(python, wheel.result())
            versions.append(portability.write(python, folder / str(number)))
            yield versions[-1], "README's example", portability.run_readme(python)
        for python, version in zip(pythons, versions, strict=True):
            for number, writer in enumerate(versions):
                yield version, f"reads {writer}", portability.read(python, folder / str(number))
        tests = [pool.submit(portability.test, python, portability.SUITES) for python in pythons]
        for version, test in zip(versions, tests, strict=True):
            if error := test.exception():
                session.violations.append(f"torch {version}: {error}")
            yield version, "tests", "failed" if error else test.result()


PARTS: dict[str, tuple[Sequence[str], Callable[[Session], Rows]]] = {
    "faults": (_SERIES, _injected(Scenario(size=5 << 20), _FIRST[0])),
    "collective-faults": (_SERIES, _injected(_WAYS[1])),
    "pruning-faults": (_SERIES, _injected(_WAYS[2], replace(_WAYS[3], ranks=1))),
    "incremental-faults": (_SERIES, _injected(*_INCREMENTAL, most=400)),
    "tier-faults": (_SERIES, _tiers),
    "read-faults": (_SERIES, _reads),
    "hangs": (_SERIES, _hangs),
    "power": (_SERIES, _power),
    "disks": (_SERIES, _disks),
    "kills": (_SERIES, _kills),
    "races": (_SERIES, _races),
    "simulation": (_SERIES, _simulation),
    "nodes": (_SERIES, _nodes),
    "corruption": (_SERIES, _corruption),
    "fuzzing": (_SERIES, _fuzzing),
    "limits": (("File", "Its bytes", "CPU ms", "Peak extra MB"), _limits),
    "scale": (("Call", "CPU seconds", "At ten times that", "Ratio"), _scale),
    "soak": (("Held", "After a fifth", "At the end"), _soak),
    "peers": (
        ("Library", "Flips that load wrongly", "Kills that lose it", "Survives a failed write"),
        _peers,
    ),
    "portability": (("torch", "Check", "Result"), _portability),
}
