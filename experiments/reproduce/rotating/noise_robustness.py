"""The paper's noise experiment: white noise on the training windows, the test windows or both."""

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.rotating import paper_results
from experiments.reproduce.rotating.datasets import BenchmarkDataset
from experiments.reproduce.rotating.models import MODELS
from experiments.reproduce.rotating.trials import NOISE_MODELS, ClassifierResults, ClassifierTrial
from pipelines.reporting.document import Cell, Section, Table
from pipelines.reporting.plots import COLORS, render_plot

_PHASES = {"training": "noisy training", "test": "noisy test", "both": "both noisy"}
_TABLE_SNR_DB = 10


def list_trials(dataset: BenchmarkDataset, quick: bool) -> list[ClassifierTrial]:
    snr_levels_db = [_TABLE_SNR_DB] if quick else paper_results.SNR_DB
    return [
        ClassifierTrial(dataset.name, model, snr_db=snr_db)
        for model in NOISE_MODELS
        for snr_db in snr_levels_db
    ]


def compute_accuracy_by_snr(
    dataset: BenchmarkDataset, results: ClassifierResults, model: str, phase: str
) -> dict[int, float]:
    """Return accuracy by SNR in dB, for each SNR with a result. `phase` is a key of `_PHASES`."""
    if phase == "test":
        clean_result = results[ClassifierTrial(dataset.name, model)]
        return {
            snr_db: clean_result.compute_noisy_accuracy(snr_db) for snr_db in paper_results.SNR_DB
        }
    results_by_snr = {
        snr_db: results.get(ClassifierTrial(dataset.name, model, snr_db=snr_db))
        for snr_db in paper_results.SNR_DB
    }
    return {
        snr_db: result.compute_noisy_accuracy(snr_db) if phase == "both" else result.accuracy
        for snr_db, result in results_by_snr.items()
        if result
    }


def iter_result_rows(
    dataset: BenchmarkDataset, results: ClassifierResults
) -> Iterator[Measurement]:
    for model in NOISE_MODELS:
        for phase in _PHASES:
            for snr_db, accuracy in compute_accuracy_by_snr(dataset, results, model, phase).items():
                reference = paper_results.NOISY_ACCURACY.get((model, phase, snr_db))
                yield Measurement(
                    f"noisy_{phase}/{dataset.name}/{model}/{snr_db}dB", accuracy, reference
                )


def build_section(datasets: Sequence[BenchmarkDataset], results: ClassifierResults) -> Section:
    table_rows: list[list[Cell]] = [
        [
            MODELS[model].title,
            dataset.name,
            results[ClassifierTrial(dataset.name, model)].accuracy,
            *(
                compute_accuracy_by_snr(dataset, results, model, phase)[_TABLE_SNR_DB]
                for phase in _PHASES
            ),
            paper_results.ACCURACY_AT_10_DB[model],
        ]
        for dataset in datasets
        for model in NOISE_MODELS
    ]
    header = ["Model", "Data", "Clean", *map(str.capitalize, _PHASES.values()), "Paper"]
    table = Table(f"Accuracy with noise at {_TABLE_SNR_DB} dB.", header, table_rows)
    caption = (
        "Accuracy by signal-to-noise ratio (SNR). The middle column is Figure 19. "
        "Crosses are the values that the paper's text gives."
    )
    caveat = (
        "At a fixed SNR, a window with a larger amplitude gets stronger noise. Where classes "
        "differ in amplitude, a model that is trained and tested with noise can infer the class "
        "from the noise itself, so the right-hand column overstates robustness."
    )
    return Section(
        "Noise",
        [table, render_plot(caption, partial(_draw_accuracy_curves, datasets, results), 5), caveat],
    )


def _draw_accuracy_curves(
    datasets: Sequence[BenchmarkDataset], results: ClassifierResults, figure: Figure
) -> None:
    grid = figure.subplots(len(datasets), len(_PHASES), sharex=True, sharey=True)
    for dataset, panels in zip(datasets, grid, strict=True):
        for (phase, title), axes in zip(_PHASES.items(), panels, strict=True):
            for model, color in zip(NOISE_MODELS, COLORS, strict=False):
                accuracies = compute_accuracy_by_snr(dataset, results, model, phase)
                axes.plot(
                    accuracies.keys(), accuracies.values(), ".-", c=color, label=MODELS[model].title
                )
                references = [
                    paper_results.NOISY_ACCURACY.get((model, phase, snr_db))
                    for snr_db in paper_results.SNR_DB
                ]
                axes.plot(paper_results.SNR_DB, references, "x", c=color)
            axes.set(title=f"{dataset.name}, {title}", ylim=(0, 1.03), xticks=paper_results.SNR_DB)
        panels[0].set_ylabel("accuracy")
    figure.supxlabel("SNR, dB", fontsize="medium")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
