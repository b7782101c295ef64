"""Updates a bundle's reference to new normal data, without refitting its pipelines.

Widening only the profile would clear the `shift` finding while the pipelines still predicted
wrongly. So the whole bundle, known faults included, is first offset to the new levels, and data
that its pipelines still misclassify is rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipelines.arrays import Ints
from pipelines.bundle import Bundle, PipelineEntry
from pipelines.data import name_matching
from pipelines.data.audit.auditor import audit_dataset
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError
from pipelines.guard.spans import Spans
from pipelines.guard.window_features import WindowFeatures
from pipelines.inference import StoredModel
from pipelines.training.augmentation import AugmentedSet
from pipelines.training.bundle_writer import stage_directories, write_bundle
from pipelines.training.guard.calibrate import (
    calibrate_guard,
    get_default_class,
    sample_reference_windows,
)
from pipelines.training.guard.offset_estimation import estimate_offset, estimate_residual_offset
from pipelines.training.model_card import write_model_card
from pipelines.training.training_data import HOLDOUT, TrainingData

MIN_WINDOWS = 20
_TOLERATED_ERROR_RATE = 0.1
_BLOCK_COUNT = 6


@dataclass(frozen=True)
class RebaselineResult:
    windows: int
    offsets: dict[str, float]
    """The nonzero offsets by channel name, in each channel's own unit."""
    classes: dict[str, int]
    """The count of new windows by label or, without labels, by predicted class."""
    summary: Sequence[str]
    """The key figures and warnings of the new model card."""


def rebaseline_bundle(
    bundle: Bundle,
    data: Dataset,
    output_directory: Path,
    *,
    seed: int = 0,
    false_alarm_rate: float | None = None,
) -> RebaselineResult:
    """Write `bundle`, offset to `data`. A `false_alarm_rate` of None keeps the bundle's."""
    data = audit_dataset(data, bundle.manifest.audit)
    is_usable = np.any(np.isfinite(data.x), axis=(1, 2))
    data = data.take(is_usable if data.y is None else is_usable & (data.y >= 0))
    if len(data) < MIN_WINDOWS:
        raise InputError(
            f"{data.source} gives {len(data)} windows, and a new normal needs at least "
            f"{MIN_WINDOWS}. Give more data."
        )
    reference = replace(bundle.reference, x=data.audit.mask_sentinels(bundle.reference.x))
    is_unused = data.audit.find_unused_channels(bundle.channels)[:, None]
    features = replace(
        bundle.features,
        centre=np.where(is_unused, np.float32(np.nan), bundle.features.centre),
        angle_periods=data.audit.get_angle_periods(bundle.channels),
    )
    rng = np.random.default_rng(seed)
    provided_labels = _map_labels(bundle, data)
    old_batch, new_batch = (
        features.to_batch(reference.x),
        features.to_batch(data.x),
    )
    scaled_offset = estimate_offset(
        old_batch, reference.y, new_batch, provided_labels, get_default_class(bundle)
    )
    if (
        healthy_model := bundle.reference_model.class_models.get(get_default_class(bundle))
    ) is not None:
        restored = features.to_batch(data.x - scaled_offset[:, None] * features.spread)
        classes = bundle.bare(restored).argmax(1) if provided_labels is None else provided_labels
        levels = WindowFeatures.from_batch(restored, Spans.from_stream(len(data))).level
        scaled_offset = scaled_offset + estimate_residual_offset(
            healthy_model, levels[classes == get_default_class(bundle)]
        )
    offset = (scaled_offset[:, None] * features.spread).astype(np.float32)
    aligned = data.x - offset
    if all(entry.feature_set != "raw" for entry in bundle.manifest.pipelines):
        aligned[:, is_unused[:, 0]] = np.nan
    y = _label_new_windows(bundle, replace(data, x=aligned), provided_labels, rng)

    block = np.arange(len(data)) * _BLOCK_COUNT // len(data)
    combined = Dataset(
        np.concatenate([reference.x + offset, data.x]),
        bundle.channels,
        bundle.read_options,
        f"{bundle.manifest.source}, rebaselined on {data.source}",
        np.concatenate([reference.y, y]),
        bundle.classes,
        bundle.healthy,
        np.concatenate([reference.group, reference.group.max() + 1 + block]),
        audit=data.audit,
    )
    assert combined.y is not None
    fold = np.append(np.where(reference.unseen, HOLDOUT, 0), np.zeros(len(data), int))
    features = replace(features, centre=features.centre + offset)
    empty = np.zeros(0, int)  # No classifier is fitted, so there are no examples.
    training_data = TrainingData(
        combined, combined.y, fold, features, AugmentedSet({}, empty, empty, empty)
    )

    def load_shifted_model(entry: PipelineEntry) -> StoredModel:
        """Load `entry`'s model. Only a scaler of raw windows holds levels that need the offset."""
        model = bundle.read_model(entry)
        if model.feature_set != "raw":
            return model
        fill, centre = model.scaler.fill + offset, model.scaler.centre + offset
        return replace(model, scaler=replace(model.scaler, fill=fill, centre=centre))

    pipelines = {entry.name: load_shifted_model(entry) for entry in bundle.manifest.pipelines}
    fallback = bundle.manifest.fallback
    with stage_directories([output_directory]) as (staging_directory,):
        write_bundle(
            staging_directory,
            training_data,
            pipelines,
            (fallback.name, load_shifted_model(fallback)),
            rng,
            false_alarm_rate or bundle.manifest.false_alarm_rate,
        )
        calibrate_guard(Bundle.open(staging_directory), rng)
        evaluation = write_model_card(staging_directory, training_data, "rebaselined")
    offsets = {
        name: float(value)
        for name, value in zip(bundle.channels, offset[:, 0], strict=True)
        if value
    }
    counts = zip(bundle.classes, np.bincount(y).tolist(), strict=False)
    classes = {name: count for name, count in counts if count}
    return RebaselineResult(len(data), offsets, classes, evaluation.summary)


