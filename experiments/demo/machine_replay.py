"""Replays a machine's held-out windows without end, with something for an operator to do."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from experiments.testbed.task_generator import TaskGenerator
from pipelines.arrays import Windows

TASK_INTERVAL_S = 1.0
WINDOWS_PER_TASK = 2
_DRIFT_START_TASK, _DRIFT_TASK_COUNT, _MAX_DRIFT_SD = 35, 20, 8.0
_FAULT_PERIOD_TASKS, _FAULT_TASKS = 240, range(100, 130)


@dataclass
class MachineReplay:
    generator: TaskGenerator
    rng: np.random.Generator
    has_sensor_drift: bool = False
    """The channel that the bundle needs least drifts away, and stays there."""
    has_periodic_fault: bool = False
    task_count: int = 0

    def draw_windows(self) -> Windows:
        """Return the next task's windows, which are healthy except in a periodic fault."""
        bundle, holdout = self.generator.bundle, self.generator.holdout
        self.task_count += 1
        rows = np.arange(len(holdout))
        if holdout.y is not None:
            is_selected = np.array(holdout.classes)[holdout.y] == bundle.manifest.healthy_class
            if self.has_periodic_fault and self.task_count % _FAULT_PERIOD_TASKS in _FAULT_TASKS:
                is_selected = ~is_selected
            rows = rows[is_selected] if is_selected.any() else rows
        windows = holdout.x[self.rng.choice(rows, WINDOWS_PER_TASK)]
        if self.has_sensor_drift:
            importance = bundle.channel_cost + bundle.channel_reliance
            channel = np.where(self.generator.sd > 0, importance, np.inf).argmin()
            fraction = np.clip((self.task_count - _DRIFT_START_TASK) / _DRIFT_TASK_COUNT, 0, 1)
            windows[:, channel] += fraction * _MAX_DRIFT_SD * self.generator.sd[channel]
        return windows


def create_replays(
    task_generators: Mapping[str, TaskGenerator], rng: np.random.Generator
) -> dict[str, MachineReplay]:
    """The first machine has a drifting sensor, and the second a fault every four minutes."""
    return {
        name: MachineReplay(generator, rng, index == 0, index == 1)
        for index, (name, generator) in enumerate(task_generators.items())
    }
