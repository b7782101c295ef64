"""Summarizes a policy's FD, RE, PR, RR and share recovered, for each layer and for all hazards.

No hazard is dropped for its outcome. An absorbed one has an FD of 0 and its mean P as PR. An
unrecovered one has its lower bound as FD, and 0 as RE and RR.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.stats import binomtest

from experiments.campaign.scoring.factorial_analysis import RESAMPLE_COUNT, IntervalEstimate
from experiments.campaign.scoring.gate_metrics import (
    count_unrecovered,
    get_incident_metric,
    select_layer,
)
from experiments.campaign.scoring.incident_analysis import IncidentAnalysis
from orchestrator.monitoring.resilience import RecoveryStatus
from pipelines.kinds import Layer

ALL_LAYERS = "all"
METRIC_NAMES = ("fd", "re", "pr", "rr", "recovered_fraction")


@dataclass(frozen=True)
class LayerResilience:
    hazard_count: int
    dip_count: int
    unrecovered_count: int
    estimates: dict[str, IntervalEstimate]
    """The mean of each of `METRIC_NAMES`. RE and RR are over the dips, and NaN if there is none."""


def summarize_resilience(analyses: Sequence[IncidentAnalysis]) -> dict[str, LayerResilience]:
    """Return the summary by layer. Hazards that were active together count in each of theirs."""
    analyses = [analysis for analysis in analyses if analysis.tasks or analysis.resilience]
    groups = {ALL_LAYERS: analyses} | {str(layer): select_layer(analyses, layer) for layer in Layer}
    return {name: _summarize_group(group) for name, group in groups.items() if group}


def _list_metric_values(analysis: IncidentAnalysis) -> list[float]:
    if analysis.resilience is None:
        return [0, math.nan, fmean(task.macro_f1 for task in analysis.tasks), math.nan, 1]
    values = [get_incident_metric(analysis, name) for name in METRIC_NAMES[:-1]]
    is_recovered = analysis.recovery_status is RecoveryStatus.RECOVERED
    return [*(math.nan if value is None else value for value in values), is_recovered]


def _summarize_group(analyses: Sequence[IncidentAnalysis]) -> LayerResilience:
    values, count = np.array(list(map(_list_metric_values, analyses)), float), len(analyses)
    weights = np.random.default_rng(0).multinomial(
        count, np.full(count, 1 / count), 1 + RESAMPLE_COUNT * (count > 1)
    )
    weights[0] = 1
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        means = weights @ np.nan_to_num(values) / (weights @ np.isfinite(values))
    estimates = dict(zip(METRIC_NAMES, map(IntervalEstimate.from_samples, means.T), strict=True))
    # A bootstrap interval of a share has no width if all outcomes are equal, however few they are.
    low, high = binomtest(int(values[:, -1].sum()), count).proportion_ci(method="wilson")
    estimates["recovered_fraction"] = IntervalEstimate(float(means[0, -1]), float(low), float(high))
    dip_count = sum(analysis.resilience is not None for analysis in analyses)
    return LayerResilience(count, dip_count, count_unrecovered(analyses), estimates)
