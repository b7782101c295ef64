"""Entry point of the one-variable attack reproduction: runs the trials and assembles the report."""

from functools import partial

from experiments.reproduce.experiment_report import ExperimentReport, RunOptions
from experiments.reproduce.ova import defence_comparison, paper_experiments
from experiments.reproduce.ova.baselines import NEIGHBOR_COUNT
from experiments.reproduce.ova.datasets import TabularSplit, load_datasets
from experiments.reproduce.ova.networks import EPOCHS, TRAINING_OFFSET
from experiments.reproduce.ova.trials import DefenceResult, run_trial
from experiments.reproduce.runner import TrialRunner, start_trial_runner
from pipelines.adversarial.robust_mlp import HIDDEN_UNITS
from pipelines.data.dataset import Dataset
from pipelines.reporting.document import Section

_SECTION_INTRODUCTIONS = {
    paper_experiments.CLASSIFIERS_TITLE: (
        "Every variable is scaled to [0, 1]. Distortion is the perturbation as a fraction of the "
        "scaled value. The success rate is measured on the test rows that were classified "
        "correctly."
    ),
    paper_experiments.GRADIENT_ATTACKS_TITLE: (
        "The fast gradient sign method (FGSM) and projected gradient descent (PGD) perturb every "
        "variable. Their bound is chosen so that the whole perturbation has the same L1 or L2 "
        "norm as the one-variable perturbation."
    ),
    paper_experiments.SEARCH_ORDER_TITLE: (
        "With an unbounded perturbation, many variables can change the prediction. Trying first "
        "those that move a row least in a 2D projection hides the attack from an operator."
    ),
    paper_experiments.VARIABLES_TITLE: (
        "Each variable of each row is offset in steps of 0.01 up to 0.2, and then in steps of "
        "0.1, until the prediction of the deep neural network (DNN) changes. Figure numbers are "
        "the paper's."
    ),
    paper_experiments.CLASS_PAIRS_TITLE: (
        "Each minimal perturbation leads from the true class to one wrong class."
    ),
    paper_experiments.BOUNDARIES_TITLE: (
        "Each plane passes through the mean of a fault, whose test rows are the red points. Each "
        "region is labelled with the fault number that the DNN predicts there; 0 is healthy."
    ),
    paper_experiments.ADVERSARIAL_TRAINING_TITLE: (
        "Top-K training perturbs the half of the (class, variable) pairs with the largest "
        "gradients, and FGSM training perturbs all of them. “Hardened” is the training that "
        "fogward harden uses."
    ),
}
DEVIATIONS = (
    "The available copy of the paper lacks its equations, tables and Algorithm 1, so only the "
    "two values in its text are compared with ours. Its attack is assumed to try each variable's "
    "limit in both directions, and its common norm to be L1.",
    "The paper does not describe its DNN. Ours standardizes its input, has two layers of "
    f"{HIDDEN_UNITS} ReLU units, and trains for {EPOCHS} epochs. That was fixed "
    "before any attack was run.",
    f"The kNN has the paper's {NEIGHBOR_COUNT} neighbours. The SVM has an RBF kernel and C "
    "= 10, and its decision values are converted to log-odds by a fixed factor. Both are "
    "attacked on a sample of rows.",
    f"FGSM and top-K training move a variable by {TRAINING_OFFSET} of its range, and PGD takes 20 "
    "steps from each of 2 starts. The paper gives neither.",
    "The paper counts 50 variables in tep, and does not say which two it drops. All 52 are used "
    "here, and its variable 48, the last but one, is taken to be XMV_10.",
    "The paper shuffles the rows of each run, so its test rows have near-duplicates in training. "
    "The independent runs, the exhaustive search, the boosted trees, the detector and the "
    "hardening are additions.",
    "The hardening hyperparameters were tuned on the last rows of tep's training runs, but five "
    "configurations were also scored on the test runs, so that result has some selection bias. "
    "Accuracy and attack success rise together there, and the healthy class's prior sets the "
    "trade-off.",
)


