"""MMSLA, the multimodal multi-head self latent attention model of FAIR (its section 2.2).

As in the paper, an LSTM-VAE encodes the runtime trace and a DeepSet pools it over time, a VAE
encodes the pipelines' performance, each cause has its own attention head and two dense layers, and
the loss is the VAEs' plus λ times the cross-entropy. With `one_head` it is the paper's MSLA.

Departures:
- A third modality, the guard's evidence. Channels and pipelines are pooled as sets, and each member
  also gets a probability of being the one at fault.
- Performance needs labels, so it is optional: all zeros mean no labels. The true share of faults
  is added to it, and replaces the predicted share in the evidence.
- A head gives a level, where the paper's says only present or absent. Those of the node and the
  link also give a mode.
- The trace has the gateway's measurements beside the node's, and is pooled by its mean.
- The attention weights are multiplied by their number, so that their mean is 1. That only rescales
  the next layer, and lets it learn in far fewer steps.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipelines.guard.diagnoser import LEVEL_COUNT, NODE_CAUSES
from pipelines.guard.evidence import (
    BATCH_FEATURES,
    CHANNEL_FEATURES,
    PERFORMANCE_WIDTH,
    PIPELINE_FEATURES,
)
from pipelines.kinds import FAIR_KINDS, MODES_BY_KIND
from pipelines.node_trace import TRACE_WIDTH

LATENT_SIZE = 16
ALPHA = LAMBDA = 0.1
_TRACE_LOSS_WEIGHT, _TRACE_ALPHA = 0.03, 0.02
"""Most of a trace's variance is noise. At full weight, its reconstruction would hide the signs."""
_HIDDEN_SIZE = 32


class MmslaLogits(NamedTuple):
    levels: Tensor
    channels: Tensor
    pipelines: Tensor
    modes: tuple[Tensor, ...]
    """One for each of `NODE_CAUSES`."""
    vae_loss: Tensor


def _build_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _sample_latent(moments: Tensor, training: bool) -> tuple[Tensor, Tensor]:
    """Return a latent vector (sampled only in `training`) and its KL divergence from the prior."""
    mean, log_variance = moments[..., :LATENT_SIZE], moments[..., LATENT_SIZE:]
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(-1) / 2
    if training:
        return mean + torch.randn_like(mean) * (log_variance / 2).exp(), divergence
    return mean, divergence


class RuntimeEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.LSTM(TRACE_WIDTH, _HIDDEN_SIZE, batch_first=True)
        self.moments = nn.Linear(_HIDDEN_SIZE, 2 * LATENT_SIZE)
        self.decoder = nn.LSTM(LATENT_SIZE, LATENT_SIZE, batch_first=True)
        self.metrics = nn.Linear(LATENT_SIZE, TRACE_WIDTH - 1)
        self.phi, self.rho = (
            _build_mlp(LATENT_SIZE, _HIDDEN_SIZE, _HIDDEN_SIZE),
            _build_mlp(_HIDDEN_SIZE, _HIDDEN_SIZE, LATENT_SIZE),
        )

    def forward(self, trace: Tensor) -> tuple[Tensor, Tensor]:
        metrics, is_valid = trace[..., :-1], trace[..., -1:]
        latent, divergence = _sample_latent(self.moments(self.encoder(trace)[0]), self.training)
        pooled = self.rho((self.phi(latent) * is_valid).mean(1))
        if not self.training:  # The decoder only serves the loss, and is slow to export.
            return pooled, pooled.new_zeros(())
        error = (self.metrics(self.decoder(latent)[0]) - metrics).square().sum(-1)
        loss = _TRACE_LOSS_WEIGHT * (error + _TRACE_ALPHA * divergence) * is_valid[..., 0]
        return pooled, loss.mean()


class PerformanceEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = _build_mlp(PERFORMANCE_WIDTH, _HIDDEN_SIZE, 2 * LATENT_SIZE)
        self.decoder = _build_mlp(LATENT_SIZE, _HIDDEN_SIZE, PERFORMANCE_WIDTH)

    def forward(self, performance: Tensor) -> tuple[Tensor, Tensor]:
        labelled = performance[:, -1:]
        # Scores differ by hundredths. Unscaled, the KL term would make the VAE ignore them.
        scaled = torch.cat([(performance[:, :-2] - 0.8) * 8, performance[:, -2:]], 1)
        latent, divergence = _sample_latent(self.encoder(scaled), self.training)
        error = (self.decoder(latent) - scaled).square().sum(-1)
        return latent * labelled, ((error + ALPHA * divergence) * labelled[:, 0]).mean()


