"""Audits a table's samples before resampling, whose means would hide sentinels and wraps."""

from collections.abc import Sequence

import numpy as np

from pipelines.arrays import Floats
from pipelines.data.audit import overrides
from pipelines.data.audit.angle_detection import detect_angle_period, infer_angle_period
from pipelines.data.audit.sentinel_detection import find_sentinel_candidates
from pipelines.data.dataset import ReadOptions


def audit_samples(
    names: Sequence[str], columns: Sequence[Floats], read_options: ReadOptions, is_training: bool
) -> tuple[list[Floats], list[float], ReadOptions]:
    """Return `columns` with NaN for sentinels, each one's angle period or 0, and `read_options`.

    If `is_training`, sentinels and angles are also detected, and added to the returned options.
    """
    # With labels, a plausible value may be a fault's symptom, so only error codes are detected.
    is_healthy = not (read_options.label or read_options.events)
    masked_columns, periods = [], []
    for index, column in enumerate(columns):
        name = names[index] if index < len(names) else ""  # The caller rejects surplus columns.
        values = overrides.mask_missing_values(column[:, None], [name], read_options)[:, 0]
        values = np.where(np.isinf(values), np.nan, values)
        if is_training and overrides.select_channels(read_options, [name], "sentinels"):
            for candidate in find_sentinel_candidates(
                name, values, np.full(len(values), is_healthy)
            ):
                if candidate.is_certain:
                    values[values == candidate.value] = np.nan
                    read_options = overrides.add_missing_value(read_options, name, candidate.value)
        period = 0.0
        if given_periods := overrides.parse_angle_columns(read_options, [name]):
            period = given_periods[0] or infer_angle_period(values)
        elif is_training and overrides.select_channels(read_options, [name], "angles"):
            period = detect_angle_period(name, values, np.zeros(len(values), bool))
        if period:
            read_options = overrides.add_angle_column(read_options, name, period)
        masked_columns.append(values)
        periods.append(period)
    return masked_columns, periods, read_options
