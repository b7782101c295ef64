"""The keys of a run's ground truth are stored, so they must not follow a renamed field."""

import contextlib

from experiments.testbed import ground_truth
from orchestrator.history.database import open_history

TABLES = ("settings", "scenarios", "episodes", "truths")


def read_tables(path):
    with contextlib.closing(open_history(path)) as database:
        return {table: sorted(database.execute(f"SELECT * FROM {table}")) for table in TABLES}


def test_ground_truth_is_rewritten_with_identical_rows(samples, tmp_path):
    original_path, copy_path = samples / "run" / "history.sqlite", tmp_path / "copy.sqlite"
    with (
        contextlib.closing(open_history(original_path)) as database,
        ground_truth.GroundTruthLog(copy_path, ground_truth.read_run_config(database)) as log,
    ):
        for scenario in ground_truth.read_scenarios(database).values():
            log.record_scenario(scenario)
        for episode in ground_truth.read_injection_intervals(database):
            log.record_interval(episode)
        for truth in ground_truth.read_task_ground_truths(database):
            log.record_task(truth)
    expected = read_tables(original_path)
    assert all(expected.values())
    assert read_tables(copy_path) == expected
