"""Keeps each machine's label-free P(t), and corrects it with the labels that arrive."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fognode.serde import decode_confidence
from fognode.wire.tensors import CLASS_INDEX_DTYPE, from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Bools, Floats
from pipelines.performance_estimate import estimate_performance, fit_label_bias

RECENT_WINDOW_COUNT = 40
"""A machine's estimate covers its latest tasks, up to the one that reaches this many windows."""
MAX_LABELLED_WINDOWS = 1000


@dataclass(slots=True)
class _MachineState:
    recent_predictions: deque[pb.Prediction] = field(default_factory=deque)
    window_count: int = 0
    estimate: Sequence[float] | None = None
    """Cached until the next prediction or label."""
    labelled_tasks: dict[str, tuple[Floats, Bools]] = field(default_factory=dict)
    """By task id, oldest first: each window's confidence, and whether it was right."""
    label_bias: float = 0.0


class PerformanceTracker:
    def __init__(self) -> None:
        self._states: dict[str, _MachineState] = {}

    def reset_machine(self, machine: str) -> None:
        """Forget the predictions and labels of `machine`, which say nothing about a new bundle."""
        self._states.pop(machine, None)

    def correct_estimate(self, machine: str, result: pb.Result) -> None:
        """Revise the estimate that the node computed for `result`, if `machine` has labels."""
        if (state := self._states.get(machine)) and state.label_bias:
            for prediction in (result.prediction, result.real_result.prediction):
                if prediction.confidences:
                    prediction.estimated_f1[:] = _estimate_macro_f1([prediction], state.label_bias)

    def record_prediction(self, machine: str, prediction: pb.Prediction) -> None:
        state = self._states.get(machine) or self._states.setdefault(machine, _MachineState())
        recent, state.estimate = state.recent_predictions, None
        recent.append(prediction)
        state.window_count += len(prediction.status)
        while state.window_count - len(recent[0].status) >= RECENT_WINDOW_COUNT:
            state.window_count -= len(recent.popleft().status)

    def record_labels(self, machine: str, result: pb.Result, labels: Sequence[str]) -> None:
        if not result.prediction.confidences:
            return
        state = self._states.setdefault(machine, _MachineState())
        class_indices = from_tensor(result.prediction.probabilities).argmax(1)
        is_correct = np.array(result.class_names[:])[class_indices] == np.array(labels)
        tasks = state.labelled_tasks
        tasks.pop(result.task_id, None)
        tasks[result.task_id] = decode_confidence(result.prediction), is_correct
        confidence, is_correct = map(np.concatenate, zip(*tasks.values(), strict=True))
        window_count = len(confidence)
        while window_count - len(tasks[oldest_id := next(iter(tasks))][0]) >= MAX_LABELLED_WINDOWS:
            window_count -= len(tasks.pop(oldest_id)[0])
        latest = slice(-MAX_LABELLED_WINDOWS, None)
        state.label_bias = fit_label_bias(confidence[latest], is_correct[latest])
        state.estimate = None

    def get_estimate(self, machine: str) -> Sequence[float]:
        """Return the macro-F1 and its interval, or nothing if the latest task was unguarded."""
        state = self._states.get(machine)
        if not (state and state.recent_predictions and state.recent_predictions[-1].confidences):
            return ()
        if state.estimate is None:
            class_count = state.recent_predictions[-1].probabilities.shape[1]
            predictions = [
                each
                for each in state.recent_predictions
                if each.probabilities.shape[1] == class_count
            ]
            state.estimate = _estimate_macro_f1(predictions, state.label_bias)
        return state.estimate


def _estimate_macro_f1(predictions: Sequence[pb.Prediction], label_bias: float) -> Sequence[float]:
    return estimate_performance(
        np.frombuffer(b"".join(each.classes for each in predictions), CLASS_INDEX_DTYPE),
        np.concatenate([from_tensor(each.probabilities) for each in predictions]),
        np.concatenate([decode_confidence(each) for each in predictions]),
        label_bias,
    )
