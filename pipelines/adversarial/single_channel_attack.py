"""The one-variable attack of Zhuo, Shardt and Ge (Engineering, doi:10.1016/j.eng.2021.07.033).

It uses only the model's outputs, so it works on any classifier. It departs from the paper in three
ways:

- A variable is a whole channel of a window, and a threat model may have more directions than up and
  down.
- Every variable is searched, so the paper's variable order only selects among the results.
- A flagged prediction is not a success. The search therefore bisects to the decision boundary,
  where the window is least anomalous, and tries other directions if it is flagged there too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from pipelines.arrays import UNKNOWN_CLASS, Bools, Floats, Ints, Predictor, Windows

_MAX_CHUNK_VALUES = 1 << 18
_MAX_CHUNK_WINDOWS = 2048


class ThreatModel(Protocol):
    @property
    def directions(self) -> Sequence[str]:
        """The names of the ways in which a channel can be perturbed."""

    def __call__(self, readings: Floats, channel: Ints, direction: Ints, size: Floats, /) -> Floats:
        """Return perturbed `readings`, in which each row is one channel of one window."""


@dataclass(frozen=True)
class Perturbations:
    """Parallel arrays. Each element perturbs one channel of one window."""

    window: Ints
    channel: Ints
    direction: Ints
    size: Floats

    def __len__(self) -> int:
        return len(self.window)

    def __getitem__(self, rows: Ints | Bools | slice) -> Self:
        return type(self)(
            self.window[rows], self.channel[rows], self.direction[rows], self.size[rows]
        )

    def apply_to_windows(self, threat: ThreatModel, x: Windows) -> Windows:
        """Return one perturbed copy of a window of `x` per perturbation."""
        perturbed, rows = x[self.window], np.arange(len(self))
        readings = perturbed[rows, self.channel]
        perturbed[rows, self.channel] = threat(readings, self.channel, self.direction, self.size)
        return perturbed


type GuardedPredictor = Callable[[Perturbations], Ints]
"""Returns the class that the user receives per perturbation, or `UNKNOWN_CLASS` if flagged."""


def split_into_chunks(window_count: int, x: Windows) -> list[slice]:
    """Return slices of `window_count` windows shaped like `x`'s, each small enough for
    the cache.
    """
    chunk_size = int(np.clip(_MAX_CHUNK_VALUES // (x.shape[1] * x.shape[2]), 1, _MAX_CHUNK_WINDOWS))
    return [slice(start, start + chunk_size) for start in range(0, window_count, chunk_size)]


def predict_perturbed_classes(
    perturbations: Perturbations, model: Predictor, threat: ThreatModel, x: Windows
) -> Ints:
    classes = np.empty(len(perturbations), np.int16)
    for chunk in split_into_chunks(len(perturbations), x):
        classes[chunk] = model(perturbations[chunk].apply_to_windows(threat, x)).argmax(1)
    return classes


def build_wrong_class_mask(y: Ints, class_count: int) -> Bools:
    """Return an untargeted attack's mask, of shape (windows, classes): every class except `y`."""
    return np.asarray(y[:, None] != np.arange(class_count))


@dataclass(frozen=True)
class MinimalPerturbations:
    """The smallest successful perturbations. Each array has the shape (windows, channels)."""

    size: Floats
    """Infinite where no perturbation succeeded."""
    direction: Ints
    predicted_class: Ints

    def merge_smaller_perturbations(self, other: Self) -> Self:
        """Return the smaller perturbation of `self` and `other` for each window and channel."""
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return type(self)(*(np.where(other.size < self.size, *pair) for pair in pairs))

    def select_first_successful(self, channel_order: Ints) -> Perturbations:
        """Return, for each vulnerable window, its first successful channel in `channel_order`."""
        succeeded = np.isfinite(self.size[:, channel_order])
        window = np.flatnonzero(succeeded.any(1))
        channel = channel_order[succeeded[window].argmax(1)]
        return Perturbations(
            window, channel, self.direction[window, channel], self.size[window, channel]
        )


