"""2D projections of attacked rows, and the search order that makes an attack least visible."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from torch import Tensor, nn

from experiments.reproduce.experiment_report import Measurement
from experiments.reproduce.ova.datasets import TabularSplit
from experiments.reproduce.ova.success_rates import run_one_variable_attack
from experiments.reproduce.ova.threats import DISTORTION, OFFSET
from pipelines.adversarial.single_channel_attack import MinimalPerturbations
from pipelines.arrays import Floats, Ints, Predictor, Windows
from pipelines.reporting.document import Cell, Plot, Table
from pipelines.reporting.plots import COLORS, render_plot

_AUTOENCODER_STEPS, _BATCH_SIZE, _HIDDEN_UNITS = 1500, 128, 64
_RANDOM_ORDER_COUNT = 20
_EXAMPLE_DISTORTION = 0.2
_CLEAN_COLOR = "#b9d3ea"


@dataclass(frozen=True)
class Projection2d:
    """A differentiable map from rows of shape (rows, variables, 1) to points of shape (rows, 2)."""

    name: str
    transform: Callable[[Tensor], Tensor]

    @classmethod
    def fit_pca(cls, x: Windows) -> Projection2d:
        estimator = PCA(2).fit(x[..., 0])
        mean, components = torch.tensor(estimator.mean_), torch.tensor(estimator.components_.T)
        return cls("PCA", lambda rows: (rows - mean) @ components)

    @classmethod
    def fit_autoencoder(cls, x: Windows, seed: int) -> Projection2d:
        """Return the encoder of an autoencoder trained on `x` at a constant learning rate."""
        rows, width = torch.tensor(x[..., 0]), x.shape[1]
        mean = rows.mean(0)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            encoder, decoder = (
                nn.Sequential(
                    nn.Linear(in_features, _HIDDEN_UNITS),
                    nn.Tanh(),
                    nn.Linear(_HIDDEN_UNITS, out_features),
                )
                for in_features, out_features in ((width, 2), (2, width))
            )
            model = nn.Sequential(encoder, decoder)
            optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
            for indices in torch.randint(len(rows), (_AUTOENCODER_STEPS, _BATCH_SIZE)):
                batch = rows[indices] - mean
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.mse_loss(model(batch), batch))
                optimizer.step()
        return cls("autoencoder", lambda rows: encoder(rows - mean))

    def __call__(self, x: Windows) -> Floats:
        return self.transform(torch.tensor(x[..., 0])).detach().numpy()

    def rank_variables(self, x: Windows) -> Ints:
        """Return the variable indices by increasing mean norm of their Jacobian column on `x`."""
        jacobians = torch.func.vmap(torch.func.jacrev(self.transform))(torch.tensor(x[..., 0]))
        return np.asarray(jacobians.detach().norm(dim=1).mean(0).argsort())


def compare_search_orders(
    split: TabularSplit,
    projections: list[Projection2d],
    x: Windows,
    perturbations: MinimalPerturbations,
    seed: int,
) -> tuple[list[Measurement], list[Table | Plot]]:
    """Compare how far attacked rows move in each projection, in random and in Jacobian order.

    `perturbations` is the unbounded attack on `x`. The distance for random order is the mean of
    `_RANDOM_ORDER_COUNT` permutations.
    """
    rng = np.random.default_rng(seed)
    random_orders = [rng.permutation(x.shape[1]) for _ in range(_RANDOM_ORDER_COUNT)]
    rows, panels = [], []
    table_rows: list[list[Cell]] = []
    for projection in projections:
        means = []
        for name, search_orders in (
            ("random", random_orders),
            ("Jacobian", [projection.rank_variables(split.train_x)]),
        ):
            distances = []
            for order in search_orders:
                selected = perturbations.select_first_successful(order)
                attacked_points = projection(selected.apply_to_windows(OFFSET, x))
                distances.append(
                    np.linalg.norm(attacked_points - projection(x[selected.window]), axis=1).mean()
                )
            means.append(float(np.mean(distances)))
            panels.append(
                (f"{projection.name}, {name} order", projection(split.test_x), attacked_points)
            )
            key = f"{split.name}/{projection.name}/{name}".lower()
            rows.append(Measurement(f"view_distance/{key}", means[-1], unit="distance"))
        table_rows.append([projection.name, *means, means[1] / means[0]])

    def draw_figure(figure: Figure) -> None:
        for axes, (title, clean_points, attacked_points) in zip(
            figure.subplots(1, 4), panels, strict=True
        ):
            _draw_points(axes, clean_points, _CLEAN_COLOR, "test rows")
            _draw_points(axes, attacked_points, COLORS[1], "attacked")
            axes.set_title(title)
        figure.axes[0].legend(markerscale=3)

    table = Table(
        f"{split.name}: how far an attacked row moves in the projection (the paper's Table 3)",
        ["Projection", "Random order", "Jacobian order", "Ratio"],
        table_rows,
        digits=4,
    )
    return rows, [
        table,
        render_plot(f"{split.name}: attacked rows (the paper's Fig. 5)", draw_figure, 2.6),
    ]


def plot_attack_examples(
    split: TabularSplit, projections: list[Projection2d], models: Mapping[str, Predictor], seed: int
) -> Plot:
    """Plot the most confident misclassification among 40 rows, for each projection and model."""

    def draw_figure(figure: Figure) -> None:
        grid = figure.subplots(len(projections), len(models))
        for column, (name, model) in zip(grid.T, models.items(), strict=True):
            x, y = split.sample_attack_rows(split.find_correct_rows(model), 40, seed)
            for axes, projection in zip(column, projections, strict=True):
                order = projection.rank_variables(split.train_x)
                indices, attacked = run_one_variable_attack(
                    model, DISTORTION, _EXAMPLE_DISTORTION, x, y, order
                )
                axes.set_title(f"{name}, {projection.name}")
                if len(indices):
                    probabilities = model(attacked)
                    best_index = probabilities.max(1).argmax()
                    clean_and_attacked = np.stack([x[indices[best_index]], attacked[best_index]])
                    _draw_example(
                        axes,
                        split,
                        projection,
                        clean_and_attacked,
                        y[indices[best_index]],
                        probabilities[best_index],
                    )

    return render_plot(
        f"{split.name}: single attacks at 20% distortion (the paper's Fig. 1)", draw_figure, 5.2
    )


def _draw_example(
    axes: Axes,
    split: TabularSplit,
    projection: Projection2d,
    clean_and_attacked: Windows,
    y: int,
    probabilities: Floats,
) -> None:
    variable = np.abs(clean_and_attacked[1] - clean_and_attacked[0]).argmax()
    clean_point, attacked_point = projection(clean_and_attacked)
    _draw_points(axes, projection(split.test_x[split.test_y == y]), _CLEAN_COLOR)
    axes.plot(*clean_point, "o", color=COLORS[1], ms=8, label=split.classes[y])
    prediction_label = (
        f"{split.classes[probabilities.argmax()]}, confidence {probabilities.max():.2f}"
    )
    axes.plot(*attacked_point, "x", color=COLORS[2], ms=7, mew=2, label=prediction_label)
    clean_value, attacked_value = clean_and_attacked[:, variable, 0]
    axes.set_xlabel(f"{split.variables[variable]}: {clean_value:.3f} to {attacked_value:.3f}")
    axes.locator_params(nbins=4)
    axes.legend(frameon=True)


def _draw_points(axes: Axes, points: Floats, color: str, label: str | None = None) -> None:
    axes.scatter(points[:, 0], points[:, 1], 5, color, lw=0, label=label, rasterized=True)
