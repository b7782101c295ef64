"""The soak's client process. It logs every submission and every reply.

Most tasks have a long timeout, and are retried after a transient error. A few have a short timeout
and are not retried until the end of the run, so that the gateway must expire them itself. A few are
submitted again later, and must get the same reply.

Each line on stdin gives the total number of tasks to have sent, and optionally the agent for the
new ones. Each reply line gives the number of tasks sent and the number of pending submissions.
"""

import queue
import random
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from experiments.soak import run_files
from experiments.soak.schedule import SoakSchedule
from fognode.wire.errors import PlantError
from fognode.wire.result import Result
from fognode.wire.task_client import TaskClient

LONG_TIMEOUT_S, SHORT_TIMEOUT_S = 90.0, 0.5
SHORT_TIMEOUT_FRACTION = DUPLICATE_FRACTION = 0.03
MAX_WINDOWS = 3
_TRANSIENT_ERROR_CODES = "unreachable", "queue_full", "history_unwritable"
_RETRY_DELAY_S = 0.5


class SoakLoadClient:
    def __init__(self, run_directory: Path, state_directory: Path) -> None:
        self.sent_count = 0
        self.pending_submissions: list[None] = []
        """One element per submission without a final reply. `append` and `pop` are thread-safe."""
        self._schedule = SoakSchedule.model_validate_json(
            (run_directory / run_files.SCHEDULE_FILE).read_bytes()
        )
        self._inputs = dict(np.load(run_directory / run_files.INPUTS_FILE))
        self._log = run_files.JsonLinesLog(run_directory / run_files.CLIENT_LOG)
        self._client = TaskClient(state_directory)
        self._retry_queue: queue.SimpleQueue[tuple[float, int]] = queue.SimpleQueue()
        self._unresolved_task_indices: list[int] = []
        self._target_nodes: dict[int, str] = {}
        threading.Thread(target=self._run_retry_loop, daemon=True).start()

    def send_tasks(self, total_count: int, node: str = "") -> None:
        """Send tasks until `total_count` have been sent, the new ones to `node` if it is set.

        A `total_count` above the schedule's retries the short-timeout tasks that have no final
        reply.
        """
        while self.sent_count < min(total_count, self._schedule.tasks):
            rng = random.Random(f"{self._schedule.seed} manner {self.sent_count}")
            if node:
                self._target_nodes[self.sent_count] = node
            self._start_task(self.sent_count, short_timeout=rng.random() < SHORT_TIMEOUT_FRACTION)
            if rng.random() < DUPLICATE_FRACTION:
                self._start_task(
                    max(self.sent_count - int(rng.expovariate(1 / 500)), 0), short_timeout=True
                )
            self.sent_count += 1
        while total_count > self._schedule.tasks and self._unresolved_task_indices:
            self._start_task(self._unresolved_task_indices.pop(), short_timeout=False)

    def _start_task(self, task_index: int, short_timeout: bool) -> None:
        self.pending_submissions.append(None)
        self._submit_task(task_index, short_timeout)

    def _submit_task(self, task_index: int, short_timeout: bool) -> None:
        rng = random.Random(f"{self._schedule.seed} input {task_index}")
        machine = rng.choice(sorted(self._inputs))
        windows = self._inputs[machine]
        rows = rng.choices(range(len(windows)), k=rng.randint(1, MAX_WINDOWS))
        task_id = f"task-{task_index:07}"
        timeout_s = SHORT_TIMEOUT_S if short_timeout else LONG_TIMEOUT_S
        self._log.write_entry(
            event="sent", task=task_id, machine=machine, rows=rows, hasty=short_timeout
        )
        node = self._target_nodes.get(task_index, "")
        future = self._client.submit_task(
            machine, windows[rows], task_id=task_id, node=node, timeout_s=timeout_s
        )
        future.add_done_callback(partial(self._handle_result, task_index, task_id, short_timeout))

    def _handle_result(
        self, task_index: int, task_id: str, short_timeout: bool, future: Future[Result]
    ) -> None:
        try:
            result = future.result()
        except PlantError as error:
            self._log.write_entry(
                event="told", task=task_id, code=error.code, message=error.message
            )
            if error.code in _TRANSIENT_ERROR_CODES and not short_timeout:
                self._retry_queue.put((time.monotonic() + _RETRY_DELAY_S, task_index))
                return
            if error.code in _TRANSIENT_ERROR_CODES:
                self._unresolved_task_indices.append(task_index)
        else:
            self._log.write_entry(
                event="told",
                task=task_id,
                node=result.node,
                labels=result.labels,
                status=result.window_status,
                probabilities=result.probabilities.tobytes().hex(),
            )
        self.pending_submissions.pop()

    def _run_retry_loop(self) -> None:
        while True:
            due_at, task_index = self._retry_queue.get()
            time.sleep(max(due_at - time.monotonic(), 0))
            self._submit_task(task_index, short_timeout=False)


def main(run_directory: Path, state_directory: Path) -> None:
    client = SoakLoadClient(run_directory, state_directory)
    for line in sys.stdin:
        count, *node = line.split()
        client.send_tasks(int(count), *node)
        print(client.sent_count, len(client.pending_submissions), flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
