"""The request handler of the baselines' workers. It runs the same bundle and guard as an agent."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipelines.arrays import Ints
from pipelines.bundle import Bundle
from pipelines.guard.guard import Guard, predict_without_guard


class InferenceHandler:
    def __init__(self, bundle_directory: Path) -> None:
        self._guard = Guard(Bundle.open(bundle_directory))

    def __call__(self, bodies: Sequence[bytes], *, guarded: bool = True) -> list[bytes]:
        """Decode each body as float32 windows, and return its classes, statuses and
        probabilities.
        """
        bundle = self._guard.bundle
        shape = -1, len(bundle.channels), bundle.steps
        batches = [np.frombuffer(body, np.float32).reshape(shape) for body in bodies]
        predictions = (
            self._guard.answer(batches)
            if guarded
            else predict_without_guard(bundle, batches, bundle.pipelines)
        )
        return [
            np.array([prediction.classes, prediction.status], np.int16).tobytes()
            + prediction.probabilities.tobytes()
            for prediction in predictions
        ]


def decode_classes(reply: bytes, window_count: int) -> Ints:
    return np.frombuffer(reply, np.int16, window_count)
