"""FAIR's baselines: one random forest or XGBoost per cause, with SMOTE on the training fold."""

import warnings
from typing import Any

import numpy as np
from imblearn.over_sampling import SMOTE
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from xgboost.sklearn import XGBClassifier

from pipelines.arrays import Floats, Ints
from pipelines.node_trace import TRACE_ROWS
from pipelines.runtime_metrics import FAIR_METRICS
from pipelines.training.guard.dataset import IGNORED_LEVEL, DiagnoserDataset

_SMOTE_NEIGHBOR_COUNT = 5


def compute_trace_features(traces: list[Floats]) -> Floats:
    """Return the paper's features, one row per trace. Undefined values are 0.

    They are the trace length and, per metric, the harmonic mean, standard deviation, kurtosis,
    entropy, second and third harmonics, and total harmonic distortion.
    """
    lengths = np.array([len(trace) for trace in traces])
    features = np.zeros((len(traces), 7, len(FAIR_METRICS)))
    for length in set(lengths.tolist()) - {0}:
        rows = np.flatnonzero(lengths == length)
        x = np.nan_to_num(np.stack([traces[row] for row in rows], 1).astype(float)).clip(0)
        spectrum = np.abs(np.fft.rfft(x - x.mean(0), max(length, 6), 0))
        with warnings.catch_warnings(action="ignore"):  # A constant metric has no kurtosis.
            distortion = np.linalg.norm(spectrum[2:], axis=0) / spectrum[1]
            summaries = [stats.hmean(x), x.std(0), stats.kurtosis(x), stats.entropy(x)]
        features[rows] = np.stack([*summaries, spectrum[2], spectrum[3], distortion], 1)
    return np.column_stack([lengths, np.nan_to_num(features, posinf=0).reshape(len(features), -1)])


def summarize_traces(traces: Floats) -> Floats:
    """Return each feature's mean and maximum over the trace, its last half and its last quarter."""
    parts = [traces[:, -row_count:] for row_count in (TRACE_ROWS, TRACE_ROWS // 2, TRACE_ROWS // 4)]
    return np.hstack([summary for part in parts for summary in (part.mean(1), part.max(1))])


def flatten_inputs(examples: DiagnoserDataset) -> Floats:
    """Return fixed-width rows for tree models.

    Each channel or pipeline feature is reduced to its two largest values and its mean.
    """
    summaries = [
        part
        for members in (examples.channels, examples.pipelines)
        for part in (np.sort(members, 1)[:, -2:].reshape(len(members), -1), members.mean(1))
    ]
    return np.hstack(
        [*summaries, examples.batch, examples.performance, summarize_traces(examples.trace)]
    )


def fit_predict(model_name: str, x_train: Floats, levels: Ints, x_test: Floats, seed: int) -> Ints:
    """Fit on `x_train` and `levels`. Return 0 or 1 for each row of `x_test` and each cause."""
    predictions = np.zeros((len(x_test), levels.shape[1]), int)
    for cause, level in enumerate(levels.T):
        inputs, present = x_train[level != IGNORED_LEVEL], level[level != IGNORED_LEVEL] > 0
        if present.all() or not present.any():
            predictions[:, cause] = present.any()
            continue
        if min(present.sum(), (~present).sum()) > _SMOTE_NEIGHBOR_COUNT:
            inputs, present = SMOTE(random_state=seed).fit_resample(inputs, present)
        predictions[:, cause] = (
            create_classifier(model_name, seed).fit(inputs, present).predict(x_test)
        )
    return predictions


def create_classifier(model_name: str, seed: int) -> Any:
    if model_name == "XGBoost":
        return XGBClassifier(n_estimators=60, max_depth=5, max_bin=64, n_jobs=1, random_state=seed)
    return RandomForestClassifier(60, min_samples_leaf=2, max_samples=0.4, random_state=seed)
