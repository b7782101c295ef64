import numpy as np
import pytest

from fognode.serde import fill_estimates, fill_prediction
from fognode.wire.result import Result
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.performance_tracker import MAX_LABELLED_WINDOWS, PerformanceTracker
from orchestrator.history.results import list_labelled_results
from pipelines.guard.answer import Answer
from tests.orchestrator.history.history_builder import T0, HistoryBuilder


def build_result(classes, task_id="t"):
    classes = np.array(classes)
    answer = Answer(
        classes,
        np.eye(2)[classes],
        np.zeros(len(classes), int),
        confidence=np.full(len(classes), 0.99),
    )
    result = pb.Result(task_id=task_id, class_names=["healthy", "leak"])
    fill_prediction(result.prediction, answer, (), pb.Tensor())
    fill_estimates([result.prediction], [answer])
    return result


def test_machine_estimate_pools_its_latest_windows():
    tracker = PerformanceTracker()
    assert not tracker.get_estimate("press")
    for classes in [-1] * 60 + [0, 1] * 10:
        tracker.record_prediction("press", build_result([classes]).prediction)
    assert tracker.get_estimate("press")[0] == pytest.approx(0.75, abs=0.02)
    tracker.record_prediction("press", build_result([0, 1] * 20).prediction)
    assert tracker.get_estimate("press")[0] == pytest.approx(0.99, abs=0.002)


def test_labels_correct_later_estimates_until_newer_labels_or_a_rollout():
    tracker, classes = PerformanceTracker(), [0, 1] * 20

    def get_next_estimate(machine="press"):
        tracker.correct_estimate(machine, result := build_result(classes))
        return Result.from_proto(result).estimated_f1

    def label_tasks(count, labels):
        for index in range(count):
            tracker.record_labels(
                "press", build_result(classes, f"{labels[0]}{index}"), labels * 20
            )

    label_tasks(10, ["leak", "leak"])
    assert get_next_estimate() == pytest.approx(0.5, abs=0.04)
    assert get_next_estimate("lathe") > 0.98
    label_tasks(MAX_LABELLED_WINDOWS // 40, ["healthy", "leak"])
    assert get_next_estimate() > 0.98
    label_tasks(10, ["leak", "leak"])
    tracker.reset_machine("press")
    assert get_next_estimate() > 0.98


def test_restart_restores_only_the_labels_of_the_active_bundle(tmp_path):
    history = HistoryBuilder(tmp_path)
    for second in range(4):
        history.add_result(f"t{second}", T0 + second, truth=(0,))
    history.add_result("unlabelled", T0 + 5)
    history.insert_row(
        "bundle_changes", machine="press", at=T0 + 1.5, previous_bundle="", failed_bundle=""
    )
    assert [row.task_id for row in list_labelled_results(history.database)] == ["t2", "t3"]
