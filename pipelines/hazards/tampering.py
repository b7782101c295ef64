"""Simulates physical tampering with a machine or its sensor, on windows of any data set.

The five interventions come from "Exposing Vulnerabilities: Physical Adversarial Attacks on AI-Based
Fault Diagnosis Models", which applied them to a real fan. Here each one's textbook vibration
signature is added to a recorded signal. This is an approximation, and a rough one for channels
other than vibration. A missing value stays missing and does not propagate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np

from pipelines.arrays import Floats, Ints, Windows
from pipelines.kinds import Kind, get_strength

Intervention = Literal["moved_sensor", "loose_foot", "eccentric_shaft", "loose_cap", "added_weight"]
INTERVENTIONS: tuple[Intervention, ...] = get_args(Intervention)

SIZE_SD = {1: 0.5, 2: 1.0}
"""The RMS of the added signal by level, in SDs of each affected channel."""
TILT_DEGREES_PER_SD = 30.0
"""Gives a moved sensor the paper's tilt of 15 degrees at level 1."""
_AXIS_COUNT = 3
_MIN_TURNS_PER_STEP, _MAX_TURNS_PER_STEP = 1 / 64, 1 / 12


def build_rotation_matrix(axis: Floats, degrees: float) -> Floats:
    """Return the matrix that rotates by `degrees` about `axis`, using Rodrigues' formula."""
    cross, angle = np.cross(np.eye(3), axis / np.linalg.norm(axis)), np.radians(degrees)
    return np.asarray(np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross)


def apply_tilt(windows: Windows, axis: Floats, degrees: float) -> Windows:
    """Rotate three-axis accelerometer `windows`, including gravity, by `degrees` about `axis`."""
    rotated = build_rotation_matrix(axis, degrees).astype(np.float32) @ np.nan_to_num(windows)
    return np.where(np.isfinite(windows), rotated, windows)


@dataclass(frozen=True)
class TamperingHazard:
    """One intervention with fixed parameters. Each window gets a random shaft phase."""

    intervention: Intervention
    channels: Ints
    """The affected channels: up to three adjacent ones, treated as the axes of one sensor."""
    size_sd: float
    sd: Floats
    mean: Floats
    """The affected channels' means in the reference data. `sd` has their SDs."""
    turns_per_step: float
    """The shaft speed, in revolutions per step."""
    axis: Floats
    """The rotation axis for `moved_sensor`."""

    @classmethod
    def draw(
        cls,
        level: int,
        sd: Floats,
        mean: Floats,
        rng: np.random.Generator,
        intervention: Intervention | None = None,
        turns_per_step: float | None = None,
        strength: float | None = None,
    ) -> Self:
        """Sample the channels and any parameter that is None. Constant channels are excluded."""
        varying_channels = np.flatnonzero(sd > 0)
        start_index = rng.integers(max(1, len(varying_channels) - _AXIS_COUNT + 1))
        channels = varying_channels[start_index : start_index + _AXIS_COUNT]
        return cls(
            intervention or INTERVENTIONS[rng.integers(len(INTERVENTIONS))],
            channels,
            strength or get_strength(Kind.PHYSICAL, SIZE_SD, level),
            sd[channels],
            mean[channels],
            turns_per_step or rng.uniform(_MIN_TURNS_PER_STEP, _MAX_TURNS_PER_STEP),
            rng.standard_normal(3),
        )

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        sd = self.sd[:, None]
        signal = (windows[:, self.channels] - self.mean[:, None]) / sd
        signal = np.where(np.isfinite(signal), signal, 0)
        start_phase = rng.uniform(0, 2, (len(windows), 1, 1)) + np.arange(len(sd))[:, None] / 4
        angle = 2 * np.pi * (start_phase + self.turns_per_step * np.arange(windows.shape[2]))
        tampered = windows.copy()
        if len(sd):
            tampered[:, self.channels] += sd * _SIMULATORS[self.intervention](
                self, signal, angle, rng
            )
        return tampered


def _simulate_moved_sensor(
    hazard: TamperingHazard, signal: Floats, angle: Floats, rng: np.random.Generator
) -> Floats:
    """Return the cross-axis leakage of the signal and of gravity (2 SD along the first axis).

    An unrecorded axis is modelled as a delayed copy of the first axis.
    """
    axis_count = signal.shape[1]
    synthetic_axes = [np.roll(signal[:, :1], lag, 2) for lag in range(axis_count, _AXIS_COUNT)]
    axes = np.concatenate([signal, *synthetic_axes], 1) + np.array([[2], [0], [0]])
    rotation_delta = build_rotation_matrix(
        hazard.axis, TILT_DEGREES_PER_SD * hazard.size_sd
    ) - np.eye(3)
    return np.asarray(rotation_delta[:axis_count] @ axes)


def _simulate_loose_foot(
    hazard: TamperingHazard, signal: Floats, angle: Floats, rng: np.random.Generator
) -> Floats:
    """Return the signature of mechanical looseness: shaft harmonics and the half order."""
    orders = np.array([0.5, 1, 2, 3, 4, 5])
    weights = 1 / np.sqrt(np.maximum(orders, 1))
    harmonics = np.cos(angle[..., None] * orders) @ weights
    return np.asarray(hazard.size_sd * harmonics / np.sqrt(weights @ weights / 2))


def _simulate_eccentric_shaft(
    hazard: TamperingHazard, signal: Floats, angle: Floats, rng: np.random.Generator
) -> Floats:
    """Return amplitude modulation at the shaft speed, plus a component at twice that speed."""
    centred = signal - signal.mean(2, keepdims=True)
    return np.asarray(hazard.size_sd * (centred * np.cos(angle) + np.cos(2 * angle)))


def _simulate_loose_cap(
    hazard: TamperingHazard, signal: Floats, angle: Floats, rng: np.random.Generator
) -> Floats:
    """Return random impacts, about three per revolution, each with a decaying resonance."""
    impact_probability = min(0.5, 3 * hazard.turns_per_step)
    lags = np.arange(int(np.clip(1 / impact_probability, 4, 48)))
    impulse_response = np.exp(-4 * lags / len(lags)) * np.cos(2 * np.pi * 0.27 * lags)
    shape = (len(signal), 1, signal.shape[2] + len(lags) - 1)
    impacts = rng.standard_normal(shape) * (rng.random(shape) < impact_probability)
    response = (
        np.lib.stride_tricks.sliding_window_view(impacts, len(lags), 2) @ impulse_response[::-1]
    )
    return np.broadcast_to(
        hazard.size_sd
        * response
        / np.sqrt(impact_probability * impulse_response @ impulse_response),
        signal.shape,
    )


def _simulate_added_weight(
    hazard: TamperingHazard, signal: Floats, angle: Floats, rng: np.random.Generator
) -> Floats:
    """Return the signature of unbalance: a sinusoid at the shaft speed."""
    return np.asarray(hazard.size_sd * np.sqrt(2) * np.cos(angle))


_SIMULATORS: dict[
    Intervention, Callable[[TamperingHazard, Floats, Floats, np.random.Generator], Floats]
] = {
    "moved_sensor": _simulate_moved_sensor,
    "loose_foot": _simulate_loose_foot,
    "eccentric_shaft": _simulate_eccentric_shaft,
    "loose_cap": _simulate_loose_cap,
    "added_weight": _simulate_added_weight,
}
