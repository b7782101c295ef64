"""Trains on the healthy, earlier part of each data set, and scores the rest in time order.

The ground truth is read with pandas, independently of the loader under test.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score

from experiments.evaluation.guard import baselines
from experiments.evaluation.guard.consistency import measure_batch_agreement, measure_repeat_delay
from experiments.evaluation.measurements import Measurement, attach_baselines
from experiments.evaluation.workspace import (
    Detector,
    Workspace,
    find_flagged_windows,
    load_rows,
    predict_windows,
)
from pipelines.alarms import AlarmRule, get_fault_names
from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints
from pipelines.backtest.alarm_replay import ReplayedAlarm, replay_alarms
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.splitting import assign_stratified_group_folds
from pipelines.data.windowing import find_value_changes
from pipelines.guard.answer import Answer
from pipelines.guard.guard import Guard

_HOURS_PER_MONTH = 730.5
_TURBINE_TIME_FORMAT = "%d/%m/%Y %H:%M:%S"
_TURBINE_HEALTHY_STATUSES = (0, 2, 240)
_TURBINE_BEARING = "CS101 : Rear bearing temp."
_TURBINE_DEAD_SENSOR_PATTERN = r"Sys 2 inverter [567]|: Blade [ABC] temp"
_ETT_MIN_STUCK_ROWS = 24
_SKAB_TRAINING_ROWS = 400


def evaluate_wind_turbine(workspace: Workspace) -> list[Measurement]:
    directory = workspace.data_directory / "wind-turbine"
    path = directory / "SCADA_data.csv.gz"
    frame = pd.read_csv(path)
    times = pd.to_datetime(frame["Time"], format=_TURBINE_TIME_FORMAT)
    is_earlier = (times < pd.Timestamp("2014-11-01")).to_numpy()
    training = load_rows(path, is_earlier, ReadOptions(window=6, ignore=("Error",)))
    guard = workspace.train_guard("wind-turbine", training)
    test = load_rows(path, ~is_earlier, ReadOptions(), guard.bundle)
    is_healthy = _find_healthy_turbine_windows(test, pd.read_csv(directory / "status_data_wec.csv"))
    temperatures = frame.columns[frame.columns.str.contains("temp")]
    working_sensors = temperatures[~temperatures.str.contains(_TURBINE_DEAD_SENSOR_PATTERN)]

    def measure(detect: Detector) -> list[Measurement]:
        answer = detect(test)
        false_alarm_count = sum(is_healthy[alarm.opened_index] for alarm in _replay_alarms(answer))
        hot_bearing = detect(_add_offset(test, _TURBINE_BEARING, 10))
        assert hot_bearing.deviations is not None
        is_first = hot_bearing.deviations.channels[:, 0] == test.channels.index(_TURBINE_BEARING)
        is_found = {
            name: detect(_add_offset(test, name, 40)).classes[is_healthy] == UNKNOWN_CLASS
            for name in working_sensors
        }
        worst_sensor = min(is_found, key=lambda name: is_found[name].mean())
        return [
            Measurement.from_mask(
                "Healthy windows flagged", find_flagged_windows(answer)[is_healthy], ("<=", 0.02)
            ),
            Measurement(
                "False alarms a month",
                float(false_alarm_count / is_healthy.sum() * _HOURS_PER_MONTH),  # Hourly windows.
                int(is_healthy.sum()),
                ("<=", 1),
                detail=f"{false_alarm_count} in all",
            ),
            Measurement.from_mask(
                "Rear bearing +10 °C: unknown",
                hot_bearing.classes[is_healthy] == UNKNOWN_CLASS,
                (">=", 0.95),
            ),
            Measurement.from_mask(
                "Rear bearing +10 °C: first top channel", is_first[is_healthy], (">=", 0.9)
            ),
            Measurement.from_mask(
                f"+40 °C: unknown, on the worst of {len(is_found)} sensors",
                is_found[worst_sensor],
                (">=", 0.95),
                worst_sensor,
            ),
        ]

    return _compare_detectors(
        measure, guard, baselines.fit_ridge_residuals(training), test, is_healthy
    )


def _find_healthy_turbine_windows(test: Dataset, status_log: pd.DataFrame) -> Bools:
    """Mark the windows with a healthy status from two hours before to one hour after them."""
    assert test.time is not None
    assert test.last_time is not None
    change_times = pd.to_datetime(status_log["Time"], format=_TURBINE_TIME_FORMAT).to_numpy()
    is_unhealthy = (
        ~status_log["Main Status"].isin(_TURBINE_HEALTHY_STATUSES) | status_log["Service"]
    )
    unhealthy_counts = np.append(0, is_unhealthy.cumsum())
    first_rows = np.searchsorted(change_times, test.time - np.timedelta64(2, "h"), "right") - 1
    end_rows = np.searchsorted(change_times, test.last_time + np.timedelta64(1, "h"), "right")
    return np.asarray(unhealthy_counts[end_rows] == unhealthy_counts[first_rows.clip(min=0)])


def evaluate_ett(workspace: Workspace) -> list[Measurement]:
    path = workspace.data_directory / "ett" / "ETTh1.csv"
    frame = pd.read_csv(path, index_col="date")
    is_earlier = np.asarray(frame.index < "2017-07-01")
    training = load_rows(path, is_earlier, ReadOptions(window=6))
    guard = workspace.train_guard("ett", training)
    test = load_rows(path, ~is_earlier, ReadOptions(), guard.bundle)
    values, rows = frame.to_numpy()[~is_earlier], _get_window_rows(test)
    is_constant = np.ptp(values[rows], axis=1) == 0
    run_ids = [find_value_changes(column).cumsum() for column in values.T]
    is_stuck_row = np.any([np.bincount(ids)[ids] >= _ETT_MIN_STUCK_ROWS for ids in run_ids], 0)
    is_healthy = ~is_constant.any(1) & ~is_stuck_row[rows].any(1)
    hot_test = _add_offset(test, "OT", 60)

    def measure(detect: Detector) -> list[Measurement]:
        is_flagged = find_flagged_windows(detect(test))
        return [
            Measurement.from_mask("Healthy windows flagged", is_flagged[is_healthy], ("<=", 0.02)),
            Measurement.from_mask(
                "Frozen windows trusted as healthy", ~is_flagged[is_constant.all(1)], ("<=", 0)
            ),
            Measurement.from_mask(
                "OT +60 °C: trusted as healthy", ~find_flagged_windows(detect(hot_test)), ("<=", 0)
            ),
        ]

    return [
        *_compare_detectors(
            measure, guard, baselines.fit_ridge_residuals(training), test, is_healthy
        ),
        measure_batch_agreement(guard, _add_offset(test, "OT", 30), "OT +30 °C"),
    ]


def evaluate_batadal(workspace: Workspace) -> list[Measurement]:
    directory = workspace.data_directory / "batadal"
    training = load_dataset(str(directory / "dataset03.csv"), ReadOptions(ignore=("ATT_FLAG",)))
    guard = workspace.train_guard("batadal", training)
    test_path = directory / "dataset04.csv"
    test = load_dataset(str(test_path), guard.bundle.read_options, guard.bundle.channels)
    is_attack = pd.read_csv(test_path)["ATT_FLAG"].to_numpy()[test.row] == 1
    attacks = np.flatnonzero(np.diff(is_attack, prepend=False, append=False)).reshape(-1, 2)

    def measure(detect: Detector) -> list[Measurement]:
        answer = detect(test)
        is_flagged = find_flagged_windows(answer)
        opened_indices = [alarm.opened_index for alarm in _replay_alarms(answer)]
        return [
            Measurement("F1", f1_score(is_attack, is_flagged), len(test), (">=", 0.75)),
            Measurement.from_mask("Healthy windows flagged", is_flagged[~is_attack], ("<=", 0.02)),
            Measurement(
                "Attacks during which a new alarm opens",
                sum(
                    any(start <= index < end for index in opened_indices) for start, end in attacks
                ),
                int(is_attack.sum()),
                (">=", len(attacks)),
            ),
            Measurement(
                "Alarms that open outside an attack",
                int((~is_attack[opened_indices]).sum()),
                int((~is_attack).sum()),
            ),
        ]

    return _compare_detectors(
        measure, guard, baselines.fit_ridge_residuals(training), test, ~is_attack
    )


def evaluate_tep(workspace: Workspace) -> list[Measurement]:
    """Train on the healthy training run. Each of the 22 test runs is a stream of its own."""
    data = load_dataset(f"tep:{workspace.data_directory}")
    assert data.held_out is not None
    assert data.group is not None
    training = _remove_labels(data.take((data.y == data.healthy) & ~data.held_out))
    test = replace(data, machine=data.group.astype(str)).take(data.held_out)
    is_healthy = np.asarray(test.y == test.healthy)

    def measure(detect: Detector) -> list[Measurement]:
        is_flagged = find_flagged_windows(detect(test))
        return [
            Measurement.from_mask("Fault windows flagged", is_flagged[~is_healthy], (">=", 0.83)),
            Measurement.from_mask("Healthy windows flagged", is_flagged[is_healthy], ("<=", 0.01)),
        ]

    guard = workspace.train_guard("tep", training)
    return _compare_detectors(
        measure, guard, baselines.fit_lagged_mahalanobis(training), test, is_healthy
    )


def evaluate_hydraulic(workspace: Workspace) -> list[Measurement]:
    """Train on the healthy cycles of one part, replay all cycles, and score those of the rest."""
    data = load_dataset(f"hydraulic:{workspace.data_directory}")
    is_healthy = np.asarray(data.y == data.healthy)
    percentiles = 100 * np.arange(len(data)) / len(data)
    folds = assign_stratified_group_folds(data, [0.75, 0.25], np.random.default_rng(0))
    test_masks = {f"first-{percent}": percentiles >= percent for percent in (75, 70, 80)}
    test_masks["blocks"] = ~is_healthy | (folds == 1)

    def measure(split: str, detect: Detector) -> list[Measurement]:
        answer, is_test = detect(data), test_masks[split]
        assert answer.anomaly_score is not None
        auc = roc_auc_score(~is_healthy[is_test], answer.anomaly_score[is_test])
        is_flagged = find_flagged_windows(answer)
        measurements = [
            Measurement("AUC of anomaly_score", auc, int(is_test.sum()), (">=", 0.95)),
            Measurement.from_mask("Leak windows flagged", is_flagged[~is_healthy & is_test]),
            Measurement.from_mask("Healthy windows flagged", is_flagged[is_healthy & is_test]),
        ]
        return [replace(each, detail=split) for each in measurements]

    measurements = []
    for split, is_test in test_masks.items():
        training = _remove_labels(data.take(is_healthy & ~is_test))
        guard = workspace.train_guard(f"hydraulic-{split}", training)
        measurements += attach_baselines(
            measure(split, partial(predict_windows, guard)),
            measure(split, baselines.fit_summary_mahalanobis(training)),
        )
    return [
        *measurements,
        measure_batch_agreement(guard, data, split),
        measure_repeat_delay(guard, data, is_healthy),
    ]


def evaluate_skab(workspace: Workspace) -> list[Measurement]:
    """Train on each file's first 400 rows, score its other rows singly, and pool the counts."""
    directory = workspace.data_directory / "skab"
    paths = sorted(path for path in directory.glob("*/*.csv") if path.stem != "anomaly-free")
    if not paths:
        raise FileNotFoundError(f"{directory} has no CSV files")
    labels = [pd.read_csv(path, sep=";")["anomaly"].to_numpy() > 0 for path in paths]
    training_masks = [np.arange(len(each)) < _SKAB_TRAINING_ROWS for each in labels]
    read_options = ReadOptions(ignore=("anomaly", "changepoint"))
    training_sets = {
        f"skab-{path.parent.name}-{path.stem}": load_rows(path, is_training, read_options)
        for path, is_training in zip(paths, training_masks, strict=True)
    }
    guards = workspace.train_guards(training_sets)
    tests = [
        load_rows(path, ~is_training, ReadOptions(), guard.bundle)
        for path, is_training, guard in zip(paths, training_masks, guards, strict=True)
    ]
    is_anomalous = np.concatenate(
        [each[_SKAB_TRAINING_ROWS:][test.row] for each, test in zip(labels, tests, strict=True)]
    )

    def measure(detectors: list[Detector]) -> list[Measurement]:
        is_flagged = np.concatenate(
            [
                find_flagged_windows(detect(test))
                for detect, test in zip(detectors, tests, strict=True)
            ]
        )
        return [
            Measurement("F1", f1_score(is_anomalous, is_flagged), len(is_flagged), (">", 0.78)),
            Measurement.from_mask("Healthy rows flagged", is_flagged[~is_anomalous], ("<", 0.136)),
            Measurement.from_mask("Anomalous rows missed", ~is_flagged[is_anomalous]),
        ]

    return attach_baselines(
        measure([partial(predict_windows, guard) for guard in guards]),
        measure([baselines.fit_ridge_residuals(each) for each in training_sets.values()]),
    )


