"""Readers for the public data sets, in their publishers' file formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Floats, Ints
from pipelines.data import name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords
from pipelines.data.labels import Categorical
from pipelines.data.windowing import find_value_changes

HYDRAULIC_SENSORS = ("TS1", "TS2", "TS3", "TS4", "VS1", "CE", "CP", "SE")
HYDRAULIC_BLOCK_CYCLES = 20
HYDRAULIC_TASKS = {"cooler": "100", "valve": "100", "pump": "0", "accumulator": "130"}
"""The first columns of `profile.txt`, each with its healthy value."""

CWRU_CLASSES = ("healthy", "ball", "inner race", "outer race")
CWRU_SERIES = {
    97: ("healthy", "no fault"),
    118: ("ball", "0.007 in"),
    105: ("inner race", "0.007 in"),
    130: ("outer race", "0.007 in"),
    222: ("ball", "0.021 in"),
    209: ("inner race", "0.021 in"),
    234: ("outer race", "0.021 in"),
}
"""(class, fault size) by the first of four consecutive file numbers, one per motor load."""

TEP_CHANNELS = (*(f"XMEAS_{n}" for n in range(1, 42)), *(f"XMV_{n}" for n in range(1, 12)))
TEP_CLASSES = ("healthy", *(f"fault {n}" for n in range(1, 22)))
TEP_HEALTHY_TEST_ROWS = 160

SKAB_RUNS = {
    "healthy": ["anomaly-free/anomaly-free.csv"],
    "inlet valve": [f"valve1/{n}.csv" for n in range(16)],
    "outlet valve": [f"valve2/{n}.csv" for n in range(4)],
    "leak or addition": [f"other/{n}.csv" for n in range(1, 5)],
    "rotor imbalance": [f"other/{n}.csv" for n in range(5, 10)],
    "more water": ["other/10.csv", "other/11.csv"],
    "cavitation": ["other/12.csv", "other/13.csv"],
    "hot water": ["other/14.csv"],
}


def read_hydraulic(directory: Path, read_options: ReadOptions) -> RawRecords:
    """Label by pump leakage, unless `read_options.label` names one of `HYDRAULIC_TASKS`."""
    cycles = np.stack([np.loadtxt(directory / f"{name}.txt") for name in HYDRAULIC_SENSORS], axis=2)
    profile = np.loadtxt(directory / "profile.txt", dtype=int).repeat(cycles.shape[1], axis=0)
    label = Categorical((profile[:, 2] > 0).astype(int), ("healthy", "leakage"))
    if read_options.label in HYDRAULIC_TASKS:
        label = Categorical.from_values(profile[:, list(HYDRAULIC_TASKS).index(read_options.label)])
        healthy = read_options.healthy or HYDRAULIC_TASKS[read_options.label]
        read_options = read_options.model_copy(update={"healthy": healthy})
    cooler = Categorical.from_values(profile[:, 0])
    block = np.arange(len(profile)) // (HYDRAULIC_BLOCK_CYCLES * cycles.shape[1])
    return RawRecords(
        cycles.reshape(len(profile), -1),
        HYDRAULIC_SENSORS,
        read_options,
        label,
        group=(find_value_changes(block) | find_value_changes(cooler.codes)).cumsum() - 1,
        regime=Categorical(cooler.codes, tuple(f"cooler {percent}%" for percent in cooler.names)),
    )


def read_cwru(directory: Path, read_options: ReadOptions) -> RawRecords:
    """Read the drive-end signals, with file numbers as groups and fault sizes as regimes."""
    file_numbers = [first_number + load for first_number in CWRU_SERIES for load in range(4)]
    labels, sizes = zip(*(kind for kind in CWRU_SERIES.values() for _ in range(4)), strict=True)
    signals = [_read_drive_end_signal(directory, file_number) for file_number in file_numbers]
    run = _build_run_indices(signals)
    size = Categorical.from_values(np.array(sizes))
    return RawRecords(
        np.concatenate(signals),
        ("drive_end",),
        read_options,
        Categorical(np.array([CWRU_CLASSES.index(label) for label in labels])[run], CWRU_CLASSES),
        group=np.array(file_numbers)[run],
        regime=Categorical(size.codes[run], size.names),
    )


def _read_drive_end_signal(directory: Path, file_number: int) -> Floats:
    """Return the signal at 12 kHz. The publisher's healthy files are at 48 kHz and are resampled.

    The variable is selected by name, because one file also contains another file's signal.
    """
    from scipy.io import loadmat

    path, variable = directory / f"{file_number}.mat", f"X{file_number:03}_DE_time"
    at_48_khz = file_number <= 100
    if at_48_khz and not path.exists():
        path, at_48_khz = directory / "normal-12k" / path.name, False
    with path.open("rb") as file:
        signal: Floats = loadmat(file, variable_names=[variable])[variable]
    if at_48_khz:
        from scipy.signal import resample_poly

        signal = resample_poly(signal, 1, 4)
    return signal


def read_tep(directory: Path, read_options: ReadOptions) -> RawRecords:
    runs = [np.loadtxt(directory / f"d{n:02}{part}.dat") for part in ("", "_te") for n in range(22)]
    runs[0] = runs[0].T
    run = _build_run_indices(runs)
    held_out = run >= len(TEP_CLASSES)
    row = np.concatenate([np.arange(len(rows)) for rows in runs])
    fault = np.where(held_out & (row < TEP_HEALTHY_TEST_ROWS), 0, run % len(TEP_CLASSES))
    label = Categorical(fault, TEP_CLASSES)
    return RawRecords(
        np.concatenate(runs), TEP_CHANNELS, read_options, label, run, held_out=held_out
    )


def read_steel_plates(directory: Path, read_options: ReadOptions) -> RawRecords:
    if (directory / "faults.csv").exists():
        cells = np.loadtxt(directory / "faults.csv", dtype=str, delimiter=",")
        header, table = cells[0].tolist(), cells[1:].astype(float)
    else:
        header = (directory / "Faults27x7_var").read_text().split()
        table = np.loadtxt(directory / "Faults.NNA")
    label = Categorical(table[:, -7:].argmax(axis=1), tuple(header[-7:]))
    return RawRecords(table[:, :-7], tuple(header[:-7]), read_options, label)


def read_skab(directory: Path, read_options: ReadOptions) -> RawRecords:
    """Label the anomalous rows with the class of their run, and all other rows as healthy."""
    runs, labels = [], []
    for code, files in enumerate(SKAB_RUNS.values()):
        for file in files:
            cells = np.loadtxt(directory / file, dtype=object, delimiter=";")
            header, rows = cells[0].tolist(), cells[1:]
            is_anomalous = np.zeros(len(rows), bool)
            if code:
                is_anomalous = (
                    rows[:, name_matching.match_channels(["anomaly"], header)[0]].astype(float) > 0
                )
            runs.append(rows[:, :9])
            labels.append(code * is_anomalous)
    table = np.concatenate(runs)
    return RawRecords(
        table[:, 1:].astype(float),
        tuple(header[1:9]),
        read_options,
        Categorical(np.concatenate(labels), tuple(SKAB_RUNS)),
        group=_build_run_indices(runs),
        time=table[:, 0].astype("datetime64[s]"),
    )


def read_fan_unbalance(directory: Path, read_options: ReadOptions) -> RawRecords:
    """Label by weight configuration, with one group per configuration and speed."""
    table = np.loadtxt(directory / "accelerometer.csv", delimiter=",", skiprows=1)
    weights, speed = table[:, :2].astype(int).T
    group = (find_value_changes(weights) | find_value_changes(speed)).cumsum() - 1
    return RawRecords(
        table[:, 2:], ("x", "y", "z"), read_options, Categorical.from_values(weights), group
    )


def _build_run_indices(runs: Sequence[NDArray[Any]]) -> Ints:
    return np.repeat(np.arange(len(runs)), [len(run) for run in runs])
