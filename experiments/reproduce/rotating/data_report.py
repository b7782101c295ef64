"""The report section on the data sets and their representations (the paper's Figures 5 and 8)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from experiments.reproduce.rotating import representations
from experiments.reproduce.rotating.datasets import TRAIN, BenchmarkDataset
from pipelines.data.public.catalogue import PUBLIC_DATASETS
from pipelines.reporting.document import Cell, Section, Table
from pipelines.reporting.plots import render_plot


def build_section(datasets: Sequence[BenchmarkDataset]) -> Section:
    table_rows: list[list[Cell]] = [
        [
            dataset.name,
            PUBLIC_DATASETS[dataset.name].credit,
            ", ".join(f"{axis} {rms:.2f}" for axis, rms in dataset.axes_rms.items()),
            dataset.data.x.shape[2],
            *np.bincount(dataset.partition).tolist(),
            dataset.split_description,
        ]
        for dataset in datasets
    ]
    header = ["Data", "By", "RMS of each axis", "Steps", "Training", "Validation", "Test", "Split"]
    caption = (
        "Windows per partition. As in the paper, only the highest-RMS axis is used (Figure 5)."
    )
    plot_caption = "One window of each class: the signal, its FFT, and the two images (Figure 8)."
    return Section(
        "Data",
        [
            Table(caption, header, table_rows),
            render_plot(plot_caption, partial(_draw_representations, datasets), 5),
        ],
    )


def _draw_representations(datasets: Sequence[BenchmarkDataset], figure: Figure) -> None:
    columns = iter(figure.subplots(4, sum(len(dataset.data.classes) for dataset in datasets)).T)
    for dataset in datasets:
        training, y = (
            dataset.data.x[dataset.partition == TRAIN, 0],
            dataset.y[dataset.partition == TRAIN],
        )
        x = np.stack([training[y == label][(y == label).sum() // 2] for label in np.unique(y)])
        spectra = representations.compute_spectrum(x - x.mean(1, keepdims=True))
        images = (
            representations.fit_waveform_image(training)(x),
            representations.fit_spectrogram_image(training)(x),
        )
        for label, name in enumerate(dataset.data.classes):
            panels = next(columns)
            for axes, series in zip(panels, (x, spectra), strict=False):
                axes.plot(series[label], lw=0.5)
                axes.set_ylim(series.min(), series.max())
            for axes, image, colormap in zip(panels[2:], images, ("Greys", "viridis"), strict=True):
                axes.imshow(
                    image[label], colormap, vmin=0, vmax=1, origin="lower", interpolation="none"
                )
            panels[0].set_title(f"{dataset.name}\n{name}")
    for axes in figure.axes:
        axes.set_axis_off()