def _compare_detectors(
    measure: Callable[[Detector], list[Measurement]],
    guard: Guard,
    baseline: Detector,
    test: Dataset,
    is_healthy: Bools,
) -> list[Measurement]:
    """Apply `measure` to `guard` and to `baseline`, and check the guard's consistency on `test`."""
    return [
        *attach_baselines(measure(partial(predict_windows, guard)), measure(baseline)),
        measure_batch_agreement(guard, test),
        measure_repeat_delay(guard, test, is_healthy),
    ]


def _replay_alarms(answer: Answer) -> list[ReplayedAlarm]:
    fault_names = get_fault_names(("healthy",), "healthy")
    return replay_alarms(replace(answer, deviations=None), fault_names, (), AlarmRule())


def _add_offset(dataset: Dataset, channel: str, offset: float) -> Dataset:
    x = dataset.x.copy()
    x[:, dataset.channels.index(channel)] += offset
    return replace(dataset, x=x)


def _remove_labels(dataset: Dataset) -> Dataset:
    return replace(dataset, y=None, classes=(), healthy=None, held_out=None)


def _get_window_rows(dataset: Dataset) -> Ints:
    """Return the table rows of each window, (windows, steps), for a table in time order."""
    assert dataset.row is not None
    return np.asarray(dataset.row[:, None] + np.arange(dataset.x.shape[2]))
