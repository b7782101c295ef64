"""Readers for numeric array files: `.npz`, `.npy`, `.wav` and `.mat`.

The first two need only numpy, and are never unpickled. SciPy is imported on first use.
"""

import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipelines.arrays import Floats
from pipelines.data import limits, name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.dataset_builder import RawRecords
from pipelines.data.labels import Categorical
from pipelines.errors import InputError

_RATE_NAMES = ("fs", "sr", "sample rate", "sampling rate", "samplerate")
_TIME_NAMES = ("t", "time", "timestamp")


def read_npz(path: Path, read_options: ReadOptions) -> RawRecords:
    arrays = read_arrays(path)
    if "x" not in arrays:
        raise InputError(
            f"the file has no array 'x', only {name_matching.format_list(list(arrays))}."
        )
    if "read_options" in arrays:
        read_options = read_options.merge_with_defaults(_parse_options(arrays["read_options"]))
    x = arrays["x"]
    if x.dtype.kind not in "fiub" or x.ndim not in (1, 2, 3) or not x.size:
        raise InputError(
            f"'x' is {x.dtype} of shape {x.shape}. It must be numeric, with shape "
            "(windows, channels, steps) or (rows, features)."
        )
    x = x[:, None] if x.ndim == 1 else x
    limits.check_shape(x.size // x.shape[1], x.shape[1])
    y, group, machine, time = (
        _get_vector(arrays, name, len(x), "entry of 'x'")
        for name in ("y", "group", "machine", "time")
    )
    channel_array = _get_vector(arrays, "channels", x.shape[1], "channel")
    channels = None if channel_array is None else tuple(channel_array.astype(str).tolist())
    if channels and len(set(channels)) < len(channels):
        raise InputError("'channels' contains a duplicate name. Make the names unique.")
    if time is not None and (time.dtype.kind != "M" or np.isnat(time).any()):
        raise InputError("'time' must hold datetime64 values, with none missing.")
    return RawRecords(
        x,
        channels,
        read_options,
        label=None if y is None else Categorical.from_values(y),
        group=None if group is None else np.unique(group, return_inverse=True)[1],
        machine=None if machine is None else Categorical.from_values(machine),
        time=time,
    )


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of an `.npz` by lower-case name, or the array of an `.npy` as `x`."""
    try:
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"x": stored}
        with stored:
            limits.check_bytes(sum(entry.file_size for entry in stored.zip.infolist()))
            return {name.lower(): np.asarray(stored[name]) for name in stored.files}
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            "the file is damaged, or contains pickled Python objects, which are unsafe to load. "
            "Save only numeric and string arrays with numpy.savez; for text, use .astype(str)."
        ) from error


def _parse_options(array: NDArray[Any]) -> ReadOptions:
    try:
        return ReadOptions.model_validate_json(str(array))
    except ValueError as error:
        raise InputError(
            "'read_options' is not the JSON that this version of `fogward results` writes. "
            "Remove that array."
        ) from error


def _get_vector(
    arrays: dict[str, NDArray[Any]], name: str, expected_length: int, item_description: str
) -> NDArray[Any] | None:
    if name not in arrays:
        return None
    if arrays[name].shape not in ((expected_length,), (expected_length, 1)):
        raise InputError(
            f"{name!r} has shape {arrays[name].shape}. "
            f"Expected {expected_length:,} values, one per {item_description}."
        )
    return arrays[name].ravel()


def read_wav(path: Path, read_options: ReadOptions) -> RawRecords:
    """Read a WAV file as (steps, channels), scaled so that full scale is 1 at any bit depth."""
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate_hz, samples = wavfile.read(path)
    except (ValueError, EOFError, struct.error, UnboundLocalError) as error:
        raise InputError(f"not a readable WAV file ({error}). Save it as PCM.") from error
    x = samples.astype(np.float32).reshape(len(samples), *(samples.shape[1:] or [1]))
    if samples.dtype.kind != "f":
        x = x / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return RawRecords(x, None, read_options, rate_hz=rate_hz)


def read_npy(path: Path, read_options: ReadOptions) -> RawRecords:
    x = read_arrays(path).get("x", np.zeros(0))
    if x.dtype.kind not in "fiub" or x.ndim not in (1, 2) or not x.size:
        raise InputError(
            f"the array is {x.dtype} of shape {x.shape}. A recording must be numeric, with shape "
            "(steps,) or (steps, channels)."
        )
    return RawRecords(_orient_time_axis(x), None, read_options)


def read_mat(path: Path, read_options: ReadOptions) -> RawRecords:
    """Read a MAT file as (steps, channels). The longest numeric variables are the channels."""
    from scipy.io.matlab import MatReadError, loadmat

    try:
        variables = dict(_iter_numeric_variables(loadmat(path, simplify_cells=True)))
    except (
        MatReadError,
        NotImplementedError,
        ValueError,
        TypeError,
        LookupError,
        OSError,
        zlib.error,
    ) as error:
        raise InputError(
            f"not a readable MAT file ({error}). In MATLAB, save it with -v7."
        ) from error
    rates = [
        value
        for name, value in variables.items()
        if name_matching.normalize_name(name) in _RATE_NAMES and value.size == 1
    ]
    excluded_names = {
        name_matching.normalize_name(name)
        for name in (*read_options.ignore, read_options.time or "")
    }
    signals = {
        name: _orient_time_axis(value)
        for name, value in _strip_file_number(variables, path.stem).items()
        if value.size > 1
        and name_matching.normalize_name(name) not in excluded_names
        and not (name.lower() in _TIME_NAMES and (np.diff(value.ravel()) > 0).all())
    }
    if not signals:
        raise InputError("the file has no numeric vector or matrix variable.")
    max_length = max(map(len, signals.values()))
    selected = {name: value for name, value in signals.items() if len(value) == max_length}
    channels = tuple(
        name if value.shape[1] == 1 else f"{name}_{column}"
        for name, value in selected.items()
        for column in range(value.shape[1])
    )
    short_names = [name for name in signals if name not in selected]
    return RawRecords(
        np.hstack(list(selected.values())),
        channels if len(selected) > 1 else None,
        read_options,
        rate_hz=float(rates[0].item()) if rates and rates[0] > 0 else None,
        notes=(f"Excluded as shorter than the others: {name_matching.format_list(short_names)}.",)
        if short_names
        else (),
    )


def _iter_numeric_variables(variables: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each numeric variable of at most two dimensions, and struct fields as `name.field`."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from (
                (f"{name}.{field}", field_value)
                for field, field_value in _iter_numeric_variables(value)
            )
        elif isinstance(value, np.ndarray | int | float):
            array = np.asarray(value)
            if array.dtype.kind in "fiub" and array.ndim <= 2:
                yield name, array


def _strip_file_number(variables: dict[str, NDArray[Any]], stem: str) -> dict[str, NDArray[Any]]:
    """Remove the `X105_` prefix that MATLAB adds for a file `105`, so names match across files."""
    renamed: dict[str, NDArray[Any]] = {}
    for name, value in variables.items():
        match = re.fullmatch(r"X0*(\d+)_?(\D.*)", name)
        if match is None:
            renamed[name] = value
        elif match[2] not in renamed or match[1] == stem.lstrip("0"):
            renamed[match[2]] = value
    return renamed


def _orient_time_axis(x: NDArray[Any]) -> Floats:
    """Return `x` as (steps, channels), taking the longer axis as time."""
    x = np.atleast_2d(x)
    return x if len(x) >= x.shape[1] else x.T
