"""Drives an `MqttStream` as its connector does, with a simulated clock and no broker."""

import json
from collections import Counter

import numpy as np

from fognode.sources.config import MqttSourceConfig
from fognode.sources.machine_filter import MachineFilter
from fognode.sources.mqtt_stream import MqttStream
from fognode.sources.row_sequencer import StreamSettings
from pipelines.data.dataset import ReadOptions
from pipelines.data.stream_windowing import RowBatch, StreamWindower

TOPIC = "plant/line"


class MessageReplay:
    def __init__(
        self,
        channels=("temp", "pressure", "flow"),
        *,
        tags=None,
        topic=TOPIC,
        machine=None,
        steps=5,
        period_s=1.0,
        resample=False,
        retain=True,
        **read_options,
    ):
        options = ReadOptions(**read_options)
        self._settings = StreamSettings(channels, steps, options, period_s, 30, resample)
        self._config = MqttSourceConfig(
            url="mqtt://127.0.0.1", topic=topic, tags=tags or {}, retain=retain
        )
        self._machine = machine
        self.now, self.active_at = 0.0, None
        self.problems, self.dropped, self.silence_hint = {}, Counter(), ""
        self._row_batches, self._stored_values = [], {}
        self.stream = None
        self.restart()

    def restart(self):
        """Replace the stream by one that has only the stored state."""
        if self.stream:
            self._stored_values |= self.stream.export_state()
        machine_filter = MachineFilter(self._machine or "press-1", bool(self._machine))
        self.stream = MqttStream(self._settings, self._config, machine_filter, self.now)
        self.stream.restore_state(lambda key: self._stored_values.get(key, b""), self.now)
        self.stream.sparkplug.handle_connect()

    def publish(self, content, topic=TOPIC, *, retained=False, delay_s=0.001):
        payload = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.now += delay_s
        self.stream.process_message(topic, payload, retained, self.now)
        self.advance_clock(0)

    def advance_clock(self, duration_s):
        self.now += duration_s
        update = self.stream.pop_update(self.now)
        output = update.output
        self._row_batches += output.rows
        self.dropped += output.dropped_counts
        self.silence_hint = output.silence_hint or self.silence_hint
        if output.has_new_values or output.confirms_stop:
            self.active_at = self.now
        self.problems |= {
            name: problem and str(problem.cause) for name, problem in update.problems.items()
        }
        self.problems = {name: cause for name, cause in self.problems.items() if cause}

    def get_rows(self, wait_s=20):
        """Return all rows, after the waiting ones have had `wait_s` to time out."""
        self.advance_clock(wait_s)
        no_rows = np.zeros((0, len(self._settings.channels)), np.float32)
        return np.concatenate([no_rows, *(batch.x for batch in self._row_batches)])

    def get_times(self):
        return RowBatch.from_batches(self._row_batches).time

    def get_windows(self):
        self.advance_clock(20)
        windower = StreamWindower(self._settings.steps, 0)
        window_batches = filter(None, map(windower.add_rows, self._row_batches))
        return np.concatenate([window_batch.x for window_batch in window_batches])
