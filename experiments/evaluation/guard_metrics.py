"""Scores a guard on held-out windows, without a cluster."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.metrics import f1_score

from experiments.campaign.scoring.policy_metrics import find_silent_errors
from pipelines.adversarial.evasion_hazard import EvasionHazard
from pipelines.arrays import UNKNOWN_CLASS, Bools, DataHazard, Ints, Predictor, Windows
from pipelines.data.dataset import Dataset
from pipelines.guard.answer import Answer, Status
from pipelines.guard.diagnoser import CAUSES
from pipelines.guard.fallback import is_critical
from pipelines.guard.guard import Guard, predict_without_guard
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.imbalance import draw_batch
from pipelines.hazards.sensor_errors import SENSOR_ERRORS, SensorErrorHazard
from pipelines.hazards.singular_pipeline import SingularPipeline
from pipelines.hazards.tampering import INTERVENTIONS, TamperingHazard
from pipelines.kinds import Kind
from pipelines.metrics import compute_macro_f1

WINDOWS_PER_TASK = 40
_ATTACKED_TASK_COUNT = 50
SCENARIO_LEVELS = np.array(
    list(itertools.product([0, 1, 2], [0, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2]))
)
type Scores = dict[str, float]


class GuardTestSet:
    """A guard, and labelled windows that its bundle was not trained on."""

    def __init__(self, guard: Guard, data: Dataset) -> None:
        assert data.y is not None
        self.guard, self.bundle, self.data, self.y = guard, guard.bundle, data, data.y
        self.channel_scales = self.bundle.reference.compute_channel_statistics()

    def sample_task(
        self, rng: np.random.Generator, imbalance_level: int = 0
    ) -> tuple[Windows, Ints]:
        indices = draw_batch(self.y, self.bundle.healthy, imbalance_level, WINDOWS_PER_TASK, rng)
        return self.data.x[indices], self.y[indices]

    def split_into_tasks(self) -> list[Windows]:
        return [
            self.data.x[start : start + WINDOWS_PER_TASK]
            for start in range(0, len(self.data), WINDOWS_PER_TASK)
        ]


@dataclass(frozen=True)
class _ScenarioResult:
    levels: Ints
    failed_channels: set[str]
    true_classes: Ints
    clean_predictions: Ints
    unguarded: Answer
    guarded: Answer
    labelled: Answer


class OfflineScenario(NamedTuple):
    """One task under a combination of hazards Y1 to Y5."""

    windows: Windows
    pipelines: dict[str, Predictor]
    failed_channels: set[str]
    true_classes: Ints
    clean_predictions: Ints


def build_scenario(
    test_set: GuardTestSet, levels: Ints, rng: np.random.Generator
) -> OfflineScenario:
    (sensors, noise, shift, imbalance, singular), bundle = levels.tolist(), test_set.bundle
    x, true_classes = test_set.sample_task(rng, imbalance)
    clean, failed_channels = bundle.bare(x).argmax(1), set()
    if shift:
        x = ShiftHazard.draw(shift, *test_set.channel_scales, rng)(x, rng)
    if noise:
        x = NoiseHazard.draw(noise, *test_set.channel_scales, rng)(x, rng)
    if sensors:
        failure = SensorFailureHazard.draw(sensors, *test_set.channel_scales, rng)
        x, failed_channels = failure(x, rng), {bundle.channels[index] for index in failure.channels}
    pipelines = dict(bundle.pipelines)
    for name in rng.permutation(list(pipelines))[:singular].tolist():
        pipelines[name] = SingularPipeline(pipelines[name], int(rng.integers(len(bundle.classes))))
    return OfflineScenario(x, pipelines, failed_channels, true_classes, clean)


def _run_scenario(
    test_set: GuardTestSet, levels: Ints, rng: np.random.Generator
) -> _ScenarioResult:
    x, pipelines, failed_channels, true_classes, clean = build_scenario(test_set, levels, rng)
    (guarded,) = test_set.guard.answer([x], pipelines)
    (labelled,) = test_set.guard.answer([x], pipelines, labels=[true_classes])
    (unguarded,) = predict_without_guard(test_set.bundle, [x], pipelines)
    return _ScenarioResult(
        levels, failed_channels, true_classes, clean, unguarded, guarded, labelled
    )


def _get_diagnosed_levels(prediction: Answer) -> list[int]:
    levels = {finding.kind: finding.level for finding in prediction.findings}
    return [levels.get(kind, 0) for kind in CAUSES]


def score_factorial(test_sets: Sequence[GuardTestSet], rng: np.random.Generator) -> Scores:
    """Score every combination of hazards Y1 to Y5, with FAIR's 3:2 ratio of clean to
    hazard tasks.
    """
    schedule = np.vstack([SCENARIO_LEVELS[1:], np.zeros((len(SCENARIO_LEVELS) * 3 // 2, 5), int)])
    tasks = [_run_scenario(test_set, levels, rng) for test_set in test_sets for levels in schedule]
    true_levels = np.array([task.levels for task in tasks])
    labelled_levels = np.array([_get_diagnosed_levels(task.labelled) for task in tasks])
    diagnosed_levels = np.array([_get_diagnosed_levels(task.guarded) for task in tasks])
    scores = {
        f"Y{index + 1} {metric}": f1_score(true_levels[:, index] > 0, diagnosed[:, index] > 0)
        for metric, diagnosed in [("F1 with labels", labelled_levels), ("F1", diagnosed_levels)]
        for index in range(len(CAUSES))
    }
    scores["level right"] = (diagnosed_levels == true_levels)[
        (diagnosed_levels > 0) & (true_levels > 0)
    ].mean()
    scores["channels exact"] = np.mean(
        [
            set(finding.channels) == task.failed_channels
            for task in tasks
            for finding in task.guarded.findings
            if finding.kind is Kind.SENSOR_FAILURE and task.failed_channels
        ]
    )
    for prefix, has_hazard in [("hazard", True), ("clean", False)]:
        selected_tasks = [task for task in tasks if task.levels.any() == has_hazard]
        true_classes = np.concatenate([task.true_classes for task in selected_tasks])
        clean = np.concatenate([task.clean_predictions for task in selected_tasks])
        for policy in ("none", "default") if has_hazard else ("default",):
            predictions = [
                task.unguarded if policy == "none" else task.guarded for task in selected_tasks
            ]
            classes = np.concatenate([prediction.classes for prediction in predictions])
            status = np.concatenate([prediction.status for prediction in predictions])
            is_trusted, key = status != Status.UNTRUSTED, f"{prefix}, {policy}:"
            scores[f"{key} F1 lost"] = compute_macro_f1(true_classes, clean) - compute_macro_f1(
                true_classes, classes
            )
            if has_hazard:
                scores[f"{key} silent errors"] = find_silent_errors(
                    true_classes, clean, classes, status
                ).mean()
                scores[f"{key} coverage"] = is_trusted.mean()
            else:
                scores[f"{key} marked"] = (status != Status.OK).mean()
                scores[f"{key} unknown"] = (classes == UNKNOWN_CLASS).mean()
    return scores


def has_hazard_finding(prediction: Answer) -> bool:
    return bool(_get_finding_kinds(prediction) - {Kind.IMBALANCE})


def score_false_alarms(test_sets: Sequence[GuardTestSet]) -> Scores:
    """Score hazard-free windows in time order, including those of known fault classes."""
    predictions = [
        prediction
        for test_set in test_sets
        for prediction in test_set.guard.answer(test_set.split_into_tasks())
    ]
    true_classes = np.concatenate([test_set.y for test_set in test_sets])
    unguarded_classes = np.concatenate(
        [test_set.bundle.bare(test_set.data.x).argmax(1) for test_set in test_sets]
    )
    classes = np.concatenate([prediction.classes for prediction in predictions])
    return {
        "batches": len(predictions),
        "batches with a false alarm": sum(map(has_hazard_finding, predictions)),
        "bare accuracy": (unguarded_classes == true_classes).mean(),
        "guarded accuracy": (classes == true_classes).mean(),
        "untrusted": np.mean(
            np.concatenate([prediction.status for prediction in predictions]) == Status.UNTRUSTED
        ),
        "unknown": (classes == UNKNOWN_CLASS).mean(),
    }


def _iter_sensor_failures(
    test_set: GuardTestSet, rng: np.random.Generator
) -> Iterator[tuple[str, int, Windows, Ints]]:
    sd = test_set.channel_scales[0]
    for channel in np.resize(rng.permutation(len(sd)), 10).tolist():
        x, true_classes = test_set.sample_task(rng)
        yield (
            "stuck or ramp",
            channel,
            SensorFailureHazard.draw(1, *test_set.channel_scales, rng, [channel])(x, rng),
            true_classes,
        )
        for name in SENSOR_ERRORS:
            x, true_classes = test_set.sample_task(rng)
            error = SensorErrorHazard.from_name(name, 2, sd, rng, [channel])
            yield name, channel, error(x, rng), true_classes
        for name, gain in (("dead", 0), ("reversed polarity", -1)):
            x, true_classes = test_set.sample_task(rng)
            x[:, channel] *= gain
            yield name, channel, x, true_classes
        x, true_classes = test_set.sample_task(rng)
        offset = ShiftHazard.draw(int(rng.choice([1, 2])), *test_set.channel_scales, rng).offset
        yield "whole-batch shift", channel, x + offset[:, None].astype(np.float32), true_classes


def score_sensor_faults(test_sets: Sequence[GuardTestSet], rng: np.random.Generator) -> Scores:
    """Score each fault model on one channel at a time. Coverage excludes critical channels."""
    samples = defaultdict(list)
    for test_set in test_sets:
        for name, channel, x, true_classes in _iter_sensor_failures(test_set, rng):
            (prediction,) = test_set.guard.answer([x])
            is_trusted = prediction.status != Status.UNTRUSTED
            samples[f"{name}: found"].append(float(has_hazard_finding(prediction)))
            failed_mask = np.arange(x.shape[1]) == channel
            if name != "whole-batch shift" and not is_critical(test_set.bundle, failed_mask):
                samples[f"{name}: coverage"].append(is_trusted.mean())
                is_faulty = true_classes != test_set.bundle.healthy
                samples[f"{name}: coverage of faults"].append(is_trusted[is_faulty].mean())
                samples[f"{name}: accuracy"].append((prediction.classes == true_classes).mean())
    return {name: float(np.mean(values)) for name, values in samples.items()}


def score_attacks(test_set: GuardTestSet, rng: np.random.Generator) -> Scores:
    """Score each attack kind alone, redrawn for each task, then clean batches in time order."""
    samples = defaultdict(list)
    for level, index in itertools.product([1, 2], range(_ATTACKED_TASK_COUNT)):
        intervention = INTERVENTIONS[index % len(INTERVENTIONS)]
        hazards: dict[Kind, DataHazard] = {
            Kind.ADVERSARIAL: EvasionHazard.from_level(level, test_set.bundle, rng),
            Kind.PHYSICAL: TamperingHazard.draw(level, *test_set.channel_scales, rng, intervention),
        }
        for kind, hazard in hazards.items():
            x, true_classes = test_set.sample_task(rng)
            clean = test_set.bundle.bare(x).argmax(1)
            (prediction,) = test_set.guard.answer([x := hazard(x, rng)])
            is_trusted = prediction.status != Status.UNTRUSTED
            unguarded = test_set.bundle.bare(x).argmax(1)
            metrics: dict[str, bool | Bools] = {
                "named": kind in _get_finding_kinds(prediction),
                "some hazard found": has_hazard_finding(prediction),
                "silent errors, none": find_silent_errors(
                    true_classes, clean, unguarded, Status.OK
                ),
                "silent errors, default": find_silent_errors(
                    true_classes, clean, prediction.classes, prediction.status
                ),
                "coverage": is_trusted,
            }
            for name, value in metrics.items():
                samples[f"{kind} {level}: {name}"].append(np.mean(value))
    clean_kinds = list(map(_get_finding_kinds, test_set.guard.answer(test_set.split_into_tasks())))
    return {name: float(np.mean(values)) for name, values in samples.items()} | {
        "clean batches": len(clean_kinds),
        "clean batches with either": sum(
            bool(kinds.intersection(hazards)) for kinds in clean_kinds
        ),
    }


def _get_finding_kinds(prediction: Answer) -> set[Kind]:
    return {finding.kind for finding in prediction.findings}


def count_hidden_faults(
    test_set: GuardTestSet, faulty_indices: Ints, rng: np.random.Generator
) -> Scores:
    """Count the unguarded alarms in `faulty_indices`, and those that the guard trusts as healthy.

    Without a hazard, an alarm is a fault class or `unknown`. Under a hazard, it is a fault class.
    """
    bundle, scales = test_set.bundle, test_set.channel_scales
    counts: Scores = {}
    hazards: dict[str, Callable[[Windows], Windows]] = {
        "no hazard": lambda x: x,
        "sensor failure": lambda x: SensorFailureHazard.draw(1, *scales, rng)(x, rng),
        "noise": lambda x: NoiseHazard.draw(2, *scales, rng)(x, rng),
        "shift": lambda x: ShiftHazard.draw(2, *scales, rng)(x, rng),
    }
    for name, hazard in hazards.items():
        batches = [hazard(batch) for batch in test_set.split_into_tasks()]
        predictions, x = test_set.guard.answer(batches), np.concatenate(batches)
        alarms = bundle.bare(x).argmax(1) != bundle.healthy
        if name == "no hazard":
            alarms |= bundle.unknown(x)
        is_trusted_healthy = [
            (prediction.classes == bundle.healthy) & (prediction.status != Status.UNTRUSTED)
            for prediction in predictions
        ]
        counts[f"{name}: alarms"] = int(alarms[faulty_indices].sum())
        counts[f"{name}: hidden"] = int(
            (alarms & np.concatenate(is_trusted_healthy))[faulty_indices].sum()
        )
    return counts
