"""Entry point of the rotating machinery reproduction: runs the trials and assembles the report."""

from collections.abc import Iterable, Sequence
from functools import partial

from experiments.reproduce.experiment_report import ExperimentReport, Measurement, RunOptions
from experiments.reproduce.rotating import (
    closed_set,
    data_report,
    noise_robustness,
    open_set,
    tuning,
)
from experiments.reproduce.rotating.datasets import BenchmarkDataset, load_datasets
from experiments.reproduce.rotating.models import (
    FULL_BUDGET,
    MODELS,
    QUICK_BUDGET,
    ClassifierBudget,
)
from experiments.reproduce.rotating.representations import IMAGE_SIZE
from experiments.reproduce.rotating.trials import ClassifierResults, ClassifierTrial, run_trial
from experiments.reproduce.runner import TrialRunner, start_trial_runner


def reproduce_paper(options: RunOptions) -> ExperimentReport:
    """Load the data sets, run the paper's experiments on Ray and return the report."""
    budget = QUICK_BUDGET if options.quick else FULL_BUDGET
    datasets = load_datasets(budget.window_stride, options.seed)
    with start_trial_runner(options.report_progress) as runner:
        return run_experiments(datasets, budget, options, runner)


def run_experiments(
    datasets: Sequence[BenchmarkDataset],
    budget: ClassifierBudget,
    options: RunOptions,
    runner: TrialRunner,
) -> ExperimentReport:
    """Run every experiment on `datasets` within `budget`, and return the report."""
    requested_trials = (
        trial
        for dataset in reversed(datasets)  # Slowest first, to balance the workers.
        for experiment in (closed_set, open_set, tuning)
        for trial in (
            *experiment.list_trials(dataset),
            *noise_robustness.list_trials(dataset, options.quick),
        )
    )
    trials = list(dict.fromkeys(requested_trials))
    pending_searches = runner.submit_trials(
        "Hyperparameter search",
        partial(tuning.search_hyperparameters, budget, options.seed),
        datasets,
    )
    trial_function = partial(
        run_trial, {dataset.name: dataset for dataset in datasets}, budget, options.seed
    )
    results = dict(runner.submit_trials("Classifiers", trial_function, trials))
    tuning_results = {dataset.name: search for dataset, search in pending_searches}
    options.report_progress("Evaluating the novelty check with each model")
    evaluations = open_set.evaluate_open_set(datasets, results, options.seed)

    rows: list[Measurement] = []
    for dataset in datasets:
        rows += closed_set.iter_result_rows(dataset, results)
        rows += noise_robustness.iter_result_rows(dataset, results)
        rows += tuning.iter_result_rows(dataset, tuning_results[dataset.name], results)
    rows += (row for evaluation in evaluations for row in open_set.iter_result_rows(evaluation))
    sections = [
        closed_set.build_section(datasets, results),
        noise_robustness.build_section(datasets, results),
        open_set.build_section(evaluations),
        tuning.build_section(datasets, tuning_results, results),
        data_report.build_section(datasets),
    ]
    title = "Rotating machinery: ten models, noise and unseen faults"
    summary = _build_summary(datasets, results, evaluations, options.quick)
    return ExperimentReport(
        title, summary, rows, sections, list_deviations(datasets, budget, options.quick)
    )


def _build_summary(
    datasets: Sequence[BenchmarkDataset],
    results: ClassifierResults,
    evaluations: Sequence[open_set.OpenSetEvaluation],
    quick: bool,
) -> list[str]:
    paragraphs = [
        "This reproduces the experiments of “Machine Learning Framework for Fault Detection and "
        "Diagnosis in Rotating Machinery” on stand-in data: "
        + " and ".join(
            f"{dataset.name} for its Dataset {dataset.paper_dataset}" for dataset in datasets
        )
        + ". The machines and the faults differ from the paper's, so compare trends and not "
        "individual values."
        + (" This is a quick run, on less data and with less training." if quick else "")
    ]

    def format_accuracies(dataset_name: str, shifted: bool) -> str:
        return _format_range(
            results[ClassifierTrial(dataset_name, model, shifted)].accuracy for model in MODELS
        )

    accuracies = [
        f"{format_accuracies(dataset.name, False)} on {dataset.name} "
        f"({format_accuracies(dataset.name, True)} "
        f"on {dataset.shift_description})"
        for dataset in datasets
    ]
    paragraphs.append(f"The ten models' accuracy is {' and '.join(accuracies)}.")
    for evaluation in evaluations:
        clauses = [
            f"a probability threshold of {open_set.REFERENCE_THRESHOLD} "
            f"{_describe_rule(evaluation, open_set.REFERENCE_THRESHOLD)}",
            f"Fogward's novelty check {_describe_rule(evaluation, open_set.NOVELTY)}",
        ]
        paragraphs.append(f"Unseen faults ({evaluation.description}): {'; '.join(clauses)}.")
    return paragraphs


