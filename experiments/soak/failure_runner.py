"""Executes a schedule against the plant and logs each event. `verdict.py` evaluates the logs."""

import contextlib
import sys
import time
from pathlib import Path

from experiments.soak import run_files
from experiments.soak.environment import SoakEnvironment, start_environment
from experiments.soak.failure_injection import EffectVerifier, inject_failure
from experiments.soak.schedule import AGENTS, FailureRound, InjectedFailure, SoakSchedule
from experiments.testbed.launcher import wait_until
from fognode.malloc_tuning import TRIM_INTERVAL_S
from fognode.parent_watchdog import exit_when_stdin_closes

BURST_TASK_COUNT, TASKS_PER_STEP, STEP_INTERVAL_S = 60, 4, 0.04
MAX_PENDING_TASKS = 240
VERIFICATION_TASK_COUNT = 120
"""After this many tasks, a verification sends one task per step, to leave tasks for later failures.
It must keep sending: the write-ahead log may have space for a hundred commits on a full disk.
"""
VERIFICATION_TIMEOUT_S = 20.0
TASKS_PER_SAMPLE = 1200


class FailureRunner:
    def __init__(
        self,
        environment: SoakEnvironment,
        schedule: SoakSchedule,
        failure_log: run_files.JsonLinesLog,
        metrics_log: run_files.JsonLinesLog,
    ) -> None:
        self._environment, self._schedule = environment, schedule
        self._failure_log, self._metrics_log = failure_log, metrics_log
        self._sent_count = self._sent_count_at_last_sample = 0

    def run_schedule(self) -> None:
        schedule = self._schedule
        end_counts = [
            *(failure_round.after_tasks for failure_round in schedule.rounds[1:]),
            schedule.tasks,
        ]
        for failure_round, end_count in zip(schedule.rounds, end_counts, strict=False):
            self._send_until_count(failure_round.after_tasks)
            self._run_round(failure_round, end_count)
            self._wait_for_recovery()
        self._send_until_count(schedule.tasks)
        wait_until(lambda: not self._send_tasks(0), "the completion of the last task")
        wait_until(
            lambda: not self._environment.request_tasks(schedule.tasks + 1)[1],
            "the completion of the short-timeout tasks",
        )
        self._wait_for_recovery()
        self._sample_process_metrics()

    def _run_round(self, failure_round: FailureRound, max_sent_count: int) -> None:
        with contextlib.ExitStack() as stack:
            for failure in failure_round.faults:
                self._send_tasks(BURST_TASK_COUNT)
                time.sleep(failure.delay_s)
                stack.callback(self._failure_log.write_entry, event="mended", fault=failure.number)
                self._failure_log.write_entry(event="struck", fault=failure.number)
                self._verify_failure(
                    failure, stack.enter_context(inject_failure(self._environment, failure))
                )
            revert_at = time.monotonic() + failure_round.hold_s
            while time.monotonic() < revert_at:
                self._send_tasks(TASKS_PER_STEP if self._sent_count < max_sent_count else 0)
                time.sleep(STEP_INTERVAL_S)

    def _verify_failure(self, failure: InjectedFailure, verify_effect: EffectVerifier) -> None:
        """Send tasks until `verify_effect` returns evidence, and log it.

        If the target is an agent, the tasks go to it, because an idle agent may show no effect.
        """
        node = failure.target if failure.target in AGENTS else ""
        deadline = time.monotonic() + VERIFICATION_TIMEOUT_S
        throttle_count = self._sent_count + VERIFICATION_TASK_COUNT
        while not (evidence := verify_effect()) and time.monotonic() < deadline:
            self._send_tasks(TASKS_PER_STEP if self._sent_count < throttle_count else 1, node)
            time.sleep(STEP_INTERVAL_S)
        self._failure_log.write_entry(event="proved", fault=failure.number, evidence=evidence)
        print(
            f"{self._sent_count:>9,} tasks  {failure.kind} {failure.target}: "
            f"{evidence or 'no effect was measured'}",
            file=sys.stderr,
        )

    def _wait_for_recovery(self) -> None:
        """Wait for the steady state that each round starts from."""
        self._environment.deployment.wait_until_ready(*AGENTS)
        wait_until(
            lambda: not self._environment.get_status().history_error,
            "the recovery of history writes",
        )

    def _send_until_count(self, count: int) -> None:
        while True:
            wait_until(lambda: self._send_tasks(0) < MAX_PENDING_TASKS, "a drop in pending tasks")
            if self._sent_count >= self._sent_count_at_last_sample + TASKS_PER_SAMPLE:
                self._sample_process_metrics()
            if self._sent_count >= count:
                return
            self._send_tasks(min(BURST_TASK_COUNT, count - self._sent_count))

    def _sample_process_metrics(self) -> None:
        """Sample when idle and after a `malloc_trim`, so that freed memory is not counted."""
        wait_until(lambda: not self._send_tasks(0), "the completion of all pending tasks")
        time.sleep(1.1 * TRIM_INTERVAL_S)
        self._environment.sample_processes(self._metrics_log, self._sent_count)
        self._sent_count_at_last_sample = self._sent_count

    def _send_tasks(self, task_count: int, node: str = "") -> int:
        """Send up to `task_count` more tasks, and return the number of pending submissions."""
        self._sent_count, pending_count = self._environment.request_tasks(
            min(self._sent_count + task_count, self._schedule.tasks), node
        )
        return pending_count


def main(run_directory: Path) -> None:
    exit_when_stdin_closes()
    schedule = SoakSchedule.model_validate_json(
        (run_directory / run_files.SCHEDULE_FILE).read_bytes()
    )
    with (
        contextlib.closing(
            run_files.JsonLinesLog(run_directory / run_files.FAILURE_LOG)
        ) as failure_log,
        contextlib.closing(
            run_files.JsonLinesLog(run_directory / run_files.PROCESS_METRICS_LOG)
        ) as metrics_log,
    ):
        try:
            with start_environment(run_directory, schedule.tasks) as environment:
                FailureRunner(environment, schedule, failure_log, metrics_log).run_schedule()
            failure_log.write_entry(event="finished")
        except (TimeoutError, ChildProcessError) as error:
            failure_log.write_entry(event="stuck", cause=str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
