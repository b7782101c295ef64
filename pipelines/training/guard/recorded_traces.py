"""Labels observations that were recorded from real agents, for training MMSLA on their traces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pipelines.arrays import Bools, Floats, Ints
from pipelines.guard.diagnoser import CAUSES, NODE_CAUSES
from pipelines.kinds import FAIR_KINDS, Kind, Mode
from pipelines.node_trace import (
    FAIR_FEATURES,
    RUNTIME_FEATURES,
    TRACE_FEATURES,
    TRACE_ROWS,
    build_traces,
    slide_windows,
)
from pipelines.runtime_metrics import OBSERVED_METRICS
from pipelines.training.guard.dataset import IGNORED_LEVEL, DiagnoserDataset, encode_modes

RECORDING_PATH = Path(__file__).with_name("node_recording.npz")
"""The recording that the default diagnoser is trained on. `make node-recording` replaces it."""
ONSET_S, OFFSET_S = 1.5, 1.0
"""A trace has no level this long after a hazard starts, and after it ends."""
_OFFSETS_S = {Mode.LOSS: 2.5, Mode.FREEZE: 0.0, Mode.CUT: 0.0, Mode.KILL: 0.0}
"""Loss is sporadic, so its end shows late. An outage's after-effects are no gray failure."""
_OMITTED_METRICS = (
    *("transferred_bytes", "memory_headroom_bytes", "host_memory_percent", "cgroup_cpu_percent"),
    *("memory_pressure_percent", "io_pressure_percent", "memory_bytes", "memory_growth_bytes"),
)
"""No feature uses these, so a stored recording omits them."""
_LABELLED_KINDS = (Kind.SINGULAR_PIPELINE, *NODE_CAUSES)
_PAIRED_FRACTION, _TRACE_ONLY_FRACTION = 0.65, 0.6
_MISSING_FEATURE_RATES = {
    ("cpu_pressure",): 0.3,
    ("peer_delay", "peer_probe_slowdown"): 0.25,
    ("latency",): 0.2,
}
"""A kernel may lack pressure stalls, a plant may have one agent, and a node may have no tasks."""
_VERSION_1_FEATURES = (
    *(name for name in RUNTIME_FEATURES if name not in FAIR_FEATURES),
    *("probe_slowdown", "failed_pipelines", "failed_fallback"),
)
"""What an agent of version 0.1.0 does not report."""
_VERSION_1_RATE = 0.05
_CPU_FEATURES = "cpu", "other_cpu", "inference"
_SLOWER_PROCESSOR_RATE, _MAX_SLOWDOWN = 0.3, 8
_MAX_BENIGN_OTHER_CPU, _MAX_SCALED_FEATURE = 0.7, 1.05
"""In the features' units: 35% of a core outside inference, and about one core."""
_MIN_ROWS, _TRACE_S = 8, 4.0


class Episode(NamedTuple):
    """A period in which a hazard was applied to a node. Times are in seconds."""

    mode: Mode
    started_at: float
    ended_at: float


@dataclass(frozen=True)
class NodeRecording:
    """One node's observations, in time order."""

    times: Floats
    observations: Floats
    episodes: Sequence[Episode]


def write_recordings(recordings: Sequence[NodeRecording], path: Path) -> None:
    """Store `recordings`, with each time relative to the first observation of its node."""
    arrays = {}
    for index, recording in enumerate(recordings):
        start, episodes = recording.times[0], recording.episodes
        arrays[f"times_{index}"] = (recording.times - start).astype(np.float32)
        observations = np.where(
            np.isin(OBSERVED_METRICS, _OMITTED_METRICS), np.nan, recording.observations
        )
        # A value keeps 15 bits of its mantissa, which compresses to two thirds of the size.
        bits = observations.astype(np.float32).view(np.uint32) & np.uint32(0xFFFFFF00)
        arrays[f"observations_{index}"] = np.ascontiguousarray(bits.view(np.float32).T)
        arrays[f"modes_{index}"] = np.array([episode.mode.value for episode in episodes], str)
        arrays[f"periods_{index}"] = np.array([episode[1:] for episode in episodes]) - start
    np.savez_compressed(path, allow_pickle=False, **arrays)


def read_recordings(path: Path = RECORDING_PATH) -> list[NodeRecording]:
    with np.load(path, allow_pickle=False) as arrays:
        return [
            NodeRecording(
                arrays[f"times_{index}"],
                arrays[f"observations_{index}"].T,
                [
                    Episode(Mode(mode), *period)
                    for mode, period in zip(
                        arrays[f"modes_{index}"], arrays[f"periods_{index}"].tolist(), strict=True
                    )
                ],
            )
            for index in range(sum(name.startswith("times_") for name in arrays))
        ]