@dataclass(frozen=True)
class GridSearchAttack:
    """A model's predictions for every direction on every channel, at each of ascending `sizes`."""

    model: Predictor
    threat: ThreatModel
    x: Windows
    sizes: Floats
    predicted_classes: Ints
    """Shape (sizes, windows, channels, directions); `UNKNOWN_CLASS` for unsearched channels."""

    @classmethod
    def run_grid(
        cls,
        model: Predictor,
        threat: ThreatModel,
        x: Windows,
        sizes: Sequence[float],
        channels: Ints | None = None,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> Self:
        search_mask = np.zeros((*x.shape[:2], len(threat.directions)), bool)
        search_mask[:, slice(None) if channels is None else channels] = True
        window, channel, direction = np.nonzero(search_mask)
        classes = np.full((len(sizes), *search_mask.shape), UNKNOWN_CLASS, np.int16)
        for size_index, size in enumerate(sizes):
            progress(size_index / len(sizes))
            perturbations = Perturbations(window, channel, direction, np.full(len(window), size))
            classes[size_index][search_mask] = predict_perturbed_classes(
                perturbations, model, threat, x
            )
        return cls(model, threat, x, np.array(sizes, float), classes)

    def limit_size(self, max_size: float) -> Self:
        within_limit = self.sizes <= max_size
        return replace(
            self,
            sizes=self.sizes[within_limit],
            predicted_classes=self.predicted_classes[within_limit],
        )

    def find_minimal_perturbations(
        self,
        target_mask: Bools,
        predict_guarded: GuardedPredictor | None = None,
        bisection_steps: int = 0,
    ) -> MinimalPerturbations:
        """Return the smallest perturbations that yield a class in `target_mask`.

        `target_mask` has the shape (windows, classes). With `bisection_steps`, sizes between the
        grid points are searched too.
        """
        # `UNKNOWN_CLASS` (-1) indexes the padding, so it is never a target.
        target_mask = np.pad(target_mask, [(0, 0), (0, 1)])
        shape = self.x.shape[:2]
        minimal = MinimalPerturbations(
            np.full(shape, np.inf), np.zeros(shape, int), np.full(shape, UNKNOWN_CLASS)
        )
        previous_size, previous_hits = 0.0, np.zeros(self.predicted_classes.shape[1:], bool)
        for size, classes in zip(self.sizes, self.predicted_classes, strict=True):
            hits = target_mask[np.arange(shape[0])[:, None, None], classes]
            window, channel, direction = indices = np.nonzero(
                hits & np.isinf(minimal.size)[..., None]
            )
            grid_perturbations = Perturbations(
                window, channel, direction, np.full(len(window), size)
            )
            if bisection_steps:
                bisected = self._bisect_boundary(
                    grid_perturbations[~previous_hits[indices]],
                    classes,
                    previous_size,
                    target_mask,
                    bisection_steps,
                )
                self._record_minimal_perturbations(*bisected, target_mask, predict_guarded, minimal)
            self._record_minimal_perturbations(
                grid_perturbations, classes[indices], target_mask, predict_guarded, minimal
            )
            previous_size, previous_hits = size, hits
        return minimal

    def _bisect_boundary(
        self,
        perturbations: Perturbations,
        grid_classes: Ints,
        failing_size: float,
        target_mask: Bools,
        bisection_steps: int,
    ) -> tuple[Perturbations, Ints]:
        """Shrink successful `perturbations` towards `failing_size`; return them and their
        classes.
        """
        low, high = np.full(len(perturbations), failing_size), perturbations.size
        classes = grid_classes[perturbations.window, perturbations.channel, perturbations.direction]
        for _ in range(bisection_steps):
            middle = (low + high) / 2
            middle_classes = predict_perturbed_classes(
                replace(perturbations, size=middle), self.model, self.threat, self.x
            )
            hits = target_mask[perturbations.window, middle_classes]
            low, high = np.where(hits, low, middle), np.where(hits, middle, high)
            classes = np.where(hits, middle_classes, classes)
        return replace(perturbations, size=high), classes

    def _record_minimal_perturbations(
        self,
        perturbations: Perturbations,
        predicted_classes: Ints,
        target_mask: Bools,
        predict_guarded: GuardedPredictor | None,
        minimal: MinimalPerturbations,
    ) -> None:
        """Record in `minimal` the smallest of `perturbations` that succeeds on each channel.

        `predict_guarded` is slow, so each channel's perturbations are tried one at a time, in
        ascending size.
        """
        pending = np.argsort(perturbations.size, kind="stable")
        flat_indices = perturbations.window * self.x.shape[1] + perturbations.channel
        while len(pending := pending[np.isinf(minimal.size.flat[flat_indices[pending]])]):
            first_indices = np.unique(flat_indices[pending], return_index=True)[1]
            candidates, classes = (
                perturbations[pending[first_indices]],
                predicted_classes[pending[first_indices]],
            )
            if predict_guarded is not None:
                for chunk in split_into_chunks(len(candidates), self.x):
                    classes[chunk] = predict_guarded(candidates[chunk])
            succeeded = target_mask[candidates.window, classes]
            indices = candidates.window[succeeded], candidates.channel[succeeded]
            minimal.size[indices] = candidates.size[succeeded]
            minimal.direction[indices] = candidates.direction[succeeded]
            minimal.predicted_class[indices] = classes[succeeded]
            pending = np.delete(pending, first_indices)
