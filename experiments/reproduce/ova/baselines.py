"""The classifiers that provide no gradient. Each implements `Predictor`."""

from itertools import combinations

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from xgboost.sklearn import XGBClassifier

from experiments.reproduce.ova.datasets import TabularSplit
from pipelines.arrays import Floats, Ints, Windows

NEIGHBOR_COUNT = 7
_SVM_C = 10.0
_LOG_ODDS_SCALE = 3.0
"""Converts a pairwise decision value to log-odds: 20 to 1 at the edge of the margin."""


class KnnClassifier:
    def __init__(self, split: TabularSplit) -> None:
        self._model = KNeighborsClassifier(NEIGHBOR_COUNT, algorithm="brute")
        self._model.fit(split.train_x[..., 0], split.train_y)

    def __call__(self, windows: Windows, /) -> Floats:
        return np.asarray(self._model.predict_proba(windows[..., 0]))


class SvmClassifier:
    """An RBF support vector machine, fitted by scikit-learn and evaluated by matrix products.

    That is ten times faster than scikit-learn's own prediction. Pairwise odds are coupled into
    probabilities as in Price et al. (1994), which needs no further fitting.
    """

    def __init__(self, split: TabularSplit) -> None:
        x = split.train_x[..., 0]
        self._gamma = 1 / (x.shape[1] * float(x.var()))
        self.estimator = SVC(C=_SVM_C, gamma=self._gamma, decision_function_shape="ovo")
        self.estimator.fit(x, split.train_y)
        self._class_count = len(self.estimator.classes_)
        self._class_pairs = torch.tensor(list(combinations(range(self._class_count), 2))).T
        self._support_vectors = torch.tensor(self.estimator.support_vectors_, dtype=torch.float32)
        self._dual_coefficients = torch.tensor(self.estimator.dual_coef_.T, dtype=torch.float32)

    def compute_decision_values(self, windows: Windows) -> torch.Tensor:
        """Return shape (rows, class pairs); a positive value favors the pair's first class."""
        x, support_counts = torch.from_numpy(windows[..., 0]), self.estimator.n_support_.tolist()
        class_blocks = zip(
            torch.split(self._support_vectors, support_counts),
            torch.split(self._dual_coefficients, support_counts),
            strict=True,
        )
        sums = torch.stack(
            [
                torch.cdist(x, vectors).square_().mul_(-self._gamma).exp_() @ coefficients
                for vectors, coefficients in class_blocks
            ],
            1,
        )
        first, second = self._class_pairs
        intercept = torch.tensor(self.estimator.intercept_, dtype=torch.float32)
        return sums[:, first, second - 1] + sums[:, second, first] + intercept

    def __call__(self, windows: Windows, /) -> Floats:
        log_odds = (_LOG_ODDS_SCALE * self.compute_decision_values(windows)).clamp(-30, 30)
        inverse_probabilities = torch.ones(len(windows), self._class_count)
        inverse_probabilities.index_add_(1, self._class_pairs[0], (-log_odds).exp())
        inverse_probabilities.index_add_(1, self._class_pairs[1], log_odds.exp())
        return torch.nn.functional.normalize(1 / inverse_probabilities, p=1).numpy()


class BoostedTreesClassifier:
    """Gradient-boosted trees, with few enough split thresholds for an exhaustive attack."""

    def __init__(self, split: TabularSplit, seed: int) -> None:
        model = XGBClassifier(
            n_estimators=40, max_depth=5, max_bin=64, subsample=0.8, n_jobs=1, random_state=seed
        )
        self._booster = model.fit(split.train_x[..., 0], split.train_y).get_booster()

    def get_split_thresholds(self) -> tuple[Ints, Floats]:
        """Return the variable index and threshold of each distinct split. Lower values go left."""
        nodes = self._booster.trees_to_dataframe().query("Feature != 'Leaf'")
        splits = nodes[["Feature", "Split"]].drop_duplicates()
        return splits["Feature"].str[1:].to_numpy(int), splits["Split"].to_numpy(np.float32)

    def __call__(self, windows: Windows, /) -> Floats:
        return np.asarray(self._booster.inplace_predict(windows[..., 0]))
