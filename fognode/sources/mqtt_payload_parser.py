"""Extracts a bundle's channels from the MQTT payload formats that IoT gateways and PLCs send."""

import contextlib
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from fognode.sources import scalar_parsing
from fognode.sources.channel_origins import Origin
from fognode.sources.message_quality import MessageQuality
from fognode.sources.payload_walker import MatchedValue, PayloadWalker, QualityField, Scope
from fognode.sources.tag_matching import KeyRole, TagMatcher
from pipelines.arrays import Floats, Ints
from pipelines.data import clock_steps, name_matching
from pipelines.data.dataset import ReadOptions
from pipelines.data.run_state import RunState, evaluate_run_condition, format_incomparable_flag
from pipelines.data.tag_samples import TagSamples
from pipelines.data.value_parsing import parse_run_condition
from pipelines.errors import InputError

MAX_PAYLOAD_BYTES = 2 << 20
MAX_VALUES = 4_000_000
"""The limit on a message's rows times the bundle's channels."""

_LAYOUT_ROLES: tuple[KeyRole, ...] = ("time", "machine", "group", "tag", "value", "quality")


class NamedValue(NamedTuple):
    """A tag's sample from a binary payload."""

    name: str
    value: Any
    time_ms: int | None = None
    quality: Any = None


@dataclass(frozen=True)
class RowGroup:
    samples: TagSamples
    from_tags: bool = False
    """Whether each channel arrived as its own entry in a list of tags."""
    from_arrays: bool = False
    """Whether each channel arrived as one array."""
    array_time_us: int | None = None
    """The one timestamp of those arrays, if they have one."""


@dataclass
class ParsedMessage:
    row_groups: list[RowGroup] = field(default_factory=list)
    origins: dict[int, list[Origin]] = field(default_factory=dict)
    """By field, the paths that its values came from, in order."""
    has_other_tags: bool = False
    """Whether the message names other tags or devices than this source's."""
    flag_error: str = ""
    """Why the running flag could not be evaluated."""


@dataclass
class _Row:
    cells: dict[int, Any]
    time: int | list[Any] | None
    """Unix microseconds, or the unparsed timestamps of arrays."""
    group: str | None
    is_tag: bool
    has_arrays: bool = False


