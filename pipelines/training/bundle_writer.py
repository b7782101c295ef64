"""Writes bundles through a staging directory, so that a destination never holds a partial one."""

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipelines import DEFAULT_FALSE_ALARM_RATE
from pipelines.arrays import Ints
from pipelines.bundle import (
    BUNDLE_FILE_PATTERN,
    MANIFEST_FILE_NAME,
    BundleManifest,
    PipelineEntry,
    list_bundle_files,
)
from pipelines.data.audit.overrides import build_stored_options
from pipelines.errors import InputError, Setting
from pipelines.guard.storage import flatten_arrays
from pipelines.inference import Pipeline, StoredModel
from pipelines.training.augmentation import sample_balanced_rows
from pipelines.training.channel_importance import measure_channel_losses
from pipelines.training.training_data import TrainingData

_MAX_REFERENCE_VALUES = 1_500_000
_MAX_REFERENCE_WINDOWS = 20_000
_MAX_CHUNK_WINDOWS = 40
_PROBE_WINDOWS = 8


def write_bundle(
    directory: Path,
    training_data: TrainingData,
    pipelines: Mapping[str, StoredModel],
    fallback: tuple[str, StoredModel],
    rng: np.random.Generator,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
) -> None:
    """Write `pipelines` (best first), `fallback` and data statistics to an empty `directory`."""
    dataset, features = training_data.dataset, training_data.features
    entries = [
        _write_model(directory, f"pipeline-{rank}", name, model)
        for rank, (name, model) in enumerate(pipelines.items(), 1)
    ]
    fallback_entry = _write_model(directory, "fallback", *fallback)
    cost = measure_channel_losses(training_data, fallback[1:], rng, stuck=False)
    reliance = measure_channel_losses(training_data, [*pipelines.values()], rng, stuck=True)
    np.savez(directory / "features.npz", allow_pickle=False, **features.to_arrays())
    detectors = flatten_arrays(training_data.fit_reference_model(false_alarm_rate))
    np.savez(directory / "detectors.npz", allow_pickle=False, **detectors)

    rows = _select_reference_rows(training_data, rng)
    x, y = dataset.x[rows], training_data.y[rows]
    is_holdout, group = training_data.is_holdout[rows], training_data.block_ids[rows]
    np.savez(directory / "reference.npz", x=x, y=y, group=group, unseen=is_holdout)
    probe = x[sample_balanced_rows(y, _PROBE_WINDOWS, rng)]
    expected_outputs = [Pipeline(model, features)(probe) for model in pipelines.values()]
    np.savez(directory / "probe.npz", x=probe, answers=expected_outputs)

    # An imported model reads every channel, including those that the guard does not monitor.
    is_imported = any(model.feature_set == "raw" for model in pipelines.values())
    optional_channels = () if is_imported else dataset.audit.unused_channels
    manifest = BundleManifest(
        source=dataset.source,
        channels=dataset.channels,
        steps=dataset.x.shape[2],
        classes=dataset.classes,
        healthy=dataset.healthy,
        layout=build_stored_options(dataset.read_options, dataset.audit).model_copy(
            update={"events": None, "optional_channels": optional_channels}
        ),
        pipelines=tuple(entries),
        fallback=fallback_entry,
        channel_cost=tuple(cost),
        channel_reliance=tuple(reliance),
        audit=dataset.audit,
        false_alarm_rate=false_alarm_rate,
        checksums={
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in list_bundle_files(directory)
        },
    )
    (directory / MANIFEST_FILE_NAME).write_text(
        manifest.model_dump_json(indent=1), encoding="utf-8"
    )


def _write_model(directory: Path, stem: str, name: str, model: StoredModel) -> PipelineEntry:
    (directory / f"{stem}.onnx").write_bytes(model.onnx)
    np.savez(directory / f"{stem}.npz", allow_pickle=False, **vars(model.scaler))
    return PipelineEntry(name=name, stem=stem, feature_set=model.feature_set)


def _select_reference_rows(training_data: TrainingData, rng: np.random.Generator) -> Ints:
    """Return rows in contiguous chunks, balanced over classes and over training and holdout
    windows.

    Windows with missing values are excluded if they are the minority.
    """
    x = training_data.dataset.x
    max_rows = max(min(_MAX_REFERENCE_VALUES // x[0].size, _MAX_REFERENCE_WINDOWS), 4)
    is_unmonitored = np.isnan(training_data.features.centre[:, 0])
    is_complete = (np.isfinite(x).all(2) | is_unmonitored).all(1)
    rows = np.flatnonzero(is_complete) if is_complete.mean() > 0.5 else np.arange(len(x))
    if len(rows) <= max_rows:
        return rows
    stratum = training_data.y[rows] * 2 + training_data.is_holdout[rows]
    chunk_size = int(np.clip(max_rows // (12 * len(np.unique(stratum))), 1, _MAX_CHUNK_WINDOWS))
    order = np.argsort(stratum, kind="stable")
    keys = np.stack([stratum[order], np.arange(len(rows)) // chunk_size])
    chunks, chunk_indices = np.unique(keys, axis=1, return_inverse=True)
    selected_chunks = sample_balanced_rows(chunks[0], max_rows // chunk_size, rng)
    return np.sort(rows[order[np.isin(chunk_indices, selected_chunks)]])


def copy_bundle(source: Path, destination: Path) -> None:
    """Copy only the bundle's files, since a user's files could overwrite those at `destination`."""
    destination.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if BUNDLE_FILE_PATTERN.fullmatch(path.name):
            shutil.copyfile(path, destination / path.name)


def check_destination(directory: Path) -> None:
    """Raise `InputError` unless `directory` is absent, empty, or a bundle of any version."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    manifest = directory / MANIFEST_FILE_NAME
    if not (manifest.is_file() and b'"fogward_bundle"' in manifest.read_bytes()):
        raise InputError(
            t"{directory} exists and is not a bundle. Name a new directory for {Setting('out')}."
        )


@contextlib.contextmanager
def stage_directories(directories: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield an empty sibling of each of `directories`, which replaces it if the block succeeds."""
    targets = [directory.resolve() for directory in directories]
    for directory, target in zip(directories, targets, strict=True):
        check_destination(directory)
        if Path.cwd().is_relative_to(target):
            raise InputError(
                t"{directory} holds the working directory. Name a new one for {Setting('out')}."
            )
    staging_directories = [
        target.with_name(f".fogward-{secrets.token_hex(6)}") for target in targets
    ]
    try:
        for staging_directory in staging_directories:
            staging_directory.mkdir(parents=True)
        yield staging_directories
        for staging_directory, target in zip(staging_directories, targets, strict=True):
            _replace_directory(staging_directory, target)
    finally:
        for staging_directory in staging_directories:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_directory(staging_directory: Path, target: Path) -> None:
    """Replace `target` with `staging_directory`, keeping the user's files from the old bundle."""
    check_destination(target)
    if not target.exists():
        staging_directory.rename(target)
        return
    previous_directory = target.rename(staging_directory.with_name(f"{staging_directory.name}-old"))
    try:
        staging_directory.rename(target)
    except BaseException:
        previous_directory.rename(target)
        raise
    for path in previous_directory.iterdir():
        if not (target / path.name).exists() and not BUNDLE_FILE_PATTERN.fullmatch(path.name):
            path.rename(target / path.name)
    shutil.rmtree(previous_directory)
