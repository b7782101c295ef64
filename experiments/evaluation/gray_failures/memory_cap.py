"""Leaks memory in an agent that runs in a cgroup with a memory limit."""

import math
import os
from pathlib import Path

from experiments.evaluation.gray_failures.faults import EVALUATION_FAULTS
from experiments.evaluation.gray_failures.plant import start_evaluation_plant
from experiments.evaluation.gray_failures.session import run_session
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace
from fognode.telemetry.kernel_files import read_number
from pipelines.errors import InputError
from pipelines.kinds import Mode

CGROUP_VARIABLE = "FOGWARD_MEMORY_CGROUP"
_LEAK_S, _SESSION_S, _STEADY_LOAD, _SEED = (25.0, 25.0), 110.0, (10.0, 40), 3000


def evaluate_memory_cap(workspace: Workspace) -> list[Measurement]:
    cgroup = Path(os.environ.get(CGROUP_VARIABLE, ""))
    if math.isnan(previous_kill_count := _count_oom_kills(cgroup)):
        raise InputError(f"set {CGROUP_VARIABLE} to a writable cgroup that has a memory limit")
    faults = [fault for fault in EVALUATION_FAULTS if fault.mode is Mode.MEMORY_LEAK]
    with start_evaluation_plant(workspace, "memory-cap", (0, 0), cgroup=cgroup) as plant:
        log = run_session(plant, faults, _SESSION_S, _SEED, _STEADY_LOAD, _LEAK_S)
        restart_count = plant.deployment.read_log(log.faults[0].node).count("restarting")
    kill_count = int(_count_oom_kills(cgroup) - previous_kill_count)
    rates = ", ".join(f"{fault.strength:g}" for fault in log.faults)
    return [
        Measurement("Restarts", restart_count, len(log.faults), detail=f"leaks of {rates} MB/s"),
        Measurement("Out-of-memory kills", kill_count, len(log.faults), ("<=", 0)),
        Measurement("Failed tasks", log.failed_task_count, len(log.outcomes), ("<=", 0)),
    ]


def _count_oom_kills(cgroup: Path) -> float:
    """Return the count, or NaN if `cgroup` has no memory controller of version 1 or 2."""
    counts = (read_number(cgroup / n, "oom_kill ") for n in ("memory.events", "memory.oom_control"))
    return next((count for count in counts if not math.isnan(count)), math.nan)
