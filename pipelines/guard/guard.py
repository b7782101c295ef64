"""The guard's public interface. It keeps no state from one call to the next."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from pipelines.arrays import Floats, Ints, Predictor, Windows
from pipelines.bundle import Bundle, wrap_read_errors
from pipelines.errors import InputError
from pipelines.guard.answer import Answer, Finding, Status
from pipelines.guard.chunks import group_chunks, join_answers, split_batch
from pipelines.guard.diagnoser import Diagnoser
from pipelines.guard.guard_pass import GuardPass
from pipelines.guard.settings import GuardSettings
from pipelines.inference import predict_unguarded


def predict_without_guard(
    bundle: Bundle, batches: Sequence[Windows], pipelines: Mapping[str, Predictor]
) -> list[Answer]:
    """Return the control for each batch: the pipelines' classes, unchecked and all `ok`."""
    if not batches:
        return []
    features = bundle.features.to_batch(np.concatenate(batches))
    probabilities = predict_unguarded(pipelines.values() or [bundle.fallback], features)
    parts = np.split(probabilities, np.cumsum([len(batch) for batch in batches[:-1]], dtype=int))
    return [Answer(part.argmax(1), part, np.full(len(part), Status.OK)) for part in parts]


@functools.lru_cache(4)
def _load_diagnoser(graph: bytes) -> tuple[bytes, Diagnoser]:
    """Return the first copy of `graph` and its session, so that a process's guards share both.

    Most bundles hold the default diagnoser, which takes as much memory as all their other models.
    """
    return graph, Diagnoser(graph)


class Guard:
    def __init__(self, bundle: Bundle) -> None:
        settings = GuardSettings.read(bundle.directory)
        with wrap_read_errors(bundle.directory):
            graph, self.diagnoser = _load_diagnoser(settings.diagnoser)
        self.bundle, self.settings = bundle, replace(settings, diagnoser=graph)

    def answer(
        self,
        batches: Sequence[Windows],
        pipelines: Mapping[str, Predictor] | None = None,
        labels: Sequence[Ints] | None = None,
        thorough: bool = False,
        *,
        context: Sequence[Windows | None] | None = None,
        disabled_channels: Collection[str] = (),
    ) -> list[Answer]:
        """Return one answer for each batch of shape (windows, channels, steps).

        `pipelines` are the enabled ones, by default all of the bundle's. The `labels`, one array
        per batch, only inform the findings. With `thorough`, every answer has its evidence and
        votes, from which a diagnoser can learn.

        `context` has, for each batch, the machine's latest earlier windows, oldest first: an empty
        array at the start of a stream, or None for an independent task. `disabled_channels` are
        masked, and never reported.
        """
        contexts = [None] * len(batches) if context is None else context
        self._validate_inputs(batches, contexts, labels, disabled_channels)
        batch_labels = [None] * len(batches) if labels is None else labels
        chunks_by_batch = list(map(split_batch, batches, contexts, batch_labels, strict=True))
        enabled = self.bundle.pipelines if pipelines is None else pipelines
        is_disabled = np.array([name in disabled_channels for name in self.bundle.channels])
        answers = (
            answer
            for group in group_chunks([chunk for chunks in chunks_by_batch for chunk in chunks])
            for answer in GuardPass(
                self.bundle, self.settings, group, enabled, is_disabled
            ).iter_answers(self.diagnoser, thorough)
        )
        return [join_answers(list(islice(answers, len(chunks)))) for chunks in chunks_by_batch]

    def diagnose(
        self, windows: Windows, pipelines: Mapping[str, Predictor] | None = None
    ) -> Sequence[Finding]:
        return self.answer([windows], pipelines)[0].findings

    def get_normal_ranges(self) -> tuple[Floats, Floats]:
        """Return the (low, high) window mean of each channel in healthy data, in its own unit.

        Without a healthy class, they cover all classes. They are NaN for an unmonitored channel
        and for an angle.
        """
        features, models = self.bundle.features, self.bundle.reference_model.class_models
        ranges = [
            model.level_range.detector
            for label, model in models.items()
            if self.bundle.healthy in (label, None)
        ]
        bounds = np.array(
            [
                np.min([each.low for each in ranges], 0, initial=np.inf),
                np.max([each.high for each in ranges], 0, initial=-np.inf),
            ]
        )
        low, high = features.centre[:, 0] + features.spread[:, 0] * bounds
        angles = np.flatnonzero(features.angle_periods)
        low[angles] = high[angles] = np.nan
        return low, high

    def _validate_inputs(
        self,
        batches: Sequence[Windows],
        contexts: Sequence[Windows | None],
        labels: Sequence[Ints] | None,
        disabled_channels: Collection[str],
    ) -> None:
        shape = (len(self.bundle.channels), self.bundle.steps)
        for windows in (*batches, *(each for each in contexts if each is not None and len(each))):
            if windows.shape[1:] != shape or not len(windows):
                raise InputError(
                    f"this bundle takes one or more windows of {shape[0]} channels by "
                    f"{shape[1]} steps, and was given an array of shape {windows.shape}."
                )
        if labels is not None and list(map(len, labels)) != list(map(len, batches)):
            raise InputError("give one label for each window.")
        if len(contexts) != len(batches):
            raise InputError(f"got {len(contexts)} contexts for {len(batches)} batches.")
        if unknown_names := set(disabled_channels).difference(self.bundle.channels):
            raise InputError(f"the bundle has no channel {min(unknown_names)!r} to disable.")
