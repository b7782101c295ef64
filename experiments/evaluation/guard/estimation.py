"""Scores the label-free estimate of macro-F1 against the truth, beside CBPE and DLE."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.isotonic import IsotonicRegression

from experiments.evaluation.guard_metrics import (
    SCENARIO_LEVELS,
    WINDOWS_PER_TASK,
    GuardTestSet,
    build_scenario,
)
from experiments.evaluation.measurements import Measurement
from experiments.evaluation.workspace import Workspace
from orchestrator.monitoring.resilience import DEFAULT_THRESHOLD
from pipelines.arrays import DataHazard, Floats, Ints, Windows
from pipelines.bundle import Bundle
from pipelines.guard.answer import Answer, Status, estimate_answers
from pipelines.guard.batches import predict_batches
from pipelines.hazards.catalogue import RANGES_BY_NAME
from pipelines.hazards.data_hazards import NoiseHazard, SensorFailureHazard, ShiftHazard
from pipelines.hazards.sensor_errors import UNSEEN_SENSOR_ERRORS, SensorErrorHazard
from pipelines.hazards.tampering import TamperingHazard
from pipelines.kinds import Kind
from pipelines.metrics import compute_macro_f1
from pipelines.performance_estimate import estimate_performance

_SEED = 2027
_FACTORIAL_REPLICATES, _SWEEP_REPLICATES = 2, 4
_SWEPT_KINDS: Mapping[Kind, Callable[..., DataHazard]] = {
    Kind.SENSOR_FAILURE: SensorFailureHazard.draw,
    Kind.NOISE: NoiseHazard.draw,
    Kind.SHIFT: ShiftHazard.draw,
}


@dataclass(frozen=True)
class _Task:
    windows: Windows
    true_classes: Ints
    answer: Answer


type _Estimator = Callable[[_Task], float]


def evaluate_estimate(name: str, workspace: Workspace) -> list[Measurement]:
    guard, test, _ = workspace.prepare_labelled_case(name)
    test_set, rng = GuardTestSet(guard, test), np.random.default_rng(_SEED)
    task_groups = {
        "factorial": list(_iter_factorial_tasks(test_set, rng)),
        "sweeps": _run_tasks(test_set, _iter_fair_sweeps(test_set, rng), rng),
        "unseen generators": _run_tasks(test_set, _iter_unseen_sweeps(test_set, rng), rng),
    }
    task_groups["no hazard, in time order"] = [
        _Task(test.x[batch.window_indices], test_set.y[batch.window_indices], batch.answer)
        for batch in predict_batches(guard, test, WINDOWS_PER_TASK)
    ]
    baselines = _fit_baselines(guard.bundle)
    tasks = [task for group in task_groups.values() for task in group]
    return [
        *(
            _measure_error(f"Mean absolute error, {key}", group, baselines["CBPE"])
            for key, group in task_groups.items()
        ),
        *_measure_estimates(tasks, baselines),
    ]


def _iter_factorial_tasks(test_set: GuardTestSet, rng: np.random.Generator) -> Iterator[_Task]:
    for levels in np.tile(SCENARIO_LEVELS, (_FACTORIAL_REPLICATES, 1)):
        scenario = build_scenario(test_set, levels, rng)
        (answer,) = test_set.guard.answer([scenario.windows], scenario.pipelines)
        yield _Task(scenario.windows, scenario.true_classes, answer)


def _iter_strengths(name: str) -> Iterator[float]:
    for strength in RANGES_BY_NAME[name].list_sweep_strengths():
        yield from [strength] * _SWEEP_REPLICATES


def _iter_fair_sweeps(test_set: GuardTestSet, rng: np.random.Generator) -> Iterator[DataHazard]:
    for kind, draw_hazard in _SWEPT_KINDS.items():
        for strength in _iter_strengths(kind):
            yield draw_hazard(2, *test_set.channel_scales, rng, strength=strength)


def _iter_unseen_sweeps(test_set: GuardTestSet, rng: np.random.Generator) -> Iterator[DataHazard]:
    """Every other error is in the channel on which the pipelines rely most."""
    sd, mean = test_set.channel_scales
    main_channel = int(test_set.bundle.channel_reliance.argmax())
    for name in UNSEEN_SENSOR_ERRORS:
        for index, strength in enumerate(_iter_strengths(name)):
            yield SensorErrorHazard.from_name(
                name, 1, sd, rng, [main_channel][index % 2 :], strength
            )
    for strength in _iter_strengths(Kind.PHYSICAL):
        yield TamperingHazard.draw(1, sd, mean, rng, strength=strength)


def _run_tasks(
    test_set: GuardTestSet, hazards: Iterator[DataHazard], rng: np.random.Generator
) -> list[_Task]:
    tasks = []
    for hazard in hazards:
        windows, true_classes = test_set.sample_task(rng)
        windows = hazard(windows, rng)
        tasks.append(_Task(windows, true_classes, test_set.guard.answer([windows])[0]))
    return tasks


def _fit_baselines(bundle: Bundle) -> dict[str, _Estimator]:
    """CBPE and DLE are fitted to the held-out reference windows, as NannyML fits them."""
    reference = bundle.reference
    x, y = reference.x[reference.unseen], reference.y[reference.unseen]
    probabilities = bundle.bare(x)
    is_correct = probabilities.argmax(1) == y

    def build_inputs(windows: Windows, probabilities: Floats) -> Floats:
        return np.hstack([windows.mean(2), windows.std(2), probabilities])

    isotonic = IsotonicRegression(out_of_bounds="clip").fit(probabilities.max(1), is_correct)
    regressor = HistGradientBoostingRegressor(max_iter=30, random_state=0)
    regressor.fit(build_inputs(x, probabilities), is_correct)

    def run_cbpe(task: _Task, classes: Ints) -> float:
        confidence = isotonic.predict(task.answer.probabilities.max(1))
        return estimate_performance(classes, task.answer.probabilities, confidence).macro_f1

    def run_dle(task: _Task) -> float:
        probabilities = task.answer.probabilities
        confidence = regressor.predict(build_inputs(task.windows, probabilities))
        return estimate_performance(probabilities.argmax(1), probabilities, confidence).macro_f1

    return {
        "CBPE": lambda task: run_cbpe(task, task.answer.probabilities.argmax(1)),
        "CBPE that counts `unknown` as wrong": lambda task: run_cbpe(task, task.answer.classes),
        "DLE": run_dle,
        "share of trusted windows": lambda task: np.mean(
            task.answer.status < Status.UNTRUSTED
        ).item(),
        "always 1": lambda _: 1.0,
    }


def _compute_true_scores(tasks: list[_Task]) -> Floats:
    return np.array([compute_macro_f1(task.true_classes, task.answer.classes) for task in tasks])


def _compute_error(tasks: list[_Task], estimator: _Estimator) -> float:
    return float(np.abs(_compute_true_scores(tasks) - list(map(estimator, tasks))).mean())


def _measure_error(name: str, tasks: list[_Task], baseline: _Estimator) -> Measurement:
    estimates = estimate_answers([task.answer for task in tasks])
    error = float(np.abs(_compute_true_scores(tasks) - estimates[:, 0]).mean())
    return Measurement(name, error, len(tasks), baseline=_compute_error(tasks, baseline))


def _measure_estimates(
    tasks: list[_Task], baselines: Mapping[str, _Estimator]
) -> Iterator[Measurement]:
    scores, task_count = _compute_true_scores(tasks), len(tasks)
    values, lows, highs = estimate_answers([task.answer for task in tasks]).T
    error = float(np.abs(scores - values).mean())
    errors = {name: _compute_error(tasks, estimator) for name, estimator in baselines.items()}
    yield Measurement("Mean absolute error", error, task_count, ("<=", 0.06), errors["CBPE"])
    yield Measurement("Relative to CBPE's", error / errors["CBPE"], task_count, ("<=", 0.5))
    for name, baseline_error in errors.items():
        yield Measurement(f"Mean absolute error, {name}", baseline_error, task_count)
    has_dip, shows_dip = scores < DEFAULT_THRESHOLD, values < DEFAULT_THRESHOLD
    yield Measurement.from_mask("Tasks with a false dip", shows_dip & ~has_dip, ("<=", 0.05))
    yield Measurement.from_mask("True dips seen", shows_dip[has_dip], (">=", 0.8))
    yield Measurement.from_mask(
        "Intervals that hold the truth", (lows <= scores) & (scores <= highs)
    )
    yield Measurement("Mean width of the interval", float((highs - lows).mean()), task_count)
