"""Gives each sensor's readings and expected range at some of a machine's windows.

The readings come from the window store. Where that lacks a window, as for a source on an agent,
only the most deviant channels are known, from the result.
"""

import contextlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fognode import window_store
from fognode.serde import decode_deviations
from fognode.wire.tensors import from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.monitoring.expected_ranges import RangeModel
from orchestrator.monitoring.window_series import WindowSeries
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.guard.answer import Statistic

_MAX_READ_BYTES = 64 << 20
_MAX_MEASURED_VALUES = 1_000_000
"""Beyond either limit, the earlier windows are treated as not stored."""
_OSCILLATION_RATIO = 2
"""A channel whose SD is usually this many times the tolerance of its mean is charted by its SD."""


@dataclass(frozen=True)
class SensorSeries:
    """Each array has the shape (windows, channels), with NaN for what is unknown."""

    values: Floats
    low: Floats
    high: Floats
    is_deviant: Bools
    """Where the guard's score of the channel was above its threshold."""
    shows_sd: Bools
    """By channel: whether `values` is the window's standard deviation, and not its mean."""
    stored_count: int
    """The number of windows whose readings were in the window store."""


def build_sensor_series(
    state_directory: Path,
    model: RangeModel,
    series: WindowSeries,
    indices: Ints,
    disabled_channels: Collection[str],
) -> SensorSeries:
    """Return the sensors' values at the windows `indices` of `series`."""
    channels = model.manifest.channels
    means, sds, expected_means = np.full((3, len(indices), len(channels)), np.nan)
    is_deviant, is_sd = np.zeros((2, len(indices), len(channels)), bool)
    column_by_channel = {name: column for column, name in enumerate(channels)}
    for point, index in enumerate(indices.tolist()):
        prediction = series.rows[series.row_indices[index]].result.prediction
        if not (deviations := decode_deviations(prediction)):
            continue
        fields = (
            array[series.window_indices[index]].tolist() for array in vars(deviations).values()
        )
        for channel, score, statistic, observed, expected in zip(*fields, strict=True):
            name = prediction.deviation_channels[channel] if channel >= 0 else None
            if name not in column_by_channel:
                continue
            cell = point, column_by_channel[name]
            is_deviant[cell], is_sd[cell] = score > 1, statistic == Statistic.SD
            if is_sd[cell]:
                sds[cell] = observed
            else:
                means[cell], expected_means[cell] = observed, expected

    classes = model.select_reference_classes(series.classes[indices])
    stored_windows = _read_stored_windows(state_directory, model, series, indices)
    if points := list(stored_windows):
        is_masked = is_deviant[points] | np.isin(channels, list(disabled_channels))
        means[points], sds[points], expected_means[points] = model.measure_windows(
            np.stack(list(stored_windows.values())), classes[points], is_masked
        )
    tolerances, max_sds = model.compute_limits(classes)
    shows_sd = np.where(
        is_deviant.any(0),
        2 * (is_deviant & is_sd).sum(0) > is_deviant.sum(0),
        2 * (sds > _OSCILLATION_RATIO * tolerances).sum(0) > len(indices),
    )
    return SensorSeries(
        np.where(shows_sd, sds, means),
        np.where(shows_sd, 0, expected_means - tolerances),
        np.where(shows_sd, max_sds, expected_means + tolerances),
        is_deviant,
        shows_sd,
        len(points),
    )


def rank_channels(
    channels: Sequence[str], sensors: SensorSeries, first_channels: Sequence[str]
) -> list[int]:
    """Return the channel indices: `first_channels`, those that often deviate, then the rest."""
    ranks = {name: rank for rank, name in reversed(list(enumerate(first_channels)))}
    # Rounding keeps a live page from reordering its charts for one deviant window.
    deviant_tenths = (10 * sensors.is_deviant.mean(0)).round()
    return sorted(
        range(len(channels)),
        key=lambda index: (ranks.get(channels[index], len(first_channels)), -deviant_tenths[index]),
    )


def _read_stored_windows(
    state_directory: Path, model: RangeModel, series: WindowSeries, indices: Ints
) -> dict[int, Windows]:
    """Return the stored windows that fit `model`, by their position in `indices`."""
    if not (path := state_directory / window_store.FILE_NAME).exists():
        return {}
    channels, steps = list(model.manifest.channels), model.manifest.steps
    max_window_count = _MAX_MEASURED_VALUES // (len(channels) * steps) or 1
    row_indices, read_bytes = series.row_indices[indices], 0
    stored_windows: dict[int, Windows] = {}
    query = "SELECT channels, tensor FROM windows WHERE task_id = ?"
    with contextlib.closing(window_store.SCHEMA.open_database(path)) as database:
        for row_index in dict.fromkeys(row_indices[::-1].tolist()):
            row = series.rows[row_index]
            expected_shape = len(row.result.prediction.status), len(channels), steps
            for channels_json, tensor in database.execute(query, (row.task_id,)).fetchall():
                read_bytes += len(tensor)
                windows = from_tensor(pb.Tensor.FromString(tensor))
                if json.loads(channels_json) == channels and windows.shape == expected_shape:
                    for point in np.flatnonzero(row_indices == row_index)[::-1].tolist():
                        if len(stored_windows) < max_window_count:
                            window_index = series.window_indices[indices[point]]
                            stored_windows[point] = windows[window_index].copy()
            if read_bytes > _MAX_READ_BYTES or len(stored_windows) >= max_window_count:
                break
    return stored_windows
