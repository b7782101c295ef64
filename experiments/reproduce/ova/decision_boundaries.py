"""The DNN's decision regions in planes through a class's mean (the paper's Figs. 11 to 13)."""

from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy.ndimage import distance_transform_edt

from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.networks import StandardizedMlp, compute_loss_gradients
from experiments.reproduce.ova.vulnerability_maps import VulnerabilityMap
from pipelines.arrays import Floats, Windows
from pipelines.reporting.document import Plot
from pipelines.reporting.plots import render_plot

_GRID = np.linspace(0, 1, 120, dtype=np.float32)
_MIN_LABELLED_AREA = 0.02
_GRADIENT_COLORMAP = "Purples"
_CLASS_COLORMAP = ListedColormap(
    [mpl.colormaps[n](k) for n in ("tab20", "Set3") for k in range(20)][:32]
)


@dataclass(frozen=True)
class _FeaturePlane:
    """A grid over two variables' [0, 1] range, with the others at their means in class `label`."""

    split: TabularSplit
    label: int
    x_variable: int
    y_variable: int

    @property
    def class_rows(self) -> Windows:
        return np.asarray(self.split.test_x[self.split.test_y == self.label])

    @property
    def grid_points(self) -> Windows:
        points = np.tile(self.class_rows.mean(0), (len(_GRID), len(_GRID), 1, 1))
        points[..., self.x_variable, 0], points[..., self.y_variable, 0] = np.meshgrid(_GRID, _GRID)
        return np.asarray(points.reshape(len(_GRID) ** 2, -1, 1))

    def draw_regions(self, axes: Axes, network: StandardizedMlp) -> None:
        """Color each grid point by its predicted class, and label the larger regions."""
        predictions = network(self.grid_points).argmax(1).reshape(len(_GRID), -1)
        colors = _CLASS_COLORMAP(predictions, alpha=0.55)
        axes.imshow(colors, origin="lower", extent=(0, 1, 0, 1), aspect="auto")
        for label in np.flatnonzero(
            np.bincount(predictions.ravel()) > _MIN_LABELLED_AREA * predictions.size
        ):
            edge_distance = distance_transform_edt(np.pad(predictions == label, 1))[1:-1, 1:-1]
            row, column = divmod(int(edge_distance.argmax()), len(_GRID))
            x, y = _GRID[[column, row]].tolist()
            axes.text(x, y, str(label), ha="center", va="center", weight="bold")
        self._annotate_axes(axes, self.split.classes[self.label])

    def draw_gradient_map(self, axes: Axes, network: StandardizedMlp, variable: int) -> None:
        magnitudes = self._compute_gradient_magnitude(network, variable)
        image = axes.imshow(
            magnitudes, _GRADIENT_COLORMAP, origin="lower", extent=(0, 1, 0, 1), aspect="auto"
        )
        axes.figure.colorbar(image)
        self._annotate_axes(axes, f"Loss gradient along {self.split.variables[variable]}")

    def draw_gradient_surface(self, axes: Any, network: StandardizedMlp, variable: int) -> None:
        """Draw the loss gradient's magnitude along `variable` as a surface on the 3D `axes`."""
        magnitudes = self._compute_gradient_magnitude(network, variable)
        mesh = (grid[::3, ::3] for grid in (*np.meshgrid(_GRID, _GRID), magnitudes))
        axes.plot_surface(*mesh, cmap=_GRADIENT_COLORMAP, ec="#54278f", lw=0.15, rasterized=True)
        names = self.split.variables
        axes.set(
            title=f"Along {names[variable]}",
            xlabel=names[self.x_variable],
            ylabel=names[self.y_variable],
        )
        axes.set_zlabel("Gradient magnitude")
        axes.view_init(30, -20)

    def _compute_gradient_magnitude(self, network: StandardizedMlp, variable: int) -> Floats:
        labels = torch.full((len(_GRID) ** 2,), self.label)
        gradients = compute_loss_gradients(
            network.compute_logits, torch.tensor(self.grid_points), labels
        )
        return gradients[:, variable, 0].abs().reshape(len(_GRID), -1).numpy()

    def _annotate_axes(self, axes: Axes, title: str) -> None:
        class_rows, names = self.class_rows[..., 0], self.split.variables
        axes.scatter(
            class_rows[:, self.x_variable],
            class_rows[:, self.y_variable],
            3,
            "#c21807",
            lw=0,
            alpha=0.6,
        )
        axes.set(title=title, xlabel=names[self.x_variable], ylabel=names[self.y_variable])


def plot_decision_boundaries(
    vulnerability_map: VulnerabilityMap, network: StandardizedMlp
) -> list[Plot]:
    """Return the plots for `tep`, with the paper's faults and, where it names them, variables."""
    split = vulnerability_map.split
    plane = _FeaturePlane(split, 5, 2, 50)

    def draw_two_faults(figure: Figure) -> None:
        for axes, label in zip(figure.subplots(1, 2), (21, 20), strict=True):
            _FeaturePlane(split, label, 0, 46).draw_regions(axes, network)

    def draw_weakest_variables(figure: Figure) -> None:
        weakest = np.argsort(
            vulnerability_map.average_by_class(vulnerability_map.perturbations.size)[4]
        )[:8].reshape(4, 2)
        for axes, pair in zip(figure.subplots(1, 4), weakest, strict=True):
            _FeaturePlane(split, 4, *pair.tolist()).draw_regions(axes, network)

    def draw_gradient_maps(figure: Figure) -> None:
        region_axes, *gradient_axes = figure.subplots(1, 3)
        plane.draw_regions(region_axes, network)
        for axes, variable in zip(gradient_axes, (plane.x_variable, plane.y_variable), strict=True):
            plane.draw_gradient_map(axes, network, variable)

    def draw_gradient_surfaces(figure: Figure) -> None:
        panels = figure.subplots(1, 2, subplot_kw={"projection": "3d"})
        for axes, variable in zip(panels, (plane.x_variable, plane.y_variable), strict=True):
            plane.draw_gradient_surface(axes, network, variable)

    return [
        render_plot("Faults 21 and 20 in the same two variables (Fig. 11)", draw_two_faults, 3.4),
        render_plot(
            "Fault 4 in its eight most vulnerable variables (Fig. 12)", draw_weakest_variables, 2.5
        ),
        render_plot(
            "Fault 5, and the gradient along each of two variables (Fig. 13)",
            draw_gradient_maps,
            2.8,
        ),
        render_plot(
            "The same gradients as surfaces, each to its own scale (Fig. 13)",
            draw_gradient_surfaces,
            4.2,
        ),
    ]
