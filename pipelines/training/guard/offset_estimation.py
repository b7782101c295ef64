"""Estimates each channel's offset between a bundle's reference windows and new data."""

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.features import FeatureBatch
from pipelines.guard.class_model import ClassModel
from pipelines.guard.robust_statistics import compute_mean, subsample_evenly
from pipelines.guard.shift import LOCATION_COLUMNS

_LEVEL = LOCATION_COLUMNS[0]
_MAX_WINDOWS = 400
_MAX_RESIDUAL_CHANNELS, _RESIDUAL_LIMIT_FRACTION = 16, 0.7
_ITERATIONS = 12
_MIN_SCALE = 0.05
_MIN_ERROR_RATIO = 1.03
"""A channel gets an offset only if its fit error is this many times larger without one."""


def estimate_offset(
    old: FeatureBatch, old_y: Ints, new: FeatureBatch, new_y: Ints | None, default_class: int
) -> Floats:
    """Return each channel's offset from `old` to `new`, in units of the channel's scale.

    Each new window is matched to its nearest old window, within its class if `new_y` is given. New
    data may cover only some operating states, so the difference of means is only an initial guess.
    """
    rows, new_rows = (subsample_evenly(len(batch.windows), _MAX_WINDOWS) for batch in (old, new))
    old_values, new_values = np.nan_to_num(old["statistics"][rows]), new["statistics"][new_rows]
    is_missing = np.isnan(new_values[..., _LEVEL]).mean(0) > 0.5
    new_values = np.where(np.isnan(new_values), old_values.mean(0), new_values)
    location_columns = [column for column in LOCATION_COLUMNS if column < old_values.shape[2]]
    scale = np.hypot(old_values.std(0), _MIN_SCALE)
    class_penalty = np.zeros((len(new_values), len(old_values)))
    if new_y is not None:
        class_penalty[new_y[new_rows, None] != old_y[rows]] = 1e9

    def compute_residuals(offset: Floats, weights: Floats) -> Floats:
        shifted = new_values.copy()
        shifted[..., location_columns] -= offset[:, None]
        a, b = ((values * weights).reshape(len(values), -1) for values in (shifted, old_values))
        return np.asarray(
            shifted - old_values[(np.vecdot(b, b) - 2 * a @ b.T + class_penalty).argmin(1)]
        )

    def refine_offset(offset: Floats, weights: Floats) -> Floats:
        for _ in range(_ITERATIONS):
            errors = compute_residuals(offset, weights)[..., location_columns]
            # Every location statistic estimates the offset: weight them by inverse variance.
            offset = offset + np.average(errors.mean(0), 1, 1 / (errors.var(0) + 1e-6) ** 2)
            weights = 1 / scale
        return offset

    def compute_fit_error(offset: Floats) -> Floats:
        return np.asarray(np.square(compute_residuals(offset, 1 / scale) / scale).mean((0, 2)))

    shape_weights = 1 / scale
    shape_weights[:, location_columns] = 0
    level, zero = new_values[..., _LEVEL].mean(0), np.zeros(len(scale))
    default_values = (
        old_values[old_y[rows] == default_class] if default_class in old_y[rows] else old_values
    )
    initial_offsets = [
        zero,
        level - default_values[..., _LEVEL].mean(0),
        level - old_values[..., _LEVEL].mean(0),
    ]
    candidates = [
        *(refine_offset(start, 1 / scale) for start in initial_offsets),
        refine_offset(zero, shape_weights),
    ]
    offset = min(candidates, key=lambda candidate: compute_fit_error(candidate).sum()) * ~is_missing
    # Each channel is tested without a refit, which would be slow with hundreds of channels.
    errors = compute_residuals(offset, 1 / scale)
    unshifted_errors = errors.copy()
    unshifted_errors[..., location_columns] += offset[:, None]
    error_with_offset, error_without_offset = (
        np.square(g / scale).mean((0, 2)) for g in (errors, unshifted_errors)
    )
    is_significant = (error_without_offset > _MIN_ERROR_RATIO * error_with_offset + 0.01) & (
        compute_fit_error(zero).sum() > 1.25 * error_with_offset.sum()
    )
    return np.asarray(offset * is_significant)


def estimate_residual_offset(model: ClassModel, levels: Floats) -> Floats:
    """Return the offsets, in as few channels as possible, that clear `model`'s residual checks.

    `levels`, (windows, channels), are of the model's class. An offset can be small beside a
    channel's range, and still break its relation to the other channels.
    """
    offset = np.zeros(levels.shape[1])
    if not model.residual or not len(levels):
        return offset
    regression, is_missing = model.residual.detector.regression, np.isnan(levels).mean(0) > 0.5
    error = (compute_mean(levels) - regression.mean) * ~is_missing
    is_selected = np.zeros_like(is_missing)
    for _ in range(min(int((~is_missing).sum()), _MAX_RESIDUAL_CHANNELS)):
        residuals = np.abs(error @ regression.get_weights(is_missing | is_selected))
        if (residuals < _RESIDUAL_LIMIT_FRACTION * model.persistent_limit).all():
            break
        is_selected[residuals.argmax()] = True
        expected = regression.impute((regression.mean + error)[None], is_missing | is_selected)[0]
        offset = (regression.mean + error - expected) * is_selected
    return offset