class PayloadParser:
    def __init__(
        self, channels: Sequence[str], read_options: ReadOptions, tags: Mapping[str, str]
    ) -> None:
        self._channels, self._read_options = tuple(channels), read_options
        fields = list(channels)
        self.running_field: int | None = None
        """The running flag's field: a channel's index, or else the index after the channels."""
        if read_options.running:
            flag_name = parse_run_condition(read_options.running)[0]
            if name_matching.find_name_index(flag_name, fields) is None:
                fields.append(flag_name)
            self.running_field = name_matching.find_name_index(flag_name, fields)
        role_keys = {role: key for role in _LAYOUT_ROLES if (key := vars(read_options)[role])}
        field_tags = dict(tags)
        for name in tags:
            if name_matching.find_name_index(name, fields) is None and (
                role := _find_role(name, role_keys)
            ):
                role_keys[role] = field_tags.pop(name)
        self.matcher = TagMatcher(fields, field_tags, role_keys)
        self.quality = MessageQuality(read_options)
        self._zone = ZoneInfo(read_options.timezone) if read_options.timezone else UTC
        self._last_time_us = 0
        self.is_optional = np.isin(channels, read_options.optional_channels)
        self._required_channels = set(np.flatnonzero(~self.is_optional).tolist())
        self._whole_path_topics: dict[int, str] = {}

    def is_tag_topic(self, topic: str) -> bool:
        return any(not match.identifiers for match in self.matcher.get_topic_node(topic).matches)

    def find_json_values(self, topic: str, payload: bytes) -> PayloadWalker:
        """Raises `InputError` if `payload` is malformed or over a size limit."""
        walker = PayloadWalker(self.matcher, len(self._channels))
        try:
            content = _decode_payload(payload, allow_plain_text=self.is_tag_topic(topic))
            walker.visit_entry(content, self.matcher.get_topic_node(topic), Scope())
        except RecursionError:
            raise InputError("it is nested too deeply") from None
        return walker

    def find_named_values(self, path: str, tags: Iterable[NamedValue]) -> PayloadWalker:
        """Match `tags`, which belong to the device at `path`."""
        walker = PayloadWalker(self.matcher, len(self._channels), has_other_tags=True)
        device_node = self.matcher.get_topic_node(path)
        for name, value, time_ms, quality in tags:
            qualities = () if quality is None else (QualityField("quality", quality, True),)
            scope = Scope(times=() if time_ms is None else (time_ms,), qualities=qualities)
            walker.visit_tag(value, device_node.get_child(name), scope)
        return walker

    def build_message(self, topic: str, values: list[MatchedValue]) -> ParsedMessage:
        """Convert `values` to rows. Raises `InputError` if one is malformed."""
        message = ParsedMessage()
        rows = _merge_tag_rows(self._iter_rows(self._select_best(topic, values), message))
        self.check_row_count(sum(map(_count_steps, rows)))
        times = [row.time for row in rows if isinstance(row.time, int)]
        if len(times) > 1 and 2 * (np.diff(times) < 0).sum() > len(times) - 1:
            rows.reverse()
        for (has_arrays, *_, stopped), members in itertools.groupby(
            rows, lambda row: self._get_group_key(row, message)
        ):
            if has_arrays:
                for row in members:
                    message.row_groups += self._build_array_groups(row, message)
            else:
                message.row_groups += self._build_row_groups(list(members), stopped)
        return message

    def check_row_count(self, row_count: float) -> None:
        if row_count * len(self._channels) > MAX_VALUES:
            raise InputError(f"its rows are over the limit of {MAX_VALUES:,} values: split it")

    def _select_best(self, topic: str, values: list[MatchedValue]) -> list[MatchedValue]:
        """Drop the matches of a suffix, for a field whose whole path is also known on `topic`."""
        best_ranks: dict[int, int] = {}
        matches = {value.match for value in values}
        for field_index, _, _, rank in matches:
            if rank:
                self._whole_path_topics[field_index] = topic
            min_rank = int(self._whole_path_topics.get(field_index) == topic)
            best_ranks[field_index] = max(best_ranks.get(field_index, min_rank), rank)
        outranked = {match for match in matches if match.rank < best_ranks[match.field]}
        return [value for value in values if value.match not in outranked] if outranked else values

    def _iter_rows(self, values: list[MatchedValue], message: ParsedMessage) -> Iterator[_Row]:
        get_entry_index = operator.attrgetter("entry_index")
        for _, members in itertools.groupby(sorted(values, key=get_entry_index), get_entry_index):
            row, previous_scope = _Row({}, None, None, is_tag=False), None
            for _, match, node, scope, value, is_named_tag in members:
                origins = message.origins.setdefault(match.field, [])
                # A second value in one row is ambiguous even if only a generic key differs.
                is_repeated = match.field in row.cells and origins[-1].path == node.origin
                path = node.format_path() if is_repeated else node.origin
                if not origins or origins[-1] != (path, scope.devices, scope.labels):
                    origins.append(Origin(path, scope.devices, scope.labels))
                row.cells[match.field] = (
                    self.quality.mask_value(value, scope.qualities) if scope.qualities else value
                )
                row.has_arrays = row.has_arrays or isinstance(value, list)
                row.is_tag |= is_named_tag
                if scope is not previous_scope:
                    row.time = self._get_later_time(row.time, scope.times)
                    row.group, previous_scope = scope.group or row.group, scope
            yield row

    def _get_later_time(
        self, time: int | list[Any] | None, candidates: Sequence[Any]
    ) -> int | list[Any] | None:
        """Return the later of `time` and the first of `candidates` that is a timestamp."""
        error = None
        for candidate in candidates:
            if isinstance(candidate, list):
                return candidate
            try:
                if candidate is not None and (time_us := self._parse_time(candidate)) is not None:
                    return time if isinstance(time, list) else max(time or time_us, time_us)
            except InputError as candidate_error:
                error = error or candidate_error
        if error:
            raise error
        return time

    def _parse_time(self, value: object) -> int | None:
        time_format = self._read_options.time_format
        time_us = scalar_parsing.parse_time_us(value, self._zone, time_format, self._last_time_us)
        self._last_time_us = time_us or self._last_time_us
        return time_us

    def _get_group_key(self, row: _Row, message: ParsedMessage) -> tuple[Any, ...]:
        """Return a key that is shared by rows that convert together."""
        if row.has_arrays:
            return True, None
        stopped = None
        if self.running_field is not None and self.running_field in row.cells:
            stopped = self._is_stopped(row.cells[self.running_field], message)
        return False, row.cells.keys(), isinstance(row.time, int), row.group, row.is_tag, stopped

    def _is_stopped(self, flag: object, message: ParsedMessage) -> bool:
        assert self._read_options.running
        state = evaluate_run_condition(self._read_options.running, flag)
        if state is RunState.INCOMPARABLE:
            message.flag_error = format_incomparable_flag(self._read_options.running, flag)
        return state is RunState.STOPPED

    def _build_row_groups(self, rows: list[_Row], stopped: bool | None) -> list[RowGroup]:
        indices = [index for index in rows[0].cells if index < len(self._channels)]
        values = _parse_numbers([[row.cells[index] for index in indices] for row in rows])
        time_us = np.array([row.time for row in rows]) if isinstance(rows[0].time, int) else None
        samples = self._build_samples(values, indices, time_us, rows[0], stopped)
        return [RowGroup(run, from_tags=rows[0].is_tag) for run in _sort_by_time(samples)]

    def _build_array_groups(self, row: _Row, message: ParsedMessage) -> list[RowGroup]:
        indices = [index for index in row.cells if index < len(self._channels)]
        arrays = [row.cells[index] for index in indices]
        lengths = {len(array) if isinstance(array, list) else -1 for array in arrays}
        flags: Any = [] if self.running_field not in row.cells else row.cells[self.running_field]
        if isinstance(flags, list) and flags:
            lengths.add(len(flags))
        if len(lengths) > 1 or -1 in lengths:
            index = max(row.cells, key=lambda index: isinstance(row.cells[index], list))
            raise InputError(
                f"its channels are not arrays of one length. {self.format_element_hint(index)}"
            )
        row_count = lengths.pop() if lengths else 0
        time_us = None
        if isinstance(row.time, list):
            if len(row.time) != row_count:
                raise InputError(f"it has {len(row.time)} timestamps for {row_count} values")
            parsed_times_us = [self._parse_time(timestamp) for timestamp in row.time]
            time_us = None if None in parsed_times_us else np.array(parsed_times_us)
        if not row_count:
            return []
        values = _parse_numbers(arrays).T.reshape(row_count, len(indices))
        samples = self._build_samples(values, indices, time_us, row, None)
        states = [
            self._is_stopped(flag, message)
            for flag in (flags if isinstance(flags, list) else [flags])
        ]
        boundaries = [0, *(np.flatnonzero(np.diff(states)) + 1).tolist(), row_count]
        array_time_us = row.time if isinstance(row.time, int) else None
        return [
            RowGroup(run, from_arrays=True, array_time_us=array_time_us)
            for start, end in itertools.pairwise(boundaries)
            for run in _sort_by_time(
                replace(
                    samples.select_rows(slice(start, end)),
                    stopped=states[start] if states else None,
                )
            )
        ]

    def format_element_hint(self, field_index: int) -> str:
        name = self.matcher.fields[field_index]
        element = f"{self.matcher.tags.get(field_index, name)}[0]"
        return (
            f"If the array of {name!r} holds several sensors rather than time steps, select one "
            f"under `tags`, as in {element!r}"
        )

    def _build_samples(
        self,
        values: Floats,
        indices: list[int],
        time_us: Ints | None,
        row: _Row,
        stopped: bool | None,
    ) -> TagSamples:
        x = np.full((len(values), len(self._channels)), np.nan)
        x[:, indices] = values
        channel_mask = np.zeros(len(self._channels), bool)
        channel_mask[indices] = True
        if (
            not row.is_tag
            and len(self._required_channels) > 1
            and self._required_channels.issubset(indices)
        ):
            channel_mask[:] = True
        return TagSamples(x, channel_mask, time_us, stopped=stopped, group=row.group)


