"""Entry point of the SCS-JPGD reproduction: runs the trials and assembles the report."""

from functools import partial

import numpy as np

from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from experiments.reproduce.jpgd import figures, tables
from experiments.reproduce.jpgd.datasets import (
    SMALL_FAULT,
    SPEEDS_RPM,
    TEST_HOP,
    TRAINING_FRACTION,
    WINDOW_LENGTH,
    BearingDataConfig,
    BearingSignals,
)
from experiments.reproduce.jpgd.paper_results import EPSILON, SPGD_STEPS
from experiments.reproduce.jpgd.trials import JointTrainingBudget, JointTrainingResults, run_trial
from experiments.reproduce.runner import TrialRunner, start_trial_runner
from pipelines.data.dataset import Dataset
from pipelines.data.loader import load_dataset
from pipelines.data.public.catalogue import PUBLIC_DATASETS
from pipelines.reporting.document import Cell, Section, Table

FULL_PLAN = tables.JointTrainingPlan(
    JointTrainingBudget(600, SPGD_STEPS),
    JointTrainingBudget(250, SPGD_STEPS, 4),
    JointTrainingBudget(600, 5, 4),
)
QUICK_PLAN = tables.JointTrainingPlan(
    JointTrainingBudget(500, 5),
    JointTrainingBudget(120, 3, 4, 30, 1),
    JointTrainingBudget(200, 3, 4, 30, 1),
)

_SCALING_NOTE = (
    "At each speed, the signal is scaled to [0, 1] by one minimum and one maximum, taken from "
    "the training segments of all four recordings. Test values outside them are clipped. The "
    "scale is the same for every class and window, so it leaks no label."
)


def reproduce_paper(options: RunOptions) -> ExperimentReport:
    """Load the data sets, run the paper's experiments on Ray and return the report."""
    dataset = load_dataset("cwru:")
    with start_trial_runner(options.report_progress) as runner:
        return run_experiments(dataset, QUICK_PLAN if options.quick else FULL_PLAN, options, runner)


def run_experiments(
    dataset: Dataset, plan: tables.JointTrainingPlan, options: RunOptions, runner: TrialRunner
) -> ExperimentReport:
    """Run the trials of `plan` on the cwru `dataset`, and return the report."""
    trial_function = partial(run_trial, dataset, options.seed)
    results = dict(runner.submit_trials("Training and attacks", trial_function, plan.list_trials()))
    section_builders = (
        tables.build_speed_section,
        tables.build_network_section,
        tables.build_hyperparameter_section,
        tables.build_interpretation_section,
    )
    outputs = [
        *(build_section(plan, results) for build_section in section_builders),
        _build_scale_section(dataset),
    ]
    sections = [section for _, section in outputs]
    sections.insert(1, figures.build_attack_section(plan, results, options.seed))
    return ExperimentReport(
        "SCS-JPGD: gradient attacks and joint training",
        _build_summary(plan, results, options.quick),
        [row for rows, _ in outputs for row in rows],
        sections,
        list_deviations(plan),
    )


def _build_scale_section(dataset: Dataset) -> tuple[list[Measurement], Section]:
    """Return the result rows and the section that give epsilon in g at each shaft speed."""
    rows = []
    table_rows: list[list[Cell]] = []
    for rpm in sorted(SPEEDS_RPM):
        signals = BearingSignals(dataset, BearingDataConfig(rpm))
        x, y = signals.build_test_set()
        epsilon_g = EPSILON * (signals.max_g - signals.min_g)
        epsilon_sd = EPSILON / float(x[y == dataset.healthy].std())
        rows.append(Measurement(f"epsilon/{rpm}", epsilon_g, unit="g"))
        table_rows.append(
            [f"{rpm} rpm", signals.min_g, signals.max_g, epsilon_g, epsilon_sd, len(y)]
        )
    header = ["Speed", "Minimum (g)", "Maximum (g)", "ε (g)", "ε (healthy SD)", "Test windows"]
    credit = f"The data is cwru, by {PUBLIC_DATASETS['cwru'].credit}."
    return rows, Section(
        "Data and scale",
        [
            credit,
            _SCALING_NOTE,
            Table("The attack bound ε in physical units.", header, table_rows, 3),
        ],
    )


