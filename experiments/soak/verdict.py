"""Evaluates a stored run: `fail` if an invariant broke, `inconclusive` if the run was
incomplete.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from experiments.soak import run_files
from experiments.soak.history_checker import HistoryCheckResult, check_history
from experiments.soak.leak_check import MIN_TASKS, ProcessGrowth, measure_long_lived_processes
from experiments.soak.schedule import (
    AGENTS,
    CLIENT,
    GATEWAY,
    NO_KILL_TASK_FRACTION,
    OTHER_ACTORS,
    SERVE,
    SoakSchedule,
)

_SAMPLING_MARGIN = 1.1
"""Allows for a process's samples spanning fewer tasks than its lifetime."""

_RENAMED_ACTORS = {
    "CloudNode": "CloudNodeActor",
    "DataActor": "DataMitigatorActor",
    "PipelineActor": "PipelineMitigatorActor",
    "NodeActor": "NodeMitigatorActor",
}
"""Maps the actor class names in runs stored by earlier versions to the current ones."""


@dataclass(frozen=True)
class SoakVerdict:
    verdict: Literal["pass", "fail", "inconclusive"]
    failures: list[str]
    doubts: list[str]
    """The ways in which the run did not complete its schedule."""
    tasks: HistoryCheckResult
    faults: dict[str, int]
    """The number of verified failures, by kind and target."""
    memory: list[ProcessGrowth]
    """Empty if the run was too short for the leak check."""


def evaluate_run(run_directory: Path) -> SoakVerdict:
    schedule = SoakSchedule.model_validate_json(
        (run_directory / run_files.SCHEDULE_FILE).read_bytes()
    )
    events = list(run_files.read_entries(run_directory / run_files.FAILURE_LOG))
    verified_at = {
        event["fault"]: event["at"]
        for event in events
        if event["event"] == "proved" and event["evidence"]
    }
    verified = [fault for fault in schedule.failures if fault.number in verified_at]
    restart_times = [
        verified_at[fault.number]
        for fault in verified
        if fault.kind == "kill" and fault.target in (SERVE, GATEWAY)
    ]
    check_result = check_history(run_directory, restart_times)
    growths = measure_long_lived_processes(
        run_files.read_entries(run_directory / run_files.PROCESS_METRICS_LOG)
    )

    failures = [
        f"the plant did not recover: {event['cause']}"
        for event in events
        if event["event"] == "stuck"
    ]
    finished = any(event["event"] == "finished" for event in events)
    if finished or failures:  # An interrupted run is expected to have pending tasks.
        failures += [f"{rule}: {violations}" for rule, violations in check_result.broken.items()]
    failures += [
        f"{growth.name} exceeded a growth limit"
        for growth in growths
        if not growth.is_within_limits
    ]

    doubts = [] if finished else ["the run did not finish"]
    if check_result.figures["sent"] != schedule.tasks:
        doubts.append(f"{check_result.figures['sent']:,} of {schedule.tasks:,} tasks were sent")
    if unverified := [
        fault.number for fault in schedule.failures if fault.number not in verified_at
    ]:
        doubts.append(
            f"{len(unverified)} faults had no verified effect; the first is number {unverified[0]}"
        )
    if schedule.tasks * NO_KILL_TASK_FRACTION > MIN_TASKS * _SAMPLING_MARGIN:
        unchecked_names = {SERVE, CLIENT, GATEWAY, *OTHER_ACTORS, *AGENTS} - {
            _RENAMED_ACTORS.get(growth.name, growth.name) for growth in growths
        }
        doubts += [
            f"{name} did not run long enough for the leak check" for name in sorted(unchecked_names)
        ]
    fault_counts = Counter(
        f"{fault.kind} {'agent' if fault.target in AGENTS else fault.target}" for fault in verified
    )
    return SoakVerdict(
        "fail" if failures else "inconclusive" if doubts else "pass",
        failures,
        doubts,
        check_result,
        dict(sorted(fault_counts.items())),
        growths,
    )