def _find_role(name: str, role_keys: Mapping[KeyRole, str]) -> KeyRole | None:
    """Return the role that the `tags` key `name` refers to, as in `{time: sampled_at}`."""
    for role in _LAYOUT_ROLES:
        names = [role, role_keys.get(role, role), "timestamp" if role == "time" else role]
        if name_matching.find_name_index(name, names) is not None:
            return role
    return None


def _count_steps(row: _Row) -> int:
    if not row.has_arrays:
        return 1
    return max(len(cell) if isinstance(cell, list) else 1 for cell in row.cells.values())


def _merge_tag_rows(rows: Iterable[_Row]) -> list[_Row]:
    """Merge consecutive tags that have the same timestamp."""
    merged: list[_Row] = []
    for row in rows:
        if (
            row.is_tag
            and merged
            and (last := merged[-1]).is_tag
            and (last.time, last.group) == (row.time, row.group)
            and last.cells.keys().isdisjoint(row.cells)
            and not (row.has_arrays or last.has_arrays)
        ):
            last.cells |= row.cells
        else:
            merged.append(row)
    return merged


def _sort_by_time(samples: TagSamples) -> list[TagSamples]:
    """Return `samples` in time order, split wherever their clock steps back."""
    time_us = samples.time_us
    if time_us is None or len(time_us) == 1 or (np.diff(time_us) >= 0).all():
        return [samples]
    return [
        samples.select_rows(rows[np.argsort(time_us[rows], kind="stable")])
        for rows in clock_steps.split_rows(clock_steps.find_epochs(time_us))
    ]


def check_payload_size(payload: bytes | bytearray) -> None:
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InputError(f"it is over the limit of {MAX_PAYLOAD_BYTES >> 20} MiB: split it")


def is_json(payload: bytes | bytearray) -> bool:
    """Return whether `payload` starts as a JSON object or array, after any byte order mark."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*[{[]", payload))


def _decode_payload(payload: bytes, allow_plain_text: bool) -> Any:
    try:
        return json.loads(payload)
    except ValueError as error:
        if (
            allow_plain_text
            and len(payload) < 100
            and payload.isascii()
            and payload.strip()
            and not is_json(payload)
        ):
            return payload.decode()
        raise InputError(f"it is not JSON ({error})") from None


def _parse_numbers(cells: list[list[Any]]) -> Floats:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (array := np.array(cells, float)).ndim == 2:
            return array
    return np.array([[scalar_parsing.parse_number(cell) for cell in row] for row in cells], float)
