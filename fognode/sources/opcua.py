"""Polls an OPC UA server: all nodes each period, in one request if the server allows it.

Unlike a subscription, polling gives simultaneous values, gives rows when no value changes, and
checks the server's liveness each time.
"""

import asyncio
import math
import time
from collections.abc import Mapping

import numpy as np
from asyncua import ua
from asyncua.ua.status_codes import get_name_and_doc

from fognode.sources import opcua_client, scalar_parsing
from fognode.sources.config import OpcUaSourceConfig
from fognode.sources.connector import SourceContext
from fognode.sources.mqtt_payload_parser import MAX_VALUES
from fognode.sources.opcua_clock import SourceClock
from fognode.sources.row_counts import DropReason
from fognode.sources.spool import Offsets
from fognode.sources.spooled_connector import SpooledConnector
from pipelines.arrays import Floats, Ints
from pipelines.data import name_matching
from pipelines.data.quality_codes import classify_opc_ua_status
from pipelines.data.run_state import RunState, evaluate_run_condition, format_incomparable_flag
from pipelines.data.stream_windowing import RowBatch
from pipelines.data.value_parsing import parse_run_condition
from pipelines.data.windowing import GAP_PERIODS
from pipelines.errors import InputError

MIN_PERIOD_S = 0.005
_TRIGGER_PERIOD_S = 0.1
_COMMIT_INTERVAL_S = 0.25
"""Rows that arrive within this interval share one disk write."""
_LAST_EPOCH_YEAR = 1970
"""A server with no clock sends the epoch of OPC UA or of Unix."""
_STATUS_CODE_MASK = 0xFFFF0000
"""Clears a status code's flag bits, since asyncua cannot name a code that has them set."""
_INVALID_NODE_STATUSES = (
    "BadNodeIdUnknown",
    "BadNodeIdInvalid",
    "BadNotReadable",
    "BadUserAccessDenied",
)

type _DataValues = Mapping[int | str, ua.DataValue]
"""Keyed by channel index, "running" and "trigger"."""


