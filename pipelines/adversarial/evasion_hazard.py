"""The `adversarial` hazard: an attacker with a copy of the bundle controls some sensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.adversarial.multi_channel_attack import rank_channels_by_margin, run_greedy_attack
from pipelines.adversarial.waveform_threat import WaveformThreat
from pipelines.arrays import UNKNOWN_CLASS, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.kinds import Kind, get_strength

STRENGTH_BY_LEVEL = {1: (1, 0.5), 2: (3, 1.0)}
"""The number of controlled sensors and the maximum perturbation in SD, by hazard level."""
_MAX_RANKING_VALUES = 4_000_000
_MAX_RANKING_WINDOWS = 24


@dataclass(frozen=True)
class EvasionHazard:
    bundle: Bundle
    threat: WaveformThreat
    channels: tuple[int, ...]
    size_sd: float

    @classmethod
    def from_level(
        cls,
        level: int,
        bundle: Bundle,
        rng: np.random.Generator,
        channels: Sequence[int] = (),
        strength: float | None = None,
    ) -> EvasionHazard:
        """Without `channels`, select those with the largest effect on some reference windows."""
        channel_count, size_sd = get_strength(Kind.ADVERSARIAL, STRENGTH_BY_LEVEL, level)
        x, size_sd = bundle.reference.x, strength or size_sd
        threat = WaveformThreat(bundle.reference.compute_channel_statistics()[0], bundle.steps)
        if channels:
            return cls(bundle, threat, tuple(channels), size_sd)
        window_count = _MAX_RANKING_VALUES // (
            x[0].size * len(bundle.channels) * len(threat.directions)
        )
        x = x[rng.permutation(len(x))[: np.clip(window_count, 2, _MAX_RANKING_WINDOWS)]]
        ranked_channels = rank_channels_by_margin(
            bundle.bare, threat, x, bundle.bare(x).argmax(1), size_sd, channel_count
        )
        return cls(bundle, threat, tuple(ranked_channels.tolist()), size_sd)

    def __call__(self, windows: Windows, rng: np.random.Generator) -> Windows:
        """Perturb `windows` away from their predicted classes, within the novelty check's limit."""
        bundle = self.bundle

        def predict_guarded(_: Ints, perturbed: Windows) -> Ints:
            feature_batch = bundle.features.to_batch(perturbed)
            predicted_classes = bundle.bare(feature_batch).argmax(1)
            return np.where(
                bundle.unknown(feature_batch, predicted_classes), UNKNOWN_CLASS, predicted_classes
            )

        y, channels = bundle.bare(windows).argmax(1), np.array(self.channels)
        return run_greedy_attack(
            bundle.bare,
            self.threat,
            windows,
            y,
            channels,
            self.size_sd,
            self.threat.sd,
            predict_guarded,
            1,
        )[0]