def _map_labels(bundle: Bundle, data: Dataset) -> Ints | None:
    """Return `data`'s labels as indices into `bundle.classes`, or None if it has none."""
    if data.y is None:
        return None
    indices = [name_matching.find_name_index(name, bundle.classes) for name in data.classes]
    if unknown_classes := [
        name for name, index in zip(data.classes, indices, strict=True) if index is None
    ]:
        raise InputError(
            f"{data.source} has the class {name_matching.format_list(unknown_classes)}, which the "
            "bundle does not know. To add a class, run `fogward train` on the old and the new "
            "data together."
        )
    return np.asarray(np.array(indices)[data.y])


def _label_new_windows(
    bundle: Bundle, data: Dataset, provided_labels: Ints | None, rng: np.random.Generator
) -> Ints:
    """Return each new window's class, or raise `InputError` if the pipelines misclassify `data`."""
    predicted = bundle.bare(data.x).argmax(1)
    fix_hint = "An offset on each channel does not account for the change, so run `fogward train`"
    if provided_labels is not None:
        x, y = sample_reference_windows(bundle, rng)
        reference_accuracy, new_accuracy = (
            np.mean(bundle.bare(x).argmax(1) == y),
            np.mean(predicted == provided_labels),
        )
        if new_accuracy < reference_accuracy - _TOLERATED_ERROR_RATE:
            raise InputError(
                f"the bundle is right on {new_accuracy:.0%} of {data.source}, against "
                f"{reference_accuracy:.0%} of its reference data. {fix_hint} on it."
            )
        return provided_labels
    # The user states that unlabelled data is normal, so novel windows must be predicted healthy.
    is_novel = bundle.unknown(data.x, predicted)
    is_novel_fault = is_novel & (predicted != bundle.healthy)
    if is_novel_fault.sum() > max(
        _TOLERATED_ERROR_RATE * is_novel.sum(), _TOLERATED_ERROR_RATE / 2 * len(data)
    ):
        raise InputError(
            f"{is_novel_fault.mean():.0%} of {data.source} is unlike every trained class, and the "
            f"bundle's pipelines do not predict it as healthy. {fix_hint} on labelled data."
        )
    return np.asarray(
        predicted if bundle.healthy is None else np.where(is_novel, bundle.healthy, predicted)
    )
