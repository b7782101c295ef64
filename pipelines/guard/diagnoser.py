"""Runs MMSLA, which attributes the guard's evidence and a node's trace to FAIR's seven hazards."""

from dataclasses import dataclass

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.evidence import PERFORMANCE_WIDTH, Evidence
from pipelines.kinds import FAIR_KINDS, MODES_BY_KIND, Kind
from pipelines.node_trace import TRACE_ROWS, TRACE_WIDTH
from pipelines.onnx_runtime import open_session

CAUSES, NODE_CAUSES = FAIR_KINDS[:5], FAIR_KINDS[5:]
"""The hazards that a guard can see in a task, and those that only a node's trace shows."""
NODE_MODES = tuple(mode for kind in NODE_CAUSES for mode in MODES_BY_KIND[kind])
LEVEL_COUNT = 3
INPUTS = ("channels", "pipelines", "batch", "trace", "performance")
MIN_PROBABILITIES = dict.fromkeys(FAIR_KINDS, 0.5) | {Kind.IMBALANCE: 0.45}
"""The probability above which a hazard is reported. Imbalance is advice, and costs little."""


@dataclass(frozen=True)
class Diagnosis:
    """Probabilities, with one row per chunk."""

    levels: Floats
    """Shape (chunks, causes, levels). Level 0 is no hazard."""
    channels: Floats
    """That each channel has failed."""
    pipelines: Floats
    """That each pipeline is singular."""
    modes: Floats
    """That the hazard has each of `NODE_MODES`, given a hazard of that mode's kind."""

    def get_mode_probabilities(self) -> Floats:
        """Return the probability that each of `NODE_MODES` is present."""
        causes = [FAIR_KINDS.index(mode.kind) for mode in NODE_MODES]
        return np.asarray((1 - self.levels[:, causes, 0]) * self.modes)

    def get_levels(self, min_probability: float | None = None) -> Ints:
        """Return each cause's level, (chunks, causes). The default is `MIN_PROBABILITIES`."""
        absent, mild, severe = np.moveaxis(self.levels, -1, 0)
        thresholds = min_probability or list(MIN_PROBABILITIES.values())
        return np.asarray((1 - absent > thresholds) * (1 + (severe >= mild)))

    def get_failed_channels(self) -> Bools:
        """Return the channels to name, given that a sensor has failed: always at least one."""
        return np.asarray(
            (self.channels > 0.5) | (self.channels == self.channels.max(-1, keepdims=True))
        )


class Diagnoser:
    def __init__(self, graph: bytes) -> None:
        self._session = open_session(graph)

    def __call__(
        self, evidence: Evidence, trace: Floats | None = None, performance: Floats | None = None
    ) -> Diagnosis:
        """`trace` is one for all the chunks, or one for each. `performance` needs labels."""
        if trace is None:
            trace = np.zeros((TRACE_ROWS, TRACE_WIDTH), np.float32)
        if performance is None:
            performance = np.zeros((len(evidence.batch), PERFORMANCE_WIDTH), np.float32)
        inputs = (*vars(evidence).values(), trace.reshape(-1, *trace.shape[-2:]), performance)
        return Diagnosis(*self._session.run(None, dict(zip(INPUTS, inputs, strict=True))))

    def classify_traces(self, traces: Floats) -> Floats:
        """Return the probability of each of `NODE_MODES`, for each of `traces`."""
        return self(Evidence.create_empty(len(traces)), traces).get_mode_probabilities()
