"""Benchmark cases for the commands that run a local testbed or read its run directory."""

import json
from pathlib import Path

from experiments.bench.features.case import BenchmarkCase, BenchmarkContext, InputSizes
from experiments.bench.resource_monitor import ResourceUsage

_TASK_COUNTS = InputSizes("tasks", None, 120)
_LEVELS, _POLICIES = (1, 2), ("default", "observe")
"""Two scenarios give two folds. With five, `diagnoser evaluate` alone would take minutes."""
_VERDICT_EXIT_STATUSES = (0, 1, 3)


def _measure_campaign(context: BenchmarkContext, task_count: int) -> ResourceUsage:
    tasks_per_scenario = task_count // len(_LEVELS) // len(_POLICIES)
    settings = {
        "data": context.ensure_csv(1_000),
        "bundle": context.trained_bundle,
        "factors": {"sensor_failure": _LEVELS},
        "tasks_per_scenario": tasks_per_scenario,
        "hazard_tasks": tasks_per_scenario // 2,
        "policies": _POLICIES,
    }
    campaign_path = context.directory / "campaign.yaml"
    campaign_path.write_text(json.dumps(settings, default=str))
    return _measure_gated_command(context, "campaign", "run", campaign_path, "--out", "run")


def _measure_gated_command(context: BenchmarkContext, *arguments: object) -> ResourceUsage:
    return context.measure_cli(
        *arguments, expected_output="Report: ", expected_statuses=_VERDICT_EXIT_STATUSES
    )


def _ensure_run_directory(context: BenchmarkContext, task_count: int) -> Path:
    if not (context.directory / "run").exists():
        _measure_campaign(context, task_count)
    return context.directory / "run"


def _measure_demo(context: BenchmarkContext, _: int) -> ResourceUsage:
    """It has one size: its training scales as `train` does, and its scenario has a fixed
    duration.
    """
    return _measure_gated_command(context, "demo", "--budget", 1, "--out", "demo")


CASES = (
    BenchmarkCase("campaign run", _measure_campaign, _TASK_COUNTS, is_slow=True),
    BenchmarkCase(
        "report/run",
        lambda context, task_count: _measure_gated_command(
            context, "report", _ensure_run_directory(context, task_count)
        ),
        _TASK_COUNTS,
        is_slow=True,
    ),
    BenchmarkCase(
        "diagnoser train",
        lambda context, task_count: context.measure_cli(
            "diagnoser", "train", _ensure_run_directory(context, task_count)
        ),
        _TASK_COUNTS,
        is_slow=True,
    ),
    BenchmarkCase(
        "diagnoser evaluate",
        lambda context, task_count: context.measure_cli(
            "diagnoser", "evaluate", _ensure_run_directory(context, task_count)
        ),
        _TASK_COUNTS,
        is_slow=True,
    ),
    BenchmarkCase("demo", _measure_demo, is_slow=True),
)
