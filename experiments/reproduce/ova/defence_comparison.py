"""Compares the defences under an exhaustive one-variable attack, over `SEED_COUNT` seeds."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.residual_detector import FALSE_ALARM_RATE
from experiments.reproduce.ova.trials import (
    HARDENED,
    PLAIN,
    WITH_DETECTOR,
    WITHOUT_PRIOR,
    DefenceResult,
    DefenceTrial,
)
from pipelines.data.dataset import Dataset
from pipelines.reporting.document import Cell, Section, Table
from pipelines.reporting.plots import COLORS, REFERENCE_COLOR, render_plot

SEED_COUNT = 5
DEFENCE_LABELS = {
    PLAIN: "plain MLP",
    HARDENED: "hardened",
    WITHOUT_PRIOR: "hardened, no prior",
    "fgsm": "FGSM training",
    "top_k": "top-K training",
    WITH_DETECTOR: "plain, with detector",
    "trees": "boosted trees",
}
_SECONDARY_MAX_ROWS, _QUICK_MAX_ROWS = 1000, 2000

type DefenceResults = Mapping[tuple[str, str], Sequence[DefenceResult]]
"""By (data set name, defence): one result for each seed."""


def list_trials(tep: Dataset, steel: Dataset, quick: bool, first_seed: int) -> list[DefenceTrial]:
    """Return the trials of every defence on both data sets.

    The plain and the hardened MLP always get `SEED_COUNT` seeds. Unless `quick` is set, they are
    attacked on every correct test row and the other defences get all the seeds too.
    """
    tep_split, specs = TabularSplit.from_held_out_runs("tep-runs", tep), []
    for seed in range(first_seed, first_seed + SEED_COUNT):
        for split in (tep_split, TabularSplit.from_shuffled_rows("steel-plates", steel, seed)):
            for defence in DEFENCE_LABELS:
                if defence in (PLAIN, HARDENED):
                    specs.append(
                        DefenceTrial(split, defence, seed, _QUICK_MAX_ROWS if quick else None)
                    )
                elif (seed == first_seed or not quick) and not (
                    defence == WITHOUT_PRIOR and split.healthy is None
                ):
                    specs.append(DefenceTrial(split, defence, seed, _SECONDARY_MAX_ROWS))
    return specs


def average_metric(results: DefenceResults, dataset_name: str, defence: str, metric: str) -> float:
    """Return the mean over seeds of the `DefenceResult` field named `metric`."""
    return float(np.mean([getattr(result, metric) for result in results[dataset_name, defence]]))


def list_dataset_names(results: DefenceResults) -> list[str]:
    return list(dict.fromkeys(dataset_name for dataset_name, _ in results))


def build_result_rows(results: DefenceResults) -> list[Measurement]:
    metrics = {
        "clean_accuracy": "accuracy",
        "balanced_accuracy": "balanced_accuracy",
        "silent_success": "bounded_success",
        "silent_success_unbounded": "unbounded_success",
    }
    result_rows = [
        Measurement(
            f"{name}/{dataset_name}/{defence}",
            average_metric(results, dataset_name, defence, metric),
        )
        for dataset_name, defence in results
        for name, metric in metrics.items()
    ]
    for dataset_name in list_dataset_names(results):
        (plain_accuracy, hardened_accuracy), (plain_success, hardened_success) = compare_hardening(
            results, dataset_name
        )
        result_rows += [
            Measurement(
                f"hardening_ratio/{dataset_name}", hardened_success / plain_success, unit="ratio"
            ),
            Measurement(f"hardening_cost/{dataset_name}", plain_accuracy - hardened_accuracy),
        ]
    return result_rows


def compare_hardening(results: DefenceResults, dataset_name: str) -> list[list[float]]:
    """Return [plain, hardened] pairs: clean accuracy, then attack success at 20% distortion."""
    return [
        [average_metric(results, dataset_name, defence, metric) for defence in (PLAIN, HARDENED)]
        for metric in ("accuracy", "bounded_success")
    ]


def build_section(results: DefenceResults) -> Section:
    def draw_figure(figure: Figure) -> None:
        for axes, name in zip(figure.subplots(1, 2), list_dataset_names(results), strict=True):
            for (dataset_name, defence), seed_results in results.items():
                if dataset_name == name:
                    color_index = list(DEFENCE_LABELS).index(defence)
                    points = (
                        [result.accuracy for result in seed_results],
                        [result.bounded_success for result in seed_results],
                    )
                    axes.plot(
                        *points,
                        "o",
                        color=(*COLORS, REFERENCE_COLOR)[color_index],
                        ms=4,
                        label=DEFENCE_LABELS[defence],
                    )
            axes.set(title=name, xlabel="Clean accuracy", ylabel="Success at 20%", ylim=(0, 1))
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")

    return Section(
        "Hardening, under an exhaustive attack",
        [
            "An attack succeeds if it causes a wrong, unflagged prediction on a test row that "
            "was correct and unflagged. The attacker knows the defence. “Limits only” is the "
            "black-box attack, which tries the lower and the upper limit of each variable. The "
            "next column adds an exhaustive search of the values between them, and “Unbounded” "
            "searches the whole range.",
            *(_build_table(results, dataset_name) for dataset_name in list_dataset_names(results)),
            render_plot("Each point is a seed", draw_figure, 3.2),
            "Faults 3, 9 and 15 resemble the healthy class, and hardening commits to one class "
            "where they overlap. A small prior keeps it from abandoning the healthy class, which "
            "is a fifth of the test runs' rows; “no prior” shows the prior's effect. Balanced "
            "accuracy is the mean of the per-class recalls.",
            "The detector flags a row in which a variable is far from its regression on the "
            f"others, with a threshold that flags {FALSE_ALARM_RATE:.1%} of training rows. "
            "The attacker stays below that threshold.",
        ],
    )


def _build_table(results: DefenceResults, dataset_name: str) -> Table:
    table_rows: list[list[Cell]] = []
    for (name, defence), seed_results in results.items():
        if name == dataset_name:
            metrics = ("accuracy", "balanced_accuracy", "sweep_success", "bounded_success")
            means = [average_metric(results, dataset_name, defence, metric) for metric in metrics]
            worst_success = max(result.bounded_success for result in seed_results)
            unbounded_success = average_metric(results, dataset_name, defence, "unbounded_success")
            table_rows.append(
                [
                    DEFENCE_LABELS[defence],
                    len(seed_results),
                    *means,
                    worst_success,
                    unbounded_success,
                ]
            )
    header = ["Model", "Seeds", "Accuracy", "Balanced", "20%, limits only", "20%, any value"]
    return Table(
        f"{dataset_name}: clean accuracy, and the rate of wrong, unflagged predictions "
        "under attack",
        [*header, "Worst seed", "Unbounded"],
        table_rows,
        digits=3,
        headline=True,
    )
