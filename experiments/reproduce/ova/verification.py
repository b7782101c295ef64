"""Decides whether any value of any single variable, within bounds, changes a model's prediction.

A grid search can miss a narrow region and so overstate a defence; these searches are exhaustive.
Each takes correctly classified rows `x` of shape (rows, variables, 1), their labels `y`, and bounds
`low` and `high` with the shape of `x`. It returns a mask of the vulnerable rows.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from experiments.reproduce.ova.baselines import BoostedTreesClassifier
from experiments.reproduce.ova.networks import StandardizedMlp
from pipelines.adversarial.single_channel_attack import Perturbations, predict_perturbed_classes
from pipelines.arrays import Bools, Floats, Ints, Windows

_MAX_BISECTIONS = 20
_INTERVAL_CHUNK_SIZE = 1024


@torch.inference_mode()
def find_vulnerable_network_rows(
    network: StandardizedMlp, x: Windows, y: Ints, low: Windows, high: Windows
) -> Bools:
    """Bisect each interval until its midpoint is misclassified or the interval is certified.

    An interval that is still undecided after `_MAX_BISECTIONS` rounds counts as vulnerable.
    """
    rows, labels = (torch.from_numpy(x) - network.mean)[..., 0] / network.sd[:, 0], torch.tensor(y)
    lower, upper = (
        ((torch.tensor(bound) - network.mean) / network.sd).ravel() for bound in (low, high)
    )
    row, variable = torch.from_numpy(np.indices(x.shape[:2]).reshape(2, -1))
    midpoint, radius = (lower + upper) / 2, (upper - lower) / 2
    layers = [layer for layer in network.module.children() if isinstance(layer, nn.Linear)]
    is_vulnerable = torch.zeros(len(x), dtype=torch.bool)
    for _ in range(_MAX_BISECTIONS):
        if not len(row):
            break
        undecided = torch.zeros(len(row), dtype=torch.bool)
        for chunk in torch.split(torch.arange(len(row)), _INTERVAL_CHUNK_SIZE):
            chunk = chunk[~is_vulnerable[row[chunk]]]
            points, chunk_labels = rows[row[chunk]], labels[row[chunk]]
            points[torch.arange(len(chunk)), variable[chunk]] = midpoint[chunk]
            uncertified = ~_certify_intervals(
                layers, points, chunk_labels, variable[chunk], radius[chunk]
            )
            misclassified = (
                network.module(points[uncertified]).argmax(1) != chunk_labels[uncertified]
            )
            is_vulnerable[row[chunk[uncertified][misclassified]]] = True
            undecided[chunk] = uncertified
        remaining = undecided & ~is_vulnerable[row]
        row, variable, radius = (
            values[remaining].repeat(2) for values in (row, variable, radius / 2)
        )
        midpoint = midpoint[remaining].repeat(2) + radius * torch.tensor([-1, 1]).repeat_interleave(
            remaining.sum()
        )
    is_vulnerable[row] = True
    return is_vulnerable.numpy()


def _certify_intervals(
    layers: list[nn.Linear], points: Tensor, y: Tensor, variable: Tensor, radius: Tensor
) -> Tensor:
    """Return whether class `y` has the top logit on each whole interval, by Singh et al. (2018).

    An interval is `points` ± `radius` along `variable`. Each unit's activation lies within `slack`
    of `center + t * slope`, for t from -1 to 1.
    """
    center, slope = layers[0](points), layers[0].weight.T[variable] * radius[:, None]
    slack = torch.zeros_like(center)
    for layer in layers[1:]:
        deviation = slope.abs() + slack
        relu_slope = ((center + deviation) / (2 * deviation + 1e-30)).clamp(0, 1)
        relu_offset = relu_slope * (deviation - center).clamp(min=0) / 2
        center, slope = (
            layer(relu_slope * center + relu_offset),
            (relu_slope * slope) @ layer.weight.T,
        )
        slack = (relu_slope * slack + relu_offset) @ layer.weight.abs().T
    true_class = y[:, None]
    max_margin = center - center.gather(1, true_class) + (slope - slope.gather(1, true_class)).abs()
    max_margin += slack + slack.gather(1, true_class)
    return cast(Tensor, max_margin.scatter(1, true_class, -1).amax(1) < 0)


class _SetValueThreat:
    """A `Threat` that sets the variable to `size`."""

    directions = ("set",)

    def __call__(self, readings: Floats, channel: Ints, direction: Ints, size: Floats, /) -> Floats:
        return size[:, None]


def find_vulnerable_tree_rows(
    trees: BoostedTreesClassifier, x: Windows, y: Ints, low: Windows, high: Windows
) -> Bools:
    """Test a value just across each split threshold within bounds; only those change the output."""
    variable, threshold = trees.get_split_thresholds()
    value = np.where(x[:, variable, 0] < threshold, threshold, np.nextafter(threshold, -np.inf))
    in_bounds = (low[:, variable, 0] <= value) & (value <= high[:, variable, 0])
    is_vulnerable = np.zeros(len(x), bool)
    for variable_index in np.unique(variable):
        row, split = np.nonzero(in_bounds & (variable == variable_index) & ~is_vulnerable[:, None])
        perturbations = Perturbations(row, variable[split], np.zeros_like(row), value[row, split])
        is_vulnerable[
            row[predict_perturbed_classes(perturbations, trees, _SetValueThreat(), x) != y[row]]
        ] = True
    return is_vulnerable
