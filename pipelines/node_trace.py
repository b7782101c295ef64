"""MMSLA's runtime input: a node's latest observations, as features without a unit.

Each feature is relative to the node's own baseline, to its other metrics or to its peers, so that
a model trained on one kind of computer serves another. A missing value becomes 0, as if normal.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipelines.arrays import Bools, Floats
from pipelines.runtime_metrics import OBSERVED_METRICS, split_columns

TRACE_ROWS = 16
"""Four seconds of observations."""
FAIR_FEATURES = ("cpu", "memory_change", "download", "upload")
"""These need only the paper's six metrics. Temperature is judged by a rule."""
RUNTIME_FEATURES = (
    *FAIR_FEATURES,
    *("other_cpu", "inference", "inference_wait", "inference_stall", "loading", "pause"),
    *("host_cpu", "cpu_pressure"),
)
GATEWAY_FEATURES = (
    *("has_pong", "min_delay", "max_delay", "unexplained_delay", "gateway_lag", "peer_delay"),
    *("sustained_delay", "delay_jitter", "delay_spikes"),
    *("latency", "probe_slowdown", "peer_probe_slowdown", "failed_pipelines", "failed_fallback"),
)
TRACE_FEATURES = (*RUNTIME_FEATURES, *GATEWAY_FEATURES, "recency", "is_present")
TRACE_WIDTH = len(TRACE_FEATURES)

_DELAY_SCALE_S = 0.02
_MIN_SPIKE_S = 0.06
"""A retransmission delays a pong by 0.2 s, less the interval between two pings."""
_MEMORY_CHANGE_SCALE = 1e-3
"""A fraction of the process's memory."""
_MIN_WORK_PERCENT = 0.5
"""Added to the CPU time of inference, so that ratios to it are stable on an idle node."""
_MAX_FEATURE = 3.0


def slide_windows(observations: Floats) -> Floats:
    """Return the `TRACE_ROWS` rows that end at each of `observations`, padded in front with NaN."""
    padding = np.full((TRACE_ROWS, len(OBSERVED_METRICS)), np.nan, np.float32)
    windows = sliding_window_view(np.concatenate([padding, observations]), TRACE_ROWS, axis=0)
    return windows[1:].swapaxes(1, 2)


def take_last_window(observations: Floats) -> Floats:
    """Return the last window of `slide_windows`, which is all NaN without `observations`."""
    padding = np.full((1, len(OBSERVED_METRICS)), np.nan, np.float32)
    return np.asarray(slide_windows(np.concatenate([padding, observations[-TRACE_ROWS:]]))[-1])


def build_traces(windows: Floats) -> Floats:
    """Return (n, `TRACE_ROWS`, `TRACE_FEATURES`) for (n, `TRACE_ROWS`, `OBSERVED_METRICS`)."""
    metrics = split_columns(windows)
    is_present = np.isfinite(metrics["cpu_percent"])
    with np.errstate(all="ignore"):
        features = _compute_runtime_features(metrics) | _compute_gateway_features(metrics)
    features["recency"] = is_present * np.linspace(0, 1, TRACE_ROWS)
    features["is_present"] = is_present.astype(np.float32)
    traces = np.stack([features[name] for name in TRACE_FEATURES], -1, dtype=np.float32)
    return np.nan_to_num(traces).clip(-_MAX_FEATURE, _MAX_FEATURE)


def select_features(traces: Floats, names: tuple[str, ...]) -> Floats:
    """Return `traces` with every measured feature zeroed, except those in `names`."""
    return np.asarray(traces * np.isin(TRACE_FEATURES, (*names, "recency", "is_present")))


def find_delay_spikes(metrics: dict[str, Floats]) -> Bools:
    """Return a mask of the rows whose round trip jumps, with no cause in the node or gateway."""
    round_trips_s = metrics["max_round_trip_s"]
    indices = np.isfinite(round_trips_s) * np.arange(round_trips_s.shape[-1])
    filled_s = np.take_along_axis(round_trips_s, np.maximum.accumulate(indices, -1), -1)
    rises_s = np.diff(filled_s, axis=-1, prepend=np.nan)
    return np.asarray(np.minimum(rises_s, _compute_unexplained_delay_s(metrics)) > _MIN_SPIKE_S)


