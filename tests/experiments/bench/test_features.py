"""Tests that `fogward bench features` covers every command and measures correctly."""

import sys

import pytest
import typer

from experiments.bench.features.case import BenchmarkCase, InputSizes
from experiments.bench.features.runner import CASE_GROUPS, EXCLUSION_REASONS, run_cases
from experiments.bench.resource_monitor import ResourceUsage, measure_command
from experiments.reproduce.experiment_report import RunOptions
from fogward.cli import app
from pipelines.errors import InputError

SIZES = InputSizes("rows", 1, 100)


def test_every_command_has_a_case_or_an_exclusion_reason():
    commands = {
        f"{name} {subcommand}".strip()
        for name, command in typer.main.get_command(app).commands.items()
        for subcommand in getattr(command, "commands", [""])
    }
    assert commands <= {case.name.split("/")[0] for group in CASE_GROUPS for case in group} | {
        *EXCLUSION_REASONS
    }


def test_run_cases_exposes_quadratic_cost_and_continues_after_failure(tmp_path):
    def measure_broken(_, rows):
        return ResourceUsage(1, 1, 1 / (1000 - rows))

    cases = [
        BenchmarkCase("broken", measure_broken, SIZES),
        BenchmarkCase(
            "hidden", lambda _, rows: ResourceUsage(1 + (rows / 200) ** 2 * 1.2, 1, 1), SIZES
        ),
        BenchmarkCase("linear", lambda _, rows: ResourceUsage(1 + rows / 100, 1, 1), SIZES),
    ]
    report = run_cases(RunOptions(tmp_path, False, 0, print), [cases])
    rows = {row.name: row.ours for row in report.measurements}
    assert rows["hidden/net_ratio/wall"] == pytest.approx(100, rel=0.01)
    assert (rows["linear/ratio/wall"], rows["failed"], report.failed) == (5.5, 1, True)
    assert "1 of 2 cases" in report.summary[0]
    assert report.summary[1].startswith("broken, 1,000 rows failed: ZeroDivisionError")

    assert not run_cases(RunOptions(tmp_path, False, 0, print, ("lin",)), [cases]).failed
    with pytest.raises(InputError, match="'linear'"):
        run_cases(RunOptions(tmp_path, False, 0, print, ("liner",)), [cases])


def test_measure_command_includes_grandchild_and_rejects_wrong_status_or_output():
    child_script = "import time\nheld = b'x' * 80_000_000\nwhile time.process_time() < 1: pass"
    parent_script = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child_script!r}])"
    )
    usage = measure_command([sys.executable, "-c", parent_script])
    assert usage.peak_mb > 80
    assert 0.3 < usage.cpu_s < 1.5
    with pytest.raises(ChildProcessError, match="status 3"):
        measure_command([sys.executable, "-c", "exit(3)"])
    with pytest.raises(ChildProcessError, match="did not print '9 windows'"):
        measure_command([sys.executable, "-c", "print('8 windows')"], expected_output="9 windows")
