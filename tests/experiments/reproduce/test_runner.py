import importlib

import pytest

from experiments.reproduce import PAPERS
from experiments.reproduce.runner import TrialRunner
from experiments.reproduce.timing import measure_cpu_time


@pytest.mark.parametrize(
    ("trial_count", "expected_counts"), [(0, [0]), (2, [0, 1, 2]), (25, [*range(0, 25, 3), 25])]
)
def test_submit_trials_any_count_keeps_order_and_reports_progress(trial_count, expected_counts):
    messages, specs = [], range(trial_count)
    results = TrialRunner(messages.append, map).submit_trials("Fits", str, specs)
    assert list(results) == [(spec, str(spec)) for spec in specs]
    assert messages == [
        f"Fits: {count} of {trial_count} trials finished" for count in expected_counts
    ]


def test_submit_trials_before_iteration_has_queued_every_trial():
    started = []
    runner = TrialRunner(print, lambda function, specs: iter([function(spec) for spec in specs]))
    runner.submit_trials("Fits", started.append, "ab")
    assert started == ["a", "b"]


@pytest.mark.parametrize(("end_s", "expected_s"), [(7.5, 2.5), (5.0, 1e-6)])
def test_measure_cpu_time_given_clock_returns_positive_duration(end_s, expected_s):
    assert measure_cpu_time(lambda: "model", iter([5.0, end_s]).__next__) == ("model", expected_s)


@pytest.mark.parametrize("paper", PAPERS)
def test_papers_each_module_defines_entry_point(paper):
    assert callable(importlib.import_module(PAPERS[paper]).reproduce_paper)
