"""Reads one file, or a directory of recordings with one subdirectory per class."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from pipelines.arrays import Ints
from pipelines.data import limits, name_matching
from pipelines.data.compressed_files import (
    COMPRESSION_SUFFIXES,
    is_compressed,
    measure_content_bytes,
)
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords, format_remainder_note
from pipelines.data.labels import MISSING_CODE, Categorical
from pipelines.data.signal_readers import read_mat, read_npy, read_npz, read_wav
from pipelines.data.windowing import MAX_INTERVAL_RATIO
from pipelines.errors import InputError, Setting

_SIGNAL_READERS = {".wav": read_wav, ".mat": read_mat, ".npy": read_npy}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".lvm", ".tdms")
RECORDING_SUFFIXES = (*_TABLE_SUFFIXES, *_SIGNAL_READERS)
COMPRESSED_TABLE_SUFFIXES = tuple(
    table + compression for table in _TABLE_SUFFIXES for compression in COMPRESSION_SUFFIXES
)
HIDDEN_PREFIXES = (".", "~$", "__")


def read_file(
    path: Path,
    read_options: ReadOptions,
    channels: Sequence[str] | None,
    complete_lines_only: bool = False,
) -> RawRecords:
    limits.check_bytes(path.stat().st_size)
    if path.suffix.lower() in (".npz", ".npy"):
        records = read_npz(path, read_options)
        if path.suffix.lower() == ".npz" or records.x.ndim == 3 or (read_options.window or 1) == 1:
            return records
    if path.suffix.lower() not in _SIGNAL_READERS:
        return _read_recording(path, read_options, channels, False, complete_lines_only)
    _require_window(read_options)
    return _split_into_windows(
        _resample_to_common_rate(
            [_read_recording(path, read_options, channels, False)], read_options
        ),
        read_options,
    )[0]


def list_recordings(directory: Path) -> list[Path]:
    """Return the sorted paths of the recordings under `directory`, except `HIDDEN_PREFIXES`.

    A compressed file is omitted if its uncompressed copy is beside it.
    """
    return sorted(
        path
        for path in directory.rglob("*")
        if path.name.lower().endswith((*RECORDING_SUFFIXES, *COMPRESSED_TABLE_SUFFIXES))
        and not (is_compressed(path) and path.with_suffix("").exists())
        and not any(
            recording.startswith(HIDDEN_PREFIXES) for recording in path.relative_to(directory).parts
        )
        and path.is_file()
    )


def read_directory(
    directory: Path, read_options: ReadOptions, channels: Sequence[str] | None
) -> RawRecords:
    files, notes = _select_files(directory, read_options)
    relative_paths = [path.relative_to(directory) for path in files]
    has_class_directories = len(relative_paths[0].parts) > 1
    if has_class_directories or any(path.suffix.lower() in _SIGNAL_READERS for path in files):
        _require_window(read_options)
    recordings, total_bytes = [], 0
    for path, relative_path in zip(files, relative_paths, strict=True):
        try:
            total_bytes += measure_content_bytes(path)
            limits.check_bytes(total_bytes)
            recordings.append(_read_recording(path, read_options, channels, has_class_directories))
        except InputError as error:
            raise InputError(t"{relative_path}: {error}") from error
    recordings = _select_common_channels(
        _resample_to_common_rate(recordings, read_options), relative_paths, channels, notes
    )
    if channels is None and (read_options.window or 1) > 1:
        _reject_mixed_intervals(recordings, relative_paths)
    short_paths = [
        str(path)
        for path, recording in zip(relative_paths, recordings, strict=True)
        if len(recording.x) < (read_options.window or 1)
    ]
    if short_paths:
        notes.append(f"Shorter than a window: {name_matching.format_list(short_paths)}.")
    if all(path.suffix.lower() in _SIGNAL_READERS for path in files):
        recordings = _split_into_windows(recordings, read_options)
    if has_class_directories:
        recordings = [
            replace(
                recording,
                label=recording.label
                or Categorical(np.zeros(len(recording.x), int), relative_path.parts[:1]),
            )
            for recording, relative_path in zip(recordings, relative_paths, strict=True)
        ]
    return _concatenate_recordings(recordings, relative_paths, notes)


def _select_files(directory: Path, read_options: ReadOptions) -> tuple[list[Path], list[str]]:
    events_path = Path(read_options.events).resolve() if read_options.events else None
    all_files = [
        path
        for path in list_recordings(directory)
        if not events_path or path.resolve() != events_path
    ]
    files = [path for path in all_files if path.parent != directory] or all_files
    if not files:
        raise InputError(
            f"the directory has no recordings ({', '.join(RECORDING_SUFFIXES)}). "
            "Provide a directory with one subdirectory per class."
        )
    top_level_names = [
        path.name for path in all_files if path.parent == directory != files[0].parent
    ]
    if len(top_level_names) > len(files):
        raise InputError(
            f"most recordings, such as {top_level_names[0]!r}, are not in a subdirectory. "
            "Move each into the subdirectory of its class, or move the subdirectories elsewhere."
        )
    note = f"Excluded as not in a class subdirectory: {name_matching.format_list(top_level_names)}."
    return files, [note] if top_level_names else []


def _require_window(read_options: ReadOptions) -> None:
    if read_options.window is None:
        raise InputError(
            t"recordings require a window length. Add {Setting('window')} N, "
            t"such as {Setting('window', 1024)}."
        )


def _read_recording(
    path: Path,
    read_options: ReadOptions,
    channels: Sequence[str] | None,
    has_labels: bool,
    complete_lines_only: bool = False,
) -> RawRecords:
    if reader := _SIGNAL_READERS.get(path.suffix.lower()):
        return reader(path, read_options)
    from pipelines.data.tables.table_reader import read_table

    return read_table(path, read_options, channels, has_labels, complete_lines_only)


def _reject_mixed_intervals(recordings: list[RawRecords], relative_paths: list[Path]) -> None:
    """Raise `InputError` if tables differ in sampling interval, which could reveal their class."""
    intervals: list[tuple[float, Path]] = []
    for recording, relative_path in zip(recordings, relative_paths, strict=True):
        if recording.time is not None and len(recording.time) > 1 and recording.machine is None:
            interval_s = abs(np.median(np.diff(recording.time) / np.timedelta64(1, "s")))
            intervals += [(float(interval_s), relative_path)] if interval_s else []
    if not intervals:
        return
    (fast_s, fast_path), (slow_s, slow_path) = min(intervals), max(intervals)
    if slow_s >= MAX_INTERVAL_RATIO * fast_s:
        raise InputError(
            t"the sampling interval is {fast_s:g} s in {fast_path}, but {slow_s:g} s in "
            t"{slow_path}. Add {Setting('period_s', slow_s)} to resample them."
        )


def _resample_to_common_rate(
    recordings: list[RawRecords], read_options: ReadOptions
) -> list[RawRecords]:
    """Resample `recordings` to `read_options.period_s` or, if unset, to their lowest rate.

    Otherwise a model could infer the class from a recorder's sample rate.
    """
    rates = [recording.rate_hz for recording in recordings if recording.rate_hz]
    if not rates:
        return recordings
    rate_hz = 1 / read_options.period_s if read_options.period_s else min(rates)
    return [_resample_recording(recording, rate_hz) for recording in recordings]


def _resample_recording(recording: RawRecords, rate_hz: float) -> RawRecords:
    recording = replace(
        recording, read_options=recording.read_options.model_copy(update={"period_s": 1 / rate_hz})
    )
    ratio = Fraction(rate_hz / (recording.rate_hz or rate_hz)).limit_denominator(1000)
    if ratio == 1:
        return recording
    from scipy.signal import resample_poly

    if not 1 / 1000 <= ratio <= 1000:
        raise InputError(
            f"cannot resample from {recording.rate_hz:g} Hz to {rate_hz:g} Hz: "
            "the ratio must be from 1/1,000 to 1,000."
        )
    limits.check_shape(
        int(len(recording.x) * ratio), recording.x.shape[1], t"Use a longer {Setting('period_s')}."
    )
    x = resample_poly(recording.x.astype(float), ratio.numerator, ratio.denominator, padtype="mean")
    note = f"Recordings at {recording.rate_hz:g} Hz are resampled to {rate_hz:g} Hz."
    return replace(recording, x=x, notes=(*recording.notes, note))


def _split_into_windows(
    recordings: list[RawRecords], read_options: ReadOptions
) -> list[RawRecords]:
    """Reshape each signal to (windows, channels, steps), unless all are shorter than a window.

    Signals have no timestamps or labels that affect window boundaries, and per-window metadata
    takes far less memory and time than per-row metadata.
    """
    steps, lengths = read_options.window or 1, [len(recording.x) for recording in recordings]
    if not 1 < steps <= max(lengths):
        return recordings
    remainder_count = sum(length % steps for length in lengths)
    notes = (
        (format_remainder_note(remainder_count, sum(lengths), steps),) if remainder_count else ()
    )
    windowed = []
    for recording, length in zip(recordings, lengths, strict=True):
        window_count = length // steps
        x = (
            recording.x[: window_count * steps]
            .reshape(window_count, steps, recording.x.shape[1])
            .transpose(0, 2, 1)
        )
        windowed.append(
            replace(
                recording,
                x=x,
                breaks=np.zeros(window_count, bool),
                remainder_count=length % steps,
                notes=(*recording.notes, *notes),
            )
        )
    return windowed


def _select_common_channels(
    recordings: list[RawRecords],
    relative_paths: list[Path],
    expected_channels: Sequence[str] | None,
    notes: list[str],
) -> list[RawRecords]:
    """Keep only the channels that all `recordings` have, because the others would leak
    the class.
    """
    channel_lists = [
        recording.channels for recording in recordings if recording.channels is not None
    ]
    first_channels = channel_lists[0] if channel_lists else ()
    missing_names = {
        name
        for names in set(channel_lists)
        for name in name_matching.find_missing_names(first_channels, names)
    }
    common_channels = [name for name in first_channels if name not in missing_names]
    if channel_lists and not common_channels:
        raise InputError("the recordings share no channel name. Use the same names in every file.")
    dropped_channels = {
        name: None
        for names in channel_lists
        for name in name_matching.find_missing_names(names, common_channels)
    }
    if dropped_channels and expected_channels is None:
        notes.append(
            "Excluded as not in every recording: "
            f"{name_matching.format_list(list(dropped_channels))}."
        )
    channel_count = len(common_channels) or recordings[0].x.shape[1]
    matched = []
    for recording, relative_path in zip(recordings, relative_paths, strict=True):
        x = (
            recording.x
            if recording.channels is None
            else recording.x[:, name_matching.match_channels(common_channels, recording.channels)]
        )
        if x.shape[1] != channel_count:
            raise InputError(
                f"{relative_path} has {x.shape[1]} channels, and others have {channel_count}. "
                "Every recording must have the same channels."
            )
        matched.append(replace(recording, x=x, channels=tuple(common_channels) or None))
    return matched


def _concatenate_recordings(
    recordings: list[RawRecords], relative_paths: list[Path], notes: list[str]
) -> RawRecords:
    lengths = [len(recording.x) for recording in recordings]
    channel_count = recordings[0].x.shape[1]
    limits.check_shape(
        sum(recording.x.size for recording in recordings) // channel_count, channel_count
    )
    file_indices = np.repeat(np.arange(len(recordings)), lengths)

    def concatenate_field(field: str) -> Ints:
        return np.concatenate(
            [
                np.zeros(len(recording.x), int)
                if (values := getattr(recording, field)) is None
                else values
                for recording in recordings
            ]
        )

    local_groups = concatenate_field("group")
    group_counts = np.zeros(len(recordings), int)
    np.maximum.at(group_counts, file_indices, local_groups + 1)
    times = [recording.time for recording in recordings if recording.time is not None]
    machines = [recording.machine for recording in recordings]
    return RawRecords(
        np.concatenate([recording.x for recording in recordings], dtype=np.float32),
        recordings[0].channels,
        recordings[0].read_options,
        label=_concatenate_categoricals([recording.label for recording in recordings], lengths),
        group=(group_counts.cumsum() - group_counts)[file_indices] + local_groups,
        machine=_concatenate_categoricals(machines, lengths) if all(machines) else None,
        file=Categorical(
            file_indices, tuple(relative_path.as_posix() for relative_path in relative_paths)
        ),
        time=np.concatenate(times) if len(times) == len(recordings) else None,
        has_dates=all(recording.has_dates for recording in recordings),
        has_timezone=any(recording.has_timezone for recording in recordings),
        breaks=concatenate_field("breaks") > 0,
        stopped=concatenate_field("stopped") > 0,
        notes=(
            *list(dict.fromkeys(note for recording in recordings for note in recording.notes))[:10],
            *notes,
        ),
    )


def _concatenate_categoricals(
    columns: list[Categorical | None], lengths: list[int]
) -> Categorical | None:
    if not any(columns):
        return None
    codes, spellings = [], list[str]()
    for column, length in zip(columns, lengths, strict=True):
        column = column or Categorical(np.full(length, MISSING_CODE), ())
        codes.append(
            np.where(column.codes == MISSING_CODE, MISSING_CODE, column.codes + len(spellings))
        )
        spellings += column.names
    return Categorical.from_raw_codes(np.concatenate(codes), spellings)
