"""Defines a benchmark case, and the context that it runs in."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.bench.features import synthetic_data
from experiments.bench.resource_monitor import ResourceUsage, measure_command
from experiments.testbed.launcher import FOGWARD_COMMAND

TRAINING_WINDOW_COUNT = 300


@dataclass(frozen=True)
class InputSizes:
    """A case's input sizes, in `unit`. The largest size is ten times `typical`."""

    unit: str
    minimal: int | None
    """A size at which only the start-up cost counts. None if the command rejects such a small
    input.
    """
    typical: int
    quick: int | None = None
    """Replaces `typical` in a quick run."""


class BenchmarkContext:
    """State shared by a group's cases at one `scale_factor`: 0 (the minimal size), 1 or 10."""

    def __init__(
        self, directory: Path, bundle_directory: Path, scale_factor: int, quick: bool
    ) -> None:
        self.directory, self.scale_factor, self._quick = directory, scale_factor, quick
        self.exit_stack = contextlib.ExitStack()
        """Closed after the group's last case at this size."""
        self.bundle_directory = bundle_directory
        self._shared_resources: dict[Callable[[BenchmarkContext], Any], Any] = {}

    def get_input_size(self, sizes: InputSizes) -> int | None:
        typical_size = (self._quick and sizes.quick) or sizes.typical
        return typical_size * self.scale_factor or sizes.minimal

    def get_or_create[T](self, factory: Callable[[BenchmarkContext], T]) -> T:
        """Return `factory(self)`, which is called once per context and then cached."""
        if factory not in self._shared_resources:
            self._shared_resources[factory] = factory(self)
        resource: T = self._shared_resources[factory]
        return resource

    def measure_cli(
        self,
        *arguments: object,
        expected_output: str = "",
        expected_statuses: Collection[int] = (0,),
        included_pids: Collection[int] = (),
    ) -> ResourceUsage:
        return measure_command(
            [*FOGWARD_COMMAND, *arguments],
            expected_output=expected_output,
            expected_statuses=expected_statuses,
            included_pids=included_pids,
            cwd=self.directory,
        )

    def ensure_csv(self, window_count: int, seed: int = 1) -> Path:
        path = self.directory / f"press-{window_count}-{seed}.csv"
        if path.exists():
            return path
        return synthetic_data.write_csv(
            synthetic_data.simulate_table(window_count * synthetic_data.STEPS, seed), path
        )

    def measure_training(self, window_count: int, output_directory: Path) -> ResourceUsage:
        """Train with the minimum budget, which fits the default candidates: the same work on
        any host.
        """
        data = self.ensure_csv(window_count, seed=0)
        return self.measure_cli(
            "train", data, *synthetic_data.READ_OPTIONS, "--budget", 1, "--out", output_directory
        )

    @property
    def trained_bundle(self) -> Path:
        """The bundle that all contexts share. It is trained on first use, on separate data."""
        if not self.bundle_directory.exists():
            self.measure_training(TRAINING_WINDOW_COUNT, self.bundle_directory)
        return self.bundle_directory


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    """The command or the interface, optionally followed by a slash and a variant."""
    measure: Callable[[BenchmarkContext, int], ResourceUsage]
    sizes: InputSizes | None = None
    """None if the case has no input. It then runs once."""
    is_slow: bool = False
    """If true, a quick run skips the case."""
