"""Turns a subscription's messages into ordered rows. It does no I/O, and the clock is an argument.

Every row of a message is emitted, is still waiting, or is counted under a `DropReason`.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fognode.sources.channel_origins import ChannelOrigins, Origin
from fognode.sources.config import MqttSourceConfig
from fognode.sources.machine_filter import MachineFilter
from fognode.sources.message_quality import OPC_DA_GOOD
from fognode.sources.mqtt_payload_parser import (
    ParsedMessage,
    PayloadParser,
    check_payload_size,
    is_json,
)
from fognode.sources.payload_walker import MatchedValue, PayloadWalker
from fognode.sources.recent_keys import RecentKeys
from fognode.sources.row_counts import DropReason
from fognode.sources.row_sequencer import RowSequencer, SequencedRows, StreamSettings
from fognode.sources.sparkplug_session import (
    BirthMissing,
    MetricsInvalidated,
    MetricsReceived,
    SparkplugFilter,
    SparkplugSessions,
    is_sparkplug_topic,
)
from pipelines.data import name_matching
from pipelines.errors import InputError

_STORED_ROW_KEY_COUNT = 512
_MIN_ROWS_FOR_UNMATCHED_TAG = 10
_MAX_REPORTED_TAGS = 5
_UNMATCHED_TAG_REPORT_INTERVAL_S = 5.0
_REBIRTH_GRACE_S = 5.0
"""How long a Sparkplug node has to answer a rebirth request before its problem is reported."""


class Problem(NamedTuple):
    """Unusable input, to report to the operator."""

    input_name: str
    cause: str
    payload: bytes | None = None
    """The rejected message, to store as a dead letter."""
    grace_s: float = 0.0


@dataclass
class StreamUpdate:
    output: SequencedRows
    problems: dict[str, Problem | None] = field(default_factory=dict)
    """By input name. None withdraws an earlier problem."""
    rejected_messages: list[Problem] = field(default_factory=list)


class MqttStream:
    def __init__(
        self,
        settings: StreamSettings,
        config: MqttSourceConfig,
        machine_filter: MachineFilter,
        now: float,
    ) -> None:
        self._settings, self._config, self._machine_filter = settings, config, machine_filter
        self._parser = PayloadParser(settings.channels, settings.read_options, config.tags)
        self._sequencer = RowSequencer(settings, self._parser, now)
        self._origins = ChannelOrigins(self._parser.matcher.fields, settings.silence_s)
        self._retained_origins: dict[int, Origin] = {}
        self.sparkplug = SparkplugSessions(
            SparkplugFilter.from_topic(config.topic) or SparkplugFilter(), self._has_channel
        )
        self._seen_messages = RecentKeys()
        self._unmatched_tags = set(self._parser.matcher.tags)
        """The fields whose `tags` entry has never matched."""
        self._has_matched = False
        self._unmatched_topics: set[str] = set()
        self._first_message_at: float | None = None
        self.data_message_count = 0
        """The number of live messages that supplied a field."""
        self._row_count = 0
        self._tags_reported_at = -math.inf
        self._problems: dict[str, Problem | None] = {}
        self._rejected_messages: list[Problem] = []
        self._dropped_counts = Counter[str]()
        self._silence_hint = ""
        self.offline_cause = ""
        """Why the Sparkplug device is offline, or ""."""

    @property
    def waiting_row_count(self) -> int:
        return self._sequencer.waiting_row_count

    def process_message(self, topic: str, payload: bytes, is_retained: bool, now: float) -> None:
        if not payload or (is_retained and not self._config.retain):
            return
        try:
            if is_sparkplug_topic(topic) and not is_json(payload):
                self._process_sparkplug(topic, payload, is_retained, now)
            else:
                self._process_json(topic, payload, is_retained, now)
        except InputError as error:
            self._reject_message(Problem(topic, error.message, payload))

    def end_segment(self, now: float) -> None:
        self._sequencer.end_segment(now)

    def pop_update(self, now: float) -> StreamUpdate:
        """Return the output since the last call, including the rows that time out at `now`."""
        self._process_sparkplug_events(now)
        output = self._sequencer.pop_rows(now)
        output.dropped_counts += self._dropped_counts
        output.silence_hint = output.silence_hint or self._silence_hint
        # A Sparkplug node that is online publishes nothing while its values are constant.
        output.confirms_stop |= self._sequencer.is_stopped and self.sparkplug.has_online_channel
        self._row_count += sum(map(len, output.rows)) + output.dropped_counts[DropReason.STOPPED]
        self._report_unmatched_tags(now)
        if self._parser.quality.has_unknown_code:
            self._parser.quality.has_unknown_code = False
            self._add_problem(Problem("quality", self._parser.quality.decoder.format_notes()[-1]))
        update = StreamUpdate(output, self._problems, self._rejected_messages)
        self._problems, self._rejected_messages = {}, []
        self._dropped_counts, self._silence_hint = Counter(), ""
        return update

    def export_state(self) -> dict[str, bytes]:
        """Return the state for `restore_state`, by key suffix. Spools store these keys."""
        state: dict[str, Any] = self._sequencer.export_state() | {
            "layout": self._get_layout(),
            "selection": self._get_selection(),
            "unmatched": sorted(self._unmatched_tags),
            "quality": self._parser.quality.observed_codes,
            "sparkplug": self.sparkplug.export_sequences(),
        }
        state["said"] |= {
            "named": self._machine_filter.is_named,
            "device": self._machine_filter.is_device,
        }
        values = {
            "": json.dumps(state).encode(),
            "/seen": self._sequencer.seen_rows.to_bytes(_STORED_ROW_KEY_COUNT),
        }
        if self.sparkplug.has_new_births:
            self.sparkplug.has_new_births = False
            values["/births"] = json.dumps(self.sparkplug.export_births()).encode()
        return values

    def restore_state(self, read_value: Callable[[str], bytes], now: float) -> None:
        """`read_value` returns the stored value of a key suffix, or b""."""
        state = json.loads(read_value("") or b"{}")
        if state.get("layout") == self._get_layout():
            self._sequencer.restore_state(state, now)
        self._machine_filter.is_named = state.get("said", {}).get("named", False)
        if state.get("selection") != self._get_selection():
            self.sparkplug.has_new_births = True
            return
        self._sequencer.seen_rows = RecentKeys(read_value("/seen"))
        self._machine_filter.is_device = state["said"]["device"]
        self._unmatched_tags = set(state["unmatched"])
        self._parser.quality.observe_codes(state["quality"])
        births = json.loads(read_value("/births") or b"{}")
        self.sparkplug.restore_state(births, state["sparkplug"], now)

    def _get_layout(self) -> list[Any]:
        return [list(self._settings.channels), self._settings.period_s]

    def _get_selection(self) -> list[Any]:
        """Return the settings that determine which values are read."""
        config, fields = self._config, list(self._parser.matcher.fields)
        machine, is_resampled = self._machine_filter.machine, self._settings.stamps_on_arrival
        return [config.topic, config.tags, fields, machine, is_resampled]

    def _process_json(self, topic: str, payload: bytes, is_retained: bool, now: float) -> None:
        is_own_topic = topic == self._config.topic or self._parser.is_tag_topic(topic)
        if is_own_topic or is_json(payload):
            check_payload_size(payload)
            walker = self._parser.find_json_values(topic, payload)
            is_new = self._seen_messages.add_content(topic.encode() + payload)
            if self._add_values(topic, walker, now, is_retained=is_retained, is_new=is_new):
                return
            if is_own_topic and not (walker.has_other_tags and self._has_matched):
                if walker.has_other_tags and len(self._unmatched_topics) < 100:
                    self._unmatched_topics.add(topic)
                raise InputError(f"{self._format_no_match()}. Map them under `tags`")
        self._silence_hint = f"{topic[:200]}: {self._format_no_match()}"

    def _format_no_match(self) -> str:
        matcher = self._parser.matcher
        patterns = [matcher.tags.get(*item) for item in enumerate(self._settings.channels)]
        return f"it holds none of {name_matching.format_list(patterns, 4)}"

    def _add_values(
        self, topic: str, walker: PayloadWalker, now: float, *, is_retained: bool, is_new: bool
    ) -> bool:
        """Add the rows of one message. Return whether any of its values matched a field."""
        if self._first_message_at is None:
            self._first_message_at = now
        if not walker.values:
            return False
        if not (values := self._machine_filter.select_values(walker.values)):
            self._silence_hint = f"{topic[:200]}: it is not of {self._machine_filter.machine!r}"
            return True
        self._record_matches(values)
        message = self._parser.build_message(topic, values)
        if is_retained:
            self._seed_values(message, now)
            return True
        try:
            if self._origins.register_origins(message.origins, now):
                all_channels = np.ones(len(self._settings.channels), bool)
                self._sequencer.invalidate_values(all_channels, has_flag=False, now=now)
            for row_group in message.row_groups:
                self._sequencer.check_row_group(row_group)
        except InputError:
            self._sequencer.end_segment(now)
            raise
        for row_group in message.row_groups:
            self._sequencer.add_row_group(row_group, now, is_new_message=is_new)
        self.data_message_count += 1
        if message.flag_error:
            self._add_problem(Problem("running", message.flag_error))
        return True

    def _seed_values(self, message: ParsedMessage, now: float) -> None:
        """Use the retained `message` as initial values, unless two paths offer the same field."""
        is_ambiguous = np.zeros(len(self._parser.matcher.fields), bool)
        for field_index, origins in message.origins.items():
            first_origin = self._retained_origins.setdefault(field_index, origins[0])
            is_ambiguous[field_index] = any(origin[:2] != first_origin[:2] for origin in origins)
        flag_field = self._parser.running_field
        for row_group in message.row_groups:
            samples = row_group.samples
            x = np.where(is_ambiguous[: samples.x.shape[1]], np.nan, samples.x)
            stopped = (
                False if flag_field is not None and is_ambiguous[flag_field] else samples.stopped
            )
            self._sequencer.seed_values(replace(samples, x=x, stopped=stopped), now)

    def _record_matches(self, values: Iterable[MatchedValue]) -> None:
        if self._unmatched_tags:
            for field_index in self._unmatched_tags.intersection(
                value.match.field for value in values
            ):
                self._unmatched_tags.remove(field_index)
                self._problems[self._get_tag_input_name(field_index)] = None
        self._has_matched = True
        while self._unmatched_topics:
            self._problems[self._unmatched_topics.pop()] = None

    def _report_unmatched_tags(self, now: float) -> None:
        """Report each `tags` entry that has not matched in a window of rows, or in `silence_s`."""
        if self._first_message_at is None or (
            self._row_count < max(self._settings.steps, _MIN_ROWS_FOR_UNMATCHED_TAG)
            and now - self._first_message_at < self._settings.silence_s
        ):
            return
        if now < self._tags_reported_at + _UNMATCHED_TAG_REPORT_INTERVAL_S:
            return
        matcher, self._tags_reported_at = self._parser.matcher, now
        for field_index in sorted(self._unmatched_tags)[:_MAX_REPORTED_TAGS]:
            cause = f"{matcher.tags[field_index]!r} has not matched any value"
            if paths := matcher.suggest_paths(field_index):
                cause += f". The messages have {name_matching.format_list(paths)}"
            self._add_problem(Problem(self._get_tag_input_name(field_index), cause))

    def _get_tag_input_name(self, field_index: int) -> str:
        return f"tags.{self._parser.matcher.fields[field_index]}"

    def _process_sparkplug(self, topic: str, payload: bytes, is_retained: bool, now: float) -> None:
        check_payload_size(payload)
        if "DATA/" in topic and not self._seen_messages.add_content(topic.encode() + payload):
            self._dropped_counts[DropReason.DUPLICATE] += 1
            self._silence_hint = "it only repeats earlier messages"
            return
        self.sparkplug.handle_message(topic, payload, is_retained, now)
        self._process_sparkplug_events(now)

    def _process_sparkplug_events(self, now: float) -> None:
        for event in self.sparkplug.pop_events(now):
            match event:
                case MetricsReceived():
                    self._add_metrics(event, now)
                case MetricsInvalidated():
                    self._invalidate_metrics(event, now)
                case BirthMissing(path):
                    self._dropped_counts[DropReason.INVALID] += 1
                    cause = (
                        "it uses aliases that no received birth defines. Let this client publish "
                        "NCMD rebirth requests, or make the edge node publish a birth"
                    )
                    self._add_problem(Problem(path, cause, grace_s=_REBIRTH_GRACE_S))

    def _add_metrics(self, event: MetricsReceived, now: float) -> None:
        self._sequencer.held_values.is_report_by_exception = True
        if OPC_DA_GOOD not in self._parser.quality.observed_codes:
            self._parser.quality.observe_codes([OPC_DA_GOOD])  # In Sparkplug, 0 is always bad.
        self._dropped_counts[DropReason.LATE] += event.late_count
        if event.is_birth:
            self._problems[event.path] = None
        try:
            walker = self._parser.find_named_values(event.path, event.values)
            if self._add_values(event.path, walker, now, is_retained=False, is_new=True):
                self.offline_cause = ""
            else:
                self._silence_hint = f"{event.path[:200]}: {self._format_no_match()}"
        except InputError as error:
            self._reject_message(Problem(event.path, error.message))

    def _invalidate_metrics(self, event: MetricsInvalidated, now: float) -> None:
        fields = self._find_fields(event.path, event.names)
        channel_mask = np.isin(np.arange(len(self._settings.channels)), list(fields))
        self._sequencer.invalidate_values(channel_mask, self._parser.running_field in fields, now)
        if event.is_offline:
            self.offline_cause = f"{event.path}: {event.cause}"
        else:
            self._add_problem(Problem(event.path, event.cause, grace_s=_REBIRTH_GRACE_S))

    def _has_channel(self, path: str, names: list[str]) -> bool:
        return bool(self._find_fields(path, names))

    def _find_fields(self, path: str, names: list[str]) -> set[int]:
        """Return the fields that the metrics `names` of the device at `path` can supply."""
        fields = set[int]()
        for node in map(self._parser.matcher.get_topic_node(path).get_child, names):
            elements = [
                node.get_element(index, is_optional=False) for index in node.element_indices
            ]
            matches = (match for candidate in (node, *elements) for match in candidate.matches)
            fields |= {match.field for match in matches if not match.identifiers}
        return fields

    def _reject_message(self, problem: Problem) -> None:
        self._dropped_counts[DropReason.INVALID] += 1
        self._rejected_messages.append(problem)
        self._add_problem(problem)

    def _add_problem(self, problem: Problem) -> None:
        self._problems[problem.input_name] = problem
