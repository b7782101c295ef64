"""`Dataset`, which holds windows and their metadata, and the options for reading one."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from pipelines.arrays import Bools, Ints, Windows
from pipelines.data.audit.record import AuditRecord


class ReadOptions(BaseModel):
    """Options for reading DATA. A bundle stores them and applies them to later files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    label: str | None = None
    window: int | None = None
    group: str | None = None
    time: str | None = None
    healthy: str | None = None
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Columns to use as ordinary channels, whatever they resemble. The audit skips them."""
    machine: str | None = None
    tag: str | None = None
    """In a long-form table, the column that names each row's sensor."""
    value: str | None = None
    period_s: float | None = None
    """The interval of the time grid that samples are resampled to."""
    step_s: float | None = None
    """The sampling interval measured in training. Later files must be close to it."""
    running: str | None = None
    """A condition such as `speed>100`. Rows that fail it are excluded as stopped."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    encoding: str | None = None
    events: str | None = None
    """The path of a table of labelled periods. Like `encoding`, it is not stored in a bundle."""
    quality: str | None = None
    """The column of quality codes. A value whose code is not good is missing."""
    time_format: str | None = None
    """The `strptime` format of the time column, if it cannot be inferred."""
    timezone: str | None = None
    """The IANA time zone of timestamps that have no UTC offset."""
    healthy_states: tuple[str, ...] = ()
    """The labels that were merged into the class `healthy`, if several were named as healthy."""
    good_quality: tuple[str, ...] = ()
    """Quality codes that mean a good value, in addition to the standard ones."""
    missing_values: tuple[str, ...] = ()
    """Sentinel values: `V` for every channel, or `COL=V`. A bundle adds those that it found."""
    exclude_periods: tuple[str, ...] = ()
    """Periods to exclude, each `START/END`. They are not stored in a bundle."""
    counter_columns: tuple[str, ...] = ()
    angle_columns: tuple[str, ...] = ()
    """Circular channels: `COL` or `COL=PERIOD`. A bundle adds those that it found."""
    skip_audit: tuple[str, ...] = ()
    """The names of the audit's checks to skip."""
    optional_channels: tuple[str, ...] = ()
    """A bundle's channels that no pipeline uses. If later data lacks one, it is read as NaN."""

    def merge_with_defaults(self, defaults: ReadOptions) -> ReadOptions:
        """Return `defaults`, overridden by the fields that were set explicitly on `self`.

        `missing_values` and `angle_columns` are added to those of `defaults`.
        """
        overrides = self.model_dump(exclude_unset=True)
        for name in overrides.keys() & {"missing_values", "angle_columns"}:
            overrides[name] = tuple(dict.fromkeys((*getattr(defaults, name), *overrides[name])))
        return defaults.model_copy(update=overrides)


@dataclass(frozen=True)
class Dataset:
    x: Windows
    """Non-overlapping windows. A table of independent rows has one step per window."""
    channels: tuple[str, ...]
    read_options: ReadOptions
    source: str
    """The display name of the data, which states whether it is simulated."""
    y: Ints | None = None
    """Indices into `classes`."""
    classes: tuple[str, ...] = ()
    healthy: int | None = None
    group: Ints | None = None
    """The id of each window's recording, run or time block."""
    is_contiguous: Bools | None = None
    """True where a window follows the previous one without a gap."""
    held_out: Bools | None = None
    """True for windows in the publisher's test split, if there is one."""
    time: NDArray[np.datetime64] | None = None
    last_time: NDArray[np.datetime64] | None = None
    """The timestamp of each window's last step. `time` is that of its first step."""
    machine: NDArray[np.str_] | None = None
    regime: NDArray[np.str_] | None = None
    """Each window's operating condition. Splits are stratified by regime and class."""
    row: Ints | None = None
    """The zero-based index of each window's first row among the table's data rows."""
    file: NDArray[np.str_] | None = None
    """The path of each window's recording, relative to the DATA directory."""
    stream_position: Ints | None = None
    """Each window's rank in time order, if the windows are in a file order that differs from it."""
    notes: tuple[str, ...] = ()
    """Messages for the user about what the reader assumed or excluded."""
    audit: AuditRecord = field(default_factory=AuditRecord)
    """Empty until `audit_dataset` sets it."""

    def __len__(self) -> int:
        return len(self.x)

    def take(self, selection: Ints | Bools) -> Self:
        """Return the windows selected by the indices or mask `selection`, in that order."""
        indices = np.arange(len(self))[selection]
        arrays: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        selected = replace(self, **arrays)
        if selected.is_contiguous is not None:
            selected.is_contiguous[np.diff(indices, prepend=-2) != 1] = False
        return selected
