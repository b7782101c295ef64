"""Splits batches into chunks that are diagnosed separately, and joins their answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipelines.arrays import Ints, Windows
from pipelines.guard.answer import CONTEXT_WINDOWS, Answer, Deviations, Finding
from pipelines.kinds import Kind

MAX_CHUNK_WINDOWS = 64
"""A longer batch is split evenly, so that a hazard in a part of it is not averaged away."""
_MAX_GROUP_VALUES = 1 << 19
"""Chunks are processed together up to this size, which bounds memory."""
_MAX_NOTE_CLAUSES = 8


@dataclass(frozen=True)
class Chunk:
    windows: Windows
    context: Windows | None
    """The preceding windows of a stream, or None in an independent task."""
    labels: Ints | None

    @property
    def context_size(self) -> int:
        return 0 if self.context is None else len(self.context)


def split_batch(windows: Windows, context: Windows | None, labels: Ints | None) -> list[Chunk]:
    chunk_count = -(-len(windows) // MAX_CHUNK_WINDOWS)
    if context is not None:
        context = context[-CONTEXT_WINDOWS:]
    chunks = []
    for index in range(chunk_count):
        rows = slice(*(edge * len(windows) // chunk_count for edge in (index, index + 1)))
        chunks.append(Chunk(windows[rows], context, None if labels is None else labels[rows]))
        if context is not None:
            context = windows[rows][-CONTEXT_WINDOWS:]
    return chunks


def group_chunks(chunks: Sequence[Chunk]) -> Iterator[Sequence[Chunk]]:
    start = value_count = 0
    for stop, chunk in enumerate(chunks):
        size = (len(chunk.windows) + chunk.context_size) * chunk.windows[0].size
        if value_count and value_count + size > _MAX_GROUP_VALUES:
            yield chunks[start:stop]
            start, value_count = stop, 0
        value_count += size
    if chunks:
        yield chunks[start:]


def join_answers(answers: Sequence[Answer]) -> Answer:
    """Return one answer for the chunks of a batch."""
    if len(answers) == 1:
        return answers[0]
    clauses = dict.fromkeys(
        clause for answer in answers if answer.note for clause in answer.note.split("; ")
    )
    most_flagged = max(
        answers, key=lambda answer: (len(answer.findings), answer.evidence is not None)
    )
    classes, probabilities, status, anomaly_score, confidence = (
        np.concatenate([getattr(answer, name) for answer in answers])
        for name in ("classes", "probabilities", "status", "anomaly_score", "confidence")
    )
    votes = [answer.votes for answer in answers if answer.votes is not None]
    return Answer(
        classes,
        probabilities,
        status,
        "; ".join(list(clauses)[:_MAX_NOTE_CLAUSES]),
        tuple(_merge_findings(answers)),
        most_flagged.evidence,
        np.hstack(votes) if votes else None,
        anomaly_score,
        Deviations.concatenate([answer.deviations for answer in answers if answer.deviations]),
        confidence,
    )


def _merge_findings(answers: Sequence[Answer]) -> Iterator[Finding]:
    """Yield the worst finding of each kind, with all the channels and pipelines of that kind."""
    for kind in Kind:
        findings = [each for answer in answers for each in answer.findings if each.kind is kind]
        # Some chunks of a balanced batch are imbalanced by chance.
        if len(findings) > (len(answers) / 2 if kind is Kind.IMBALANCE else 0):
            yield replace(
                max(findings, key=lambda finding: (finding.level, finding.confidence)),
                channels=tuple(dict.fromkeys(name for each in findings for name in each.channels)),
                pipelines=tuple(
                    dict.fromkeys(name for each in findings for name in each.pipelines)
                ),
            )
