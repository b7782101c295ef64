"""Runs the audit's checks in order. Each one sees the data that the earlier ones have cleaned."""

from collections import Counter
from dataclasses import replace

import numpy as np

from pipelines.arrays import Bools
from pipelines.data import name_matching
from pipelines.data.audit import overrides, span_detection
from pipelines.data.audit.angle_detection import detect_angle_period, infer_angle_period
from pipelines.data.audit.counter_detection import is_counter
from pipelines.data.audit.dead_sensor_detection import find_dead_sensors, is_constant
from pipelines.data.audit.history import History
from pipelines.data.audit.name_hints import is_temperature
from pipelines.data.audit.record import (
    MAX_CHANNEL_SPANS,
    MAX_FEED_SPANS,
    AuditCheck,
    AuditRecord,
    Sentinel,
    Span,
    SpanGroup,
    SpanKind,
)
from pipelines.data.audit.sentinel_detection import (
    find_sentinel_candidates,
    is_error_code,
    is_implausible,
)
from pipelines.data.dataset import Dataset
from pipelines.data.limits import MAX_CHANNELS
from pipelines.data.sentinel_values import replace_sentinels_with_nan

_MAX_INVALID_ROW_SHARE = 0.25
"""A window with this share of frozen or outage rows is excluded. Fewer such rows become NaN."""
_MAX_SENTINELS = 2 * MAX_CHANNELS


def audit_dataset(dataset: Dataset, previous: AuditRecord | None = None) -> Dataset:
    """Return `dataset` without its invalid values and windows, and with its `audit` set.

    Every channel stays, with its values if it is a counter or a dead sensor. The counters, dead
    sensors, angles and sentinels of `previous`, a bundle's record, are retained. A data set that
    has been audited is returned unchanged.
    """
    if not dataset.audit.is_empty or not len(dataset):
        return dataset
    return _Auditor(dataset, previous or AuditRecord()).run_checks()


