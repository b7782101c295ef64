import math

import pytest

from experiments.bench.synthetic_history import write_history
from orchestrator.history.database import open_directory_history
from orchestrator.history.machine_results import read_latest_results, sample_results
from tests.orchestrator.history.history_builder import T0, HistoryBuilder


@pytest.fixture
def database(tmp_path):
    builder = HistoryBuilder(tmp_path, ("press", "lathe"))
    for second in range(100):
        builder.add_result(f"press-{second}", T0 + second + 0.5)
        builder.add_result(f"lathe-{second}", T0 + second + 0.5, machine="lathe")
    yield builder.database
    builder.database.close()


def get_seconds(rows):
    assert {row.machine for row in rows} == {"press"}
    return [int(row.at - T0) for row in rows]


def test_latest_results_end_at_the_given_time(database):
    assert get_seconds(read_latest_results(database, "press", math.inf, 3)) == [97, 98, 99]
    assert get_seconds(read_latest_results(database, "press", T0 + 2, 3)) == [0, 1]


def test_period_within_the_limit_is_complete(database):
    rows, is_partial = sample_results(database, "press", T0 + 10, T0 + 15, 5)
    assert (get_seconds(rows), is_partial) == ([10, 11, 12, 13, 14], False)


def test_period_over_the_limit_keeps_both_edges_and_is_sampled_evenly(database):
    rows, is_partial = sample_results(database, "press", T0, T0 + 100, 9, edge_count=2)
    assert (get_seconds(rows), is_partial) == ([0, 1, 10, 30, 50, 70, 90, 98, 99], True)


def test_idle_machine_costs_no_scan_of_the_other_machines_tasks(tmp_path):
    write_history(tmp_path, ["press"], 5000, 1, T0)
    instruction_counts = []
    with open_directory_history(tmp_path) as database:
        database.set_progress_handler(lambda: instruction_counts.append(1), 1)
        assert read_latest_results(database, "lathe", math.inf, 10) == []
        assert sample_results(database, "lathe", 0, T0, 10).rows == []
    assert 0 < len(instruction_counts) < 1000
