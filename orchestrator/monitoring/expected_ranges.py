"""Computes the range that a bundle's detectors expect of each channel, in the channel's unit."""

import functools
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.serving.bundle_archive import get_archive_path, open_archive
from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.bundle import MANIFEST_FILE_NAME, BundleManifest
from pipelines.features import FeatureExtractor
from pipelines.guard.reference_model import ReferenceModel
from pipelines.guard.spans import Spans
from pipelines.guard.storage import unflatten_arrays
from pipelines.guard.window_features import VARIANCE, WindowFeatures

_CACHED_MODEL_COUNT = 8


@dataclass(frozen=True)
class RangeModel:
    """The parts of a bundle that say what is expected. It runs no pipeline."""

    manifest: BundleManifest
    extractor: FeatureExtractor
    reference_model: ReferenceModel

    def select_reference_classes(self, predicted_classes: Ints) -> Ints:
        """Return the class that each window is compared with: the healthy one, if there is one."""
        healthy = self.manifest.healthy
        return predicted_classes if healthy is None else np.full(len(predicted_classes), healthy)

    def measure_windows(
        self, windows: Windows, classes: Ints, is_masked: Bools
    ) -> tuple[Floats, Floats, Floats]:
        """Return the mean, the SD and the expected mean, each of shape (windows, channels).

        A mean is expected from the other channels, except those of `is_masked`, which deviate.
        """
        extractor = self.extractor
        batch = extractor.to_batch(self.manifest.audit.mask_sentinels(windows))
        features = WindowFeatures.from_batch(batch, Spans.from_unrelated_windows(len(windows)))
        levels, _ = self.reference_model.predict_channels(
            features.mask_channels(is_masked), classes
        )
        readings = extractor("raw", extractor.unwrap_angles(batch.windows))
        expected_means = extractor.centre[:, 0] + extractor.spread[:, 0] * levels
        return readings.mean(2, float), readings.std(2, float), expected_means

    def compute_limits(self, classes: Ints) -> tuple[Floats, Floats]:
        """Return the tolerance of the mean and the highest normal SD, each (windows, channels).

        They are the thresholds of the residual and the power detector, or NaN without one.
        """
        tolerances, max_sds = np.full((2, len(classes), len(self.manifest.channels)), np.nan)
        for label, model in self.reference_model.class_models.items():
            if residual := model.residual:
                is_missing = np.zeros(tolerances.shape[1], bool)
                inverse_sds = residual.detector.regression.get_weights(is_missing).diagonal()
                tolerances[classes == label] = residual.threshold[:, 0] / inverse_sds
            if power := model.power_range:
                max_powers = power.detector.high * np.exp(power.threshold * power.detector.scale)
                max_sds[classes == label] = np.sqrt(max_powers[:, VARIANCE])
        tolerances[:, self.extractor.angle_periods > 0] = np.nan  # An angle has no level.
        spread = self.extractor.spread[:, 0]
        return tolerances * spread, max_sds * spread


@functools.lru_cache(_CACHED_MODEL_COUNT)
def load_range_model(state_directory: Path, digest: str) -> RangeModel:
    with zipfile.ZipFile(get_archive_path(state_directory, digest)) as archive:
        manifest = BundleManifest.model_validate_json(archive.read(MANIFEST_FILE_NAME))
        if manifest.fogward_bundle > 1:
            features, detectors = (
                dict(np.load(archive.open(name), allow_pickle=False))
                for name in ("features.npz", "detectors.npz")
            )
            reference_model = unflatten_arrays(ReferenceModel, detectors)
            return RangeModel(manifest, FeatureExtractor(**features), reference_model)
    with open_archive(state_directory, digest) as bundle:  # It fits the detectors of format 1.
        return RangeModel(manifest, bundle.features, bundle.reference_model)
