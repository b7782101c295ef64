"""Trains MMSLA for a fixed number of steps, and exports it to ONNX."""

import functools
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from onnxscript import optimizer
from threadpoolctl import threadpool_limits

from pipelines.arrays import Floats
from pipelines.guard.diagnoser import INPUTS, Diagnoser
from pipelines.guard.evidence import (
    BATCH_FEATURES,
    CHANNEL_FEATURES,
    PERFORMANCE_WIDTH,
    PIPELINE_FEATURES,
    Evidence,
)
from pipelines.node_trace import TRACE_ROWS, TRACE_WIDTH
from pipelines.training.guard import MMSLA_TRAINING_STEPS
from pipelines.training.guard.dataset import DiagnoserDataset
from pipelines.training.guard.mmsla import MMSLA, compute_joint_loss
from pipelines.training.guard.recorded_traces import TraceDataset
from pipelines.training.onnx_export import ExportMismatchError

WEIGHTS_PATH = Path(__file__).with_name("default_weights.npz")
"""The default diagnoser's weights, from which fine-tuning starts."""
LABEL_DROPOUT_RATE = 0.7
_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 0.01, 0.003
_MAX_CHANNEL_ROWS = 2000


def fit_mmsla(
    groups: Sequence[DiagnoserDataset],
    seed: int = 0,
    steps: int = MMSLA_TRAINING_STEPS,
    one_head: bool = False,
    label_dropout_rate: float = LABEL_DROPOUT_RATE,
    *,
    traces: TraceDataset | None = None,
    initial_weights: Mapping[str, Floats] | None = None,
) -> MMSLA:
    """Train for `steps`, cycling through `groups`, whose channel and pipeline counts may differ.

    Samples that have no trace are paired with the recorded `traces`.
    """
    rng = np.random.default_rng(seed)
    learning_rate = _FINE_TUNING_LEARNING_RATE if initial_weights else _LEARNING_RATE
    with torch.random.fork_rng(), threadpool_limits(1):
        torch.manual_seed(seed)
        model = MMSLA(one_head)
        if initial_weights:
            model.load_state_dict({k: torch.from_numpy(v) for k, v in initial_weights.items()})
        optimiser = torch.optim.AdamW(
            model.parameters(), learning_rate, (0.9, 0.98), 1e-8, 0.03, fused=True
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, learning_rate, steps, pct_start=0.1, cycle_momentum=False
        )
        for step in range(steps):
            group = groups[step % len(groups)]
            row_count = min(max(_MAX_CHANNEL_ROWS // group.channels.shape[1], 24), 96)
            samples = group[rng.integers(len(group), size=row_count)]
            samples.performance[rng.random(row_count) < label_dropout_rate] = 0
            if traces:
                traces.pair_samples(samples, rng)
            tensors = [torch.from_numpy(column) for column in vars(samples).values()]
            logits = model.compute_logits(*tensors[: len(INPUTS)])
            optimiser.zero_grad()
            torch.autograd.backward(compute_joint_loss(logits, *tensors[len(INPUTS) :]))
            optimiser.step()
            schedule.step()
    return model.eval()


def export_mmsla(model: MMSLA, validation_samples: DiagnoserDataset | None = None) -> bytes:
    """Return `model` as an ONNX graph, verified against torch on up to 64 `validation_samples`."""
    program = _trace_architecture(len(model.attention.weight) == 1)
    program.apply_weights(
        {k: v for k, v in model.state_dict().items() if k in program.model.graph.initializers}
    )
    onnx_model = optimizer.optimize(program.model_proto)
    for node in onnx_model.graph.node:  # Stack traces, which hold this host's paths.
        del node.metadata_props[:]
    graph = bytes(onnx_model.SerializeToString())
    if validation_samples is None:
        return graph
    inputs = [getattr(validation_samples, name)[:64] for name in INPUTS]
    with torch.no_grad():
        expected = model(*map(torch.from_numpy, inputs))
    channels, pipelines, batch, trace, performance = inputs
    actual = Diagnoser(graph)(Evidence(channels, pipelines, batch), trace, performance)
    pairs = zip(expected, vars(actual).values(), strict=True)
    if not (difference := np.max([np.abs(a.numpy() - b).max() for a, b in pairs])) <= 1e-3:
        raise ExportMismatchError(
            f"the export of MMSLA differs from its source by {difference:.3g}"
        )
    return graph


@functools.cache
def _trace_architecture(one_head: bool) -> torch.onnx.ONNXProgram:
    """Return the unoptimized ONNX program of an untrained MMSLA, whose weights can be replaced.

    Tracing takes seconds, and cross-validation exports twenty networks of two architectures.
    """
    # The exporter would fix an axis of length 1, so the example has none.
    example = (
        torch.zeros(2, 3, len(CHANNEL_FEATURES)),
        torch.zeros(2, 3, len(PIPELINE_FEATURES)),
        torch.zeros(2, len(BATCH_FEATURES)),
        torch.zeros(2, TRACE_ROWS, TRACE_WIDTH),
        torch.zeros(2, PERFORMANCE_WIDTH),
    )
    rows, sets = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in ([0], [0, 1]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore", category=UserWarning):
        program = torch.onnx.export(
            MMSLA(one_head).eval(),
            example,
            input_names=list(INPUTS),
            output_names=[
                f"{name}_probabilities" for name in ("level", "channel", "pipeline", "mode")
            ],
            dynamic_shapes=(sets, sets, rows, rows, rows),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program
