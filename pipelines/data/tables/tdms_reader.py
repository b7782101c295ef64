"""Reads a National Instruments TDMS file as a table with one column per channel."""

import io
import struct
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from nptdms import TdmsFile

from pipelines.data import limits
from pipelines.errors import InputError

_MAX_INCREMENT_S = 1e8
_FIRST_VALID_START = np.datetime64("1971-01-01")
"""LabVIEW writes 1904, and other writers 1970, for a waveform with no start time."""


def read_tdms(content: bytes) -> pd.DataFrame:
    """Return the channels of the TDMS file `content`, with a time column if they are waveforms.

    Groups with the same channel names are consecutive recordings, identified by a column `group`.
    Other groups are side by side, and a name that they share becomes `GROUP/CHANNEL`.
    """
    try:
        with TdmsFile.open(io.BytesIO(content)) as file:
            groups = [
                channels
                for group in file.groups()
                if (channels := [channel for channel in group.channels() if _has_samples(channel)])
            ]
            if not groups:
                raise InputError("the TDMS file has no channel with data.")
            all_channels = [channel for channels in groups for channel in channels]
            name_counts = Counter(channel.name for channel in all_channels)
            limits.check_shape(sum(map(len, all_channels)) // len(name_counts), len(name_counts))
            if len(groups) > 1 and set(name_counts.values()) == {len(groups)}:
                frame = pd.concat(
                    _join_channels({channel.name: channel for channel in channels}).assign(
                        group=channels[0].group_name
                    )
                    for channels in groups
                )
            else:
                frame = _join_channels(
                    {_get_column_name(channel, name_counts): channel for channel in all_channels}
                )
    except InputError:
        raise
    except (
        ValueError,
        LookupError,
        EOFError,
        OverflowError,
        RuntimeError,
        TypeError,
        struct.error,
    ) as error:
        raise InputError(f"not a readable TDMS file ({error}).") from error
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _has_samples(channel: Any) -> bool:
    return len(channel) > 0 and channel.dtype.kind in "fiubMO"


def _get_column_name(channel: Any, name_counts: Counter[str]) -> str:
    is_shared = name_counts[channel.name] > 1
    return f"{channel.group_name}/{channel.name}" if is_shared else str(channel.name)


def _join_channels(channels: dict[str, Any]) -> pd.DataFrame:
    """Return `channels` aligned by time if all are waveforms, and otherwise by position."""
    columns = {name: pd.Series(channel[:]) for name, channel in channels.items()}
    has_waveforms = all(
        0 < channel.properties.get("wf_increment", 0) < _MAX_INCREMENT_S
        and channel.dtype.kind != "M"
        for channel in channels.values()
    )
    if not has_waveforms:
        lengths = {name: len(column) for name, column in columns.items()}
        shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths.values())
        if 1 < lengths[shortest] < 0.9 * longest:
            raise InputError(
                f"channel {shortest!r} has {lengths[shortest]:,} values and another has "
                f"{longest:,}, with no waveform timing to align them. Save them as waveforms."
            )
        limits.check_shape(longest, len(columns))
        return pd.DataFrame({name: cells for name, cells in columns.items() if len(cells) > 1})
    starts = [
        np.datetime64(channel.properties.get("wf_start_time", "NaT"), "us")
        for channel in channels.values()
    ]
    has_dates = all(start > _FIRST_VALID_START for start in starts)
    for (name, channel), start in zip(channels.items(), starts, strict=True):
        offsets_s = np.arange(len(channel)) * channel.properties["wf_increment"]
        offsets_s += channel.properties.get("wf_start_offset", 0)
        offsets = (offsets_s * 1e9).round().astype("timedelta64[ns]")
        columns[name].index = pd.Index(start + offsets if has_dates else offsets)
    times = pd.Index(np.unique(np.concatenate([column.index for column in columns.values()])))
    limits.check_shape(len(times), len(columns))
    frame = pd.DataFrame(columns, times)
    if has_dates:
        return frame.tz_localize("UTC").reset_index(names="timestamp", allow_duplicates=True)
    return frame.reset_index(names="time_s", allow_duplicates=True)
