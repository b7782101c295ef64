"""Opens and verifies a bundle: a flat directory of JSON, ONNX and npz files, with no pickles."""

import contextlib
import hashlib
import json
import re
import zipfile
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pipelines import DEFAULT_FALSE_ALARM_RATE, FALSE_ALARM_RATE_RANGE
from pipelines.arrays import Bools, Floats, Ints, Predictor, Windows
from pipelines.data.audit.record import AuditRecord
from pipelines.data.dataset import ReadOptions
from pipelines.data.limits import MAX_CHANNELS, MAX_CLASSES, check_names
from pipelines.errors import InputError
from pipelines.features import BatchPredictor, FeatureBatch, FeatureExtractor, FeatureSet
from pipelines.guard.reference_model import ReferenceModel
from pipelines.guard.storage import unflatten_arrays
from pipelines.inference import FeatureScaler, Pipeline, StoredModel, predict_unguarded
from pipelines.probe import KnownAnswerProbe

FORMAT = 2
MANIFEST_FILE_NAME = "bundle.json"
BUNDLE_FILE_PATTERN = re.compile(
    r"(pipeline-\d+|fallback)\.(onnx|npz)|(features|detectors|reference|probe|guard)\.npz"
    r"|novelty\.npz|diagnoser\.onnx|bundle\.json|card\.html"
)
"""Matches the files of a bundle. Only format 1 has `novelty.npz`. Other files are ignored."""
MAX_BYTES = 512 << 20
MAX_MANIFEST_BYTES = 4 << 20
MAX_PIPELINES = 16
_MAX_MIGRATED_VALUES = 400_000


class PipelineEntry(BaseModel):
    """One pipeline, whose graph is `<stem>.onnx` and whose scaler is `<stem>.npz`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    stem: str = Field(pattern=r"^(pipeline-[0-9]{1,2}|fallback)$")
    feature_set: FeatureSet


class BundleManifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    fogward_bundle: int = Field(default=FORMAT, ge=1)
    source: str
    channels: tuple[str, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    steps: int = Field(gt=0)
    classes: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    healthy: int | None = Field(ge=0)
    layout: ReadOptions
    pipelines: tuple[PipelineEntry, ...] = Field(min_length=1, max_length=MAX_PIPELINES)
    fallback: PipelineEntry
    channel_cost: tuple[float, ...]
    channel_reliance: tuple[float, ...]
    audit: AuditRecord = AuditRecord()
    false_alarm_rate: float = Field(
        default=DEFAULT_FALSE_ALARM_RATE, ge=FALSE_ALARM_RATE_RANGE[0], le=FALSE_ALARM_RATE_RANGE[1]
    )
    """The share of healthy windows that the guard may flag."""
    checksums: dict[str, str]
    """SHA-256 by file name. Detects files mixed from two bundles, as after an interrupted copy."""

    @property
    def healthy_class(self) -> str | None:
        return None if self.healthy is None else self.classes[self.healthy]


@dataclass(frozen=True)
class ReferenceData:
    """Labelled, hazard-free windows in time order."""

    x: Windows
    y: Ints
    group: Ints
    """The id of each window's recording or run or, if the data has none, of its time block."""
    unseen: Bools
    """True for the windows that were not used to fit the pipelines."""

    def compute_channel_statistics(self) -> tuple[Floats, Floats]:
        """Return each channel's (SD, mean), which scale the strength of hazards and attacks.

        A constant or empty channel has SD 0. The sums use float64, because float32 loses a small
        variation around a large mean.
        """
        values = np.ma.masked_invalid(self.x).astype(float)
        return values.std((0, 2)).filled(0), values.mean((0, 2)).filled(0)


