"""Writes a bundle in which hardened networks outvote the best of the original pipelines."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pipelines.adversarial.audit.attack_runner import AuditSettings, ProgressCallback
from pipelines.adversarial.audit.dataset import AttackDataset
from pipelines.adversarial.robust_mlp import BATCH_SIZE, TRAINING_STRENGTH_FACTOR, train_robust_mlp
from pipelines.adversarial.single_channel_attack import split_into_chunks
from pipelines.adversarial.waveform_threat import WaveformThreat
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from pipelines.features import FeatureExtractor
from pipelines.guard.settings import DIAGNOSER_FILE_NAME, SETTINGS_FILE_NAME
from pipelines.inference import Pipeline, StoredModel
from pipelines.training.augmentation import AugmentedSet, sample_balanced_rows
from pipelines.training.bundle_writer import write_bundle
from pipelines.training.classifiers import FitInputs
from pipelines.training.guard.calibrate import calibrate_guard
from pipelines.training.model_selection import ModelSelector
from pipelines.training.networks import TorchClassifier
from pipelines.training.onnx_export import CalibrationHead, check_export
from pipelines.training.standardisation import Standardisation, fit_scaler
from pipelines.training.training_data import HOLDOUT, TrainingData

_MAX_BUNDLE_BYTES = 19_500_000
"""The 20 MB bundle limit, less an allowance for the model card."""
_PIPELINE_NAME_PREFIX = "hardened MLP"
_STANDARDISATIONS: tuple[Standardisation, ...] = ("asinh", "relevance")
_MAX_TRAINING_VALUES = 40_000_000
_EPOCHS = 60
_STEP_COUNT_RANGE = (800, 4000)
_MAX_STEP_VALUES = 20_000_000
"""Limits training time: the step count times the perturbed feature values per example."""
_TIME_BLOCK_COUNT = 10


def write_hardened_bundle(
    output_directory: Path,
    bundle: Bundle,
    attack_dataset: AttackDataset,
    training_mask: Bools,
    sd: Floats,
    settings: AuditSettings,
    progress: ProgressCallback,
) -> None:
    """Train on the bundle's reference windows and on those selected by `training_mask`."""
    rng = np.random.default_rng(settings.seed)
    progress("Computing perturbed features", 0)
    training_data = _build_training_data(bundle, attack_dataset, training_mask, rng)
    threat, features = WaveformThreat(sd, bundle.steps), bundle.features
    x, y = _sample_training_windows(training_data, len(threat.directions), rng)
    clean_features = features("summary", x).copy()
    perturbed_features = _compute_perturbed_features(
        features, threat, x, TRAINING_STRENGTH_FACTOR * settings.strength_sd
    )
    log_prior = ModelSelector(training_data.examples, len(bundle.classes), bundle.healthy).log_prior
    max_steps = max(_MAX_STEP_VALUES // perturbed_features[0].size, _STEP_COUNT_RANGE[0] // 2)
    step_count = min(int(np.clip(_EPOCHS * len(y) // BATCH_SIZE, *_STEP_COUNT_RANGE)), max_steps)

    pipelines = {}
    for index, standardisation in enumerate(_STANDARDISATIONS):
        progress("Training hardened networks", 0.1 + 0.3 * index)
        scaler = fit_scaler(clean_features, y, standardisation, by_channel=False)
        fit_inputs = FitInputs(scaler(clean_features), y, 1.0, settings.seed + index)
        feature_deltas = np.empty_like(perturbed_features)
        for direction in range(len(threat.directions)):
            feature_deltas[:, :, direction] = (
                scaler(perturbed_features[:, :, direction]) - fit_inputs.x
            )
        network = TorchClassifier(
            train_robust_mlp(
                fit_inputs.x, y, feature_deltas, log_prior, step_count, fit_inputs.seed
            ),
            fit_inputs,
        )
        calibration_head = CalibrationHead.from_prior(
            np.arange(len(log_prior)), np.zeros(len(log_prior))
        )
        model = StoredModel("summary", scaler, calibration_head.append_to_model(network.to_onnx()))
        name = f"{_PIPELINE_NAME_PREFIX} ({settings.strength_sd:g} SD, {standardisation})"
        exported = Pipeline(model, features).classify_features(clean_features[:BATCH_SIZE])
        check_export(name, calibration_head(network(fit_inputs.x[:BATCH_SIZE])), exported)
        pipelines[name] = model

    progress("Fitting channel importance and the detectors", 0.7)
    manifest = bundle.manifest
    fallback = manifest.fallback.name, bundle.read_model(manifest.fallback)
    original_entries = [
        entry for entry in manifest.pipelines if not entry.name.startswith(_PIPELINE_NAME_PREFIX)
    ]
    retained_pipelines = {entry.name: bundle.read_model(entry) for entry in original_entries[:1]}
    write_bundle(
        output_directory,
        training_data,
        pipelines | retained_pipelines,
        fallback,
        rng,
        manifest.false_alarm_rate,
    )
    guard_bytes = sum(
        (bundle.directory / name).stat().st_size
        for name in (SETTINGS_FILE_NAME, DIAGNOSER_FILE_NAME)
    )
    if measure_directory_bytes(output_directory) + guard_bytes > _MAX_BUNDLE_BYTES:
        for path in output_directory.iterdir():
            path.unlink()
        write_bundle(
            output_directory, training_data, pipelines, fallback, rng, manifest.false_alarm_rate
        )
    progress("Calibrating the guard", 0.8)
    calibrate_guard(Bundle.open(output_directory), rng)


def measure_directory_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.iterdir() if path.is_file())


def _build_training_data(
    bundle: Bundle, attack_dataset: AttackDataset, training_mask: Bools, rng: np.random.Generator
) -> TrainingData:
    """Merge the reference with the new windows. Its holdout stays held out, for calibration."""
    assert attack_dataset.y is not None
    reference, reference_indices = bundle.reference, attack_dataset.reference_indices
    rows = np.flatnonzero(training_mask | (attack_dataset.usable & (reference_indices >= 0)))
    data = attack_dataset.data.take(rows)
    reference_rows = np.setdiff1d(np.arange(len(reference.y)), reference_indices[rows])
    group = data.group
    if group is None or not np.any(group != group[:1]):
        group = np.arange(len(data)) * _TIME_BLOCK_COUNT // max(len(data), 1)
    is_contiguous = np.zeros(len(data), bool) if data.is_contiguous is None else data.is_contiguous
    merged = Dataset(
        np.concatenate([reference.x[reference_rows], data.x]),
        bundle.channels,
        bundle.read_options,
        f"{bundle.manifest.source}, hardened on {data.source}",
        np.concatenate([reference.y[reference_rows], attack_dataset.y[rows]]),
        bundle.classes,
        bundle.healthy,
        np.concatenate([reference.group[reference_rows], reference.group.max() + 1 + group]),
        np.concatenate([np.zeros(len(reference_rows), bool), is_contiguous]),
        audit=bundle.manifest.audit,
    )
    assert merged.y is not None
    unseen = np.append(
        reference.unseen[reference_rows],
        (reference_indices[rows] >= 0) & reference.unseen[reference_indices[rows]],
    )
    training_set, fold = merged.take(~unseen), np.where(unseen, HOLDOUT, 0)
    features = replace(bundle.features)
    examples = AugmentedSet.from_windows(
        training_set.x, merged.y[~unseen], fold[~unseen], training_set.is_contiguous, features, rng
    )
    return TrainingData(merged, merged.y, fold, features, examples)


def _sample_training_windows(
    training_data: TrainingData, direction_count: int, rng: np.random.Generator
) -> tuple[Windows, Ints]:
    """Return a class-balanced sample, with augmented copies if those are stored as signals."""
    examples, features = training_data.examples, training_data.features
    max_windows = max(
        _MAX_TRAINING_VALUES // (direction_count * examples.features["summary"][0].size), BATCH_SIZE
    )
    if "signal" in examples.features:
        rows = sample_balanced_rows(examples.y, max_windows, rng)
        return examples.features["signal"][rows] * features.spread + features.centre, examples.y[
            rows
        ]
    rows = np.flatnonzero(~training_data.is_holdout)
    rows = rows[sample_balanced_rows(training_data.y[rows], max_windows, rng)]
    return training_data.dataset.x[rows], training_data.y[rows]


def _compute_perturbed_features(
    features: FeatureExtractor, threat: WaveformThreat, x: Windows, size: float
) -> Floats:
    """Return perturbed summary features, with shape (windows, channels, directions, features).

    A channel's features depend only on that channel, so one pass perturbs all channels.
    """
    feature_count = features("summary", x[:1]).shape[2]
    perturbed_features = np.empty((*x.shape[:2], len(threat.directions), feature_count), np.float32)
    for chunk in split_into_chunks(len(x), x):
        readings = x[chunk].reshape(-1, x.shape[2])
        channel, sizes = np.arange(len(readings)) % x.shape[1], np.full(len(readings), size)
        for direction in range(len(threat.directions)):
            perturbed = threat(readings, channel, np.full(len(readings), direction), sizes)
            perturbed_features[chunk, :, direction] = features(
                "summary", perturbed.reshape(x[chunk].shape)
            )
    return perturbed_features