def reproduce_paper(options: RunOptions) -> ExperimentReport:
    """Load the data sets, run the paper's experiments on Ray and return the report."""
    tep, steel = load_datasets()
    with start_trial_runner(options.report_progress) as runner:
        return run_experiments(tep, steel, options, runner)


def run_experiments(
    tep: Dataset, steel: Dataset, options: RunOptions, runner: TrialRunner
) -> ExperimentReport:
    """Run the paper's experiments and the defence trials on both data sets; return the report."""
    seed = options.seed
    splits = [
        TabularSplit.from_shuffled_rows("tep", tep, seed),
        TabularSplit.from_shuffled_rows("steel-plates", steel, seed),
    ]
    trials = defence_comparison.list_trials(tep, steel, options.quick, seed)
    pending_analyses = runner.submit_trials(
        "The paper's experiments",
        partial(paper_experiments.analyze_dataset, options.quick, seed),
        splits,
    )
    results: dict[tuple[str, str], list[DefenceResult]] = {}
    for trial, result in runner.submit_trials("Defences", run_trial, trials):
        results.setdefault((trial.split.name, trial.defence), []).append(result)
    analyses = [analysis for _, analysis in pending_analyses]

    rows = [
        *(row for analysis in analyses for row in analysis.rows),
        *defence_comparison.build_result_rows(results),
    ]
    sections = [
        Section(
            title,
            [
                introduction,
                *(
                    part
                    for analysis in analyses
                    for part in analysis.parts_by_section.get(title, [])
                ),
            ],
        )
        for title, introduction in _SECTION_INTRODUCTIONS.items()
    ]
    sections.insert(1, defence_comparison.build_section(results))
    summary = _build_summary({row.name: row.ours for row in rows}, results, options.quick)
    return ExperimentReport(
        "The one-variable attack, and its defences", summary, rows, sections, DEVIATIONS
    )


def _build_summary(
    values: dict[str, float], results: defence_comparison.DefenceResults, quick: bool
) -> list[str]:
    """Return the summary paragraphs. `values` maps each result row's name to our value."""
    paragraphs = [
        "This reproduces “One-Variable Attack on the Industrial Fault Classification System and "
        "Its Defense” (Zhuo, Shardt and Ge) on its own data: tep, which is simulated, and "
        "steel-plates."
        + (
            " This is a quick run: fewer rows are attacked, and most defences get one seed."
            if quick
            else ""
        ),
        "On the paper's split of tep, the DNN, a multilayer perceptron (MLP), has an accuracy of "
        f"{values['accuracy/tep/dnn']:.3f}. Changing one variable by 10% causes an error "
        f"on {values['success/tep/dnn/10']:.1%} of the correctly classified rows, and by "
        f"20% on {values['success/tep/dnn/20']:.1%}. The paper reports 36.5% and 62.6%.",
    ]
    descriptions = ("tep's independent test runs", "steel-plates")
    for dataset_name, description in zip(
        defence_comparison.list_dataset_names(results), descriptions, strict=True
    ):
        (plain_accuracy, hardened_accuracy), (plain_success, hardened_success) = (
            defence_comparison.compare_hardening(results, dataset_name)
        )
        paragraphs.append(
            f"On {description}, under an exhaustive attack at 20% distortion, hardening "
            f"changes the rate of wrong, unflagged predictions from {plain_success:.1%} to "
            f"{hardened_success:.1%}, and clean accuracy from {plain_accuracy:.3f} to "
            f"{hardened_accuracy:.3f} (means of {defence_comparison.SEED_COUNT} seeds). The "
            "attack's success rate on boosted trees is "
            f"{values[f'silent_success/{dataset_name}/trees']:.1%}. With an "
            "unbounded perturbation, its success rate on the hardened MLP is "
            f"{values[f'silent_success_unbounded/{dataset_name}/hardened']:.1%}."
        )
    return paragraphs
