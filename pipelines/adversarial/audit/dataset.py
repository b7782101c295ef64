"""Maps a data set's labels to a bundle's classes, and finds the bundle's training windows in it."""

import hashlib
from dataclasses import dataclass

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS, Bools, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.data import name_matching
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError, Setting


@dataclass(frozen=True)
class AttackDataset:
    data: Dataset
    y: Ints | None
    """Indices into the bundle's classes, with `UNKNOWN_CLASS` for a class that the bundle lacks."""
    usable: Bools
    """Marks the windows that have a finite reading and a class that the bundle can predict."""
    reference_indices: Ints
    """Each window's index among the bundle's reference windows, or -1."""
    unseen: Bools
    """Marks the usable windows that are known not to have been used to fit the pipelines."""

    @classmethod
    def from_dataset(cls, bundle: Bundle, data: Dataset) -> AttackDataset:
        """Match the windows of `data` to the bundle's reference windows by hash.

        A bundle stores only a sample of a large training set. Therefore, if any training window
        matches, only the bundle's held-out windows and the publisher's test split count as unseen.
        """
        reference = bundle.reference
        # Sort training windows last, so that they override held-out duplicates in the dictionary.
        order = np.argsort(~reference.unseen, kind="stable")
        index_by_digest = dict(zip(_hash_windows(reference.x[order]), order.tolist(), strict=True))
        indices = np.array([index_by_digest.get(digest, -1) for digest in _hash_windows(data.x)])
        is_training = (indices >= 0) & ~reference.unseen[indices]
        unseen = (indices >= 0) & ~is_training if is_training.any() else ~is_training
        if data.held_out is not None:
            unseen |= data.held_out & ~is_training
        y, usable = _map_labels(bundle, data), np.any(np.isfinite(data.x), axis=(1, 2))
        if y is not None and len(bundle.classes) > 1:
            usable &= y != UNKNOWN_CLASS
        if not usable.any():
            raise InputError(f"{data.source} has no window with a reading and a known class.")
        return cls(data, y, usable, indices, unseen & usable)


def _hash_windows(x: Windows) -> list[bytes]:
    rows = np.ascontiguousarray(x, np.float32)
    return [hashlib.blake2b(row.data, digest_size=8).digest() for row in rows]


def _map_labels(bundle: Bundle, data: Dataset) -> Ints | None:
    if data.y is None:
        return None
    matches = [name_matching.find_name_index(name, bundle.classes) for name in data.classes]
    class_indices = np.array([UNKNOWN_CLASS if index is None else index for index in matches])
    if len(bundle.classes) == 1 and data.healthy is not None:
        class_indices[data.healthy] = 0  # A one-class bundle may have been trained without labels.
    if (class_indices == UNKNOWN_CLASS).all() and len(bundle.classes) > 1:
        raise InputError(
            t"{data.source} has the classes {name_matching.format_list(data.classes)}, and the "
            t"bundle has {name_matching.format_list(bundle.classes)}. Check {Setting('label')}, "
            t"and that DATA comes from this bundle's machine."
        )
    return np.asarray(np.append(class_indices, UNKNOWN_CLASS)[data.y])
