"""Samples a node's runtime metrics on a timer.

The processor's sensors are read on a separate thread. A driver that blocks would otherwise delay
a sample, and so make a link failure look like a paused process.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fognode.telemetry.counters import CounterReader
from fognode.telemetry.processor import ProcessorReading, ProcessorSensors
from fognode.telemetry.timed_lock import ThreadClock, ThreadTimes, TimedLock
from pipelines.arrays import Floats
from pipelines.runtime_metrics import FAIR_METRICS, RuntimeSample

SAMPLE_INTERVAL_S = 0.25
BACKLOG_LENGTH = 2400
"""Ten minutes of samples, retained for delivery after a link outage."""
PAUSE_THRESHOLD_S = 0.6
"""A longer gap between samples means that the process was not running."""
_SENSOR_INTERVAL_S, _MAX_SENSOR_AGE_S = 1.0, 5.0


class TimedSample(NamedTuple):
    monotonic_time: float
    unix_time: float
    sample: RuntimeSample


class TelemetrySampler:
    """Samples on background threads while its `with` block runs."""

    def __init__(
        self,
        get_simulated_temperature_c: Callable[[], float | None] = lambda: None,
        sensors: ProcessorSensors | None = None,
    ) -> None:
        self.inference_lock, self.load_lock = TimedLock(), TimedLock()
        """The executor holds these while it works, so that the samples include that time."""
        self._get_simulated_temperature_c = get_simulated_temperature_c
        self._sensors = sensors or ProcessorSensors()
        self._latest_reading = -math.inf, ProcessorReading()
        self._samples: deque[TimedSample] = deque(maxlen=BACKLOG_LENGTH)
        self._sampled_at = self._running_since = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._run_sampling_loop, name="telemetry", daemon=True
        )

    def __enter__(self) -> TelemetrySampler:
        threading.Thread(target=self._run_sensor_loop, name="sensors", daemon=True).start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def get_fair_metrics(self) -> Floats:
        """Return `FAIR_METRICS` of the latest sample as one row, or no row before the first.

        They cannot mark a temperature as simulated, so such a temperature is missing.
        """
        if not self._samples:
            return np.empty((0, len(FAIR_METRICS)), np.float32)
        if (sample := self._samples[-1].sample).temperature_is_simulated:
            sample = sample._replace(temperature_c=math.nan)
        return np.array([sample[: len(FAIR_METRICS)]], np.float32)

    def get_samples_since(self, monotonic_time: float) -> list[TimedSample]:
        """Return the retained samples after `monotonic_time`, newest first."""
        newest_first = reversed(self._samples.copy())
        return list(itertools.takewhile(lambda s: s.monotonic_time > monotonic_time, newest_first))

    def get_uninterrupted_uptime_s(self) -> float:
        """Return the time since this process started, or last resumed from a pause."""
        now = time.monotonic()
        return 0.0 if now - self._sampled_at > PAUSE_THRESHOLD_S else now - self._running_since

    def _run_sensor_loop(self) -> None:
        while not self._stop.is_set():
            reading = self._sensors.read_sensors()
            self._latest_reading = time.monotonic(), reading
            self._stop.wait(_SENSOR_INTERVAL_S)

    def _run_sampling_loop(self) -> None:
        counters, clock = CounterReader(self.inference_lock, self.load_lock), ThreadClock()
        self._sampled_at = time.monotonic()
        while True:
            pause_s = self._wait_for_next_sample(clock)
            if self._stop.is_set():
                return
            now = time.monotonic()
            if now - self._sampled_at > PAUSE_THRESHOLD_S:
                self._running_since = now
            self._sampled_at = now
            sample = counters.read_sample()._replace(pause_s=pause_s, **self._get_sensor_values())
            self._samples.append(TimedSample(now, time.time(), sample))

    def _wait_for_next_sample(self, clock: ThreadClock) -> float:
        """Wait for `SAMPLE_INTERVAL_S`, and return `RuntimeSample.pause_s`."""
        start = clock.read_times()
        self._stop.wait(SAMPLE_INTERVAL_S)
        elapsed = ThreadTimes().add_interval(start, clock.read_times())
        return max(elapsed.wall_s - elapsed.wait_s - SAMPLE_INTERVAL_S, 0.0)

    def _get_sensor_values(self) -> dict[str, float]:
        read_at, reading = self._latest_reading
        if time.monotonic() - read_at > _MAX_SENSOR_AGE_S:
            reading = ProcessorReading()
        if (simulated_c := self._get_simulated_temperature_c()) is not None:
            reading = reading._replace(temperature_c=simulated_c)
        return reading._asdict() | {"temperature_is_simulated": float(simulated_c is not None)}
