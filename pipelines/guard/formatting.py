"""Formats the names of channels and pipelines for notes and findings."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from pipelines.arrays import Bools

MAX_LISTED_NAMES = 4


def format_names(names: Sequence[str], is_selected: Bools) -> str:
    """Return "a, b and c". `is_selected` has a column for each name, and may have many rows."""
    selected = list(compress(names, np.atleast_2d(is_selected).any(0)))
    if len(selected) > MAX_LISTED_NAMES:
        selected[MAX_LISTED_NAMES - 1 :] = [f"{len(selected) - MAX_LISTED_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(selected[:-1]), *selected[-1:]]))
