"""The guard's two files in a bundle: its confidence limits and its diagnoser."""

import hashlib
from dataclasses import dataclass, fields
from importlib import resources
from pathlib import Path
from typing import Self

import numpy as np

from pipelines.arrays import Floats
from pipelines.bundle import read_manifest, wrap_read_errors
from pipelines.guard.confidence import UNCALIBRATED_WEIGHTS

SETTINGS_FILE_NAME, DIAGNOSER_FILE_NAME = "guard.npz", "diagnoser.onnx"
UNREACHABLE_CONFIDENCE = 2.0
_FORMAT_1_KEYS = {
    "default_class": "common",
    "min_noisy_confidence": "sure_in_noise",
    "min_healthy_confidence": "sure_healthy",
}


def read_default_diagnoser() -> bytes:
    """Return the MMSLA graph that Fogward ships. `make diagnoser` rebuilds it."""
    return resources.files(__package__).joinpath(DIAGNOSER_FILE_NAME).read_bytes()


@dataclass(frozen=True)
class GuardSettings:
    default_class: int
    """The healthy class or, if there is none, the most frequent one."""
    min_noisy_confidence: float
    """Above this confidence, noise hardly ever changes a prediction."""
    min_healthy_confidence: float
    """After a repair, hardly any real fault is predicted healthy above this confidence."""
    confidence_weights: Floats
    """Of the model in `confidence`."""
    diagnoser: bytes

    def write(self, directory: Path) -> None:
        arrays = dict(vars(self))
        (directory / DIAGNOSER_FILE_NAME).write_bytes(arrays.pop("diagnoser"))
        checksum = _compute_checksum(directory, self.diagnoser)
        np.savez(directory / SETTINGS_FILE_NAME, sha256=checksum, **arrays)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """A bundle of format 1 gets the default diagnoser, because its own has other inputs.

        Its confidence is not calibrated.
        """
        with (
            wrap_read_errors(directory),
            np.load(directory / SETTINGS_FILE_NAME, allow_pickle=False) as arrays,
        ):
            diagnoser = (directory / DIAGNOSER_FILE_NAME).read_bytes()
            if _compute_checksum(directory, diagnoser) != arrays["sha256"]:
                raise ValueError(
                    f"{DIAGNOSER_FILE_NAME} or {SETTINGS_FILE_NAME} does not match its checksum"
                )
            if "default_class" not in arrays:
                return cls(
                    **{name: arrays[key][()] for name, key in _FORMAT_1_KEYS.items()},
                    confidence_weights=UNCALIBRATED_WEIGHTS,
                    diagnoser=read_default_diagnoser(),
                )
            names = (field.name for field in fields(cls) if field.name != "diagnoser")
            return cls(**{name: arrays[name][()] for name in names}, diagnoser=diagnoser)


def _compute_checksum(directory: Path, diagnoser: bytes) -> str:
    """Return a digest that binds the two files to each other and to the rest of the bundle."""
    checksums = "".join(sorted(read_manifest(directory).checksums.values()))
    return hashlib.sha256(diagnoser + checksums.encode()).hexdigest()
