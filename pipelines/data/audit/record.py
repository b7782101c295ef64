"""`AuditRecord`, which a bundle stores: what the data audit found, and what it did about it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pipelines.arrays import Bools, Floats, Windows
from pipelines.data.name_matching import format_list
from pipelines.data.sentinel_values import replace_sentinels_with_nan
from pipelines.formatting import format_count

type AuditCheck = Literal["counters", "angles", "sentinels", "dead", "frozen", "stuck", "outages"]
type SpanKind = Literal["outage", "frozen", "stuck"]

MAX_FEED_SPANS = 100
MAX_CHANNEL_SPANS = 3
"""How many spans a `SpanGroup` lists. All of them are counted."""
_MAX_PRINTED_SPANS = 3
_MAX_PRINTED_CHANNELS = 30
_SPAN_TITLES: dict[SpanKind, str] = {
    "outage": "Outages",
    "frozen": "Frozen feed",
    "stuck": "Stuck sensor",
}


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Sentinel(_FrozenModel):
    """A value that means "no reading" in one channel or, if `channel` is None, in all."""

    channel: str | None
    channel_index: int | None = Field(ge=0)
    value: float


class Span(_FrozenModel):
    """The first and last window of a span: ISO timestamps, or `window N` for undated data."""

    start: str
    end: str
    machine: str | None = None


class SpanGroup(_FrozenModel):
    """The spans of one kind in one channel or, if `channel` is None, in the whole feed."""

    kind: SpanKind
    channel: str | None = None
    span_count: int
    window_count: int
    longest: tuple[Span, ...] = Field(max_length=MAX_FEED_SPANS)
    """The longest spans, longest first."""

    def format_line(self) -> str:
        subject = _SPAN_TITLES[self.kind] + (f" {self.channel!r}" if self.channel else "")
        spans = [
            f"{span.start} to {span.end}" + (f" on {span.machine!r}" if span.machine else "")
            for span in self.longest[:_MAX_PRINTED_SPANS]
        ]
        remainder = self.span_count - len(spans)
        return (
            f"{subject}, removed from {format_count(self.window_count, 'training window')}: "
            f"{', '.join(spans)}{f' and {remainder:,} more' if remainder else ''}."
        )


class AuditRecord(_FrozenModel):
    window_count: int = 0
    """The number of windows that were audited, including the excluded ones."""
    excluded_window_count: int = 0
    counters: tuple[str, ...] = ()
    dead_sensors: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    """Channels with one value that may be a setpoint or an idle state. They stay monitored."""
    angles: dict[str, float] = {}
    """The period of each circular channel, in its own unit."""
    sentinels: tuple[Sentinel, ...] = ()
    spans: tuple[SpanGroup, ...] = ()

    @property
    def is_empty(self) -> bool:
        """True if no audit has run, as for a bundle of format 1."""
        return not self.window_count

    @property
    def unused_channels(self) -> tuple[str, ...]:
        """The channels that the guard does not monitor and that trained pipelines do not use."""
        return (*self.counters, *self.dead_sensors)

    def find_unused_channels(self, channels: Sequence[str]) -> Bools:
        """Return a mask of the `channels` that are `unused_channels`."""
        unused_channels = set(self.unused_channels)
        return np.array([name in unused_channels for name in channels])

    def get_angle_periods(self, channels: Sequence[str]) -> Floats:
        """Return the period of each of `channels`, which is 0 unless it is an angle."""
        return np.array([self.angles.get(name, 0) for name in channels], np.float32)

    def mask_sentinels(self, windows: Windows) -> Windows:
        """Return `windows` with NaN for `sentinels`, the standard sentinels and infinities.

        A window's result does not depend on the other windows. `windows` is never modified, and is
        returned itself if it has no such value.
        """
        masked = replace_sentinels_with_nan(windows)
        for value in {sentinel.value for sentinel in self.sentinels}:
            is_sentinel = masked == np.float32(value)
            if is_sentinel.any():
                indices = {entry.channel_index for entry in self.sentinels if entry.value == value}
                if None not in indices:
                    is_sentinel[:, [i not in indices for i in range(windows.shape[1])]] = False
                if is_sentinel.any():
                    masked = np.where(is_sentinel, np.float32(np.nan), masked)
        return masked

    def format_lines(self) -> list[str]:
        """Return one sentence for each finding and its handling. It is empty if there is none."""
        channel_lists = {
            "Counters, not monitored": self.counters,
            "Dead sensors, not monitored": self.dead_sensors,
            "Constant channels, still monitored": self.constants,
        }
        names_by_title: dict[str, list[str]] = defaultdict(list)
        for name, period in self.angles.items():
            names_by_title[f"Angles, unwrapped at {period:.6g}"].append(name)
        lines = []
        for sentinel in self.sentinels:
            title = f"Sentinel value {sentinel.value:.10g}, read as missing"
            if sentinel.channel is None:
                lines.append(f"{title} in every channel.")
            else:
                names_by_title[title].append(sentinel.channel)
        return [
            *(
                f"{title}: {format_list(names, _MAX_PRINTED_CHANNELS)}."
                for title, names in (channel_lists | names_by_title).items()
                if names
            ),
            *lines,
            *(group.format_line() for group in self.spans),
        ]
