"""One pass of the guard over a group of chunks: predict, assess, decide, and then diagnose."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from pipelines.arrays import Bools, Ints, Predictor
from pipelines.bundle import Bundle
from pipelines.formatting import format_count
from pipelines.guard import evidence
from pipelines.guard.answer import Answer, Finding, Status
from pipelines.guard.assessment import Assessment, Assessor
from pipelines.guard.chunks import Chunk
from pipelines.guard.confidence import build_confidence_features, calibrate_confidence
from pipelines.guard.decision import apply_rules
from pipelines.guard.detectors.pipeline import PipelineOutputs
from pipelines.guard.diagnoser import CAUSES, Diagnoser, Diagnosis
from pipelines.guard.evidence import Evidence
from pipelines.guard.findings import DataFindings, find_defective_channels, has_frequent_deviations
from pipelines.guard.formatting import format_names
from pipelines.guard.settings import GuardSettings
from pipelines.guard.spans import STREAM_SPAN, Spans
from pipelines.kinds import Kind

MIN_BALANCE_WINDOWS = 16
"""Fewer windows say nothing about the balance of the classes."""
_BALANCED_FAULT_FRACTION = 0.35


class GuardPass:
    """All chunks go through the pipelines and detectors together. MMSLA runs on flagged ones."""

    def __init__(
        self,
        bundle: Bundle,
        settings: GuardSettings,
        chunks: Sequence[Chunk],
        pipelines: Mapping[str, Predictor],
        is_disabled: Bools,
    ) -> None:
        self._bundle, self._settings, self._chunks = bundle, settings, chunks
        self._pipeline_count = len(pipelines)
        parts = [
            part
            for chunk in chunks
            for part in (chunk.context, chunk.windows)
            if part is not None and len(part)
        ]
        with np.errstate(over="ignore"):
            windows = bundle.manifest.audit.mask_sentinels(np.concatenate(parts, dtype=np.float32))
        windows.flags.writeable = False
        self._batch = bundle.features.to_batch(windows)
        sizes = [chunk.context_size + len(chunk.windows) for chunk in chunks]
        self._stops = np.cumsum(sizes).tolist()
        spans = Spans.from_segments(sizes, [chunk.context is not None for chunk in chunks])

        outputs = PipelineOutputs.from_pipelines(
            bundle, pipelines or {"fallback": bundle.fallback}, self._batch
        )
        working = dict(compress(pipelines.items(), ~outputs.is_singular))
        probabilities = (
            outputs.probabilities[~outputs.is_singular].mean(0)
            if working
            else bundle.fallback(self._batch)
        )
        assessor = Assessor(bundle, list(working.values()), self._batch, spans, is_disabled)
        self._outputs, self._assessment = outputs, assessor.assess_windows(probabilities)
        self._decision = apply_rules(bundle, settings, self._assessment)
        votes = outputs.probabilities[~outputs.is_singular] if working else probabilities[None]
        self.confidence_features = build_confidence_features(bundle, self._assessment, votes, spans)
        self._confidence = calibrate_confidence(
            self.confidence_features, settings.confidence_weights
        )
        self._pipeline_note = ""
        if (is_left_out := np.array([name not in working for name in bundle.pipelines])).any():
            np.maximum(self._decision.status, Status.REPAIRED, out=self._decision.status)
            self._pipeline_note = (
                f"answered without {format_names(list(bundle.pipelines), is_left_out)}"
            )
            self._pipeline_note += "" if working else ", by the fallback"

    @property
    def likeliest_classes(self) -> Ints:
        """Of every window, including the contexts. None is `unknown`."""
        return np.asarray(self._assessment.probabilities.argmax(1))

    def iter_answers(self, diagnoser: Diagnoser, thorough: bool) -> Iterator[Answer]:
        assessment, decision = self._assessment, self._decision
        for chunk, stop in zip(self._chunks, self._stops, strict=True):
            rows = slice(stop - len(chunk.windows), stop)
            notes = [self._pipeline_note, decision.format_note(rows, self._bundle.channels)]
            answer = Answer(
                decision.classes[rows],
                assessment.probabilities[rows],
                decision.status[rows],
                "; ".join(filter(None, notes)),
                anomaly_score=assessment.anomaly_score[rows],
                deviations=assessment.deviations[rows],
                confidence=self._confidence[rows],
            )
            if thorough:
                votes = self._outputs.probabilities[: self._pipeline_count, rows].argmax(2)
                answer = replace(answer, votes=votes)
            if (
                thorough
                or answer.status.any()
                or chunk.labels is not None
                or self._may_be_imbalanced(chunk, answer)
            ):
                answer = self._add_findings(chunk, rows, answer, diagnoser)
            yield answer

    def _may_be_imbalanced(self, chunk: Chunk, answer: Answer) -> bool:
        """A stream's class mix is its machine's condition, and so is a batch without any fault."""
        if chunk.context is not None or len(answer.classes) < MIN_BALANCE_WINDOWS:
            return False
        is_faulty = answer.probabilities.argmax(1) != self._settings.default_class
        return bool(0 < is_faulty.mean() < _BALANCED_FAULT_FRACTION)

    def _add_findings(
        self, chunk: Chunk, rows: slice, answer: Answer, diagnoser: Diagnoser
    ) -> Answer:
        """Add the findings. A short chunk's data is diagnosed together with its context."""
        context_size = min(chunk.context_size, max(STREAM_SPAN - len(chunk.windows), 0))
        span = slice(rows.start - context_size, rows.stop)
        assessment = self._assessment[span]
        inputs = self._build_evidence(assessment, span, rows)
        performance = None
        if chunk.labels is not None:
            votes = self._outputs.probabilities[:, rows].argmax(2)
            performance = evidence.compute_performance(
                votes, chunk.labels, self._settings.default_class
            )[None]
        diagnosis = diagnoser(inputs, performance=performance)

        findings = []
        is_defective = find_defective_channels(self._assessment[rows])
        if answer.status.any() and (
            is_defective.any()
            or has_frequent_deviations(assessment)
            or assessment.is_attacked.any()
            or assessment.is_tampered.any()
        ):
            data_findings = DataFindings(
                self._bundle, assessment, self._batch["signal"][span], diagnosis
            )
            findings += data_findings.build_findings(is_defective)
        if chunk.labels is not None or self._may_be_imbalanced(chunk, answer):
            findings += self._iter_imbalance(
                answer.probabilities.argmax(1), chunk.labels, diagnosis
            )
        if self._outputs.is_singular.any():
            findings.append(self._build_singular_finding(rows))
        findings.sort(key=lambda finding: list(Kind).index(finding.kind))
        return replace(answer, findings=tuple(findings), evidence=inputs.flatten())

    def _build_evidence(self, assessment: Assessment, span: slice, rows: slice) -> Evidence:
        outputs, settings = self._outputs, self._settings
        channels, joint = evidence.compute_deviation_features(
            assessment, self._batch["statistics"][span, :, 0]
        )
        pipelines = evidence.compute_pipeline_features(
            outputs.probabilities[:, rows], outputs.is_singular
        )
        predictions = evidence.compute_prediction_features(
            self._assessment.probabilities[rows],
            settings.default_class,
            self._batch.windows.shape[1:],
        )
        return Evidence(channels[None], pipelines[None], np.append(joint, predictions)[None])

    def _iter_imbalance(
        self, classes: Ints, labels: Ints | None, diagnosis: Diagnosis
    ) -> Iterator[Finding]:
        """Imbalance is never reported against the count that would be given as its evidence."""
        cause, default_class = CAUSES.index(Kind.IMBALANCE), self._settings.default_class
        count = np.count_nonzero((classes if labels is None else labels) == default_class)
        is_countable = len(classes) >= MIN_BALANCE_WINDOWS and len(self._bundle.classes) > 1
        if (
            is_countable
            and 2 * count > len(classes)
            and (level := int(diagnosis.get_levels()[0, cause]))
        ):
            verb, name = (
                "answered" if labels is None else "labelled",
                self._bundle.classes[default_class],
            )
            text = f"{count} of {format_count(len(classes), 'window')} are {verb} {name}"
            yield Finding(
                Kind.IMBALANCE, level, round(1 - float(diagnosis.levels[0, cause, 0]), 3), text
            )

    def _build_singular_finding(self, rows: slice) -> Finding:
        outputs = self._outputs
        indices = np.flatnonzero(outputs.is_singular).tolist()
        text = "; ".join(
            outputs.format_symptom(index, rows, self._bundle.classes) for index in indices
        )
        names = tuple(compress(outputs.names, outputs.is_singular))
        return Finding(
            Kind.SINGULAR_PIPELINE, min(len(names), 2), 1.0, text, (), names, outputs.mode
        )