class EvidenceEncoder(nn.Module):
    """Embeds each channel separately, then classifies it in the context of all channels."""

    WIDTH = 2 * _HIDDEN_SIZE + len(BATCH_FEATURES) + 3

    def __init__(self) -> None:
        super().__init__()
        self.channel = _build_mlp(len(CHANNEL_FEATURES), _HIDDEN_SIZE, _HIDDEN_SIZE)
        self.joint_encoder = _build_mlp(
            2 * _HIDDEN_SIZE + len(BATCH_FEATURES), 2 * _HIDDEN_SIZE, 2 * _HIDDEN_SIZE
        )
        self.context = nn.Linear(2 * _HIDDEN_SIZE, _HIDDEN_SIZE)
        self.failed = nn.Linear(_HIDDEN_SIZE, 1)
        self.singular = _build_mlp(len(PIPELINE_FEATURES), LATENT_SIZE, 1)

    def forward(self, channels: Tensor, pipelines: Tensor, batch: Tensor) -> tuple[Tensor, ...]:
        embeddings = self.channel(channels)
        context = self.joint_encoder(torch.cat([embeddings.mean(1), embeddings.amax(1), batch], 1))
        failed = self.failed((embeddings + self.context(context)[:, None]).relu())[..., 0]
        singular = self.singular(pipelines)[..., 0]
        failure_probability = failed.sigmoid()
        counts = [
            failure_probability.amax(1),
            failure_probability.mean(1) * 10,
            singular.sigmoid().sum(1),
        ]
        return torch.cat([context, batch, torch.stack(counts, 1)], 1), failed, singular


class _PerCauseLinear(nn.Module):
    """One linear layer for each cause, from (causes, rows, inputs) to (causes, rows, outputs)."""

    def __init__(self, causes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter((2 * torch.rand(causes, inputs, outputs) - 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(causes, 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight + self.bias


class MMSLA(nn.Module):
    def __init__(self, one_head: bool = False) -> None:
        super().__init__()
        causes = len(FAIR_KINDS)
        self.runtime, self.performance = RuntimeEncoder(), PerformanceEncoder()
        self.evidence = EvidenceEncoder()
        self.fault_fraction_mask = torch.tensor([float("faulty" in n) for n in BATCH_FEATURES])
        self.width = 2 * LATENT_SIZE + EvidenceEncoder.WIDTH
        self.attention = _PerCauseLinear(1 if one_head else causes, self.width, self.width)
        self.hidden = _PerCauseLinear(causes, self.width, LATENT_SIZE)
        self.levels = _PerCauseLinear(causes, LATENT_SIZE, LEVEL_COUNT)
        self.modes = nn.ModuleList(
            nn.Linear(LATENT_SIZE, len(MODES_BY_KIND[kind])) for kind in NODE_CAUSES
        )

    def forward(
        self, channels: Tensor, pipelines: Tensor, batch: Tensor, trace: Tensor, performance: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the four probability arrays of `pipelines.guard.diagnoser.Diagnosis`."""
        logits = self.compute_logits(channels, pipelines, batch, trace, performance)
        modes = torch.cat([part.softmax(-1) for part in logits.modes], -1)
        locations = logits.channels.sigmoid(), logits.pipelines.sigmoid()
        return logits.levels.softmax(-1), *locations, modes

    def compute_logits(
        self, channels: Tensor, pipelines: Tensor, batch: Tensor, trace: Tensor, performance: Tensor
    ) -> MmslaLogits:
        """Return the logits and the VAE loss. `trace` has one entry per row, or one for
        all rows.
        """
        true_fraction, labelled = performance[:, -2:-1], performance[:, -1:]
        batch = batch + (true_fraction - batch) * labelled * self.fault_fraction_mask
        z_evidence, failed, singular = self.evidence(channels, pipelines, batch)
        z_runtime, runtime_loss = self.runtime(trace)
        z_performance, performance_loss = self.performance(performance)
        # With `expand_as`, the ONNX exporter would assume that there is one trace for each row.
        z_runtime = z_runtime[torch.arange(batch.shape[0]).clamp(max=trace.shape[0] - 1)]
        z = torch.cat([z_performance, z_runtime, z_evidence], 1)[None]
        attended = z * self.attention(z).softmax(-1) * self.width
        hidden = functional.leaky_relu(self.hidden(attended))
        levels = self.levels(hidden).transpose(0, 1)
        modes = tuple(
            head(hidden[FAIR_KINDS.index(kind)])
            for kind, head in zip(NODE_CAUSES, self.modes, strict=True)
        )
        return MmslaLogits(levels, failed, singular, modes, runtime_loss + performance_loss)


def compute_joint_loss(
    logits: MmslaLogits, levels: Tensor, failed: Tensor, singular: Tensor, modes: Tensor
) -> Tensor:
    causes = functional.cross_entropy(logits.levels.transpose(1, 2), levels, reduction="sum")
    mode_loss = sum(
        functional.cross_entropy(predicted, target, reduction="sum")
        for predicted, target in zip(logits.modes, modes.T, strict=True)
    )
    location_loss = sum(
        functional.binary_cross_entropy_with_logits(predicted, target, reduction="sum") * weight
        for predicted, target, weight in [
            (logits.channels, failed, failed.shape[1] ** -0.25),
            (logits.pipelines, singular, 1.0),
        ]
    )
    return logits.vae_loss + LAMBDA * (causes + mode_loss + location_loss) / len(levels)
