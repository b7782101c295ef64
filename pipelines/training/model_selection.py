"""Ranks one machine's trial results, and selects its three pipelines and its fallback."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.inference import average_probabilities
from pipelines.metrics import compute_macro_f1
from pipelines.training.augmentation import AugmentedSet, ExampleOrigin
from pipelines.training.onnx_export import CalibrationHead
from pipelines.training.search_space import PipelineConfig
from pipelines.training.trials import ExportSpec, SearchTrialResult, get_scored_rows

_NOISY_WEIGHT = 0.05
_INDIVIDUAL_WEIGHT = 0.3
"""Weight of the members' own scores in an ensemble's, since each may have to predict alone."""
_FAMILY_BONUS = 0.01
_MIN_HEALTHY_PRIOR = 0.25
_INVERSE_TEMPERATURES = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8)


@dataclass(frozen=True)
class LeaderboardRow:
    configuration: PipelineConfig
    fold_count: int
    """0 if the configuration was eliminated in screening."""
    selection_score: float
    f1: float
    noisy_f1: float
    duration_s: float


@dataclass
class ModelSelector:
    examples: AugmentedSet
    class_count: int
    healthy: int | None
    screening_rows: dict[PipelineConfig, LeaderboardRow] = field(default_factory=dict)
    trial_results: dict[PipelineConfig, dict[int, SearchTrialResult]] = field(default_factory=dict)
    """Results of the full-budget trials, by configuration and fold."""

    def score_config(
        self, configuration: PipelineConfig, results: dict[int, SearchTrialResult]
    ) -> LeaderboardRow:
        folds = sorted(results)
        true_labels, is_noisy = self._get_labels(folds)
        probabilities = _concatenate_folds(results, folds)
        probabilities = self._build_head(self._fit_inverse_temperature(true_labels, probabilities))(
            probabilities
        )
        f1, noisy_f1 = (
            compute_macro_f1(true_labels[rows], probabilities[rows].argmax(1))
            if rows.any()
            else np.nan
            for rows in (~is_noisy, is_noisy)
        )
        duration_s = float(np.mean([result.duration_s for result in results.values()]))
        return LeaderboardRow(
            configuration,
            len(folds),
            _compute_weighted_score(true_labels, is_noisy, probabilities),
            f1,
            noisy_f1,
            duration_s,
        )

    def build_leaderboard(self) -> list[LeaderboardRow]:
        """Return a row for each tried configuration, by descending fold count and then score."""
        rows = self.screening_rows | {
            config: self.score_config(config, results)
            for config, results in self.trial_results.items()
        }
        return sorted(
            rows.values(),
            key=lambda row: (-row.fold_count, -row.selection_score),
        )

    def select_top_three(self) -> list[ExportSpec]:
        """Return the best ensemble of three, in descending order of individual score.

        The score of the averaged probabilities favours members whose errors differ, and each
        distinct classifier family earns a small bonus.
        """
        specs, predictions, true_labels, is_noisy = self._collect_top_configs(fallback=False)
        individual_scores = [
            _compute_weighted_score(true_labels, is_noisy, probabilities)
            for probabilities in predictions
        ]

        def score_ensemble(indices: tuple[int, ...]) -> float:
            families = {specs[i].configuration.classifier.family for i in indices}
            ensemble_score = _compute_weighted_score(
                true_labels, is_noisy, average_probabilities(predictions[i] for i in indices)
            )
            mean_score = float(np.mean([individual_scores[i] for i in indices]))
            return ensemble_score + _INDIVIDUAL_WEIGHT * mean_score + _FAMILY_BONUS * len(families)

        ensembles = itertools.combinations(
            np.argsort(individual_scores)[::-1].tolist(), min(3, len(individual_scores))
        )
        return [specs[i] for i in max(ensembles, key=score_ensemble)]

    def select_fallback(self) -> ExportSpec:
        specs, predictions, true_labels, is_noisy = self._collect_top_configs(fallback=True)
        return specs[
            int(
                np.argmax(
                    [
                        _compute_weighted_score(true_labels, is_noisy, probabilities)
                        for probabilities in predictions
                    ]
                )
            )
        ]

    def remove_config(self, configuration: PipelineConfig) -> bool:
        """Discard `configuration`, and return whether another of the same role remains."""
        self.trial_results.pop(configuration, None)
        return any(other.is_fallback == configuration.is_fallback for other in self.trial_results)

    def predict_out_of_fold(self, specs: Sequence[ExportSpec]) -> tuple[Ints, Ints]:
        """Return the true labels and the ensemble's out-of-fold labels, for unaugmented windows."""
        results_by_spec = [self.trial_results[spec.configuration] for spec in specs]
        folds = sorted(set.intersection(*map(set, results_by_spec)))
        rows = self._get_rows(folds)
        probabilities = average_probabilities(
            self._build_head(spec.inverse_temperature, spec.log_prior)(
                _concatenate_folds(results, folds)
            )
            for spec, results in zip(specs, results_by_spec, strict=True)
        )
        is_window = self.examples.origin[rows] == ExampleOrigin.WINDOW
        return self.examples.y[rows][is_window], probabilities[is_window].argmax(1)

    @cached_property
    def log_prior(self) -> Floats:
        """The logit offsets that raise a rare healthy class to a prior of `_MIN_HEALTHY_PRIOR`.

        Training sets oversample faults, while plants are mostly healthy. Without the offset, each
        fault that the sensors cannot detect would take an equal share of the healthy windows.
        """
        log_prior = np.zeros(self.class_count)
        if 0 < (healthy_fraction := np.mean(self.examples.y == self.healthy)) < _MIN_HEALTHY_PRIOR:
            odds = _MIN_HEALTHY_PRIOR / (1 - _MIN_HEALTHY_PRIOR)
            log_prior[self.healthy] = np.log(odds * (1 - healthy_fraction) / healthy_fraction)
        return log_prior

    def _collect_top_configs(
        self, fallback: bool
    ) -> tuple[list[ExportSpec], list[Floats], Ints, Bools]:
        """Return the configurations that were scored on the most folds: at least four, or two
        fallbacks.

        Also return their calibrated probabilities, the true labels and the noisy-example mask, on
        the folds that they share.
        """
        candidates = {
            config: results
            for config, results in self.trial_results.items()
            if config.is_fallback == fallback
        }
        fold_counts = sorted(map(len, candidates.values()), reverse=True)
        min_fold_count = fold_counts[: 2 if fallback else 4][-1]
        candidates = {
            config: results
            for config, results in candidates.items()
            if len(results) >= min_fold_count
        }
        folds = sorted(set.intersection(*map(set, candidates.values())))
        true_labels, is_noisy = self._get_labels(folds)
        specs, predictions = [], []
        for configuration, results in candidates.items():
            probabilities = _concatenate_folds(results, folds)
            inverse_temperature = self._fit_inverse_temperature(true_labels, probabilities)
            specs.append(ExportSpec(configuration, self.log_prior, inverse_temperature))
            predictions.append(self._build_head(inverse_temperature)(probabilities))
        return specs, predictions, true_labels, is_noisy

    def _get_rows(self, folds: list[int]) -> Ints:
        return np.concatenate([get_scored_rows(self.examples, fold) for fold in folds])

    def _get_labels(self, folds: list[int]) -> tuple[Ints, Bools]:
        rows = self._get_rows(folds)
        return self.examples.y[rows], self.examples.origin[rows] == ExampleOrigin.NOISY

    def _build_head(
        self, inverse_temperature: float, log_prior: Floats | None = None
    ) -> CalibrationHead:
        log_prior = np.zeros(self.class_count) if log_prior is None else log_prior
        return CalibrationHead.from_prior(
            np.arange(self.examples.y.max() + 1), log_prior, inverse_temperature
        )

    def _fit_inverse_temperature(self, true_labels: Ints, probabilities: Floats) -> float:
        """Return the value with the lowest Brier score, so that no overconfident pipeline
        dominates.
        """
        one_hot = np.eye(self.class_count, dtype=np.float32)[true_labels]
        return min(
            _INVERSE_TEMPERATURES,
            key=lambda s: np.square(self._build_head(s)(probabilities) - one_hot).sum(),
        )


def _concatenate_folds(results: dict[int, SearchTrialResult], folds: list[int]) -> Floats:
    return np.concatenate([results[fold].probabilities for fold in folds])


def _compute_weighted_score(true_labels: Ints, is_noisy: Bools, probabilities: Floats) -> float:
    parts = ((~is_noisy, 1 - _NOISY_WEIGHT), (is_noisy, _NOISY_WEIGHT))
    return sum(
        weight * _compute_selection_score(true_labels[rows], probabilities[rows])
        for rows, weight in parts
        if rows.any()
    )


def _compute_selection_score(true_labels: Ints, probabilities: Floats) -> float:
    """Return the mean of macro-F1 and accuracy, with a Brier score penalty to break ties."""
    predicted_labels = probabilities.argmax(1)
    true_class_probability = probabilities[np.arange(len(true_labels)), true_labels]
    brier = np.mean(np.vecdot(probabilities, probabilities) - 2 * true_class_probability + 1)
    return float(
        (compute_macro_f1(true_labels, predicted_labels) + np.mean(predicted_labels == true_labels))
        / 2
        - brier / 4
    )
