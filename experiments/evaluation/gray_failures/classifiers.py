"""Alternatives to the default MMSLA, which get the same traces and the same training data."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from experiments.evaluation.diagnosers.baselines import create_classifier, summarize_traces
from orchestrator.diagnosis.mmsla_diagnoser import ModeClassifier
from orchestrator.diagnosis.trace_rules import compute_recent_medians, find_exhausted_and_paused
from pipelines.arrays import Floats
from pipelines.guard.diagnoser import NODE_CAUSES, NODE_MODES
from pipelines.kinds import MODES_BY_KIND, TRACED_MODES, Mode
from pipelines.node_trace import (
    GATEWAY_FEATURES,
    TRACE_FEATURES,
    TRACE_WIDTH,
    select_features,
)
from pipelines.training.guard.dataset import IGNORED_LEVEL
from pipelines.training.guard.default_diagnoser import TRAINING_STEPS, simulate_groups
from pipelines.training.guard.mmsla import MMSLA
from pipelines.training.guard.mmsla_training import export_mmsla, fit_mmsla
from pipelines.training.guard.recorded_traces import TraceDataset, augment_traces, read_recordings


def export_silent_mmsla() -> bytes:
    """Return a diagnoser that never finds a hazard, which leaves the rules alone."""
    model = MMSLA().eval()
    with torch.no_grad():
        model.levels.weight.zero_()
        model.levels.bias[..., 0] = 20
    return export_mmsla(model)


def fit_mmsla_without_runtime() -> bytes:
    """Return a diagnoser that sees the gateway's measurements, and none of the node's."""
    dataset = TraceDataset.from_recordings(read_recordings())
    traces = replace(dataset, traces=select_features(dataset.traces, GATEWAY_FEATURES))
    model = fit_mmsla(simulate_groups(), steps=TRAINING_STEPS, traces=traces)
    input_weights: Any = model.runtime.encoder.weight_ih_l0
    with torch.no_grad():
        input_weights *= torch.from_numpy(select_features(np.ones(TRACE_WIDTH), GATEWAY_FEATURES))
    return export_mmsla(model)


def fit_tree_classifier(model_name: str, dataset: TraceDataset) -> ModeClassifier:
    """Return one XGBoost or random forest for each of `TRACED_MODES`, as a classifier."""
    x = summarize_traces(augment_traces(dataset.traces, dataset.levels, np.random.default_rng(0)))
    models = {}
    for mode in TRACED_MODES:
        cause = NODE_CAUSES.index(mode.kind)
        levels = dataset.levels[:, cause - len(NODE_CAUSES)]
        is_mode = (levels == 1) & (dataset.modes[:, cause] == MODES_BY_KIND[mode.kind].index(mode))
        is_labelled = levels != IGNORED_LEVEL
        models[mode] = create_classifier(model_name, 0).fit(x[is_labelled], is_mode[is_labelled])

    def classify_traces(traces: Floats) -> Floats:
        rows = summarize_traces(traces)
        return _stack_modes({m: model.predict_proba(rows)[:, 1] for m, model in models.items()})

    return classify_traces


def classify_by_thresholds(traces: Floats) -> Floats:
    """A simple baseline: one hand-set threshold for each mode, on the last two seconds."""
    medians = compute_recent_medians(traces)
    is_exhausted, is_paused = find_exhausted_and_paused(medians)
    is_delayed = medians["min_delay"] > 0.6
    late_counts = (traces[..., TRACE_FEATURES.index("unexplained_delay")] > 0.8).sum(1)
    return _stack_modes(
        {
            Mode.CPU_EXHAUSTION: is_exhausted,
            Mode.MEMORY_LEAK: medians["memory_change"] > 0.3,
            Mode.THROTTLE: is_paused,
            Mode.LATENCY: is_delayed & ~is_paused,
            Mode.LOSS: (late_counts >= 3) & ~is_delayed & ~is_paused,
        }
    )


def _stack_modes(probabilities: dict[Mode, Any]) -> Floats:
    absent = np.zeros(len(probabilities[Mode.LOSS]))
    return np.column_stack([probabilities.get(mode, absent) for mode in NODE_MODES])
