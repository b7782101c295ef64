"""The paper's figures. Each public function draws on its last argument, `figure`."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.reproduce.physical.datasets import BEARING_HZ, TamperedBearing
from experiments.reproduce.physical.metrics import BATCH_COUNT, TamperingPredictions
from experiments.reproduce.physical.vibration_features import FEATURE_NAMES, compute_paper_features
from pipelines.arrays import Floats
from pipelines.hazards.tampering import INTERVENTIONS
from pipelines.reporting.plots import COLORS, REFERENCE_COLOR

_BATCH_NUMBERS = np.arange(1, BATCH_COUNT + 1)
_FRACTION_LIMITS = (-0.04, 1.04)


def draw_attack_confusion(models: Mapping[str, TamperingPredictions], figure: Figure) -> None:
    panels = figure.subplots(1, len(models), sharey=True)
    for axes, (name, predictions) in zip(panels, models.items(), strict=True):
        original_count, names = predictions.original_class_count, predictions.class_names
        _draw_heatmap(
            axes,
            name,
            predictions.confusion[original_count:, :original_count],
            names[original_count:],
            names[:original_count],
        )


def draw_confusion_matrices(models: Mapping[str, TamperingPredictions], figure: Figure) -> None:
    panels = figure.subplots(2, 3, sharey=True).ravel()
    for axes, (name, predictions) in zip(panels, models.items(), strict=False):
        _draw_heatmap(
            axes, name, predictions.confusion, predictions.class_names, predictions.class_names
        )
    for axes in panels[len(models) :]:
        axes.remove()


def draw_mean_impact_by_batch(
    families: Mapping[str, Mapping[str, TamperingPredictions]], figure: Figure
) -> None:
    panels = figure.subplots(1, len(families), sharey=True)
    for axes, (family, models) in zip(panels, families.items(), strict=True):
        for name, predictions in models.items():
            axes.plot(
                _BATCH_NUMBERS, np.nanmean(predictions.compute_batch_impacts(), 0), label=name
            )
        axes.set(title=family, xlabel="Batch", ylim=_FRACTION_LIMITS)
        axes.legend(ncols=2)


def draw_attack_impact_by_batch(models: Mapping[str, TamperingPredictions], figure: Figure) -> None:
    """Draw one panel per attack. The first of `models` must be the undefended backbone."""
    undefended = next(iter(models.values()))
    panels = dict(
        zip(
            undefended.attack_labels,
            figure.subplots(1, len(undefended.attack_labels), sharey=True),
            strict=True,
        )
    )
    for color, (name, predictions) in zip((REFERENCE_COLOR, *COLORS), models.items(), strict=False):
        for attack, impacts in zip(
            predictions.attack_labels, predictions.compute_batch_impacts(), strict=True
        ):
            panels[attack].plot(_BATCH_NUMBERS, impacts, color=color, label=name)
            panels[attack].set(
                title=undefended.class_names[attack], xlabel="Batch", ylim=_FRACTION_LIMITS
            )
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def draw_features(bearing: TamperedBearing, figure: Figure) -> None:
    """Draw the signal and the features of one healthy window, and of each intervention on it."""
    healthy = bearing.test.take(np.flatnonzero(bearing.test.y == bearing.healthy)[:1])
    examples = [
        healthy,
        *(bearing.apply_tampering(healthy, intervention) for intervention in INTERVENTIONS),
    ]
    panels = figure.subplots(1 + len(FEATURE_NAMES), len(examples), sharex="row", sharey="row")
    for column, name, example in zip(panels.T, ("healthy", *INTERVENTIONS), examples, strict=True):
        column[0].plot(example.x[0, 0, :1200], lw=0.3)
        column[0].set(title=name.replace("_", " "), xticks=[])
        for axes, values in zip(
            column[1:], compute_paper_features(example.x, BEARING_HZ)[0, :, 0], strict=True
        ):
            axes.plot(values, "o-", ms=2, lw=0.8)
            axes.set_xticks([])
    for axes, label in zip(panels[:, 0], ("Signal (g)", *FEATURE_NAMES), strict=True):
        axes.set_ylabel(label)


def _draw_heatmap(
    axes: Axes,
    title: str,
    fractions: Floats,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
) -> None:
    axes.imshow(fractions, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for row, column in np.argwhere(fractions >= 0.005).tolist():
        fraction = fractions[row, column]
        color = "white" if fraction > 0.55 else "black"
        axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", color=color)
    axes.set_xticks(
        range(len(column_labels)), column_labels, rotation=35, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(len(row_labels)), row_labels)
    axes.set_title(title)
