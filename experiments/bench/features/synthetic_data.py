"""Simulates a press at one row per second, and writes its data in each input format.

Nothing else uses this simulator, so none of Fogward's settings was tuned on it.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from scipy.io import savemat, wavfile
from scipy.signal import lfilter

from pipelines.arrays import Windows

SENSORS = tuple(
    f"{part}_{kind}"
    for part in ("motor", "pump", "ram")
    for kind in ("temp", "load", "vib", "flow")
)
CLASSES = ("healthy", "wear", "leak")
STEPS = 60
READ_OPTIONS = ("--label", "fault", "--window", STEPS)
ROWS_PER_SEGMENT = 5 * STEPS
"""The number of consecutive rows that have the same class."""
RECORDING_STEPS = 48_000
_START_TIME = np.datetime64("2024-05-20T00:00:00")


def simulate_table(
    row_count: int, seed: int = 1, sensors: tuple[str, ...] = SENSORS
) -> pd.DataFrame:
    """Return rows of correlated, autoregressive sensors whose means depend on the class."""
    design_rng, rng, sensor_count = (
        np.random.default_rng(7),
        np.random.default_rng([7, seed]),
        len(sensors),
    )
    classes = np.array([0, 1, 0, 2, 0])[np.arange(row_count) // ROWS_PER_SEGMENT % 5]
    latent_factors = lfilter([0.6], [1, -0.8], rng.standard_normal((row_count, 4)), axis=0)
    x = latent_factors @ design_rng.normal(0, 0.5, (4, sensor_count)) + rng.normal(
        0, 0.5, (row_count, sensor_count)
    )
    x += design_rng.normal(0, 0.8, (len(CLASSES), sensor_count))[classes]
    x = x * design_rng.uniform(0.5, 5, sensor_count) + design_rng.uniform(20, 300, sensor_count)
    frame = pd.DataFrame(x.round(3), columns=list(sensors))
    frame.insert(0, "timestamp", _START_TIME + np.arange(row_count))
    frame["fault"] = pd.Categorical.from_codes(classes, pd.Index(CLASSES))
    return frame


def simulate_windows(window_count: int, seed: int = 1) -> Windows:
    rows = simulate_table(window_count * STEPS, seed)[list(SENSORS)].to_numpy(np.float32)
    return np.ascontiguousarray(rows.reshape(window_count, STEPS, -1).transpose(0, 2, 1))


def write_csv(frame: pd.DataFrame, path: Path, separator: str = ",") -> Path:
    options = pa.csv.WriteOptions(delimiter=separator, quoting_style="none")
    pa.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), path, options)
    return path


def write_european_csv(frame: pd.DataFrame, path: Path) -> Path:
    """Write semicolons, decimal commas and day-first dates, and "Bad" in one cell per thousand."""
    write_csv(frame.drop(columns="timestamp"), path, ";")
    text = pd.read_csv(path, sep=";", dtype="str", engine="pyarrow")
    for name in SENSORS:
        text[name] = text[name].str.replace(".", ",").mask(text.index % 1000 == len(name), "Bad")
    iso = frame["timestamp"].astype("str").str
    text.insert(0, "timestamp", iso[8:10] + "." + iso[5:7] + "." + iso[:4] + iso[10:])
    return write_csv(text, path, ";")


def to_long_format(frame: pd.DataFrame) -> pd.DataFrame:
    """Return one row per reading, as in a historian's export."""
    long = frame.melt("timestamp", list(SENSORS), "tag").sort_values("timestamp", kind="stable")
    return long.assign(quality="Good")


def build_event_table(frame: pd.DataFrame) -> pd.DataFrame:
    first_rows = frame.iloc[::ROWS_PER_SEGMENT].query("fault != 'healthy'")
    ends = first_rows["timestamp"] + np.timedelta64(ROWS_PER_SEGMENT, "s")
    return pd.DataFrame(
        {"start": first_rows["timestamp"], "end": ends, "class": first_rows["fault"]}
    )


def write_recordings(output_directory: Path, suffix: str, file_count: int) -> Path:
    """Write one subdirectory per class. A CSV file has 5 min of rows, any other 1 s of
    vibration.
    """
    rng = np.random.default_rng(7)
    rows = simulate_table(file_count * ROWS_PER_SEGMENT).drop(columns="fault")
    for index in range(file_count):
        path = output_directory / CLASSES[index % len(CLASSES)] / f"{index}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        signal = rng.integers(-5000, 5000, RECORDING_STEPS, np.int16)
        if suffix == ".csv":
            write_csv(rows.iloc[index * ROWS_PER_SEGMENT : (index + 1) * ROWS_PER_SEGMENT], path)
        elif suffix == ".wav":
            wavfile.write(path, RECORDING_STEPS, signal)
        elif suffix == ".mat":
            savemat(path, {"vibration": signal / 5000, "fs": RECORDING_STEPS})
        else:
            np.save(path, signal / 5000)
    return output_directory