class OpcUaConnector(SpooledConnector):
    def __init__(self, context: SourceContext, config: OpcUaSourceConfig) -> None:
        super().__init__(context)
        self._config, self._read_options = config, context.read_options
        self._trigger_key = f"{context.role}/trigger"
        self._starts_segment = True
        self._pending_rows: list[RowBatch] = []
        self._stored_at = 0.0

    @property
    def name(self) -> str:
        return self._config.url

    def _read_until_stopped(self) -> None:
        self.context.spool.check_row_capacity()
        try:
            asyncio.run(self._poll_server())
        except TimeoutError:
            raise InputError("the server did not respond in time") from None
        finally:
            self._flush_rows({})

    async def _poll_server(self) -> None:
        node_ids, period_s = self._get_node_ids(), self._get_polling_period_s()
        self._last_trigger_value = self.context.spool.get_offset(self._trigger_key)
        async with await opcua_client.create_client(self._config) as client:
            nodes = {
                key: client.get_node(await opcua_client.resolve_node_id(client, node_id))
                for key, node_id in node_ids.items()
            }
            self._flag_names = (
                await opcua_client.read_enumeration_names(client, nodes["running"])
                if "running" in nodes
                else {}
            )
            requests = await opcua_client.split_into_requests(client, list(nodes.values()))
            self._clock = SourceClock(period_s)
            started_at, started_us, step = time.monotonic(), time.time_ns() // 1000, 0
            self._starts_segment = True
            while not self._stopping.is_set():
                responses = [
                    value for request in requests for value in await client.read_attributes(request)
                ]
                data_values = dict(zip(node_ids, responses, strict=True))
                self.context.spool.check_row_capacity()
                self._process_values(data_values, started_us + round(step * period_s * 1e6))
                if time.monotonic() + period_s > self._stored_at + _COMMIT_INTERVAL_S:
                    self._flush_rows({})
                self._failure = None
                # Missed polling ticks are skipped.
                next_step = max(step + 1, math.floor((time.monotonic() - started_at) / period_s))
                self._starts_segment |= not self._config.trigger and next_step - step > GAP_PERIODS
                step = next_step
                while (wait_s := started_at + step * period_s - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait_s, 0.25))
                    if self._stopping.is_set():
                        return
                clock_offset_s = time.time() - started_us / 1e6 - (time.monotonic() - started_at)
                if abs(clock_offset_s) > 5:  # The wall clock was stepped.
                    started_us += round(clock_offset_s * 1e6)

    def _get_node_ids(self) -> dict[int | str, str]:
        """Return the node ids, keyed by channel index, "running" and "trigger"."""
        manifest, configured_nodes = self.context.manifest, self._config.nodes
        keys, nodes = list(configured_nodes), list(configured_nodes.values())
        indices = [name_matching.find_name_index(channel, keys) for channel in manifest.channels]
        if missing_channels := [
            channel
            for channel, index in zip(manifest.channels, indices, strict=True)
            if index is None and channel not in self._read_options.optional_channels
        ]:
            raise InputError(
                f"the bundle needs {name_matching.format_list(missing_channels)}: "
                "add each under `nodes`"
            )
        node_ids: dict[int | str, str] = {
            channel_index: nodes[node_index]
            for channel_index, node_index in enumerate(indices)
            if node_index is not None
        }
        if self._read_options.running:
            running_key = parse_run_condition(self._read_options.running)[0]
            if (running_index := name_matching.find_name_index(running_key, keys)) is not None:
                node_ids["running"] = nodes[running_index]
        return node_ids | ({"trigger": self._config.trigger} if self._config.trigger else {})

    def _get_polling_period_s(self) -> float:
        if self._config.trigger:
            return max(MIN_PERIOD_S, self.context.source.period_s or _TRIGGER_PERIOD_S)
        if self._period_s is None:
            raise InputError(
                "the bundle's training data had no timestamps: add period_s, or a trigger"
            )
        if self._period_s < MIN_PERIOD_S:
            raise InputError(
                f"the period of {self._period_s:g} s is below the {MIN_PERIOD_S:g} s minimum for "
                "polling: expose the nodes as arrays, and add a trigger"
            )
        return self._period_s

    def _process_values(self, data_values: _DataValues, polled_us: int) -> None:
        is_stopped, offsets = self._is_machine_stopped(data_values), {}
        self._starts_segment |= is_stopped
        if "trigger" in data_values:
            trigger_value = self._get_usable_value(data_values["trigger"])
            if trigger_value is None and not is_stopped:
                raise InputError(
                    f"the trigger has no value ({_get_status_name(data_values['trigger'])})"
                )
            encoded_value = repr(trigger_value).encode()
            if trigger_value is None or encoded_value == self._last_trigger_value:
                if is_stopped:
                    self._record_stopped_rows(np.zeros((0, len(self.context.manifest.channels))))
                return
            offsets[self._trigger_key] = self._last_trigger_value = encoded_value
        x = self._build_rows(data_values)
        time_us = self._get_row_times_us(data_values, polled_us, len(x))
        if is_stopped:
            self._record_stopped_rows(x)
            self._count_dropped_rows(DropReason.STOPPED, max(len(x), 1))
        elif not np.isfinite(x).any():
            self._starts_segment = True
            self._count_dropped_rows(DropReason.NO_VALUES, max(len(x), 1))
        else:
            self._record_running_rows()
            self._pending_rows.append(
                RowBatch.from_values(x, time_us, starts_segment=self._starts_segment or len(x) > 1)
            )
            self._starts_segment = False
        if offsets:
            self._flush_rows(offsets)

    def _is_machine_stopped(self, data_values: _DataValues) -> bool:
        if not (condition := self._read_options.running) or "running" not in data_values:
            return False
        flag = self._get_usable_value(data_values["running"])
        if type(flag) is int and flag in self._flag_names:
            flag = f"{self._flag_names[flag]}_{flag}"
        state = evaluate_run_condition(condition, flag)
        if state is RunState.INCOMPARABLE:
            self._record_rejection("running", format_incomparable_flag(condition, flag))
        elif (status_name := _get_status_name(data_values["running"])) in _INVALID_NODE_STATUSES:
            self._record_rejection("running", f"its node has status {status_name}")
        return state is RunState.STOPPED

    def _get_row_times_us(
        self, data_values: _DataValues, polled_us: int, row_count: int
    ) -> Ints | None:
        source_times_us = {
            key: round(timestamp.timestamp() * 1e6)
            for key, data_value in data_values.items()
            if self._config.timestamps == "source"
            and (timestamp := data_value.SourceTimestamp)
            and timestamp.year > _LAST_EPOCH_YEAR
            and self._get_usable_value(data_value) is not None
        }
        if not self._config.trigger:
            return np.full(row_count, self._clock.get_row_time_us(polled_us, source_times_us))
        # Triggered rows follow each other at any interval, which timestamps would make a gap.
        if source_times_us and row_count >= self.context.manifest.steps:
            return np.full(row_count, max(source_times_us.values()))
        return None

    def _flush_rows(self, offsets: Offsets) -> None:
        rows, self._pending_rows = self._pending_rows, []
        if rows or self._dropped_counts:
            self._spool_rows(rows, offsets)
            self._stored_at = time.monotonic()

    def _get_usable_value(self, data_value: ua.DataValue) -> object:
        code = data_value.StatusCode.value if data_value.StatusCode else 0
        is_usable = (
            classify_opc_ua_status(code).is_usable
            or _get_status_name(data_value) in self._read_options.good_quality
        )
        return data_value.Value.Value if is_usable and data_value.Value else None

    def _build_rows(self, data_values: _DataValues) -> Floats:
        """Return values of shape (rows, channels), with NaN for a node that has a bad status.

        There is one row unless the nodes hold arrays.
        """
        columns: list[list[float]] = []
        for index, channel in enumerate(self.context.manifest.channels):
            if (data_value := data_values.get(index)) is None:
                columns.append([])
                continue
            value = self._get_usable_value(data_value)
            try:
                if _get_status_name(data_value) in _INVALID_NODE_STATUSES:
                    raise InputError(f"its node has status {_get_status_name(data_value)}")
                if isinstance(value, list) and not self._config.trigger:
                    raise InputError("its node holds an array, which needs a trigger")
                columns.append(
                    [
                        scalar_parsing.parse_number(cell)
                        for cell in (value if isinstance(value, list) else [value])
                    ]
                )
                self._rejections.pop(channel, None)
            except InputError as error:
                self._record_rejection(channel, error.message)
                columns.append([])
            if value is None:
                self._silence_hint = f"{channel} has status {_get_status_name(data_value)}"
        row_count = max(map(len, columns))
        if row_count * len(columns) > MAX_VALUES:
            raise InputError(f"its arrays are over the limit of {MAX_VALUES:,} values per read")
        columns = [column * row_count if len(column) == 1 else column for column in columns]
        return np.array(
            [column if len(column) == row_count else [np.nan] * row_count for column in columns]
        ).T


def _get_status_name(data_value: ua.DataValue) -> str:
    return get_name_and_doc(
        data_value.StatusCode.value & _STATUS_CODE_MASK if data_value.StatusCode else 0
    )[0]
