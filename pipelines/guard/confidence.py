"""Calibrates each window's confidence, from the pipelines' output and the guard's evidence.

Confidence alone stays high when a sensor fails. So the model, a logistic regression, also sees what
the detectors found in the window and in its span. It is fitted to each bundle under simulated
hazards.
"""

import numpy as np

from pipelines.arrays import Floats
from pipelines.bundle import Bundle
from pipelines.guard.assessment import Assessment
from pipelines.guard.spans import Spans
from pipelines.performance_estimate import to_logit, to_probability

_EVIDENCE_COUNT = 12
FEATURE_COUNT = 2 * (1 + 2 * _EVIDENCE_COUNT)
UNCALIBRATED_WEIGHTS = np.eye(FEATURE_COUNT, dtype=np.float32)[FEATURE_COUNT // 2]
"""These leave the pipelines' confidence unchanged."""


def build_confidence_features(
    bundle: Bundle, assessment: Assessment, pipeline_probabilities: Floats, spans: Spans
) -> Floats:
    """Return (windows, `FEATURE_COUNT`): a constant and the evidence, alone and times the logit.

    `pipeline_probabilities`, (pipelines, windows, classes), are those of the working pipelines.
    """
    probabilities, is_unused = (
        assessment.probabilities,
        assessment.is_masked | assessment.is_excluded,
    )
    classes, confidence = probabilities.argmax(1), probabilities.max(1)
    channel_scores = np.log(np.maximum(assessment.scores.by_channel, 1)).clip(max=4)
    evidence = np.array(
        [
            (is_unused @ bundle.channel_cost).clip(0, 1) * 2,
            (is_unused @ bundle.channel_reliance).clip(0, 1),
            is_unused.mean(1) * 2,
            (channel_scores @ bundle.channel_reliance.clip(0)).clip(max=2),
            channel_scores.max(1) / 4,
            assessment.is_deviant,
            assessment.is_shifted,
            assessment.is_noisy,
            np.sqrt(assessment.scores.noise_variance.mean(1)).clip(max=2),
            (pipeline_probabilities.argmax(2) != classes).mean(0),
            assessment.is_attacked.any(1) | assessment.is_unconfirmed.any(1),
            2 * (1 - confidence),
        ],
        np.float32,
    ).T
    terms = np.hstack(
        [np.ones((len(classes), 1), np.float32), evidence, spans.compute_mean(evidence)]
    )
    return np.hstack([terms, terms * to_logit(confidence)[:, None]])


def calibrate_confidence(features: Floats, weights: Floats) -> Floats:
    """Return the probability that each window's most likely class is its true class."""
    return to_probability(features @ weights)
