import numpy as np
import pytest
import torch

from experiments.reproduce import artifacts
from experiments.reproduce.experiment_report import RunOptions
from experiments.reproduce.jpgd import datasets, experiment
from experiments.reproduce.jpgd.datasets import SPEEDS_RPM, BearingDataConfig, BearingSignals
from experiments.reproduce.jpgd.tables import JointTrainingPlan
from experiments.reproduce.jpgd.trials import JointTrainingBudget, JointTrainingTrial, run_trial
from experiments.reproduce.runner import TrialRunner
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.public.readers import CWRU_SERIES

pytestmark = pytest.mark.usefixtures("single_thread")


def test_bearing_signals_test_samples_are_excluded_from_training_and_scale():
    """Each sample equals its index, so the last training sample is the scale's maximum."""
    file_numbers = np.array([first + load for first in CWRU_SERIES for load in range(4)])
    times = np.arange(10 * datasets.WINDOW_LENGTH, dtype=np.float32).reshape(10, 1, -1)
    x = np.tile(times, (len(file_numbers), 1, 1))
    ramps = BearingSignals(
        Dataset(x, ("x",), ReadOptions(), "ramps", group=file_numbers.repeat(10)),
        BearingDataConfig(1750),
    )
    assert (ramps.min_g, ramps.max_g) == (0, 7 * datasets.WINDOW_LENGTH - 1)
    assert (ramps.build_test_set()[0] == 1).all()
    x, y = ramps.build_training_set()
    assert x.min() == 0
    assert (x.diff() > 0).all()
    assert torch.unique(y).tolist() == [0, 1, 2, 3]


def test_run_trial_joint_training_improves_pgd_accuracy(public_data):
    data, budget = load_dataset("cwru:"), JointTrainingBudget(60, 2, 8, 10, 1)
    plain, joint = (
        run_trial(data, 0, JointTrainingTrial(BearingDataConfig(1772), budget, is_joint))
        for is_joint in (False, True)
    )
    assert joint.accuracy["Clean"] > 0.9
    assert joint.accuracy["PGD"] > plain.accuracy["PGD"] + 0.1
    assert np.abs(np.diff(joint.example_windows, axis=0)).max() == pytest.approx(0.009, abs=1e-6)


def test_run_experiments_tiny_budget_reports_consistent_rows(public_data, tmp_path, fast_plots):
    tiny_budget = JointTrainingBudget(2, 1, 20, 2, 1)
    options = RunOptions(tmp_path, True, 0, print)
    report = experiment.run_experiments(
        load_dataset("cwru:"),
        JointTrainingPlan(tiny_budget, tiny_budget, tiny_budget),
        options,
        TrialRunner(print, map),
    )
    rows = {row.name: row for row in report.measurements}
    assert len(rows) == len(report.measurements)
    for rpm in SPEEDS_RPM:
        assert rows[f"robust_accuracy/{rpm}"].ours <= rows[f"clean_accuracy/{rpm}"].ours
    assert rows["robust_accuracy/1797"].reference == 0.6947
    assert rows["attacked_accuracy/resnet-18/joint/cw"].reference == 0.5998
    artifacts.write_html_report(tmp_path, report, "fogward", 0)
    assert "scaled to [0, 1]" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("plan", [experiment.QUICK_PLAN, experiment.FULL_PLAN])
def test_speed_trial_either_plan_uses_full_pgd_attack(plan):
    trial = plan.build_speed_trial(1730, True)
    assert trial.epsilon == 0.009
    assert (trial.budget.pgd_steps, trial.budget.pgd_restarts, trial.budget.test_stride) == (
        100,
        5,
        1,
    )
