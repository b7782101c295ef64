"""Builds a `Dataset` from `RawRecords`, the common output of all readers.

For training, windows are sorted by time and never span a label change. For prediction, labels do
not affect window boundaries, and windows keep the order of the input file.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Bools, Floats, Ints
from pipelines.data import clock_steps, name_matching, windowing
from pipelines.data.audit import overrides
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.healthy_states import merge_healthy_states
from pipelines.data.labels import MISSING_CODE, Categorical, find_healthy_class, find_healthy_names
from pipelines.data.limits import MAX_CLASSES
from pipelines.data.sentinel_values import replace_sentinels_with_nan
from pipelines.errors import InputError, MachineStoppedError, Message, Setting, TooFewRowsError


@dataclass(frozen=True)
class RawRecords:
    """Rows or complete windows, in file order. Each array has one entry per record."""

    x: Floats
    """Shape (rows, channels) or (windows, channels, steps)."""
    channels: tuple[str, ...] | None
    read_options: ReadOptions
    """The requested options, updated with those that the reader inferred."""
    label: Categorical | None = None
    group: Ints | None = None
    machine: Categorical | None = None
    regime: Categorical | None = None
    file: Categorical | None = None
    row: Ints | None = None
    time: NDArray[np.datetime64] | None = None
    has_dates: bool = True
    """False if `time` is elapsed time, which orders the records but is not reported."""
    has_timezone: bool = False
    """True if `time` is UTC, and False if it is a local time in an unknown zone."""
    rate_hz: float | None = None
    breaks: Bools | None = None
    """True where a record is known not to continue the previous one."""
    stopped: Bools | None = None
    held_out: Bools | None = None
    remainder_count: int = 0
    """The rows of a signal that follow its last complete window, and are not in `x`."""
    notes: tuple[str, ...] = ()


def build_dataset(records: RawRecords, source: str, channels: Sequence[str] | None) -> Dataset:
    """Split `records` into windows: for prediction with a bundle's `channels`, else for
    training.
    """
    is_training = channels is None
    if records.label is not None and not records.read_options.events:
        merged_label, read_options, notes = merge_healthy_states(
            records.label, records.read_options
        )
        records = replace(
            records, label=merged_label, read_options=read_options, notes=(*records.notes, *notes)
        )
    x, channel_names = select_channels(records, channels)
    accounted_names = {*channel_names, *records.read_options.ignore}
    overrides.check_override_names(
        records.read_options, sorted({*accounted_names, *(records.channels or ())})
    )
    x = overrides.mask_missing_values(x, channel_names, records.read_options)
    records_per_window = get_records_per_window(records)
    label, notes = _resolve_training_labels(records) if is_training else (records.label, [])
    if is_training and (
        empty_names := [name for name in records.channels or () if name not in accounted_names]
    ):
        notes.append(f"Excluded as empty or ignored: {name_matching.format_list(empty_names)}.")
    order, breaks = _order_records(records, records_per_window, notes)
    is_usable = np.ones(len(x), bool) if records.stopped is None else ~records.stopped
    if not is_usable.all():
        notes.append(
            f"Excluded {(~is_usable).sum():,} stopped rows, "
            f"which fail {records.read_options.running!r}."
        )
    if records.read_options.exclude_periods:
        is_excluded = overrides.find_excluded_rows(
            records.time if records.has_dates else None, records.read_options
        )
        notes.append(f"Excluded {is_excluded.sum():,} rows in the given periods.")
        is_usable &= ~is_excluded
    if label is not None and is_training:
        is_usable &= label.codes != MISSING_CODE
    breaks |= windowing.find_value_changes(is_usable[order])
    usable_count = int(is_usable[order].sum())
    boundaries = (
        breaks | windowing.find_value_changes(label.codes[order])
        if label and is_training
        else breaks
    )
    starts = windowing.find_window_starts(boundaries, records_per_window)
    starts = starts[is_usable[order[starts]]]
    if not len(starts):
        raise _build_no_windows_error(boundaries, is_usable[order], records_per_window)
    if remainder_count := usable_count - len(starts) * records_per_window:
        notes.append(
            format_remainder_note(
                remainder_count,
                usable_count,
                records_per_window,
                splits_at_labels=is_training,
            )
        )
    window_rows = order[starts[:, None] + np.arange(records_per_window)]
    first_rows = window_rows[:, 0]
    step_s = _resolve_step_s(records, window_rows, is_training, notes)
    windows = (
        _select_rows(x, first_rows)
        if x.ndim == 3
        else windowing.extract_windows(_select_rows(x, order), starts, records_per_window)
    )
    windows = replace_sentinels_with_nan(windows)
    if missing_count := np.count_nonzero(np.isnan(windows)):
        notes.append(f"{missing_count:,} of {windows.size:,} values are missing.")
    is_sequential = (
        records_per_window > 1
        or records.time is not None
        or (x.ndim == 3 and records.breaks is not None)
    )
    dates = records.time if records.has_dates else None
    dataset = Dataset(
        x=windows,
        channels=channel_names,
        read_options=records.read_options.model_copy(
            update={"window": windows.shape[2], "events": None, "encoding": None, "step_s": step_s}
        ),
        source=source,
        group=None if records.group is None else records.group[first_rows],
        is_contiguous=(np.diff(starts, prepend=-records_per_window - 1) == records_per_window)
        & ~breaks[starts]
        & is_sequential,
        held_out=None if records.held_out is None else records.held_out[first_rows],
        time=None if dates is None else dates[first_rows],
        last_time=None if dates is None else dates[window_rows[:, -1]],
        row=None if records.row is None else records.row[first_rows],
        file=_decode_categorical(records.file, first_rows),
        machine=_decode_categorical(records.machine, first_rows),
        regime=_decode_categorical(records.regime, first_rows),
        notes=(*records.notes, *notes),
    )
    if label is not None:
        dataset = _assign_classes(dataset, label, window_rows, is_training)
    file_order = np.argsort(window_rows.min(axis=1))
    return (
        dataset
        if is_training or _is_identity_index(file_order, len(windows))
        else replace(dataset.take(file_order), stream_position=file_order)
    )


def _order_records(
    records: RawRecords, records_per_window: int, notes: list[str]
) -> tuple[Ints, Bools]:
    """Return `windowing.sort_by_time` of the records that are not duplicates, and add `notes`."""
    rows = np.arange(len(records.x))
    machine = np.zeros_like(rows) if records.machine is None else records.machine.codes
    group = np.zeros_like(rows) if records.group is None else records.group
    series, time = machine * (group.max() + 1) + group, records.time
    if time is not None and records.has_dates and records.x.ndim == 2:
        rows = rows[
            clock_steps.find_original_rows(series, time.astype(np.int64), records.x) == rows
        ]
        if duplicate_count := len(series) - len(rows):
            notes.append(format_duplicate_note(duplicate_count))
    order, breaks = windowing.sort_by_time(
        machine[rows],
        group[rows],
        None if time is None else time[rows],
        records.has_dates,
        records_per_window,
    )
    order = rows[order]
    if time is not None and records.has_dates:
        time = time[order]
        if len(steps := np.flatnonzero((time[1:] < time[:-1]) & (np.diff(series[order]) == 0))):
            notes.append(
                f"The clock steps back from {time[steps[0]]!s:.19} to {time[steps[0] + 1]!s:.19}"
                + (f", and {len(steps) - 1:,} more times" if len(steps) > 1 else "")
                + ". The rows before and after a step are in separate windows."
            )
    return order, breaks if records.breaks is None else breaks | records.breaks[order]


def format_duplicate_note(duplicate_count: int) -> str:
    return f"Excluded {duplicate_count:,} rows that repeat the time and values of an earlier row."


def _is_identity_index(indices: Ints, length: int) -> bool:
    return np.array_equal(indices, np.arange(length))


def _select_rows(x: Floats, rows: Ints) -> Floats:
    """Return `x[rows]` as a contiguous array, avoiding a copy if `rows` is the identity."""
    return np.ascontiguousarray(x if _is_identity_index(rows, len(x)) else x[rows])


def format_remainder_note(
    remainder_count: int, row_count: int, steps: int, *, splits_at_labels: bool = False
) -> str:
    boundary = "a gap or a label change" if splits_at_labels else "a gap"
    return (
        f"{remainder_count:,} of {row_count:,} rows do not fill a window of {steps} steps and are "
        f"excluded. They are at the end of a group, or before {boundary}."
    )


def select_channels(
    records: RawRecords, expected_channels: Sequence[str] | None
) -> tuple[Floats, tuple[str, ...]]:
    """Return the values and names of `expected_channels`, or of all usable channels if None."""
    with np.errstate(over="ignore"):
        x = records.x.astype(np.float32, copy=False)
    available_channels = records.channels or name_matching.build_channel_names(x.shape[1])
    if expected_channels is None:
        excluded_indices = {
            name_matching.find_name_index(name, available_channels)
            for name in records.read_options.ignore
        }
        excluded_indices |= set(
            np.flatnonzero(~np.isfinite(x).any(axis=(0, *range(2, x.ndim)))).tolist()
        )
        expected_channels = [
            name for index, name in enumerate(available_channels) if index not in excluded_indices
        ]
        if not expected_channels or not len(x):
            raise InputError("the data has no sensor readings.")
    elif records.channels is None or (
        tuple(expected_channels) == name_matching.build_channel_names(len(expected_channels))
        and name_matching.find_name_index(expected_channels[0], available_channels) is None
    ):
        if len(available_channels) == len(expected_channels):
            return x, tuple(expected_channels)
        if not set(expected_channels) <= set(available_channels):
            raise InputError(
                f"the data has {len(available_channels)} channels "
                f"and the bundle needs {len(expected_channels)}. "
                "Unnamed channels are matched by position, so the counts must be equal."
            )
    if absent_names := find_absent_optional_channels(records.read_options, available_channels):
        padding = np.full((len(x), len(absent_names), *x.shape[2:]), np.nan, np.float32)
        x = np.concatenate([x, padding], axis=1)
        available_channels = (*available_channels, *absent_names)
    return (
        x
        if tuple(expected_channels) == available_channels
        else x[:, name_matching.match_channels(expected_channels, available_channels)]
    ), tuple(expected_channels)


def find_absent_optional_channels(read_options: ReadOptions, names: Sequence[str]) -> list[str]:
    return name_matching.find_missing_names(read_options.optional_channels, names)


def get_records_per_window(records: RawRecords) -> int:
    window = records.read_options.window
    if window is not None and window < 1:
        raise InputError(t"{Setting('window')} must be at least 1, not {window}.")
    if records.x.ndim == 2:
        return window or 1
    if window not in (None, records.x.shape[2]):
        raise InputError(
            f"the windows have {records.x.shape[2]} steps, but {window} are required. "
            "Save them at that length, with shape (windows, channels, steps)."
        )
    return 1


def _resolve_training_labels(records: RawRecords) -> tuple[Categorical, list[str]]:
    """Return the training labels and notes about them.

    Unlabelled data is all healthy. Rows labelled `unknown` get `MISSING_CODE`, because that name is
    reserved for the prediction of a novel window.
    """
    label, healthy = records.label, records.read_options.healthy
    if label is None:
        name = healthy or "healthy"
        note = f"There are no labels, so all rows are treated as {name!r}."
        return Categorical(np.zeros(len(records.x), int), (name,)), [note]
    if len(label.names) > MAX_CLASSES:
        raise InputError(
            f"the labels have {len(label.names):,} different values, and the limit is "
            f"{MAX_CLASSES} classes. Labels must be classes, not measurements."
        )
    notes = []
    is_unlabelled = label.codes == MISSING_CODE
    lacks_healthy_class = not find_healthy_names(label.names, records.read_options.label)
    if (
        is_unlabelled.any()
        and healthy
        and lacks_healthy_class
        and name_matching.find_name_index(healthy, label.names) is None
    ):
        notes.append(f"{is_unlabelled.sum():,} rows with no label are treated as {healthy!r}.")
        label = Categorical(label.codes + 1, (healthy, *label.names))
    elif is_unlabelled.mean() > 0.05 and healthy is None and lacks_healthy_class:
        raise InputError(
            t"{is_unlabelled.sum():,} of {len(is_unlabelled):,} rows have no label, "
            t"and no class is healthy. "
            t"If no label means no fault, add {Setting('healthy', 'healthy')}; "
            t"otherwise name the healthy class, or label those rows 'unknown' to exclude them."
        )
    elif is_unlabelled.any():
        notes.append(f"{is_unlabelled.sum():,} rows have no label and are excluded.")
    if healthy is not None:
        name_matching.require_name_index(healthy, label.names, Setting("healthy"), "class")
    if (unknown_code := name_matching.find_name_index("unknown", label.names)) is not None:
        notes.append(
            f"{(label.codes == unknown_code).sum():,} rows labelled "
            f"{label.names[unknown_code]!r} are excluded: that name is reserved for novel windows. "
            "Rename the class to train on it."
        )
        label = Categorical(
            np.where(label.codes == unknown_code, MISSING_CODE, label.codes), label.names
        )
    return label, notes


def _resolve_step_s(
    records: RawRecords, window_rows: Ints, is_training: bool, notes: list[str]
) -> float | None:
    is_measurable = records.x.ndim == 2 and is_training
    trained_step_s = None if is_measurable else records.read_options.step_s
    if records.time is None or window_rows.shape[1] == 1:
        return trained_step_s
    step_s = windowing.measure_step_s(records.time[window_rows], trained_step_s)
    if step_s is None:
        notes.append(
            Message(
                t"Many rows repeat the previous timestamp, and are treated as consecutive steps. "
                t"If they belong to different sensors or machines, "
                t"add {Setting('tag')} or {Setting('machine')}."
            )
        )
    return trained_step_s or step_s


def _build_no_windows_error(breaks: Bools, is_usable: Bools, records_per_window: int) -> InputError:
    if not is_usable.any():
        return MachineStoppedError(
            "no usable rows remain: all are excluded, stopped or unlabelled."
        )
    max_length = np.bincount(breaks.cumsum()[is_usable]).max()
    return TooFewRowsError(
        t"a window needs {records_per_window:,} rows, but the longest segment with no gap and no "
        t"group or label change has {max_length:,}. Provide more rows, or train with a smaller "
        t"{Setting('window')}."
    )


def _decode_categorical(column: Categorical | None, rows: Ints) -> NDArray[np.str_] | None:
    return None if column is None else np.array(column.names)[column.codes[rows]]


def _assign_classes(
    dataset: Dataset, label: Categorical, window_rows: Ints, is_training: bool
) -> Dataset:
    """Return `dataset` with each window labelled by its middle row, unless a label is missing."""
    codes = label.codes[window_rows[:, window_rows.shape[1] // 2]]
    if (codes == MISSING_CODE).any():
        return dataset
    present_codes, y = np.unique(codes, return_inverse=True)
    classes = tuple(label.names[code] for code in present_codes)
    healthy = find_healthy_class(classes, dataset.read_options)
    notes = list(dataset.notes)
    read_options = dataset.read_options
    if is_training:
        dropped_classes = [
            name
            for name in label.names
            if name not in classes and name_matching.normalize_name(name) != "unknown"
        ]
        if dropped_classes and len(classes) == 1:
            raise InputError(
                t"no segment of {name_matching.format_list(dropped_classes)} fills a window of "
                t"{dataset.x.shape[2]} rows, so only one class remains. "
                t"Use a smaller {Setting('window')}."
            )
        if (
            len(classes) == 1
            and read_options.healthy is None
            and not find_healthy_names(classes, read_options.label)
        ):
            notes.append(f"The only class, {classes[0]!r}, is treated as healthy.")
        if dropped_classes:
            notes.append(
                "Excluded classes with no complete window: "
                f"{name_matching.format_list(dropped_classes)}."
            )
        if healthy is None:
            notes.append(
                Message(
                    t"No class is known to be healthy. "
                    t"If one is, name it with {Setting('healthy')}."
                )
            )
        read_options = read_options.model_copy(
            update={"healthy": None if healthy is None else classes[healthy]}
        )
    return replace(
        dataset,
        y=y,
        classes=classes,
        healthy=healthy,
        read_options=read_options,
        notes=tuple(notes),
    )
