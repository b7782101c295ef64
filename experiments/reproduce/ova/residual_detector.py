"""A detection-based defence, as a baseline for the adversarial training methods."""

import numpy as np

from pipelines.arrays import Bools, Floats, Windows

FALSE_ALARM_RATE = 0.015


class RegressionResidualDetector:
    """Flags a row in which some variable is far from its linear regression on all the others.

    Rows have shape (rows, variables, 1). The threshold flags `FALSE_ALARM_RATE` of the training
    rows.
    """

    def __init__(self, x: Windows) -> None:
        rows = x[..., 0].astype(float)
        self._mean = rows.mean(0)
        precision = np.linalg.inv(np.cov(rows.T) + 1e-6 * np.eye(rows.shape[1]))
        self._weights = precision / np.sqrt(precision.diagonal())
        self._threshold = np.quantile(
            np.abs(self._compute_residuals(x)).max(1), 1 - FALSE_ALARM_RATE
        )

    def flag_rows(self, x: Windows) -> Bools:
        return np.asarray(np.abs(self._compute_residuals(x)).max(1) > self._threshold)

    def compute_unflagged_range(self, x: Windows) -> tuple[Windows, Windows]:
        """Return the lowest and highest unflagged value of each variable, with the others fixed.

        The rows of `x` must be unflagged. Both results have its shape.
        """
        residuals, low, high = self._compute_residuals(x), x.copy(), x.copy()
        for variable, weights in enumerate(self._weights):
            with np.errstate(divide="ignore"):
                half_width, offset = self._threshold / np.abs(weights), residuals / weights
            low[:, variable, 0] -= np.nanmin(half_width + offset, 1)
            high[:, variable, 0] += np.nanmin(half_width - offset, 1)
        return low, high

    def _compute_residuals(self, x: Windows) -> Floats:
        return np.asarray((x[..., 0] - self._mean) @ self._weights)
