"""The paper's metrics. Labels below `original_class_count` are machine states, the rest attacks."""

import re
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from pipelines.arrays import Floats, Ints
from pipelines.metrics import compute_macro_f1

BATCH_COUNT = 10


@dataclass(frozen=True)
class TamperingPredictions:
    """True and predicted labels, in time order within each class."""

    class_names: tuple[str, ...]
    original_class_count: int
    y: Ints
    predicted: Ints

    @property
    def attack_labels(self) -> Ints:
        """The attack labels that occur in `y`."""
        return np.unique(self.y[self.y >= self.original_class_count])

    @property
    def confusion(self) -> Floats:
        """The confusion matrix, normalized by true class. A class without windows is a NaN row."""
        counts = confusion_matrix(self.y, self.predicted, labels=range(len(self.class_names)))
        return np.asarray(counts / np.where(counts.any(1), counts.sum(1), np.nan)[:, None])

    @property
    def impacts(self) -> Floats:
        """Per attack, the largest fraction predicted as one original class, healthy included."""
        return np.asarray(
            self.confusion[self.original_class_count :, : self.original_class_count].max(1)
        )

    @property
    def mcii(self) -> float:
        """The Mean Confusion Impact Index (Equation 1)."""
        return float(np.nanmean(self.impacts))

    @property
    def false_alarm_rate(self) -> float:
        """The fraction of original-class windows that are predicted as an attack."""
        return float(
            np.mean(self.predicted[self.y < self.original_class_count] >= self.original_class_count)
        )

    def compute_batch_impacts(self) -> Floats:
        """Return `impacts` for each consecutive batch, in shape (attacks, `BATCH_COUNT`)."""
        impacts = np.full((len(self.attack_labels), BATCH_COUNT), np.nan)
        for attack_impacts, attack in zip(impacts, self.attack_labels, strict=True):
            for index, batch in enumerate(
                np.array_split(self.predicted[self.y == attack], BATCH_COUNT)
            ):
                if len(batch):
                    attack_impacts[index] = np.bincount(batch)[
                        : self.original_class_count
                    ].max() / len(batch)
        return impacts

    def compute_metrics(self, with_attacks: bool) -> dict[str, float]:
        """Return accuracy and macro-averaged precision, recall and F1.

        Windows of attacks are included only if `with_attacks` is set.
        """
        mask = (self.y < self.original_class_count) | with_attacks
        y, predicted = self.y[mask], self.predicted[mask]
        precision, recall, *_ = precision_recall_fscore_support(
            y, predicted, labels=np.unique(y), average="macro", zero_division=0
        )
        accuracy, f1 = float(np.mean(y == predicted)), compute_macro_f1(y, predicted)
        return {"accuracy": accuracy, "precision": precision, "recall": recall, "f1": f1}


def slugify_name(name: str) -> str:
    """Return `name` in lower case with hyphens, for use in a result row's name."""
    return re.sub(r"\W+", "-", name.lower())
