"""Faults inside an agent's worker that share no code with Fogward's own hazards.

`GrayFailurePlant` has the worker import this module at start-up. A control file names the active
fault, its strength and the process id that it applies to, so a restarted worker is healthy.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

CONTROL_FILE_VARIABLE = "FOGWARD_WORKER_FAULT_FILE"
_POLL_INTERVAL_S = 0.05
_MAX_LEAKED_BYTES = 600e6


class WorkerFaults:
    def __init__(self, control_path: Path) -> None:
        self._control_path, self._started_at = control_path, time.time()
        self._name, self._strength = "", 0.0
        self._leaked: list[bytes] = []
        self._is_installed = False

    def run_control_loop(self) -> NoReturn:
        while True:
            time.sleep(_POLL_INTERVAL_S)
            self._name = ""
            with contextlib.suppress(OSError, ValueError):
                pid, written_at, name, self._strength = json.loads(self._control_path.read_text())
                if pid == os.getpid() and written_at > self._started_at:
                    self._name = name
            if self._name == "runaway_thread":
                self._run_python_loop()
            if self._name == "growing_cache":
                self._grow_cache()
            else:
                self._leaked.clear()
            if self._name and not self._is_installed:
                self._wrap_inference()

    def _run_python_loop(self) -> None:
        """Compute in pure Python, which competes with inference for the interpreter lock."""
        while self._control_path.exists():
            sum(index * index for index in range(200_000))

    def _grow_cache(self) -> None:
        """Retain small objects at `strength` MB/s."""
        if len(self._leaked) * 4096 < _MAX_LEAKED_BYTES:
            count = int(self._strength * 1e6 * _POLL_INTERVAL_S / 4096)
            self._leaked += [os.urandom(8) * 512 for _ in range(count)]

    def _wrap_inference(self) -> None:
        from pipelines.inference import Pipeline

        run_model: Callable[..., Any] = Pipeline.classify_features

        def run_slowly(*arguments: Any) -> Any:
            started_s = time.thread_time()
            result = run_model(*arguments)
            delay_s = (self._strength - 1) * (time.thread_time() - started_s)
            if self._name == "blocked_model":
                time.sleep(delay_s)
            elif self._name == "slow_processor":
                deadline_s = time.thread_time() + delay_s
                while time.thread_time() < deadline_s:
                    run_model(*arguments)
            elif self._name == "inverted_models":
                return result[:, ::-1]
            return result

        setattr(Pipeline, run_model.__name__, run_slowly)
        self._is_installed = True


def start_control_thread() -> None:
    faults = WorkerFaults(Path(os.environ[CONTROL_FILE_VARIABLE]))
    threading.Thread(target=faults.run_control_loop, name="worker-faults", daemon=True).start()
