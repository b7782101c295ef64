"""The stored state of one watched file: how far it was read, and the stream of its rows."""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from fognode.sources.file_stream import FileStream, PendingRows
from fognode.sources.row_history import RowHistory

_HEADER_STRUCT = struct.Struct("<QqQ?")
_VERSION_1_STRUCT = struct.Struct("<QQQd")
_ARRAY_DTYPES = ("<u8", "<i8", "<u8", "<u8", "<f4", "<i8", "?", "?", "<i8", "<i8")


class FileStat(NamedTuple):
    """Network shares renumber inodes, so `inode` is only a hint."""

    size: int
    modified_ns: int
    inode: int

    def has_same_size_and_mtime(self, other: FileStat) -> bool:
        return self[:2] == other[:2]


class WindowOffset(NamedTuple):
    """How far a file was read according to spool format 1, which counted its windows."""

    window_count: int
    checksum: int
    """The chained XXH3-64 of those windows, in time order."""
    checksum_without_last: int
    end_time_s: float
    """The Unix time at which the last of them ends, or NaN."""


@dataclass(frozen=True)
class FileState:
    cursor: str = ""
    """`FileRows.next_cursor` of the last read."""
    row_count: int = 0
    """How many of the rows that a read from `cursor` yields have been seen."""
    checksum: int = 0
    """Of the keys of those rows."""
    channel_checksum: int = 0
    """Of the names of the channels that the rows were read with."""
    stream: FileStream = field(default_factory=FileStream)

    def to_bytes(self) -> bytes:
        """Return a line of JSON with the numbers and the arrays' lengths, then the arrays."""
        stream, history = self.stream, self.stream.history
        arrays = (
            *(history.keys, history.ticks, history.boundary_keys, history.checkpoint_keys),
            *stream.pending,
            stream.context_ticks,
        )
        fields = (
            (self.cursor, self.row_count, self.checksum, self.channel_checksum),
            (stream.row_count, stream.window_count, stream.is_log),
            history.max_tick,
            [array.size for array in arrays],
        )
        blobs = (
            np.asarray(array, dtype).tobytes()
            for array, dtype in zip(arrays, _ARRAY_DTYPES, strict=True)
        )
        return b"".join([json.dumps(fields, separators=(",", ":")).encode(), b"\n", *blobs])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        line, _, blob = data.partition(b"\n")
        (cursor, row_count, checksum, channel_checksum), counts, max_tick, sizes = json.loads(line)
        arrays, offset = [], 0
        for size, dtype in zip(sizes, _ARRAY_DTYPES, strict=True):
            arrays.append(np.frombuffer(blob, dtype, size, offset).copy())
            offset += arrays[-1].nbytes
        keys, ticks, boundary_keys, checkpoint_keys = arrays[:4]
        history = RowHistory(keys, ticks, boundary_keys, checkpoint_keys, max_tick)
        pending = PendingRows(*arrays[4:-1])
        if len(pending.ticks):
            pending = pending._replace(x=pending.x.reshape(len(pending.ticks), -1))
        stream = FileStream(history, pending, arrays[-1], *counts)
        return cls(cursor, row_count, checksum, channel_checksum, stream)


class FileOffset(NamedTuple):
    """A file's record in the spool. A scan needs only its header, so `body` is parsed on demand."""

    stat: FileStat
    finished: bool
    """Whether all rows are seen, as long as `stat` is unchanged."""
    body: bytes

    @classmethod
    def from_state(cls, stat: FileStat, finished: bool, state: FileState, is_active: bool) -> Self:
        return cls(stat, finished, bytes([is_active]) + state.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        size, modified_ns, inode, finished = _HEADER_STRUCT.unpack_from(data)
        return cls(FileStat(size, modified_ns, inode), finished, data[_HEADER_STRUCT.size :])

    @property
    def is_active(self) -> bool:
        """Whether the file's stream has its full history and pending rows."""
        return len(self.body) != _VERSION_1_STRUCT.size and bool(self.body[0])

    def to_bytes(self) -> bytes:
        return _HEADER_STRUCT.pack(*self.stat, self.finished) + self.body

    def parse_state(self) -> FileState | WindowOffset:
        if len(self.body) == _VERSION_1_STRUCT.size:  # A `FileState` is always longer.
            return WindowOffset(*_VERSION_1_STRUCT.unpack(self.body))
        return FileState.from_bytes(self.body[1:])


def detect_renames(
    removed: Mapping[str, FileStat], added: Mapping[str, FileStat]
) -> dict[str, str]:
    """Map each renamed file in `added` to its name in `removed`. The file may have grown."""
    names_by_size_and_mtime = {stat[:2]: name for name, stat in removed.items()}
    names_by_inode = {stat.inode: name for name, stat in removed.items() if stat.inode}
    new_names: dict[str, str] = {}
    for name, stat in added.items():
        previous_name = names_by_inode.get(stat.inode)
        if previous_name is None or not (
            stat.has_same_size_and_mtime(removed[previous_name])
            or stat.size > removed[previous_name].size
        ):
            previous_name = names_by_size_and_mtime.get(stat[:2])
        if previous_name is not None and previous_name != name:
            new_names.setdefault(previous_name, name)
    return {name: previous_name for previous_name, name in new_names.items()}