class _Auditor:
    def __init__(self, dataset: Dataset, previous: AuditRecord) -> None:
        self._dataset, self._previous, self._options = dataset, previous, dataset.read_options
        self._history = History.from_dataset(
            replace(dataset, x=replace_sentinels_with_nan(dataset.x))
        )
        self._sentinels: dict[tuple[int | None, float], Sentinel] = {}
        self._spans: list[SpanGroup] = []
        self._is_excluded = np.zeros(len(dataset), bool)

    def run_checks(self) -> Dataset:
        history, names = self._history, self._dataset.channels
        given_sentinels = overrides.parse_missing_values(self._options, names)
        for sentinel in (*self._previous.sentinels, *given_sentinels):
            self._mask_sentinel(sentinel.channel_index, sentinel.value)
        ambiguous_sentinels = self._mask_certain_sentinels()
        counters = self._find_counters()
        for channel, value in ambiguous_sentinels:
            peers = [other for other, other_value in ambiguous_sentinels if other_value == value]
            rows = np.flatnonzero(history.values[channel] == np.float32(value))
            if not history.is_machine_state(channel, rows, {*peers, *counters}):
                self._mask_sentinel(channel, value)
        self._remove_outages(counters)
        self._remove_frozen_spans(counters)
        angles = self._find_angles(counters)
        dead = {*self._find_indices(self._previous.dead_sensors)}
        dead |= {*find_dead_sensors(history, self._select_channels("dead", counters))}
        dead -= counters

        unused = counters | dead
        record = AuditRecord(
            window_count=len(self._dataset),
            excluded_window_count=int(self._is_excluded.sum()),
            counters=tuple(names[channel] for channel in sorted(counters)),
            dead_sensors=tuple(names[channel] for channel in sorted(dead)),
            constants=tuple(
                names[channel]
                for channel in self._select_channels("dead", unused)
                if is_constant(history, channel)
            ),
            angles={names[channel]: angles[channel] for channel in sorted(angles.keys() - unused)},
            sentinels=tuple(self._sentinels.values()),
            spans=tuple(self._spans),
        )
        audited = replace(self._dataset, x=history.to_windows(), audit=record)
        return audited.take(~self._is_excluded) if self._is_excluded.any() else audited

    def _select_channels(self, check: AuditCheck, excluded: set[int] | None = None) -> list[int]:
        channels = overrides.select_channels(self._options, self._dataset.channels, check)
        return [channel for channel in channels if channel not in (excluded or ())]

    def _find_indices(self, names: tuple[str, ...]) -> list[int]:
        indices = name_matching.find_name_indices(names, self._dataset.channels)
        return [index for index in indices if index is not None]

    def _mask_sentinel(self, channel: int | None, value: float) -> None:
        name = None if channel is None else self._dataset.channels[channel]
        values = self._history.values if channel is None else self._history.values[channel]
        values[values == np.float32(value)] = np.nan
        self._sentinels[channel, value] = Sentinel(channel=name, channel_index=channel, value=value)

    def _mask_certain_sentinels(self) -> list[tuple[int, float]]:
        """Mask the sentinels that need no more evidence. Return the other (channel, value)s."""
        history = self._history
        candidates = [
            (channel, candidate)
            for channel in self._select_channels("sentinels")
            for candidate in find_sentinel_candidates(
                history.names[channel], history.values[channel], history.is_healthy
            )
        ][:_MAX_SENTINELS]
        channel_counts = Counter(candidate.value for _, candidate in candidates)
        ambiguous = []
        for channel, candidate in candidates:
            is_shared = candidate.value < 0 and channel_counts[candidate.value] >= 3
            if candidate.is_certain or is_shared:
                self._mask_sentinel(channel, candidate.value)
            else:
                ambiguous.append((channel, candidate.value))
        # A code that several channels share is the logger's, and may later appear in any channel.
        for value, count in Counter(value for _, value in self._sentinels).items():
            if count >= 2 and (value < 0 or is_error_code(np.float32(value))):
                self._share_sentinel(value)
        return [
            (channel, value)
            for channel, value in ambiguous
            if not {(channel, value), (None, value)} & self._sentinels.keys()
        ]

    def _share_sentinel(self, value: float) -> None:
        """Mask `value` in every channel whose readings are far from it."""
        channels = [
            channel
            for channel in self._select_channels("sentinels")
            if is_implausible(value, self._history.values[channel])
        ]
        if len(channels) == len(self._dataset.channels):
            self._sentinels = {key: s for key, s in self._sentinels.items() if s.value != value}
            self._mask_sentinel(None, value)
            return
        for channel in channels[: max(_MAX_SENTINELS - len(self._sentinels), 0)]:
            self._mask_sentinel(channel, value)

    def _find_counters(self) -> set[int]:
        history = self._history
        counters = {*self._find_indices((*self._options.counter_columns, *self._previous.counters))}
        given_angles = overrides.parse_angle_columns(self._options, history.names)
        return counters | {
            channel
            for channel in self._select_channels("counters", {*given_angles})
            if is_counter(history, channel) and not self._detect_angle_period(channel)
        }

    def _detect_angle_period(self, channel: int) -> float:
        history = self._history
        return detect_angle_period(
            history.names[channel], history.values[channel], history.is_series_start
        )

    def _find_angles(self, counters: set[int]) -> dict[int, float]:
        history = self._history
        periods = {
            channel: period
            for channel in self._select_channels("angles", counters)
            if (period := self._detect_angle_period(channel))
        }
        for channel, given in overrides.parse_angle_columns(self._options, history.names).items():
            periods[channel] = given or infer_angle_period(history.values[channel])
        return periods | {
            history.names.index(name): period for name, period in self._previous.angles.items()
        }

    def _select_varying_channels(self, check: AuditCheck) -> list[int]:
        return [
            channel
            for channel in self._select_channels(check)
            if not is_constant(self._history, channel)
        ]

    def _remove_outages(self, counters: set[int]) -> None:
        history = self._history
        if channels := self._select_varying_channels("outages"):
            is_blank = np.isnan(history.values).reshape(-1, len(self._dataset), history.steps)
            is_blank_row = is_blank[channels].all((0, 2)).repeat(history.steps) & history.is_healthy
            is_outage = span_detection.find_outage_rows(history, channels, counters)
            self._remove_rows("outage", is_outage | is_blank_row)
        for channel in self._select_channels("sentinels", counters):
            if is_temperature(history.names[channel]) and span_detection.drops_to_zero(
                history, channel
            ):
                self._mask_sentinel(channel, 0)

    def _remove_frozen_spans(self, counters: set[int]) -> None:
        history = self._history
        # A logger that computes a counter itself advances it while the feed is frozen.
        if channels := [c for c in self._select_varying_channels("frozen") if c not in counters]:
            is_frozen = span_detection.find_frozen_rows(history, channels)
            self._remove_rows("frozen", is_frozen | span_detection.find_repeated_windows(history))
        for channel in self._select_channels("stuck", counters):
            is_stuck = span_detection.find_stuck_rows(history, channel, counters)
            if is_stuck.any():
                history.values[channel, is_stuck] = np.nan
                self._record_spans("stuck", channel, is_stuck)

    def _remove_rows(self, kind: SpanKind, is_invalid: Bools) -> None:
        if is_invalid.any():
            self._history.values[:, is_invalid] = np.nan
            shares = is_invalid.reshape(len(self._dataset), -1).mean(1)
            self._is_excluded |= shares >= _MAX_INVALID_ROW_SHARE
            self._record_spans(kind, None, is_invalid)

    def _record_spans(self, kind: SpanKind, channel: int | None, is_invalid: Bools) -> None:
        dataset = self._dataset
        is_affected = is_invalid.reshape(len(dataset), -1).any(1)
        edges = np.flatnonzero(np.diff(is_affected, prepend=False, append=False)).reshape(-1, 2)
        longest = edges[np.argsort(edges[:, 0] - edges[:, 1], kind="stable")]
        longest = longest[: MAX_FEED_SPANS if channel is None else MAX_CHANNEL_SPANS]
        self._spans.append(
            SpanGroup(
                kind=kind,
                channel=None if channel is None else dataset.channels[channel],
                span_count=len(edges),
                window_count=int(is_affected.sum()),
                longest=tuple(
                    _build_span(dataset, first, stop - 1) for first, stop in longest.tolist()
                ),
            )
        )


def _build_span(dataset: Dataset, first_window: int, last_window: int) -> Span:
    machine = None if dataset.machine is None else str(dataset.machine[first_window])
    if dataset.time is None:
        return Span(start=f"window {first_window}", end=f"window {last_window}", machine=machine)
    end_times = dataset.time if dataset.last_time is None else dataset.last_time
    start, end = (
        str(time.astype("M8[s]")) for time in (dataset.time[first_window], end_times[last_window])
    )
    return Span(start=start, end=end, machine=machine)
