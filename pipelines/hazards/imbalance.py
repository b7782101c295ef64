"""Y4, class imbalance: a batch has a reduced fraction of faulty windows."""

import numpy as np

from pipelines.arrays import Ints
from pipelines.kinds import Kind, get_strength

FAULTY_FRACTION = {0: 0.4, 1: 0.25, 2: 0.1}


def draw_batch(
    y: Ints,
    healthy: int | None,
    level: int,
    size: int,
    rng: np.random.Generator,
    strength: float | None = None,
) -> Ints:
    """Return `size` shuffled indices into `y`, with `FAULTY_FRACTION[level]` of them faulty.

    If `healthy` is None, the most frequent class counts as healthy. If `y` is all healthy or all
    faulty, so is the batch. An index repeats only after its subset is exhausted. `strength`, the
    share of level 0's faulty windows to remove, overrides `level`.
    """
    fraction = get_strength(Kind.IMBALANCE, FAULTY_FRACTION, level)
    faulty_count = round((FAULTY_FRACTION[0] * (1 - strength) if strength else fraction) * size)
    is_faulty = y != (np.bincount(y).argmax() if healthy is None else healthy)
    if is_faulty.all() or not is_faulty.any():
        faulty_count = size if is_faulty.all() else 0
    subsets = ((is_faulty, faulty_count), (~is_faulty, size - faulty_count))
    indices = [np.resize(rng.permutation(np.flatnonzero(mask)), count) for mask, count in subsets]
    return rng.permutation(np.concatenate(indices))
