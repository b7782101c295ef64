"""Measures what each part adds: the rules, MMSLA, its runtime metrics and the node mitigator."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.evaluation.gray_failures import classifiers
from experiments.evaluation.gray_failures.faults import EVALUATION_FAULTS
from experiments.evaluation.gray_failures.plant import PlantVariant, start_evaluation_plant
from experiments.evaluation.gray_failures.reflex_policy import ReflexOnlyPolicy
from experiments.evaluation.gray_failures.scoring import (
    TASK_DEADLINE_S,
    list_faulted_outcomes,
    replay_findings,
    score_findings,
)
from experiments.evaluation.gray_failures.session import SessionLog, run_session
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace
from orchestrator.diagnosis.mmsla_diagnoser import ModeClassifier, add_trace_rules
from pipelines.guard.diagnoser import Diagnoser
from pipelines.guard.settings import read_default_diagnoser
from pipelines.kinds import TRACED_MODES
from pipelines.training.guard.recorded_traces import TraceDataset, read_recordings

_RULES, _WITHOUT_RUNTIME = "rules alone", "MMSLA without runtime metrics"
_EXPORTERS: dict[str, Callable[[], bytes]] = {
    _RULES: classifiers.export_silent_mmsla,
    _WITHOUT_RUNTIME: classifiers.fit_mmsla_without_runtime,
}
_STEADY_LOAD, _SEED = (10.0, 40), 2000
"""Each machine's tasks per second, and windows per task."""
_SECONDS_PER_FAULT = 13.0


def compare_classifiers(workspace: Workspace, log: SessionLog) -> list[Measurement]:
    """Return the macro-F1 of each classifier over `TRACED_MODES`, on the observations in `log`."""
    dataset = TraceDataset.from_recordings(read_recordings())
    graphs = {name: _prepare_diagnoser(workspace, name).read_bytes() for name in _EXPORTERS}
    graphs["MMSLA"] = read_default_diagnoser()
    candidates: dict[str, ModeClassifier] = {
        name: Diagnoser(graph).classify_traces for name, graph in graphs.items()
    }
    candidates |= {
        _RULES: add_trace_rules(candidates[_RULES]),
        "MMSLA with the rules": add_trace_rules(candidates["MMSLA"]),
        "XGBoost": classifiers.fit_tree_classifier("XGBoost", dataset),
        "forest": classifiers.fit_tree_classifier("forest", dataset),
        "thresholds": classifiers.classify_by_thresholds,
    }
    fault_count = sum(fault.episode.mode in TRACED_MODES for fault in log.faults)
    measurements = []
    for name, classify_traces in candidates.items():
        score = score_findings(log.faults, replay_findings(log, classify_traces))
        f1_by_mode = {mode: f1 for mode, f1 in score.f1_by_mode.items() if mode in TRACED_MODES}
        detail = ", ".join(f"{mode} {f1:.2f}" for mode, f1 in f1_by_mode.items())
        macro_f1 = float(np.mean(list(f1_by_mode.values())))
        measurements.append(
            Measurement(f"Replayed F1, {name}", macro_f1, fault_count, detail=detail)
        )
    return measurements


def evaluate_mitigation(workspace: Workspace) -> list[Measurement]:
    """Apply the same faults to one of two agents, under each variant."""
    reflex_policy = f"{ReflexOnlyPolicy.__module__}:{ReflexOnlyPolicy.__name__}"
    variants = {name: PlantVariant(_prepare_diagnoser(workspace, name)) for name in _EXPORTERS} | {
        "MMSLA, without the node mitigator": PlantVariant(policy=reflex_policy),
        "MMSLA, with it": PlantVariant(),
    }
    faults = [fault for fault in EVALUATION_FAULTS if fault.mode in TRACED_MODES]
    measurements = []
    for index, (name, variant) in enumerate(variants.items()):
        with start_evaluation_plant(workspace, f"mitigation-{index}", (0, 0), variant) as plant:
            log = run_session(plant, faults, _SECONDS_PER_FAULT * len(faults), _SEED, _STEADY_LOAD)
        outcomes = list_faulted_outcomes(log)
        is_lost = np.array([not o.is_correct or o.latency_s > TASK_DEADLINE_S for o in outcomes])
        p95_ms = 1000 * np.percentile([outcome.latency_s for outcome in outcomes], 95)
        detail = f"{len(log.faults)} faults, p95 {p95_ms:.0f} ms"
        measurements.append(
            Measurement.from_mask(f"Performance lost, {name}", is_lost, None, detail)
        )
    return measurements


def _prepare_diagnoser(workspace: Workspace, name: str) -> Path:
    """Return the file of the diagnoser `name`, which is built if it does not exist."""
    path = workspace.output_directory.resolve() / f"{name.replace(' ', '-')}.onnx"
    if not path.exists():
        path.write_bytes(_EXPORTERS[name]())
    return path
