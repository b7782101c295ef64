"""White-box attacks on any differentiable torch function from a batch to logits.

Each attack returns one adversarial example per input, within the bounds. None modifies the model,
so call `eval()` on a module first: its output for one input must not depend on the rest of the
batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

type LogitModel = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class PerturbationBounds:
    """The maximum change `epsilon` of each value, and its valid range from `low` to `high`.

    Tensors broadcast over the batch. An `epsilon` of zero makes a value immutable.
    """

    epsilon: float | Tensor
    low: float | Tensor = -math.inf
    high: float | Tensor = math.inf

    def compute_limits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lower and upper limits for `x`. They contain `x` even if it is out
        of range.
        """
        low, high = (torch.as_tensor(bound, dtype=x.dtype) for bound in (self.low, self.high))
        lower, upper = (x - self.epsilon).maximum(low), (x + self.epsilon).minimum(high)
        return lower.minimum(x), upper.maximum(x)


type GradientAttack = Callable[[LogitModel, Tensor, Tensor, PerturbationBounds], Tensor]


def compute_logit_margin(logits: Tensor, y: Tensor) -> Tensor:
    """Return the largest wrong logit minus the true one: Carlini and Wagner's loss."""
    true_logits, other_logits = _split_logits(logits, y)
    return other_logits.amax(1) - true_logits


def compute_log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """Return the log odds against `y`, whose gradient is parallel to the cross-entropy's.

    The cross-entropy's gradient underflows on confident predictions, which would look like
    robustness.
    """
    true_logits, other_logits = _split_logits(logits, y)
    return other_logits.logsumexp(1) - true_logits


def run_fgsm(model: LogitModel, x: Tensor, y: Tensor, bounds: PerturbationBounds) -> Tensor:
    """Take one signed gradient step of size epsilon (Goodfellow, Shlens and Szegedy, 2015)."""
    return run_spgd(model, x, y, bounds, step_count=1, step_size=1)


def run_spgd(
    model: LogitModel,
    x: Tensor,
    y: Tensor,
    bounds: PerturbationBounds,
    step_count: int = 20,
    step_size: float = 1 / 9,
) -> Tensor:
    """Run equation 12 of "SCS-JPGD", with its defaults. `step_size` is a fraction of epsilon.

    It takes all `step_count` steps even after a misclassification, as adversarial training
    requires.
    """
    limits, adversarial = bounds.compute_limits(x), x
    for _ in range(step_count):
        gradient = _compute_gradient(model, adversarial, y)[1]
        adversarial = (adversarial + gradient.sign() * (step_size * bounds.epsilon)).clamp(*limits)
    return adversarial


def run_bim(
    model: LogitModel,
    x: Tensor,
    y: Tensor,
    bounds: PerturbationBounds,
    step_count: int = 10,
    step_size: float = 1 / 4,
) -> Tensor:
    """Like `run_spgd`, but stop on misclassification (Kurakin, Goodfellow and Bengio, 2017)."""
    return _run_gradient_ascent(model, x, y, bounds, x, [step_size] * step_count)[0]


def run_pgd(
    model: LogitModel,
    x: Tensor,
    y: Tensor,
    bounds: PerturbationBounds,
    step_count: int = 100,
    restart_count: int = 5,
    *,
    generator: torch.Generator,
) -> Tensor:
    """Return each input's highest-margin point over `restart_count` runs (Madry et al., 2018).

    It departs from the paper to be stronger: the step decays from epsilon / 2 to epsilon / 30,
    every iterate is a candidate, and each restart after the first targets one wrong class, in order
    of likelihood (Gowal et al., 2019).
    """
    step_sizes = torch.logspace(math.log10(1 / 2), math.log10(1 / 30), step_count).tolist()
    lower, upper = bounds.compute_limits(x)
    with torch.no_grad():
        logits = model(x)
    best_points, margin = x.clone(), compute_logit_margin(logits, y)
    wrong_classes = _split_logits(logits, y)[1].argsort(1, descending=True)[:, :-1]
    for restart in range(restart_count):
        if not (is_correct := margin <= 0).any():
            break
        start = lower + (upper - lower) * torch.rand(x.shape, generator=generator)
        target = wrong_classes[:, (restart - 1) % wrong_classes.shape[1]] if restart else None
        points, new_margin = _run_gradient_ascent(
            model, x, y, bounds, start, step_sizes, target, is_correct
        )
        improved = new_margin > margin
        best_points[improved], margin[improved] = points[improved], new_margin[improved]
    return best_points


