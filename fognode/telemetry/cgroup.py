"""Reads the CPU and memory accounting of this process's cgroup, in cgroup version 1 or 2."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fognode.telemetry.kernel_files import read_number, read_text

_UNLIMITED_BYTES = 1 << 60
"""Version 1 reports a limit above this if there is none."""


@dataclass(frozen=True)
class _Counter:
    path: Path
    prefix: str = ""
    scale: float = 1.0

    def read_value(self) -> float:
        return read_number(self.path, self.prefix) * self.scale


@dataclass(frozen=True)
class Cgroup:
    cpu_s: _Counter
    throttled_s: _Counter
    memory_limit_bytes: float
    """The lowest limit of the cgroup and its ancestors, or NaN if none has one."""
    _memory_usage_bytes: _Counter
    _reclaimable_bytes: _Counter

    @classmethod
    def find_current(cls, root: Path = Path("/")) -> Self:
        """Return the cgroup of this process. `root` is the file system's root directory."""
        paths = {
            controller: path
            for line in read_text(root / "proc/self/cgroup").splitlines()
            for _, controllers, path in [line.split(":", 2)]
            for controller in controllers.split(",")
        }

        def list_directories(controller: str) -> list[Path]:
            """Return the cgroup's directory and its ancestors. A container sees only its own."""
            name = controller if controller in paths else ""
            mount, path = root / "sys/fs/cgroup" / name, Path(paths.get(name, "").lstrip("/"))
            return [mount / part for part in (path, *path.parents) if (mount / part).is_dir()] or [
                mount
            ]

        cpu_directory, accounting_directory = (list_directories(c)[0] for c in ("cpu", "cpuacct"))
        if "cpu" in paths:
            cpu_s = _Counter(accounting_directory / "cpuacct.usage", "", 1e-9)
            throttled_s = _Counter(cpu_directory / "cpu.stat", "throttled_time ", 1e-9)
        else:
            cpu_s = _Counter(cpu_directory / "cpu.stat", "usage_usec ", 1e-6)
            throttled_s = _Counter(cpu_directory / "cpu.stat", "throttled_usec ", 1e-6)

        limit_name, usage_name, reclaimable_key = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ")
            if "memory" in paths
            else ("memory.max", "memory.current", "inactive_file ")
        )
        limits = [(read_number(d / limit_name), d) for d in list_directories("memory")]
        limit_bytes, directory = min(
            (limit for limit in limits if limit[0] < _UNLIMITED_BYTES),
            default=(math.nan, limits[0][1]),
        )
        return cls(
            cpu_s,
            throttled_s,
            limit_bytes,
            _Counter(directory / usage_name),
            _Counter(directory / "memory.stat", reclaimable_key),
        )

    def read_working_set_bytes(self) -> float:
        """Return the memory that counts towards the limit and cannot be reclaimed, or NaN."""
        if math.isnan(self.memory_limit_bytes):
            return math.nan
        return self._memory_usage_bytes.read_value() - self._reclaimable_bytes.read_value()