@dataclass(frozen=True)
class TraceDataset:
    traces: Floats
    levels: Ints
    """0, 1 or `IGNORED_LEVEL`, for the pipelines, the node and the link."""
    modes: Ints

    @classmethod
    def from_recordings(cls, recordings: Iterable[NodeRecording]) -> Self:
        """Return one sample for each observation."""
        parts = [_label_recording(recording) for recording in recordings]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def pair_samples(self, samples: DiagnoserDataset, rng: np.random.Generator) -> None:
        """Give a random trace to some of those `samples` that have no node label, in place.

        The others stay as a guard sees them. Most of the paired samples lose their evidence, as
        the diagnoser actor has none for a node.
        """
        draws = rng.random(len(samples)) / _PAIRED_FRACTION
        is_unlabelled = (samples.levels[:, len(CAUSES) :] == IGNORED_LEVEL).all(1)
        rows = np.flatnonzero(is_unlabelled & (draws < 1))
        trace_only_rows = rows[draws[rows] < _TRACE_ONLY_FRACTION]
        for name in ("channels", "pipelines", "batch", "failed", "singular"):
            getattr(samples, name)[trace_only_rows] = 0
        samples.levels[trace_only_rows] = 0
        samples.levels[trace_only_rows, FAIR_KINDS.index(Kind.IMBALANCE)] = IGNORED_LEVEL

        indices = rng.integers(len(self.traces), size=len(rows))
        samples.trace[rows] = augment_traces(self.traces[indices], self.levels[indices], rng)
        samples.modes[rows] = self.modes[indices]
        columns = np.ix_(rows, [FAIR_KINDS.index(kind) for kind in _LABELLED_KINDS])
        levels = self.levels[indices]
        samples.levels[columns] = np.where(
            levels == IGNORED_LEVEL, levels, np.maximum(samples.levels[columns], levels)
        )


def augment_traces(traces: Floats, levels: Ints, rng: np.random.Generator) -> Floats:
    """Return `traces` with features and first rows removed, as other nodes may lack them.

    Some without a node hazard get more CPU use, as a slower processor has under the same load.
    """
    is_kept: Bools = np.ones(traces.shape, bool)
    for names, rate in _MISSING_FEATURE_RATES.items():
        is_kept &= ~((rng.random((len(traces), 1, 1)) < rate) & np.isin(TRACE_FEATURES, names))
    is_version_1 = (rng.random(len(traces)) < _VERSION_1_RATE) & ~levels[:, :2].any(1)
    is_kept &= ~(is_version_1[:, None, None] & np.isin(TRACE_FEATURES, _VERSION_1_FEATURES))
    first_rows = rng.integers(-9 * _MIN_ROWS, TRACE_ROWS - _MIN_ROWS + 1, (len(traces), 1, 1))
    is_kept &= np.arange(TRACE_ROWS)[:, None] >= first_rows
    cpu, other_cpu = (traces[..., TRACE_FEATURES.index(name)] for name in _CPU_FEATURES[:2])
    peak_load = np.maximum(np.median(cpu, 1), other_cpu.mean(1) / _MAX_BENIGN_OTHER_CPU)
    max_factors = 1 / peak_load.clip(1 / _MAX_SLOWDOWN, 1)
    is_slower = (rng.random(len(traces)) < _SLOWER_PROCESSOR_RATE) & (levels[:, 1] == 0)
    factors = np.where(is_slower, max_factors ** np.sqrt(rng.random(len(traces))), 1)
    scaled = np.minimum(traces * factors[:, None, None], np.maximum(traces, _MAX_SCALED_FEATURE))
    is_scaled = np.isin(TRACE_FEATURES, _CPU_FEATURES)
    return np.asarray(np.where(is_scaled, scaled, traces) * is_kept, np.float32)


def _label_recording(recording: NodeRecording) -> tuple[Floats, Ints, Ints]:
    times = recording.times
    levels = np.zeros((len(times), len(_LABELLED_KINDS)), np.int64)
    modes = np.full((len(times), len(NODE_CAUSES)), IGNORED_LEVEL)
    for mode, started_at, ended_at in recording.episodes:
        offset_s = _OFFSETS_S.get(mode, OFFSET_S)
        column = _LABELLED_KINDS.index(mode.kind)
        levels[(times > started_at) & (times < ended_at + offset_s), column] = IGNORED_LEVEL
        is_present = (times > started_at + ONSET_S) & (times < ended_at)
        levels[is_present, column] = 1
        # The mode is labelled for as long as the trace shows it, so that its end is no other mode.
        is_visible = (times > started_at + ONSET_S / 2) & (times < ended_at + _TRACE_S)
        modes[is_visible] = np.maximum(modes[is_visible], encode_modes([mode]))
    return build_traces(slide_windows(recording.observations)), levels, modes