def _compute_unexplained_delay_s(metrics: dict[str, Floats]) -> Floats:
    explained_s = metrics["queued_s"] + metrics["gateway_lag_s"] + np.nan_to_num(metrics["pause_s"])
    return np.asarray(metrics["max_round_trip_s"] - metrics["normal_round_trip_s"] - explained_s)


def _compute_runtime_features(metrics: dict[str, Floats]) -> dict[str, Floats]:
    wall, cpu, wait = (metrics[f"inference{part}_percent"] for part in ("", "_cpu", "_wait"))
    log_memory = np.log(metrics["memory_percent"])
    memory_change = np.diff(log_memory, axis=-1, prepend=log_memory[..., :1])
    # A source's parsing is useful work, of which the training recording has none.
    process_cpu = np.fmax(
        metrics["cpu_percent"] - np.nan_to_num(metrics["source_cpu_percent"]), cpu
    )
    return {
        "cpu": process_cpu / 100,
        "memory_change": np.arcsinh(memory_change / _MEMORY_CHANGE_SCALE) / 2,
        "download": _compute_burstiness(metrics["download_bytes_per_s"]),
        "upload": _compute_burstiness(metrics["upload_bytes_per_s"]),
        "other_cpu": (process_cpu - cpu) / 50,
        "inference": wall / 100,
        "inference_wait": _compress(wait, cpu + _MIN_WORK_PERCENT),
        "inference_stall": _compress(wall - cpu - wait, cpu + wait + _MIN_WORK_PERCENT),
        "loading": np.sqrt(metrics["loading_percent"] / 100),
        "pause": _compress(metrics["pause_s"], _DELAY_SCALE_S / 4),
        "host_cpu": metrics["host_cpu_percent"] / 100,
        "cpu_pressure": metrics["cpu_pressure_percent"] / 100,
    }


def _compute_gateway_features(metrics: dict[str, Floats]) -> dict[str, Floats]:
    normal_s = metrics["normal_round_trip_s"]
    scale_s = _DELAY_SCALE_S + normal_s / 10  # A slow link has more jitter.
    max_delay_s = metrics["max_round_trip_s"] - normal_s
    recent_min_s = _reduce_recent_rows(np.fmin, metrics["min_round_trip_s"] - normal_s)
    recent_max_s = _reduce_recent_rows(np.fmax, max_delay_s)
    return {
        "sustained_delay": _compress(recent_min_s, scale_s),
        "delay_jitter": 2 * (recent_max_s - recent_min_s) / (np.abs(recent_max_s) + 2 * scale_s),
        "delay_spikes": np.sqrt(np.cumsum(find_delay_spikes(metrics), -1, dtype=np.float32)),
        "has_pong": np.isfinite(max_delay_s).astype(np.float32),
        "min_delay": _compress(metrics["min_round_trip_s"] - normal_s, scale_s),
        "max_delay": _compress(max_delay_s, scale_s),
        "unexplained_delay": _compress(_compute_unexplained_delay_s(metrics), scale_s),
        "gateway_lag": _compress(metrics["gateway_lag_s"], 2 * _DELAY_SCALE_S),
        "peer_delay": _compress(metrics["peer_delay_s"], _DELAY_SCALE_S),
        "latency": _compress(metrics["latency_ratio"] - 1, 1.0),
        "probe_slowdown": _compress(metrics["probe_slowdown"] - 1, 1.0),
        "peer_probe_slowdown": _compress(metrics["peer_probe_slowdown"] - 1, 1.0),
        "failed_pipelines": 2 * np.sqrt(metrics["failed_pipeline_fraction"]),
        "failed_fallback": 2 * metrics["fallback_failed"],
    }


def _reduce_recent_rows(function: np.ufunc, values: Floats) -> Floats:
    """Return `function` of each of `values` and of those in the second before it."""
    padded = np.pad(values, ((0, 0), (3, 0)), constant_values=np.nan)
    return np.asarray(function.reduce(sliding_window_view(padded, 4, axis=-1), -1))


def _compress(values: Floats, scale: Floats | float) -> Floats:
    """Return the positive part of `values / scale`, on a logarithmic scale."""
    return np.asarray(np.log1p(np.maximum(values / scale, 0)) / 2)


def _compute_burstiness(rates: Floats) -> Floats:
    """Return the logarithm of each rate relative to its trace's mean."""
    mean = np.nansum(rates, -1, keepdims=True) / np.isfinite(rates).sum(-1, keepdims=True)
    return np.asarray((np.log1p(rates) - np.log1p(mean)) / 4)
