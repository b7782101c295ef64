"""FAIR's three hazards that corrupt windows: sensor failure, noise and distribution shift.

Each class is a `DataHazard`. Its `draw` samples one from a level and each channel's SD and mean.
A `strength`, in the unit that `catalogue` gives, overrides the level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import numpy as np

from pipelines.arrays import Floats, Windows
from pipelines.kinds import Kind, get_strength

FAILED_FRACTION = {1: 0.1, 2: 0.2}
SNR_DB = {2: 10.0}
"""FAIR's noise factor has no level 1."""
OFFSET_SD = {1: 0.5, 2: 1.5}


@cache
def _build_quadrature() -> tuple[Floats, Floats]:
    return np.polynomial.hermite_e.hermegauss(96)


def count_failed_channels(level: int, channel_count: int, strength: float | None = None) -> int:
    fraction = strength or get_strength(Kind.SENSOR_FAILURE, FAILED_FRACTION, level)
    return max(1, round(fraction * channel_count))


@dataclass(frozen=True)
class SensorFailureHazard:
    """Y1: a constant or a ramp replaces the signal of some channels."""

    channels: tuple[int, ...]
    start: Floats
    """Each failed channel's reading at the first step of every window."""
    rise: Floats
    """Each failed channel's change from the first step to the last; 0 if it is stuck."""

    @classmethod
    def draw(
        cls,
        level: int,
        sd: Floats,
        mean: Floats,
        rng: np.random.Generator,
        channels: Sequence[int] | None = None,
        shape: Literal["stuck", "ramp"] | None = None,
        strength: float | None = None,
    ) -> Self:
        """Sample a start within 2 SD of the mean and, for a ramp, a change of 1 to 3 SD.

        `channels` and `shape` are sampled if None. Constant channels, such as setpoints, are never
        sampled, because the failure would not change their values.
        """
        if channels is None:
            varying_channels = np.flatnonzero(sd > 0)
            sample_size = min(
                count_failed_channels(level, len(sd), strength), len(varying_channels)
            )
            channels = rng.choice(varying_channels, sample_size, replace=False).tolist()
        failed_channels = sorted(map(int, channels))
        failed_count = len(failed_channels)
        start = mean[failed_channels] + sd[failed_channels] * rng.uniform(-2, 2, failed_count)
        rise = (
            sd[failed_channels]
            * rng.uniform(1, 3, failed_count)
            * rng.choice([-1, 1], failed_count)
        )
        is_ramp = rng.random(failed_count) < 0.5 if shape is None else shape == "ramp"
        return cls(tuple(failed_channels), start, rise * is_ramp)

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        corrupted = windows.copy()
        progress = np.linspace(0, 1, windows.shape[2])
        corrupted[:, self.channels] = self.start[:, None] + self.rise[:, None] * progress
        return corrupted


@dataclass(frozen=True)
class NoiseHazard:
    """Y2: white noise on every channel."""

    sd: Floats
    """The standard deviation of the noise, per channel."""

    @classmethod
    def draw(
        cls,
        level: int,
        sd: Floats,
        mean: Floats,
        rng: np.random.Generator,
        strength: float | None = None,
    ) -> NoiseHazard:
        if strength:
            return cls(strength * sd)
        return cls.from_snr(get_strength(Kind.NOISE, SNR_DB, level), sd)

    @classmethod
    def from_snr(cls, snr_db: float, sd: Floats) -> NoiseHazard:
        """Return noise with a power `snr_db` below each channel's variance, `sd` squared."""
        return cls(sd * 10 ** (-snr_db / 20))

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        noise = rng.standard_normal(windows.shape, np.float32)
        return np.asarray(windows + noise * self.sd[:, None].astype(np.float32))


@dataclass(frozen=True)
class ShiftHazard:
    """Y3: half of the windows get a constant offset per channel."""

    offset: Floats
    """The offset per channel, in that channel's unit."""
    distance_sd: float
    """The Euclidean norm of `offset`, with each channel in units of its SD."""

    @classmethod
    def draw(
        cls,
        level: int,
        sd: Floats,
        mean: Floats,
        rng: np.random.Generator,
        strength: float | None = None,
    ) -> ShiftHazard:
        offset_sd = rng.normal(0, strength or get_strength(Kind.SHIFT, OFFSET_SD, level), len(sd))
        return cls(offset_sd * sd, float(np.linalg.norm(offset_sd[sd > 0])))

    @property
    def kl_divergence(self) -> float:
        """KL(mixture || original) in nats, assuming independent Gaussian channels.

        The distributions differ only along `offset`, so this is a one-dimensional integral,
        computed by Gauss-Hermite quadrature.
        """
        points, weights = _build_quadrature()
        distance = self.distance_sd
        log_ratio = np.logaddexp(
            0, distance * np.stack([points, points + distance]) - distance**2 / 2
        ) - np.log(2)
        return float(log_ratio.mean(0) @ weights / weights.sum())

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        shifted = windows.copy()
        shifted_indices = rng.permutation(len(windows))[: (len(windows) + 1) // 2]
        shifted[shifted_indices] += self.offset[:, None].astype(np.float32)
        return shifted
