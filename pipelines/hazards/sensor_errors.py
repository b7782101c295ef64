"""Sensor errors beyond FAIR's stuck and ramped sensors, each with a strength.

Training and calibration must never simulate these functions, so that they measure generalisation.
`HazardSimulator` has its own offsets, gain errors, spikes and gaps, and nothing like the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.arrays import Floats, Windows
from pipelines.hazards.strengths import StrengthRange
from pipelines.kinds import get_strength

_SPIKE_SD = 8
_DROPOUT_SAMPLES = 8


@dataclass(frozen=True)
class _Signal:
    """One channel of a batch, and the parameters of its error."""

    values: Floats
    """Shape (windows, steps)."""
    sd: float
    sign: int
    rng: np.random.Generator

    @property
    def indices(self) -> Floats:
        return np.arange(self.values.size, dtype=float).reshape(self.values.shape)

    def draw_mask(self, probability: float, run_length: int = 1) -> Floats:
        is_selected = self.rng.random(self.values.size // run_length + 1) < probability
        return np.asarray(is_selected[self.indices.astype(int) // run_length])


def _add_drift(signal: _Signal, size_sd: float) -> Floats:
    return signal.values + signal.sign * size_sd * signal.sd * signal.indices / signal.values.size


def _add_wander(signal: _Signal, size_sd: float) -> Floats:
    walk = signal.rng.standard_normal(signal.values.size).cumsum().reshape(signal.values.shape)
    return np.asarray(signal.values + size_sd * signal.sd * walk / np.sqrt(np.mean(walk**2)))


def _add_hum(signal: _Signal, size_sd: float) -> Floats:
    wave = np.sin(signal.rng.uniform(0.5, 2.5) * signal.indices)
    return np.asarray(signal.values + size_sd * signal.sd * wave)


def _add_flicker(signal: _Signal, size_sd: float) -> Floats:
    is_high = np.sin(signal.indices / signal.rng.uniform(1, 4)) > 0.7
    return np.asarray(signal.values + size_sd * signal.sd * is_high)


def _add_spikes(signal: _Signal, fraction: float) -> Floats:
    return signal.values + signal.sign * _SPIKE_SD * signal.sd * signal.draw_mask(fraction)


def _quantize_readings(signal: _Signal, step_sd: float) -> Floats:
    return np.round(signal.values / (step_sd * signal.sd)) * step_sd * signal.sd


def _hold_readings(signal: _Signal, sample_count: float) -> Floats:
    indices = signal.indices // sample_count * sample_count
    return np.asarray(signal.values.flat[indices.astype(int)])


@dataclass(frozen=True)
class SensorError:
    apply: Callable[[_Signal, float], Floats]
    strength_range: StrengthRange
    strength_by_level: Mapping[int, float]


SENSOR_ERRORS = {
    "offset": SensorError(
        lambda signal, size_sd: signal.values + signal.sign * size_sd * signal.sd,
        StrengthRange("an offset in SD", 0.05, 10),
        {1: 1, 2: 3},
    ),
    "gain": SensorError(
        lambda signal, error: signal.values * (1 + error) ** signal.sign,
        StrengthRange("a relative gain error", 0.005, 4),
        {1: 0.25, 2: 1.5},
    ),
    "spikes": SensorError(
        _add_spikes, StrengthRange("the share of readings", 0.002, 0.5), {1: 0.01, 2: 0.03}
    ),
    "gaps": SensorError(
        lambda signal, fraction: np.where(signal.draw_mask(fraction), np.nan, signal.values),
        StrengthRange("the share of readings", 0.01, 1),
        {1: 0.03, 2: 0.1},
    ),
    "drift": SensorError(
        _add_drift, StrengthRange("the drift within a task in SD", 0.05, 10), {1: 1, 2: 4}
    ),
    "wander": SensorError(
        _add_wander, StrengthRange("a random walk's RMS in SD", 0.05, 10), {1: 1, 2: 3}
    ),
    "hum": SensorError(_add_hum, StrengthRange("an amplitude in SD", 0.05, 10), {1: 0.5, 2: 2}),
    "flicker": SensorError(_add_flicker, StrengthRange("a jump in SD", 0.05, 10), {1: 1, 2: 3}),
    "dropouts": SensorError(
        lambda signal, share: np.where(signal.draw_mask(share, _DROPOUT_SAMPLES), 0, signal.values),
        StrengthRange("the share of readings", 0.01, 1),
        {1: 0.1, 2: 1 / 3},
    ),
    "clipping": SensorError(
        lambda signal, share: np.minimum(signal.values, np.nanquantile(signal.values, 1 - share)),
        StrengthRange("the share of readings", 0.02, 1),
        {1: 0.2, 2: 0.6},
    ),
    "quantization": SensorError(
        _quantize_readings, StrengthRange("a step in SD", 0.05, 10), {1: 0.5, 2: 2}
    ),
    "slow_updates": SensorError(
        _hold_readings,
        StrengthRange("a whole number of samples per update", 2, 200, is_integer=True),
        {1: 3, 2: 10},
    ),
}
UNSEEN_SENSOR_ERRORS = tuple(SENSOR_ERRORS)[4:]


@dataclass(frozen=True)
class SensorErrorHazard:
    name: str
    """A key of `SENSOR_ERRORS`."""
    channels: tuple[int, ...]
    sd: Floats
    """Of every channel."""
    strength: float
    sign: int

    @classmethod
    def from_name(
        cls,
        name: str,
        level: int,
        sd: Floats,
        rng: np.random.Generator,
        channels: Sequence[int] = (),
        strength: float | None = None,
    ) -> Self:
        """Without `channels`, sample one that is not constant. `strength` overrides `level`."""
        return cls(
            name,
            tuple(channels or rng.permutation(np.flatnonzero(sd > 0))[:1].tolist()),
            sd,
            strength or get_strength(name, SENSOR_ERRORS[name].strength_by_level, level),
            int(rng.choice([-1, 1])),
        )

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        corrupted = windows.copy()
        for channel in self.channels:
            signal = _Signal(windows[:, channel], float(self.sd[channel]) or 1.0, self.sign, rng)
            corrupted[:, channel] = SENSOR_ERRORS[self.name].apply(signal, self.strength)
        return corrupted