def _build_summary(
    plan: tables.JointTrainingPlan, results: JointTrainingResults, quick: bool
) -> list[str]:
    def format_range(joint: bool, attack: str) -> str:
        accuracies = [
            results[plan.build_speed_trial(rpm, joint)].accuracy[attack] for rpm in SPEEDS_RPM
        ]
        return " to ".join(
            f"{bound:.3f}" for bound in np.unique([min(accuracies), max(accuracies)])
        )

    large_fault_accuracy = results[plan.build_interpretation_trial("shared", True)].accuracy["PGD"]
    return [
        "This reproduces “SCS-JPGD: Single-Channel-Signal Joint Projected Gradient Descent” on "
        "the paper's own data, cwru. An attack may change each sample by at most ε. PGD is "
        "projected gradient descent, and SPGD is the paper's variant. Joint training uses both "
        "clean and attacked windows."
        + (" This is a quick run, with less training." if quick else ""),
        f"After joint training, accuracy at the four speeds is {format_range(True, 'Clean')} "
        f"on clean windows and {format_range(True, 'PGD')} under PGD; the paper reports 0.60 "
        "to 0.74 under its weaker attack. Without joint training, accuracy under PGD is "
        f"{format_range(False, 'PGD')}.",
        f"{_SCALING_NOTE} The fault size is {SMALL_FAULT}. With the larger faults on "
        "the same scale, ε in g nearly doubles, and accuracy under PGD is "
        f"{large_fault_accuracy:.3f} at {tables.REFERENCE_RPM} rpm.",
    ]


def list_deviations(plan: tables.JointTrainingPlan) -> list[str]:
    """Return each difference from the paper, with the training lengths of `plan`."""

    def describe_budget(budget: JointTrainingBudget) -> str:
        windows = (
            f"one test window in {budget.test_stride}"
            if budget.test_stride > 1
            else "every test window"
        )
        return (
            f"{budget.training_steps} batches against {budget.training_attack_steps} steps of "
            f"SPGD, then PGD with {budget.pgd_restarts} restarts of "
            f"{budget.pgd_steps} steps on {windows}"
        )

    return [
        "The paper gives no window length, split or fault size. Here each speed has the healthy "
        f"recording and the three {SMALL_FAULT} faults. The first "
        f"{TRAINING_FRACTION:.0%} of each is for training and the rest for testing. "
        f"Windows have {WINDOW_LENGTH:,} samples. Test windows start {TEST_HOP} "
        "samples apart, so they overlap each other but no training window. Both sets come from "
        "the same bearings.",
        "Training is far shorter than the paper's 200 epochs. The four speeds use "
        f"{describe_budget(plan.speed_budget)}. The network and hyperparameter comparisons use "
        f"{describe_budget(plan.comparison_budget)}. The other interpretations use "
        f"{describe_budget(plan.interpretation_budget)}. With fewer than {SPGD_STEPS} SPGD "
        "steps, each step is larger, so that their total length is unchanged.",
        "The learning rate follows one cycle that peaks at the paper's value, ε grows over the "
        "first 30% of training, and clean and attacked windows share one pass through batch "
        "normalization.",
        "Algorithm 1 has a single step, while the text and Table 1 have many. The text is "
        "followed. The paper's SPGD is then the basic iterative method (BIM) with other "
        "hyperparameters.",
        "The sizes of the CNN's layers are ours. AlexNet and ResNet-18 have an eighth of their "
        "usual width. Every network starts by standardising its input, inside the attacked path.",
        "Table 2 gives each network one clean accuracy under four attacks, so it is interpreted "
        "as one model attacked four ways. The paper does not say how that model was trained, so "
        "both training methods are shown. The CNN that it cites is replaced by its own CNN.",
        "The Carlini-Wagner attack (C&W) has the same bound ε as the others. Only its success is "
        "scored, so it runs one round of its search for the smallest perturbation.",
        "The t-SNE plots show the trained networks, not the progress of training.",
        "Every result is from one split and one seed.",
    ]
