"""The waveforms that an attacker may add to a channel, each bounded by `size` at every step."""

import numpy as np

from pipelines.arrays import Floats, Ints

_MIN_SHAPED_STEPS = 4
_STEPS_PER_TONE = 16
_MAX_TONES = 24
_SIGNAL_DEPENDENT_DIRECTIONS = ("amplify", "damp", "roughen", "smooth")
"""The directions whose waveform is computed from the readings."""


class WaveformThreat:
    """A `ThreatModel` with sizes in units of each channel's `sd`. NaN readings stay NaN."""

    def __init__(self, sd: Floats, step_count: int) -> None:
        self.sd = sd
        time = np.arange(step_count)
        waveforms = {"raise": np.ones(step_count), "lower": -np.ones(step_count)}
        if step_count >= _MIN_SHAPED_STEPS:
            ramp = np.linspace(-1, 1, step_count)
            noise = np.random.default_rng(0).choice([-1.0, 1.0], step_count)
            waveforms |= {"ramp up": ramp, "ramp down": -ramp, "add noise": noise}
        tone_count = min(step_count // _STEPS_PER_TONE, _MAX_TONES)
        for frequency in np.geomspace(2 / step_count, 0.45, tone_count):
            waveforms[f"add a tone of period {1 / frequency:.3g}"] = np.cos(
                2 * np.pi * frequency * time
            )
        self._fixed_waveforms = np.array(list(waveforms.values()), np.float32)
        self.directions = (
            *waveforms,
            *(_SIGNAL_DEPENDENT_DIRECTIONS if step_count >= _MIN_SHAPED_STEPS else ()),
        )

    def __call__(self, readings: Floats, channel: Ints, direction: Ints, size: Floats, /) -> Floats:
        amplitude = (size * self.sd[channel]).astype(np.float32)[:, None]
        delta = (
            self._fixed_waveforms[np.minimum(direction, len(self._fixed_waveforms) - 1)] * amplitude
        )
        signal_direction = direction - len(self._fixed_waveforms)
        for first_direction, extract_waveform in ((0, _subtract_mean), (2, _compute_roughness)):
            if (
                rows := (signal_direction == first_direction)
                | (signal_direction == first_direction + 1)
            ).any():
                sign = np.where(
                    signal_direction[rows] == first_direction, np.float32(1), np.float32(-1)
                )[:, None]
                delta[rows] = (
                    sign
                    * amplitude[rows]
                    * _normalize_waveform(extract_waveform(_fill_gaps(readings[rows])))
                )
        return readings + delta


def _fill_gaps(readings: Floats) -> Floats:
    """Return `readings` as float64, with non-finite values replaced by their row's mean."""
    is_finite = np.isfinite(readings)
    values = np.where(is_finite, readings, 0).astype(float)
    mean = values.sum(1, keepdims=True) / np.maximum(is_finite.sum(1, keepdims=True), 1)
    return np.where(is_finite, values, mean)


def _subtract_mean(readings: Floats) -> Floats:
    return np.asarray(readings - readings.mean(1, keepdims=True))


def _compute_roughness(readings: Floats) -> Floats:
    return np.pad(-np.diff(readings, 2), [(0, 0), (1, 1)])


def _normalize_waveform(waveform: Floats) -> Floats:
    """Scale each row to unit RMS and clip to [-1, 1], so that one peak does not set the scale."""
    rms = np.sqrt(np.vecdot(waveform, waveform) / waveform.shape[1])[:, None]
    return np.asarray((waveform / np.maximum(rms, 1e-300)).clip(-1, 1))
