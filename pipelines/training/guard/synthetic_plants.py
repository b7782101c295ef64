"""Simulates random machines, on which the default diagnoser is trained."""

import numpy as np

from pipelines.arrays import Floats, Ints
from pipelines.data.dataset import Dataset, ReadOptions

_WINDOW_COUNT = 900
_RUN_WINDOWS = 15
_REGIME_COUNT = 3


def simulate_plant(
    channel_count: int, steps: int, class_count: int, has_regimes: bool, rng: np.random.Generator
) -> Dataset:
    """Return labelled windows of a machine with slow, correlated levels and varied waveforms.

    Each fault moves the level or the amplitude of a few channels. Class 0 is healthy. With
    `has_regimes`, the machine passes once through a few operating states that are far apart.
    """
    group = np.arange(_WINDOW_COUNT) // _RUN_WINDOWS
    run_count = group[-1] + 1
    is_faulty = (rng.random(run_count) < 0.45) & (class_count > 1)
    y = (is_faulty * rng.integers(1, max(class_count, 2), run_count))[group]
    levels = _simulate_levels(group, channel_count, rng)
    if has_regimes:
        regime = group * _REGIME_COUNT // run_count
        loadings = rng.normal(0, 6, channel_count) * (rng.random(channel_count) < 0.8)
        levels += np.outer(rng.permutation(_REGIME_COUNT)[regime], loadings)
    amplitudes = np.exp(rng.uniform(-4, 1.5, channel_count) + rng.normal(0, 0.1, levels.shape))
    # A vibration has a steady mean and a large amplitude.
    is_vibration = rng.random(channel_count) < (0.25 if steps > 16 else 0)
    levels[:, is_vibration] *= 0.01
    amplitudes[:, is_vibration] = np.exp(rng.normal(0, 0.1, (_WINDOW_COUNT, is_vibration.sum())))
    for label in range(1, class_count):
        for channel in rng.permutation(channel_count)[: rng.integers(1, 4)]:
            if is_vibration[channel]:
                amplitudes[y == label, channel] *= rng.uniform(1.4, 3)
            else:
                levels[y == label, channel] += rng.choice([-1, 1]) * rng.uniform(1.5, 4)
    waveforms = np.stack([_simulate_waveform(steps, rng) for _ in range(channel_count)], 1)
    x = levels[..., None] + amplitudes[..., None] * waveforms * (steps > 1)
    x += rng.uniform(0, 30, (channel_count, 1)) * ~is_vibration[:, None]
    return Dataset(
        x.astype(np.float32),
        tuple(f"sensor_{index}" for index in range(channel_count)),
        ReadOptions(),
        "a simulated machine",
        y,
        ("healthy", *(f"fault {label}" for label in range(1, class_count))),
        0,
        group,
    )


def _simulate_levels(group: Ints, channel_count: int, rng: np.random.Generator) -> Floats:
    """Return levels that share a few operating factors, each with a part of its own."""
    factor_count = rng.integers(1, 4)
    factors = rng.normal(size=(group[-1] + 1, factor_count))[group]
    factors += rng.normal(0, 0.3, factors.shape)
    loadings = rng.normal(0, factor_count**-0.5, (factor_count, channel_count))
    own_sd = np.exp(rng.uniform(-4, 0, channel_count))
    return np.asarray(factors @ loadings + own_sd * rng.normal(size=(len(group), channel_count)))


def _simulate_waveform(steps: int, rng: np.random.Generator) -> Floats:
    """Return one channel's windows: a tone, a repeated cycle or a random walk, with noise."""
    time = np.arange(steps)
    phases = rng.uniform(0, 2 * np.pi, (_WINDOW_COUNT, 1))
    waveforms = [
        np.sin(rng.uniform(0.1, 2) * time + phases),
        np.sign(np.sin(rng.uniform(2, 20) * time / steps + rng.uniform(0, 7) + phases / 50)),
        rng.normal(0, steps**-0.5, (_WINDOW_COUNT, steps)).cumsum(1),
    ]
    noise = rng.normal(0, np.exp(rng.uniform(-4, 0)), (_WINDOW_COUNT, steps))
    return np.asarray(waveforms[rng.integers(len(waveforms))] + noise)
