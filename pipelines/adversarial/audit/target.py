"""The system under attack: a bundle's features, pipelines, novelty check and guard."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import numpy as np

from pipelines.adversarial.single_channel_attack import Perturbations, ThreatModel
from pipelines.arrays import UNKNOWN_CLASS, Bools, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import Answer, Status
from pipelines.guard.batches import split_into_batches
from pipelines.guard.chunks import MAX_CHUNK_WINDOWS
from pipelines.guard.guard import Guard

_VALUES_PER_CALL = 1 << 19


class AttackTarget:
    """Predicts the windows of one data set in the same batches as `fogward predict`.

    A flagged prediction (`unknown` or `untrusted`) is returned as `UNKNOWN_CLASS`. For a one-class
    bundle, `unknown` is the only alarm, so it is treated as class 1.
    """

    def __init__(self, bundle: Bundle, data: Dataset, batch_size: int) -> None:
        self.bundle, self._guard, self._x = bundle, Guard(bundle), data.x
        self.is_one_class = len(bundle.classes) == 1
        self.classes = (*bundle.classes, "unknown") if self.is_one_class else bundle.classes
        self.healthy = 0 if self.is_one_class else bundle.healthy
        self._batches = split_into_batches(data, min(batch_size, MAX_CHUNK_WINDOWS))
        self._batch_indices, self._indices_in_batch = np.empty((2, len(data)), int)
        for batch_index, rows in enumerate(self._batches):
            self._batch_indices[rows], self._indices_in_batch[rows] = (
                batch_index,
                np.arange(len(rows)),
            )
        self._batches_per_call = max(1, _VALUES_PER_CALL // data.x[self._batches[0]].size)

    def __call__(self, windows: Windows, /) -> Floats:
        """Return the unguarded probabilities, of shape (windows, classes), that guide a search."""
        if not self.is_one_class:
            return self.bundle.bare(windows)
        batch, classes = self.bundle.features.to_batch(windows), np.zeros(len(windows), int)
        healthy = 1 / (1 + self.bundle.reference_model.score_windows(batch, classes, 0))
        return np.column_stack([healthy, 1 - healthy])

    def is_faulty(self, y: Ints) -> Bools:
        """Return which of `y` are fault classes. All are false if there is no healthy class."""
        return np.asarray((y != self.healthy) & (self.healthy is not None))

    def predict_clean_windows(self, rows: Ints) -> Ints:
        predicted_classes = np.empty(len(self._x), int)
        batches = [
            self._batches[batch_index] for batch_index in np.unique(self._batch_indices[rows])
        ]
        for batch_rows, batch_classes in zip(
            batches,
            self._predict_batches(self._x[batch_rows] for batch_rows in batches),
            strict=True,
        ):
            predicted_classes[batch_rows] = batch_classes
        return predicted_classes[rows]

    def predict_perturbed_window(self, rows: Ints, perturbed: Windows, true_classes: Ints) -> Ints:
        """Predict each `perturbed` window in place of its row of `rows`, in an otherwise clean
        batch.
        """

        def perturb_batch(index: int, batch: Windows) -> None:
            batch[self._indices_in_batch[rows[index]]] = perturbed[index]

        return self._replay_through_guard(rows, perturbed, true_classes, perturb_batch)

    def predict_perturbed_batch(
        self, perturbations: Perturbations, true_classes: Ints, threat: ThreatModel
    ) -> Ints:
        """Predict each perturbation's window, with that perturbation applied to its whole batch."""

        def perturb_batch(index: int, batch: Windows) -> None:
            repeated, channel = (
                perturbations[np.full(len(batch), index)],
                perturbations.channel[index],
            )
            batch[:, channel] = threat(
                batch[:, channel], repeated.channel, repeated.direction, repeated.size
            )

        return self._replay_through_guard(
            perturbations.window,
            perturbations.apply_to_windows(threat, self._x),
            true_classes,
            perturb_batch,
        )

    def _replay_through_guard(
        self,
        rows: Ints,
        perturbed: Windows,
        true_classes: Ints,
        perturb_batch: Callable[[int, Windows], None],
    ) -> Ints:
        """Return the guarded prediction of each `perturbed` window.

        The guard is slow, so it runs only for misclassifications that pass the novelty check.
        `perturb_batch(index, batch)` applies perturbation `index` to `batch` in place.
        """
        if self.is_one_class:
            predicted_classes: Ints = self(perturbed).argmax(1)
        else:
            feature_batch = self.bundle.features.to_batch(perturbed)
            predicted_classes = self.bundle.bare(feature_batch).argmax(1)
            predicted_classes[self.bundle.unknown(feature_batch, predicted_classes)] = UNKNOWN_CLASS
        misclassified = np.flatnonzero(
            (predicted_classes != true_classes) & (predicted_classes != UNKNOWN_CLASS)
        ).tolist()

        def build_batch(index: int) -> Windows:
            windows: Windows = self._x[self._batches[self._batch_indices[rows[index]]]]
            perturb_batch(index, windows)
            return windows

        for index, batch_classes in zip(
            misclassified, self._predict_batches(map(build_batch, misclassified)), strict=True
        ):
            predicted_classes[index] = batch_classes[self._indices_in_batch[rows[index]]]
        return predicted_classes

    def _predict_batches(self, batches: Iterable[Windows]) -> Iterator[Ints]:
        for chunk in batched(batches, self._batches_per_call, strict=False):
            yield from map(self._get_trusted_classes, self._guard.answer(list(chunk)))

    def _get_trusted_classes(self, prediction: Answer) -> Ints:
        trusted_classes = np.where(
            prediction.status == Status.UNTRUSTED, UNKNOWN_CLASS, prediction.classes
        )
        return (
            np.where(prediction.classes == UNKNOWN_CLASS, 1, trusted_classes)
            if self.is_one_class
            else trusted_classes
        )
