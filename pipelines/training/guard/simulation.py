"""Generates MMSLA's training samples by running a guard on simulated hazards."""

import itertools

import numpy as np

from pipelines.arrays import Ints, Windows
from pipelines.guard import evidence
from pipelines.guard.evidence import Evidence
from pipelines.guard.guard import Guard
from pipelines.guard.guard_pass import MIN_BALANCE_WINDOWS
from pipelines.hazards.imbalance import draw_batch
from pipelines.hazards.singular_pipeline import SingularPipeline
from pipelines.node_trace import TRACE_ROWS, TRACE_WIDTH
from pipelines.training.guard.dataset import IGNORED_LEVEL, DiagnoserDataset, encode_modes
from pipelines.training.guard.hazard_simulator import HazardSimulator

_CHUNK_SIZES = (2, 4, 8, 16, 16, 16, 24, 32, 40, 40, 40, 40, 40, 40, 48, 64)
_DATA_LEVELS = np.array(list(itertools.product([0, 1, 2], [0, 2], [0, 1, 2])))
"""All combinations of the sensor failure, noise and shift levels."""
_LEVEL_WEIGHTS = np.array([0.15, 0.09, 0.035, 0.025])[np.count_nonzero(_DATA_LEVELS, axis=1)]
_SINGULAR_COUNT_PROBABILITIES = (0.7, 0.14, 0.14, 0.02)
_SINGLE_CLASS_FRACTION = 0.15
"""The fraction of one-class chunks. Without them, MMSLA diagnoses a persistent fault as a shift."""
_IMBALANCE_THRESHOLDS = np.array([0.325, 0.175])
"""Midpoints between the fault fractions of adjacent imbalance levels."""


def simulate_dataset(
    guard: Guard, x: Windows, y: Ints, count: int, rng: np.random.Generator
) -> DiagnoserDataset:
    """Return `count` samples, each a chunk of the labelled windows `x` under random hazards.

    They have no trace, and no label for the node or the link.
    """
    simulator = HazardSimulator(guard.bundle)
    return DiagnoserDataset.from_parts(
        [_simulate_sample(guard, simulator, x, y, rng) for _ in range(count)]
    )


def _simulate_sample(
    guard: Guard, simulator: HazardSimulator, x: Windows, y: Ints, rng: np.random.Generator
) -> DiagnoserDataset:
    bundle, default_class = guard.bundle, int(guard.settings.default_class)
    rows = _sample_rows(y, default_class, int(rng.choice(_CHUNK_SIZES)), rng)
    data_levels = rng.choice(_DATA_LEVELS, p=_LEVEL_WEIGHTS / _LEVEL_WEIGHTS.sum())
    windows, is_failed = simulator(x[rows], data_levels, rng)
    if is_failed.all():  # Noise and a shift are then unobservable.
        data_levels = data_levels * [1, 0, 0]

    singular_count = rng.choice(4, p=_SINGULAR_COUNT_PROBABILITIES) * (len(bundle.classes) > 1)
    is_singular = rng.permutation(len(bundle.pipelines)) < singular_count
    pipelines = dict(bundle.pipelines)
    for name in itertools.compress(bundle.pipelines, is_singular):
        pipelines[name] = SingularPipeline(pipelines[name], int(rng.integers(len(bundle.classes))))
    (answer,) = guard.answer([windows], pipelines, thorough=True)
    assert answer.evidence is not None
    assert answer.votes is not None

    imbalance = int(np.sum(np.mean(y[rows] != default_class) < _IMBALANCE_THRESHOLDS))
    if len(rows) < MIN_BALANCE_WINDOWS or len(bundle.classes) == 1:
        imbalance = IGNORED_LEVEL
    inputs = Evidence.from_flat(answer.evidence, len(bundle.channels))
    return DiagnoserDataset(
        inputs.channels,
        inputs.pipelines,
        inputs.batch,
        np.zeros((1, TRACE_ROWS, TRACE_WIDTH), np.float32),
        evidence.compute_performance(answer.votes, y[rows], default_class)[None],
        np.array(
            [[*data_levels, imbalance, min(is_singular.sum(), 2), IGNORED_LEVEL, IGNORED_LEVEL]]
        ),
        is_failed[None].astype(np.float32),
        is_singular[None].astype(np.float32),
        np.array([encode_modes(())]),
    )


def _sample_rows(y: Ints, default_class: int, size: int, rng: np.random.Generator) -> Ints:
    """Return `size` rows: shuffled as in a campaign, or in time order as from a plant."""
    if rng.random() < 0.7:
        return draw_batch(y, default_class, int(rng.integers(3)), size, rng)
    rows = np.arange(len(y))
    if rng.random() < _SINGLE_CLASS_FRACTION / 0.3:
        rows = rows[y == rng.choice(np.unique(y))]
    start = rng.integers(max(len(rows) - size, 0) + 1)
    return np.resize(rows[start : start + size], size)
