"""Simulates the data hazards that the guard learns from: FAIR's, and other common sensor failures.

Drift and the other `UNSEEN_SENSOR_ERRORS` are excluded, so that they test generalisation.
"""

import math

import numpy as np

from pipelines.arrays import Bools, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.hazards.data_hazards import (
    NoiseHazard,
    SensorFailureHazard,
    ShiftHazard,
    count_failed_channels,
)
from pipelines.training.augmentation import MIN_SIGNAL_STEPS, add_noise, compute_window_std

_FAILURE_MODE_PERCENTAGES = {
    "design": 50,
    "offset": 14,
    "gain": 12,
    "spikes": 8,
    "noise": 8,
    "gaps": 4,
    "hold": 4,
}


class HazardSimulator:
    def __init__(self, bundle: Bundle) -> None:
        self.sd, self.mean = bundle.reference.compute_channel_statistics()
        self._is_monitored = ~np.isnan(bundle.features.centre[:, 0])

    def __call__(
        self, clean: Windows, levels: Ints, rng: np.random.Generator
    ) -> tuple[Windows, Bools]:
        """Apply the sensor failure, noise and shift `levels`. Also return the failed channels."""
        sensors, noise, shift = levels.tolist()
        windows = clean.copy()
        failed, has_other_hazards = np.zeros(len(self.sd), bool), bool(noise or shift)
        if sensors:
            usable = np.flatnonzero(self._is_monitored & (self.sd > 0))
            count = (
                count_failed_channels(sensors, len(failed))
                if sensors > 1 or rng.random() < 0.6
                else 1
            )
            failed[rng.permutation(usable)[:count]] = True
        # A sensor failure usually overrides noise, but noise can also enter downstream of it.
        if fails_first := rng.random() < 0.08:
            self.fail_sensors(windows, failed, has_other_hazards, rng)
        if shift:
            self._add_shift(windows, shift, rng)
        if noise:
            windows = self._add_noise(windows, rng)
        if not fails_first:
            self.fail_sensors(windows, failed, has_other_hazards, rng)
        return windows, failed

    def _add_shift(self, windows: Windows, level: int, rng: np.random.Generator) -> None:
        offset = ShiftHazard.draw(level, self.sd, self.mean, rng).offset
        fraction = 0.5 if rng.random() < 0.6 else rng.uniform(0.25, 1)
        shifted_rows = rng.permutation(len(windows))[: math.ceil(fraction * len(windows))]
        windows[shifted_rows] += offset[:, None].astype(np.float32)

    def _add_noise(self, windows: Windows, rng: np.random.Generator) -> Windows:
        if rng.random() < 0.6 or windows.shape[2] < MIN_SIGNAL_STEPS:
            return NoiseHazard.from_snr(rng.uniform(6, 20), self.sd)(windows, rng)
        return add_noise(
            windows, compute_window_std(windows), (snr := rng.uniform(-8, 6), snr + 2), rng
        )

    def fail_sensors(
        self, windows: Windows, failed: Bools, has_other_hazards: bool, rng: np.random.Generator
    ) -> None:
        mode = str(
            rng.choice(
                list(_FAILURE_MODE_PERCENTAGES),
                p=np.array(list(_FAILURE_MODE_PERCENTAGES.values())) / 100,
            )
        )
        # With under three channels, these modes are indistinguishable from noise and shift.
        is_ambiguous = mode in ("noise", "offset") and len(failed) < 3
        if is_ambiguous or (has_other_hazards and rng.random() < 0.9):
            mode = "design"
        window_count, _, steps = windows.shape
        rows = slice(rng.integers(window_count * 9 // 10 + 1) if rng.random() < 0.2 else 0, None)
        for channel in np.flatnonzero(failed).tolist():
            signal, sd, sign = windows[rows, channel], self.sd[channel], rng.choice([-1, 1])
            if mode == "design":
                hazard = SensorFailureHazard.draw(1, self.sd, self.mean, rng, [channel])
                signal[:] = hazard(windows[:1], rng)[0, channel] * (rng.random() > 0.1)
            elif mode == "offset":
                signal += sign * sd * 2 ** rng.uniform(0, 3)
            elif mode == "gain":
                pivot = self.mean[channel] * rng.integers(2)
                signal[:] = pivot + (signal - pivot) * 2 ** (sign * rng.uniform(0.5, 2.5))
            elif mode == "spikes":
                is_spike = rng.random(signal.shape) < max(rng.uniform(0.005, 0.08), 0.4 / steps)
                is_spike[0, 0] = True
                signal[is_spike] += sd * rng.uniform(4, 15) * rng.choice([sign, -1], is_spike.sum())
            elif mode == "noise":
                signal += rng.normal(0, sd * 2 ** rng.uniform(-0.5, 1.5), signal.shape)
            elif mode == "gaps":
                signal[rng.random(signal.shape) < rng.choice([0.05, 0.3, 1])] = np.nan
                signal[0, 0] = np.nan
            else:
                start = rng.integers(steps // 2 + 1)
                signal[:, start:] = signal[:, start : start + 1] if steps > 2 else signal[0, 0]
