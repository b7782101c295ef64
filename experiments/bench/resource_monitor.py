"""Measures the wall time, CPU time and peak memory of a process tree, using Linux's /proc."""

import contextlib
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

from experiments.testbed.launcher import stop_process

COMMAND_TIMEOUT_S = 600.0
_MIN_SAMPLE_INTERVAL_S, _MAX_SAMPLE_INTERVAL_S = 0.02, 0.25
"""The interval grows from the minimum to the maximum, to keep the sampling overhead low."""


@dataclass(frozen=True)
class ResourceUsage:
    wall_s: float
    cpu_s: float
    peak_mb: float
    """The peak total RSS. A shared library counts once for each process that maps it."""


class ResourceMonitor:
    """Measures the child processes started in its `with` block, and the trees of
    `included_pids`.
    """

    def __init__(self, included_pids: Collection[int] = ()) -> None:
        self._included_pids = included_pids
        self._cpu_s: dict[psutil.Process, float] = {}
        self._peak_kb = 0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_sampling_loop, name="resource-monitor")

    def __enter__(self) -> ResourceMonitor:
        self._excluded_processes = {
            child for child in psutil.Process().children() if child.pid not in self._included_pids
        }
        self._sample_processes(preexisting_processes=())
        self._initial_cpu_s = dict(self._cpu_s)
        self._peak_kb = 0
        self._thread.start()
        self._started_at = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        wall_s = time.perf_counter() - self._started_at
        self._stop_event.set()
        self._thread.join()
        self._sample_processes(self._initial_cpu_s)
        cpu_s = sum(self._cpu_s.values()) - sum(self._initial_cpu_s.values())
        self.usage = ResourceUsage(wall_s, cpu_s, self._peak_kb * 1024 / 1e6)

    def _run_sampling_loop(self) -> None:
        wait_s = _MIN_SAMPLE_INTERVAL_S
        while not self._stop_event.wait(wait_s):
            self._sample_processes(self._initial_cpu_s)
            wait_s = min(wait_s * 1.05, _MAX_SAMPLE_INTERVAL_S)

    def _discover_processes(self) -> None:
        for child in set(psutil.Process().children()) - self._excluded_processes:
            with contextlib.suppress(psutil.Error):
                for process in (child, *child.children(recursive=True)):
                    self._cpu_s.setdefault(process, 0.0)

    def _sample_processes(self, preexisting_processes: Collection[psutil.Process]) -> None:
        """Read `VmHWM` for new processes, so that no peak is missed between two samples."""
        self._discover_processes()
        resident_kb = 0
        for process in self._cpu_s:
            with contextlib.suppress(psutil.Error, OSError):
                self._cpu_s[process] = sum(process.cpu_times()[:2])
                status = Path(f"/proc/{process.pid}/status").read_text()
                field = "VmRSS" if process in preexisting_processes else "VmHWM"
                resident_kb += sum(map(int, re.findall(rf"{field}:\s*(\d+)", status)))
        self._peak_kb = max(self._peak_kb, resident_kb)


def measure_command(
    command: Sequence[object],
    *,
    expected_output: str = "",
    expected_statuses: Collection[int] = (0,),
    included_pids: Collection[int] = (),
    cwd: Path | None = None,
) -> ResourceUsage:
    """Run `command`, and return its resource usage plus that of `included_pids`.

    Raises on a timeout, on a status outside `expected_statuses`, or if `expected_output` is not
    printed.
    """
    with tempfile.TemporaryFile() as output, contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        with ResourceMonitor(included_pids) as monitor:
            arguments = [str(argument) for argument in command]
            process = subprocess.Popen(arguments, stdout=output, stderr=output, cwd=cwd)
            stack.callback(stop_process, process)
            # WNOWAIT leaves the process a zombie, whose CPU time the last sample can still read.
            exited = pool.submit(os.waitid, os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            if not wait([exited], COMMAND_TIMEOUT_S).done:
                raise TimeoutError(f"the command did not exit within {COMMAND_TIMEOUT_S:g} s")
        output.seek(0)
        output_text, status = output.read().decode(errors="replace"), process.wait()
    if status not in expected_statuses:
        raise ChildProcessError(
            f"the command exited with status {status}: {output_text[-500:].strip()}"
        )
    if expected_output not in output_text:
        raise ChildProcessError(
            f"the command did not print {expected_output!r}. Output: {output_text[-500:].strip()}"
        )
    return monitor.usage