class Bundle:
    def __init__(self, directory: Path, manifest: BundleManifest) -> None:
        self.directory, self.manifest, self.read_options = directory, manifest, manifest.layout
        self.channels, self.steps = manifest.channels, manifest.steps
        self.classes, self.healthy = manifest.classes, manifest.healthy
        self.channel_cost: Floats = np.array(manifest.channel_cost)
        """Per channel, the fallback pipeline's macro-F1 loss when that channel is masked."""
        self.channel_reliance: Floats = np.array(manifest.channel_reliance)
        """Per channel, the unguarded pipelines' macro-F1 loss when that channel is stuck."""
        self.features = FeatureExtractor(**self._read_arrays("features"))
        self.pipelines: Mapping[str, Predictor] = {
            entry.name: Pipeline(self.read_model(entry), self.features)
            for entry in manifest.pipelines
        }
        """The pipelines by name, in rank order with the best first."""
        self.fallback: BatchPredictor = Pipeline(self.read_model(manifest.fallback), self.features)
        """A pipeline trained with channel dropout and noise. Pass a masked channel as NaN."""
        self.reference_model = self._read_reference_model()
        probe_arrays = self._read_arrays("probe")
        self.known_answers = KnownAnswerProbe(
            self.features,
            probe_arrays["x"],
            dict(zip(self.pipelines, probe_arrays["answers"], strict=False)),
        )
        self._probe_outputs: Floats = probe_arrays["answers"]

    @classmethod
    def open(cls, directory: Path, *, run_probe: bool = True) -> Self:
        """Load and verify the bundle in `directory`. Raise `InputError` if it is invalid.

        With `run_probe=False`, the caller is responsible for calling `probe`.
        """
        manifest = read_manifest(directory)
        with wrap_read_errors(directory):
            _check_size(directory, sum(map(_get_uncompressed_size, list_bundle_files(directory))))
            bundle = cls(directory, manifest)
            bundle._check_consistency()
            if run_probe and (failed_names := bundle.probe(bundle.pipelines)):
                raise ValueError(f"{', '.join(failed_names)} no longer give their known answers")
        return bundle

    @cached_property
    def reference(self) -> ReferenceData:
        with wrap_read_errors(self.directory):
            return ReferenceData(**self._read_arrays("reference"))

    def read_model(self, entry: PipelineEntry) -> StoredModel:
        """Read the feature set, scaler and ONNX graph of `entry`, verifying their checksums."""
        with (
            wrap_read_errors(self.directory),
            self._open_verified_file(f"{entry.stem}.onnx") as graph,
        ):
            return StoredModel(
                entry.feature_set, FeatureScaler(**self._read_arrays(entry.stem)), graph.read()
            )

    def bare(self, windows: Windows | FeatureBatch) -> Floats:
        """Return the pipelines' mean probabilities, (windows, classes), without the guard."""
        return predict_unguarded(self.pipelines.values(), self.features.to_batch(windows))

    def unknown(self, windows: Windows | FeatureBatch, answers: Ints | None = None) -> Bools:
        """Return a mask of the windows that are unlike their class. NaN channels are ignored.

        `answers` holds the predicted class indices, and defaults to the argmax of `bare`.
        """
        batch = self.features.to_batch(windows)
        if answers is None:
            answers = self.bare(batch).argmax(1)
        return self.reference_model.score_windows(batch, answers, self.healthy) > 1

    def probe(self, pipelines: Mapping[str, Predictor]) -> list[str]:
        """Return the names of the `pipelines` whose probe output differs from the stored output."""
        return list(self.known_answers.find_failures(pipelines))

    def _read_reference_model(self) -> ReferenceModel:
        """A bundle of format 1 has no detectors, so they are fitted to a part of its reference."""
        if self.manifest.fogward_bundle > 1:
            model: ReferenceModel = unflatten_arrays(ReferenceModel, self._read_arrays("detectors"))
            return model
        with self._open_verified_file("novelty.npz"):  # Unused, but a part of the bundle.
            reference = ReferenceData(**self._read_arrays("reference"))
        x, rate = self.manifest.audit.mask_sentinels(reference.x), self.manifest.false_alarm_rate
        return ReferenceModel.fit(
            self.features, x, reference.y, reference.group, self.healthy, rate, _MAX_MIGRATED_VALUES
        )

    def _check_consistency(self) -> None:
        """Check the manifest against the other files, because no checksum covers the manifest."""
        x, probabilities = self.known_answers.batch.windows, self._probe_outputs
        if (
            x.shape[1:] != (len(self.channels), self.steps)
            or probabilities.shape != (len(self.pipelines), len(x), len(self.classes))
            or self.fallback(x).shape != probabilities.shape[1:]
            or not len(self.channel_cost) == len(self.channel_reliance) == len(self.channels)
            or (self.healthy or 0) >= len(self.classes)
            or any(
                (sentinel.channel_index or 0) >= len(self.channels)
                for sentinel in self.manifest.audit.sentinels
            )
        ):
            raise ValueError(f"{MANIFEST_FILE_NAME} does not describe the other files")
        self.unknown(x, probabilities[0].argmax(1))

    def _read_arrays(self, stem: str) -> dict[str, Any]:
        with self._open_verified_file(f"{stem}.npz") as file:
            return dict(np.load(file, allow_pickle=False))

    @contextlib.contextmanager
    def _open_verified_file(self, name: str) -> Generator[BinaryIO]:
        with (self.directory / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.manifest.checksums[name]:
                raise ValueError(f"{name} does not match its checksum")
            file.seek(0)
            yield file


def list_bundle_files(directory: Path) -> list[Path]:
    """Return the bundle's sorted file paths. Raise `InputError` if they exceed `MAX_BYTES`."""
    paths = sorted(
        path
        for path in directory.iterdir()
        if BUNDLE_FILE_PATTERN.fullmatch(path.name) and path.is_file()
    )
    _check_size(directory, sum(path.stat().st_size for path in paths))
    return paths


def _get_uncompressed_size(path: Path) -> int:
    if path.suffix != ".npz":
        return path.stat().st_size
    with zipfile.ZipFile(path) as arrays:
        return sum(array.file_size for array in arrays.infolist())


def _check_size(directory: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"the bundle {directory} is {size_bytes >> 20:,} MiB, and the limit is "
            f"{MAX_BYTES >> 20} MiB. Use a smaller model, or copy the bundle again."
        )


def read_manifest(directory: Path) -> BundleManifest:
    if not (directory / MANIFEST_FILE_NAME).is_file():
        raise InputError(
            f"{directory} is not a bundle: it has no {MANIFEST_FILE_NAME}. "
            "Create one with `fogward train`."
        )
    with wrap_read_errors(directory):
        if (directory / MANIFEST_FILE_NAME).stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{MANIFEST_FILE_NAME} is over {MAX_MANIFEST_BYTES >> 20} MiB")
        content = json.loads((directory / MANIFEST_FILE_NAME).read_bytes())
        if (version := content["fogward_bundle"]) > FORMAT:
            raise InputError(
                f"{directory} is a bundle of format {version}, and this Fogward reads format "
                f"{FORMAT}. Upgrade Fogward, or train the bundle again."
            )
        manifest = BundleManifest.model_validate(content)
    check_names((*manifest.channels, *manifest.classes))
    return manifest


@contextlib.contextmanager
def wrap_read_errors(directory: Path) -> Generator[None]:
    """Convert any error from reading a bundle, except `PermissionError`, to an `InputError`."""
    try:
        yield
    except InputError, PermissionError:
        raise
    except Exception as error:  # ONNX Runtime, zipfile and numpy errors share no narrower base.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"the bundle {directory} is damaged ({cause}). Copy it again, or train it again."
        ) from error
