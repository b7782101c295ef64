"""The paper's waveform and t-SNE figures, and a plot of accuracy against epsilon."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from experiments.reproduce.jpgd.datasets import SPEEDS_RPM
from experiments.reproduce.jpgd.paper_results import EPSILON
from experiments.reproduce.jpgd.tables import REFERENCE_RPM, JointTrainingPlan
from experiments.reproduce.jpgd.trials import JointTrainingResult, JointTrainingResults
from pipelines.data.public.readers import CWRU_CLASSES
from pipelines.reporting.document import Section
from pipelines.reporting.plots import COLORS, PRIMARY_COLOR, render_plot

_PLOTTED_SAMPLES = 160


def build_attack_section(
    plan: JointTrainingPlan, results: JointTrainingResults, seed: int
) -> Section:
    baselines = {rpm: results[plan.build_speed_trial(rpm, False)] for rpm in sorted(SPEEDS_RPM)}
    results_by_training = {
        "Baseline": baselines[REFERENCE_RPM],
        "Joint training": results[plan.build_speed_trial(REFERENCE_RPM, True)],
    }
    parts = [
        render_plot(
            f"The first {_PLOTTED_SAMPLES} samples of a test window, clean (blue) and "
            "under SPGD (orange), with the baseline's prediction (Figures 4 and 5). Each row has "
            "its own scale.",
            partial(_draw_waveforms, baselines),
            6,
        ),
        render_plot(
            f"t-SNE of the last hidden layer at {REFERENCE_RPM} rpm, by true class "
            "(Figures 6 and 7).",
            partial(_draw_embeddings, results_by_training, seed),
        ),
        render_plot(
            f"Accuracy under PGD at {REFERENCE_RPM} rpm as ε grows, on one test window in four. "
            "If a defence only masked its gradients, accuracy would not fall.",
            partial(_draw_epsilon_sweep, results_by_training),
            2.4,
        ),
    ]
    return Section("Effects of the attacks", parts)


def _draw_waveforms(baselines: dict[int, JointTrainingResult], figure: Figure) -> None:
    panels = figure.subplots(len(CWRU_CLASSES), len(baselines), sharex=True, sharey="row")
    for column, (rpm, result) in zip(panels.T, baselines.items(), strict=True):
        for label, axes in enumerate(column):
            clean, attacked = result.example_windows[:, label, :_PLOTTED_SAMPLES]
            axes.plot(attacked, color=COLORS[1], lw=0.6)
            axes.plot(clean, color=PRIMARY_COLOR, lw=0.6)
            axes.set_title(
                f"{rpm} rpm: predicted {CWRU_CLASSES[result.example_predictions[label]]}"
            )
    for axes, name in zip(panels[:, 0], CWRU_CLASSES, strict=True):
        axes.set_ylabel(name)


def _draw_embeddings(
    results_by_training: dict[str, JointTrainingResult], seed: int, figure: Figure
) -> None:
    panels = iter(figure.subplots(1, 4))
    for training, result in results_by_training.items():
        for attack, features in result.features.items():
            axes = next(panels)
            tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, random_state=seed)
            points = tsne.fit_transform(features)
            for label, name in enumerate(CWRU_CLASSES):
                axes.scatter(*points[result.y == label].T, s=6, label=name)
            title = f"{training}, {'clean' if attack == 'Clean' else 'attacked'}"
            axes.set(title=f"{title}: {result.accuracy[attack]:.0%} correct", xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _draw_epsilon_sweep(
    results_by_training: dict[str, JointTrainingResult], figure: Figure
) -> None:
    axes = figure.subplots()
    for training, result in results_by_training.items():
        epsilons = EPSILON * np.array([0, *result.accuracy_by_multiplier])
        accuracies = [result.accuracy["Clean"], *result.accuracy_by_multiplier.values()]
        axes.plot(epsilons, accuracies, "o-", ms=3, label=training)
    axes.axvline(EPSILON, color="grey", ls=":", label="The paper's ε")
    axes.set(xlabel="ε", ylabel="Accuracy", ylim=(-0.03, 1.03))
    axes.legend()
