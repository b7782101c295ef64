"""Simulated plant histories for the audit's tests, as columns that a test may then corrupt."""

import numpy as np

from pipelines.data.audit.auditor import audit_dataset
from pipelines.data.dataset import Dataset, ReadOptions

ROW_COUNT = 3000
STEPS = 6
START = np.datetime64("2031-05-01T00:00", "us")
INTERVAL = np.timedelta64(10, "m")


def simulate_drift(rng, row_count=ROW_COUNT, time_constant=60):
    """Return a smooth random signal with a mean of 0 and an SD of 1."""
    kernel = np.exp(-np.arange(5 * time_constant) / time_constant)
    drift = np.convolve(rng.normal(size=row_count + len(kernel) - 1), kernel, "valid")
    return (drift - drift.mean()) / drift.std()


def simulate_pump(seed=0, stops=()):
    """Return the columns of a pump, which is off in each (first row, row count) of `stops`."""
    rng = np.random.default_rng(seed)
    is_running = np.ones(ROW_COUNT, bool)
    for start, length in stops:
        is_running[start : start + length] = False
    load, noise = simulate_drift(rng), rng.normal(size=(4, ROW_COUNT))
    warmth = np.convolve(np.r_[np.ones(19), is_running], np.full(20, 0.05), "valid")
    return {
        "flow": ((80 + 8 * load + noise[0]) * is_running).round(1),
        "current": ((31 + 2 * load + 0.3 * noise[1]) * is_running).round(2),
        "pressure": np.where(is_running, 6 - 0.3 * load + 0.05 * noise[2], 1.01).round(2),
        "bearing_temp": (21 + warmth * (35 + 3 * load + 0.3 * noise[3])).round(1),
    }


def remove_names(columns):
    return {f"x{index}": values for index, values in enumerate(columns.values())}


def build_history(columns, is_fault=None, steps=STEPS, **options):
    """Return `columns` as a dated data set. `is_fault` labels rows."""
    rows = np.array([*columns.values()], np.float32)
    x = np.ascontiguousarray(rows.reshape(len(rows), -1, steps).swapaxes(0, 1))
    time = START + np.arange(len(x)) * steps * INTERVAL
    return Dataset(
        x,
        tuple(columns),
        ReadOptions(**options),
        "simulated",
        y=np.zeros(len(x), int) if is_fault is None else is_fault[::steps].astype(int),
        classes=("healthy",) if is_fault is None else ("healthy", "fault"),
        healthy=0,
        is_contiguous=np.arange(len(x)) > 0,
        time=time,
        last_time=time + (steps - 1) * INTERVAL,
        row=np.arange(len(x)) * steps,
    )


def audit_columns(columns, is_fault=None, **options):
    return audit_dataset(build_history(columns, is_fault, **options))


def assert_unchanged(columns, is_fault=None, **options):
    """Assert that the audit keeps every value and channel of `columns`."""
    history = build_history(columns, is_fault, **options)
    audited = audit_dataset(history)
    assert audited.audit.model_copy(update={"constants": ()}).format_lines() == []
    np.testing.assert_array_equal(audited.x, history.x)