def _describe_rule(evaluation: open_set.OpenSetEvaluation, rule: float | str) -> str:
    detected = _format_range(evaluation.compute_detection_rate(model, rule) for model in MODELS)
    rejected = _format_range(
        evaluation.compute_false_rejection_rate(model, rule, correct_only=True) for model in MODELS
    )
    return f"detects {detected} and rejects {rejected} of correct predictions"


def _format_range(fractions: Iterable[float]) -> str:
    """Return "min% to max%" for `fractions`, or one value if both round to the same."""
    ordered = sorted(fractions)
    return " to ".join(dict.fromkeys(f"{fraction:.0%}" for fraction in (ordered[0], ordered[-1])))


def list_deviations(
    datasets: Sequence[BenchmarkDataset], budget: ClassifierBudget, quick: bool
) -> list[str]:
    """Return each difference from the paper, with the sizes of `budget`."""
    window_lengths = " and ".join(
        f"{dataset.data.x.shape[2]:,} steps on {dataset.name}" for dataset in datasets
    )
    deviations = [
        "The paper's two data sets could not be fetched. The stand-in for Dataset I is a fan with "
        "weights in three layouts, and has no healthy class. The one for Dataset II has bearing "
        "faults in place of unbalance and misalignment.",
        "The paper ran its noise and threshold studies on Dataset I. Here both stand-ins have "
        "them, compared with the same published values.",
        f"Windows have {window_lengths}, not one second, because the recordings are short. "
        "No start-up period is removed (Figure 6).",
        "The paper does not say that its split keeps adjacent windows together. Here it does, so "
        "the partitions are only approximately 70, 10 and 20%. The splits that test on an unseen "
        "operating condition are an addition.",
        f"The networks train on a CPU for {budget.max_epochs} epochs, or as few as "
        f"{budget.compute_epoch_count(max(dataset.data.x.shape[2] for dataset in datasets))} on "
        "a long signal, with a one-cycle learning rate, and keep the epoch with the lowest "
        "validation loss. The paper's train for up to 250 epochs on a GPU.",
        f"Images have {IMAGE_SIZE} by {IMAGE_SIZE} pixels, not 128 by 128. The paper does not "
        "say how it drew or scaled them; here all share the training windows' scale.",
        "The forests and SVMs standardise whatever they are given, statistics and spectra too. "
        "The paper does not say how its SVM gives probabilities; here it is Platt's method, each "
        "class against the rest.",
        "The forest's size and criterion are explored for RF + FeatExt alone, and each fit of the "
        "SVM grid stops at 100,000 iterations.",
        "The paper describes its first two noise phases identically. They are interpreted as its "
        "results suggest: noisy training, noisy test, and both. The signal-to-noise ratio (SNR) "
        "is relative to each window's own variance.",
        "The paper tests models of unbalance on bearing faults. Here those faults are cwru's, "
        "shifted to the fan's mean level. Another machine at another sampling rate is easy to "
        "detect, so each fault class is also held out in turn. All ten models are evaluated, and "
        "rejected windows of known classes are counted too.",
        "Every result is from one split and one seed.",
    ]
    if quick:
        deviations.append(
            f"This quick run uses one window in {budget.window_stride} and {budget.tree_count} "
            "trees, not 240, and trains with noise at 10 dB only."
        )
    return deviations
