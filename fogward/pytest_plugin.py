"""The `fogward_plant` and `fogward_shared_plant` fixtures.

Each plant runs in a subprocess, because the test process may have its own `pipelines` package.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fognode.wire.errors import PlantError


@dataclass(frozen=True)
class IncidentMetrics:
    """A metric is None where it is undefined; an absorbed hazard has no FD, RE, PR or RR.

    An unrecovered hazard has no RE or RR, and its FD is a lower bound.
    """

    layer: str
    kinds: list[str]
    diagnosed_kinds: list[str]
    diagnosis: str
    mitigation: str
    outcome: str
    fd: float | None
    re: float | None
    pr: float | None
    rr: float | None
    time_to_detect_s: float | None
    time_to_repair_s: float | None
    modes: list[str]
    diagnosed_modes: list[str]


@dataclass(frozen=True)
class RunResult:
    tasks: int
    lost_tasks: int
    performance_lost: float
    silent_errors: float
    coverage: float
    marked: float
    unknown: float
    incidents: list[IncidentMetrics]
    """One entry per active hazard, with its metrics up to the end of this run."""

    def assert_resilient(
        self, *, max_fd: float = math.inf, min_re: float = 0, min_pr: float = 0, min_rr: float = 0
    ) -> None:
        """Fail the test unless every hazard was absorbed, or recovered within these limits."""
        __tracebackhide__ = True
        if not self.incidents:
            pytest.fail("no hazard was active during this run, so there is nothing to assert")
        limits = {"fd": (0, max_fd), "re": (min_re, 1), "pr": (min_pr, 1), "rr": (min_rr, math.inf)}
        for incident in self.incidents:
            description = f"{' + '.join(incident.kinds)} (mitigation: {incident.mitigation})"
            if incident.outcome == "unrecovered":
                pytest.fail(f"the plant did not recover from {description}")
            if incident.outcome != "recovered":
                continue
            for name, (low, high) in limits.items():
                if not low <= (value := getattr(incident, name) or 0) <= high:
                    pytest.fail(
                        f"{name.upper()} is {value:.3g}, not {low:g} to {high:g}, for {description}"
                    )


@dataclass(eq=False)
class PlantFixture:
    _process: subprocess.Popen[str]
    folder: Path
    """The run directory: it holds the logs, and the history that `fogward report` reads."""

    @contextlib.contextmanager
    def hazard(
        self,
        kind: str,
        level: int | None = None,
        *,
        channels: Sequence[str] = (),
        outright: bool = False,
        how: str | None = None,
        strength: float | None = None,
        duration_tasks: int | None = None,
    ) -> Generator[None]:
        """Inject a hazard inside the `with` block, then wait for the plant to reach steady state.

        `level` defaults to the lowest level of `kind`. `strength` overrides it, and `channels`
        confines a data hazard to those sensors. `outright` kills a node instead of freezing it, and
        cuts a link instead of congesting it. `how` selects any mode of a node, link or pipeline
        hazard. With `duration_tasks`, the hazard ends after that many tasks.
        """
        channel_names = [channels] if isinstance(channels, str) else list(channels)
        self._call_remote(
            "inject_hazard",
            kind=kind,
            level=level,
            channels=channel_names,
            outright=outright,
            how=how,
            strength=strength,
            duration_tasks=duration_tasks,
        )
        try:
            yield
        finally:
            self._call_remote("clear_hazard")

    def run(self, tasks: int = 20) -> RunResult:
        """Submit `tasks` tasks of 40 windows sequentially, and return their scores."""
        scores = self._call_remote("run_tasks", tasks=tasks)
        incidents = [
            IncidentMetrics(*(row[field.name] for field in fields(IncidentMetrics)))
            for row in scores.pop("incidents")
        ]
        return RunResult(**scores, incidents=incidents)

    def _call_remote(self, method: str, **arguments: object) -> Any:
        __tracebackhide__ = True
        assert self._process.stdin
        assert self._process.stdout
        print(
            json.dumps([method, arguments], default=os.fspath), file=self._process.stdin, flush=True
        )
        if not (line := self._process.stdout.readline()):
            log = (self.folder / "plant.log").read_text()
            raise PlantError(
                "stopped",
                f"the plant process exited. It requires Fogward's cloud extra. Log:\n{log}",
            )
        reply = json.loads(line)
        if "error" in reply:
            raise PlantError("inconclusive", reply["error"])
        return reply["value"]


def _start_plant(
    exit_stack: contextlib.ExitStack,
    tmp_path_factory: pytest.TempPathFactory,
    bundle: str | Path | None = None,
    data: str | Path = "ajp",
    **options: Any,
) -> PlantFixture:
    run_directory = tmp_path_factory.mktemp("fogward")
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "experiments.campaign.fixture_server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=exit_stack.enter_context((run_directory / "plant.log").open("w")),
        text=True,
    )
    # On exit, `Popen` closes stdin, and the plant clears its hazards and stops.
    plant = PlantFixture(exit_stack.enter_context(process), run_directory)
    plant._call_remote(
        "start_testbed", run_directory=run_directory, data=data, bundle=bundle, **options
    )
    return plant


@pytest.fixture
def fogward_plant(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Callable[..., PlantFixture]]:
    """Yield a function that starts a local plant. All plants stop when the test ends."""
    with contextlib.ExitStack() as exit_stack:
        yield partial(_start_plant, exit_stack, tmp_path_factory)


@pytest.fixture(scope="module")
def fogward_shared_plant(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Callable[..., PlantFixture]]:
    """Like `fogward_plant`, but a test module's calls with equal arguments get the same plant."""
    plants: dict[str, PlantFixture] = {}
    with contextlib.ExitStack() as exit_stack:

        def get_plant(
            bundle: str | Path | None = None, data: str | Path = "ajp", **options: Any
        ) -> PlantFixture:
            key = json.dumps([bundle, data, options], default=os.fspath, sort_keys=True)
            if key not in plants:
                plants[key] = _start_plant(exit_stack, tmp_path_factory, bundle, data, **options)
            return plants[key]

        yield get_plant