def run_carlini_wagner(
    model: LogitModel,
    x: Tensor,
    y: Tensor,
    bounds: PerturbationBounds,
    step_count: int = 100,
    search_count: int = 6,
    step_size: float = 1 / 5,
) -> Tensor:
    """Return the L2-nearest misclassified input, or else `x` (Carlini and Wagner, 2017).

    Distance is in units of epsilon. It uses projection instead of the paper's change of variables,
    and the search for the margin's weight starts high, so that the first round is already a full
    attack.
    """
    lower, upper = bounds.compute_limits(x)
    nearest, distance = x.clone(), torch.full((len(x),), math.inf)
    log_weight, log_weight_step = torch.full((len(x),), 6.0), 4.0
    rows = torch.arange(len(x))
    for _ in range(search_count):
        delta = torch.zeros_like(x, requires_grad=True)
        optimiser = torch.optim.Adam([delta], step_size)
        succeeded = torch.zeros(len(x), dtype=torch.bool)
        scale = torch.as_tensor(bounds.epsilon).expand_as(x)
        for step in range(step_count):
            optimiser.param_groups[0]["lr"] = step_size * (1 - step / step_count)
            with torch.enable_grad():
                adversarial = x + delta * scale
                margin = compute_logit_margin(model(adversarial[rows]), y[rows])
                mean_square = delta[rows].flatten(1).square().mean(1)
                loss = mean_square + 10 ** log_weight[rows] * (-margin).clamp(min=0)
                (delta.grad,) = torch.autograd.grad(loss.sum(), delta)
            with torch.no_grad():
                succeeded[rows] |= margin > 0
                closer = (margin > 0) & (mean_square < distance[rows])
                nearest[rows[closer]], distance[rows[closer]] = (
                    adversarial[rows[closer]],
                    mean_square[closer],
                )
                optimiser.step()
                delta.copy_((((x + delta * scale).clamp(lower, upper) - x) / scale).nan_to_num())
        log_weight += torch.where(succeeded, -log_weight_step, log_weight_step)
        log_weight_step *= 0.6
        if not len(rows := rows[distance[rows].isfinite()]):
            break
    return nearest.clamp(lower, upper)


def _run_gradient_ascent(
    model: LogitModel,
    x: Tensor,
    y: Tensor,
    bounds: PerturbationBounds,
    start: Tensor,
    step_sizes: list[float],
    target: Tensor | None = None,
    active_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each input's highest-margin point and its margin. Misclassified inputs stop early."""
    rows = torch.arange(len(x)) if active_mask is None else active_mask.nonzero()[:, 0]
    best_points, margin = x.clone(), torch.full((len(x),), -math.inf)
    epsilon = torch.as_tensor(bounds.epsilon).expand_as(x)
    adversarial, lower, upper, epsilon = (
        tensor[rows] for tensor in (start, *bounds.compute_limits(x), epsilon)
    )
    for step_size in (*step_sizes, 0.0):
        logits, gradient = _compute_gradient(
            model, adversarial, y[rows], None if target is None else target[rows]
        )
        new_margin = compute_logit_margin(logits, y[rows])
        improved = new_margin > margin[rows]
        best_points[rows[improved]], margin[rows[improved]] = (
            adversarial[improved],
            new_margin[improved],
        )
        adversarial = adversarial.addcmul(gradient.sign(), epsilon, value=step_size).clamp(
            lower, upper
        )
        if not (is_correct := new_margin <= 0).all():
            rows, adversarial, lower, upper, epsilon = (
                tensor[is_correct] for tensor in (rows, adversarial, lower, upper, epsilon)
            )
        if not len(rows):
            break
    return best_points, margin


def _compute_gradient(
    model: LogitModel, x: Tensor, y: Tensor, target: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the logits and the input gradient, away from `y` or towards `target` if provided."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = model(x)
        if target is None:
            loss = compute_log_odds(logits, y)
        else:
            loss = logits.gather(1, target[:, None]) - logits.gather(1, y[:, None])
        (gradient,) = torch.autograd.grad(loss.sum(), x)
    return logits.detach(), gradient


def _split_logits(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return logits.gather(1, y[:, None])[:, 0], logits.scatter(1, y[:, None], -math.inf)
