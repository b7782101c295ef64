"""Reads the processor's temperature, frequency and throttling flags.

psutil's `sensors_temperatures` is not used. It reads every sensor, so it would report a process
probe's temperature as the node's, and a 1-wire probe takes 750 ms to read.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from fognode.telemetry.kernel_files import read_number, read_text

_PROCESSOR_SENSOR_NAME = re.compile(r"cpu|soc|x86_pkg_temp|coretemp|k10temp|zenpower", re.I)
_CURRENT_FLAGS_MODULUS = 16
"""The higher bits record past events."""


class ProcessorReading(NamedTuple):
    temperature_c: float = math.nan
    cpu_frequency_mhz: float = math.nan
    throttling_flags: float = math.nan


class ProcessorSensors:
    def __init__(self, sysfs: Path = Path("/sys")) -> None:
        self._temperature_paths = [
            path.with_name(value_name)
            for pattern, value_name in (
                ("class/thermal/thermal_zone*/type", "temp"),
                ("class/hwmon/hwmon*/name", "temp1_input"),
            )
            for path in sysfs.glob(pattern)
            if _PROCESSOR_SENSOR_NAME.match(read_text(path))
        ]
        self._flag_paths = list(sysfs.glob("devices/platform/soc*/*firmware/get_throttled"))

    def read_sensors(self) -> ProcessorReading:
        """Return the current values, with NaN for a missing one. A driver may block this call."""
        temperatures_c = [read_number(path) / 1000 for path in self._temperature_paths]
        flags = [read_number(path, "(?:0x)?", base=16) for path in self._flag_paths]
        frequency = psutil.cpu_freq() if psutil.LINUX else None
        return ProcessorReading(
            max(filter(math.isfinite, temperatures_c), default=math.nan),
            (frequency and frequency.current) or math.nan,
            flags[0] % _CURRENT_FLAGS_MODULUS if flags else math.nan,
        )
