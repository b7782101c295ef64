"""Benchmark cases for each input format, and for the commands that need no running plant."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.bench.features import synthetic_data
from experiments.bench.features.case import BenchmarkCase, BenchmarkContext, InputSizes
from experiments.bench.resource_monitor import ResourceUsage

_ROW_COUNTS = InputSizes("rows", 600, 86_400, quick=14_400)
_WINDOW_COUNTS = InputSizes("windows", 10, 1_440, quick=240)
_VIBRATION_STEPS = 2_000


def _measure_data_show(
    context: BenchmarkContext, data_path: Path, window_count: int, *options: object
) -> ResourceUsage:
    return context.measure_cli(
        "data", "show", data_path, *options, "--json", expected_output=f'"windows": {window_count},'
    )


def _measure_table_read(
    write_table: Callable[[pd.DataFrame, Path], object],
    file_name: str,
    context: BenchmarkContext,
    row_count: int,
) -> ResourceUsage:
    write_table(synthetic_data.simulate_table(row_count), context.directory / file_name)
    return _measure_data_show(
        context,
        context.directory / file_name,
        row_count // synthetic_data.STEPS,
        *synthetic_data.READ_OPTIONS,
    )


def _measure_wide_table_read(context: BenchmarkContext, column_count: int) -> ResourceUsage:
    sensors = tuple(f"TAG-{number}.PV" for number in range(column_count))
    path = synthetic_data.write_csv(
        synthetic_data.simulate_table(3_600, sensors=sensors), context.directory / "wide.csv"
    )
    return _measure_data_show(
        context, path, 3_600 // synthetic_data.STEPS, *synthetic_data.READ_OPTIONS
    )


def _measure_historian_read(context: BenchmarkContext, reading_count: int) -> ResourceUsage:
    frame = synthetic_data.simulate_table(reading_count // len(synthetic_data.SENSORS))
    data = synthetic_data.write_csv(
        synthetic_data.to_long_format(frame), context.directory / "long.csv"
    )
    events = synthetic_data.write_csv(
        synthetic_data.build_event_table(frame), context.directory / "events.csv"
    )
    options = "--events", events, "--window", synthetic_data.STEPS
    return _measure_data_show(context, data, len(frame) // synthetic_data.STEPS, *options)


def _measure_array_read(suffix: str, context: BenchmarkContext, window_count: int) -> ResourceUsage:
    x, path = synthetic_data.simulate_windows(window_count), context.directory / f"windows{suffix}"
    if suffix == ".npz":
        np.savez(
            path,
            x=x,
            y=np.resize(synthetic_data.CLASSES, window_count),
            channels=synthetic_data.SENSORS,
        )
    else:
        np.save(path, x)
    return _measure_data_show(context, path, window_count)


def _measure_recordings_read(
    suffix: str, context: BenchmarkContext, file_count: int
) -> ResourceUsage:
    directory = synthetic_data.write_recordings(context.directory / suffix[1:], suffix, file_count)
    rows_per_file, steps = (
        (synthetic_data.ROWS_PER_SEGMENT, synthetic_data.STEPS)
        if suffix == ".csv"
        else (synthetic_data.RECORDING_STEPS, _VIBRATION_STEPS)
    )
    return _measure_data_show(
        context, directory, file_count * rows_per_file // steps, "--window", steps
    )


def _measure_predict(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    return context.measure_cli(
        "predict",
        context.trained_bundle,
        context.ensure_csv(window_count),
        expected_output=f"{window_count:,} windows",
    )


def _measure_check(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    """One sensor is stuck in the second half, so that `check` has a fault to find and repair."""
    frame = synthetic_data.simulate_table(window_count * synthetic_data.STEPS)
    frame.loc[len(frame) // 2 :, synthetic_data.SENSORS[0]] = frame[synthetic_data.SENSORS[0]][0]
    data = synthetic_data.write_csv(frame, context.directory / "stuck.csv")
    return context.measure_cli(
        "check", context.trained_bundle, data, "--json", expected_output='"batches"'
    )


def _measure_backtest(context: BenchmarkContext, window_count: int) -> ResourceUsage:
    data = context.ensure_csv(window_count)
    return context.measure_cli(
        "backtest", context.trained_bundle, data, "--json", expected_output="false_alarm"
    )


def _measure_metrics(context: BenchmarkContext, point_count: int) -> ResourceUsage:
    time = np.arange(point_count)
    level = np.where(time % 500 // 20 == 10, 0.4, 0.95)
    performance = (
        (level + np.random.default_rng(7).normal(0, 0.01, point_count)).clip(0, 1).round(4)
    )
    curve = pd.DataFrame({"time": time, "performance": performance})
    path = synthetic_data.write_csv(curve, context.directory / "curve.csv")
    return context.measure_cli("metrics", path, "--json", expected_output='"fd"')


CASES = (
    BenchmarkCase("--help", lambda context, _: context.measure_cli("--help")),
    BenchmarkCase("data list", lambda context, _: context.measure_cli("data", "list")),
    BenchmarkCase(
        "data show/csv",
        partial(_measure_table_read, synthetic_data.write_csv, "plain.csv"),
        _ROW_COUNTS,
    ),
    BenchmarkCase(
        "data show/tsv",
        partial(_measure_table_read, partial(synthetic_data.write_csv, separator="\t"), "a.tsv"),
        _ROW_COUNTS,
    ),
    BenchmarkCase(
        "data show/european csv",
        partial(_measure_table_read, synthetic_data.write_european_csv, "european.csv"),
        _ROW_COUNTS,
    ),
    BenchmarkCase(
        "data show/parquet",
        partial(_measure_table_read, pd.DataFrame.to_parquet, "press.parquet"),
        _ROW_COUNTS,
    ),
    BenchmarkCase(
        "data show/xlsx",
        partial(_measure_table_read, partial(pd.DataFrame.to_excel, index=False), "press.xlsx"),
        InputSizes("rows", 60, 7_200, quick=1_200),
    ),
    BenchmarkCase(
        "data show/wide csv", _measure_wide_table_read, InputSizes("columns", 2, 300, quick=100)
    ),
    BenchmarkCase(
        "data show/historian",
        _measure_historian_read,
        InputSizes("readings", 7_200, 360_000, quick=72_000),
    ),
    BenchmarkCase(
        "data show/npz",
        partial(_measure_array_read, ".npz"),
        InputSizes("windows", 10, 5_000, quick=1_000),
    ),
    BenchmarkCase(
        "data show/npy",
        partial(_measure_array_read, ".npy"),
        InputSizes("windows", 10, 5_000, quick=1_000),
    ),
    *(
        BenchmarkCase(
            f"data show/{kind} folder",
            partial(_measure_recordings_read, f".{kind}"),
            InputSizes("files", 1, 100, quick=20),
        )
        for kind in ("csv", "wav", "mat", "npy")
    ),
    BenchmarkCase("predict", _measure_predict, _WINDOW_COUNTS),
    BenchmarkCase("check", _measure_check, _WINDOW_COUNTS),
    BenchmarkCase("backtest", _measure_backtest, _WINDOW_COUNTS),
    BenchmarkCase("metrics", _measure_metrics, InputSizes("points", 500, 100_000, quick=20_000)),
)
