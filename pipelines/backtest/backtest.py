"""Runs a backtest over every machine of a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Bools, Ints
from pipelines.backtest.events import Event
from pipelines.backtest.machine_replay import MachineReplay, ReplaySettings, replay_machine
from pipelines.backtest.sensitivity import Sensitivity, measure_sensitivity
from pipelines.backtest.training_overlap import find_training_windows
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError, Setting
from pipelines.guard.guard import Guard

_SENSITIVITY_BUDGET_VALUES = 24_000_000


@dataclass(frozen=True)
class Backtest:
    guard: Guard
    source: str
    notes: tuple[str, ...]
    settings: ReplaySettings
    has_events: bool
    """False if the data has neither labels nor an events file, and is assumed to be healthy."""
    machines: list[MachineReplay]
    training_masks: list[Bools]
    """For each of `machines`, marks the windows that are known to be training data."""
    sensitivity: Sensitivity

    @property
    def has_dates(self) -> bool:
        return self.machines[0].timeline.has_dates


def replay_dataset(
    guard: Guard,
    dataset: Dataset,
    events: Sequence[Event] | None,
    settings: ReplaySettings,
    report_progress: Callable[[str, float], None],
) -> Backtest:
    if settings.lead_time_s and dataset.time is None:
        raise InputError(
            t"{dataset.source} has no dates, and {Setting('lead_time')} requires them. "
            t"Name their column with {Setting('time')}."
        )
    machines, replayed_count = [], 0
    for indices in _split_by_machine(dataset):
        report_progress("Replaying", replayed_count / len(dataset) / 2)
        machines.append(replay_machine(guard, dataset.take(indices), events or (), settings))
        replayed_count += len(indices)
    report_progress("Adding offsets to each sensor", 0.5)
    sensitivity = measure_sensitivity(
        guard,
        [(each.x, ~each.is_in_event & ~each.is_flagged) for each in machines],
        _SENSITIVITY_BUDGET_VALUES,
        settings.disabled_channels,
    )
    training_masks = [find_training_windows(guard.bundle, each.x) for each in machines]
    return Backtest(
        guard,
        dataset.source,
        dataset.notes,
        settings,
        events is not None,
        machines,
        training_masks,
        sensitivity,
    )


def _split_by_machine(dataset: Dataset) -> list[Ints]:
    """Return each machine's window indices: in time order or, without dates, in file order."""
    order = np.arange(len(dataset))
    if dataset.time is not None:
        order = np.argsort(dataset.time, kind="stable")
    if dataset.machine is None:
        return [order]
    return [order[dataset.machine[order] == name] for name in np.unique(dataset.machine)]
