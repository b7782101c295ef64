"""The gateway and a real executor in one process: drills, context, scores and labels."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from fognode.bundle_cache import BundleCache
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.machine_alarms import ALARM_ADAPTER
from fognode.telemetry.sampler import TelemetrySampler
from fognode.window_store import WindowStore, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.result import Result
from fognode.wire.tensors import encode_times, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.events import BatchChecked, EventQueue
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.injections import InjectionTracker
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.core.standing import Action, ActiveMitigation, ApplyMitigation
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.label_validation import normalize_labels
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.request_validation import TaskRequest, reshape_request
from orchestrator.gateway.response_validation import validate_prediction
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.router import Router
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history import reader
from orchestrator.history.results import ResultFilter, iter_result_pages
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.monitoring.result_export import build_npz_arrays
from orchestrator.serving.bundle_archive import BundleMetadata, get_archive_path
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from pipelines.bundle import Bundle
from pipelines.guard.guard import Guard
from tests.orchestrator.history.history_builder import T0, commit_pending_rows

BUNDLE = Bundle.open(Path(__file__).parents[2] / "formats/samples/1/bundle")
HEALTHY = BUNDLE.reference.x[BUNDLE.reference.y == BUNDLE.healthy][:40]
FAULTY = BUNDLE.reference.x[BUNDLE.reference.y != BUNDLE.healthy][:10]
FAULT_NAME = BUNDLE.classes[1 - BUNDLE.healthy]
SINGULAR_HAZARD = pb.Hazard(
    effect=pb.Hazard.SINGULAR, pipelines=BUNDLE.pipelines, constant_class=BUNDLE.healthy
)
DATA_HAZARDS = [
    pb.Hazard(effect=pb.Hazard.CORRUPT_DATA, kind=kind, level=2, channels=channels, seed=1)
    for kind, channels in [("sensor_failure", [0, 1, 2]), ("noise", []), ("shift", [])]
]


class InProcessPlant:
    """The machines `press` and `donor`, on the nodes `a` and `b`, which share one executor."""

    def __init__(self, directory):
        digest = BundleMetadata.create_archive(BUNDLE, directory).digest
        routing, policy = RoutingConfig("a", Reflexes()), resolve_policy("default")
        self.machine = MachineConfig(digest, routing, policy, MitigationResources(("donor",)))
        machines = dict.fromkeys(("press", "donor"), self.machine)
        config = PlantConfig(machines, directory, directory / "history.sqlite")
        self.history, self.events = HistoryWriter(config.history_path), EventQueue()
        self.window_store, self.injections = WindowStore(directory), InjectionTracker()
        bundles, clock = BundleRegistry(config, self.history), lambda: T0
        self.processor = ResultProcessor(
            machines, self.history, self.window_store, self.injections, self.events, clock
        )
        tasks = TaskManager(bundles, self.history, self.processor, clock)
        self.router = Router(
            bundles, tasks, self.processor, self.events, self.history, {"a", "b"}, clock
        )
        cache = BundleCache(directory, lambda _: get_archive_path(directory, digest).read_bytes())
        self.hazards, self.task_count = ActiveHazards(), 0
        self.executor = InferenceExecutor(cache, TelemetrySampler(), self.hazards)
        self.executor.load_bundle(digest)
        for node in "ab":
            self.router.attach_node(connection := NodeConnection(node, True))
            self.router.handle_node_message(connection, pb.NodeEvents(loaded=[digest]))

    def inject_hazard(self, hazard, machine="press"):
        lease = pb.Hazard(machines=[machine], lease_s=600)
        lease.MergeFrom(hazard)
        self.hazards.start_lease(lease)
        self.injections.start_or_extend_injection(machine, False, hazard.kind, T0, 600)

    def apply_mitigation(self, action, target=""):
        self.router.apply_command(ApplyMitigation(ActiveMitigation("i", action, "press", target)))

    def submit_task(self, windows, machine="press", **fields):
        """Return the task's id, and a queue that receives its result."""
        self.task_count += 1
        task_id, replies = str(self.task_count), AsyncOutbox()
        task = pb.Task(
            id=task_id, machine=machine, windows=to_tensor(windows), timeout_s=30, **fields
        )
        self.router.submit_tasks([TaskRequest.from_task(task)], replies, allow_shadows=True)
        return task_id, replies

    def run_node(self, node):
        connection = self.router.connections[node]
        frame = NodeCommandFrame.from_bytes(take_message(connection.outbox).to_bytes())
        for reply in self.executor.run_commands(frame):
            self.router.handle_node_message(connection, reply)
        commit_pending_rows(self.history)

    def predict(self, windows, machine="press", **fields):
        task_id, _ = self.submit_task(windows, machine, **fields)
        self.run_node("a")
        if any(node.open_attempts for node in self.router.list_node_statuses() if node.name == "b"):
            self.run_node("b")  # The retry after all pipelines failed their probe on `a`.
        return Result.from_proto(reader.read_results(self.history.read_connection)[task_id].result)

    def read_real_alarms(self):
        rows = self.history.read_connection.execute("SELECT alarm FROM alarms WHERE NOT drill")
        return [ALARM_ADAPTER.validate_json(text) for (text,) in rows]


def take_message(outbox):
    async def take():
        return await asyncio.wait_for(anext(aiter(outbox)), 30)

    return asyncio.run(take())


@pytest.fixture
def plant(tmp_path):
    return InProcessPlant(tmp_path)


@pytest.fixture
def guard_contexts(monkeypatch):
    """The `context` of each batch that a guard receives."""
    contexts, answer = [], Guard.answer

    def record_context(*arguments, context, **keywords):
        contexts.extend(context)
        return answer(*arguments, context=context, **keywords)

    monkeypatch.setattr(Guard, "answer", record_context)
    return contexts


@pytest.mark.parametrize(
    ("hazard", "action", "target"),
    [
        *((hazard, None, "") for hazard in (SINGULAR_HAZARD, *DATA_HAZARDS)),
        (pb.Hazard(effect=pb.Hazard.CORRUPT_OUTPUT), None, ""),
        *(
            (pb.Hazard(effect=pb.Hazard.SINGULAR, pipelines=BUNDLE.pipelines, mode=mode), None, "")
            for mode in ("nan", "random", "inverted")
        ),
        (SINGULAR_HAZARD, Action.BENCH_PIPELINE, next(iter(BUNDLE.pipelines))),
        (SINGULAR_HAZARD, Action.BORROW_PIPELINES, "donor"),
        (DATA_HAZARDS[0], Action.BORROW_DATA, "donor"),
    ],
)
def test_fault_during_drill_raises_real_alarm_and_is_exported(plant, hazard, action, target):
    tasks = [FAULTY, HEALTHY, HEALTHY]
    expected = [Guard(BUNDLE).answer([windows])[0] for windows in tasks]
    plant.predict(HEALTHY, "donor")
    plant.inject_hazard(hazard)
    if action:
        plant.apply_mitigation(action, target)
    assert all(plant.predict(windows).drill for windows in tasks)
    (alarm,) = plant.read_real_alarms()
    assert (alarm.faults, alarm.trusted, alarm.closed_at) == ((FAULT_NAME,), True, T0)
    (page,) = iter_result_pages(plant.history.read_connection, ResultFilter(["press"]))
    for row, answer in zip(page, expected, strict=True):
        result = Result.from_proto(row.result)
        assert (result.drill, result.classes.tolist()) == (False, answer.classes.tolist())
        assert list(row.result.prediction.status) == answer.status.tolist()
        np.testing.assert_allclose(result.anomaly_score, answer.anomaly_score, rtol=1e-5)
    assert plant.processor.build_machine_status("press").prediction_count == len(tasks)


def test_drill_opens_no_real_alarm_and_stores_untouched_windows(plant, tmp_path):
    plant.inject_hazard(DATA_HAZARDS[0])
    with plant.window_store:
        result = plant.predict(HEALTHY, window_observed_at=encode_times(np.arange(40)))
    assert (result.status != "ok", result.real_result.status) == (True, "ok")
    assert plant.read_real_alarms() == []
    arrays = build_npz_arrays(
        load_windows(tmp_path, "press"),
        ResultFilter(),
        None,
        labelled_only=False,
        trust_predictions=False,
    )
    np.testing.assert_array_equal(arrays["x"], HEALTHY)
    np.testing.assert_array_equal(arrays["anomaly_score"], result.real_result.anomaly_score)
    assert arrays["top_channels"].tolist() == result.real_result.top_channels
    assert arrays["observed_at"][:2].astype(str).tolist() == ["NaT", "1970-01-01T00:00:01.000"]
    (event,) = (event for event in plant.events if isinstance(event, BatchChecked))
    assert Topic.SOURCE in [Topic.from_kind(finding.kind) for finding in event.findings]


@pytest.mark.parametrize("action", [Action.BORROW_DATA, Action.BORROW_PIPELINES])
def test_substituted_task_has_a_real_result_if_the_hazard_is_on_another_node(plant, action):
    plant.predict(HEALTHY, "donor")
    plant.apply_mitigation(action, "donor")
    assert plant.predict(FAULTY).real_result is None
    plant.injections.start_or_extend_injection("press", False, "noise", T0, 600)
    result = plant.predict(FAULTY)
    assert result.drill
    assert (result.real_result.status, set(result.real_result.labels)) == ("ok", {FAULT_NAME})


def test_shadow_machine_has_no_real_result(plant):
    shadow = MachineConfig(**vars(plant.machine) | {"shadow_of": "press"})
    plant.router.set_shadows({"press@default": shadow})
    plant.inject_hazard(SINGULAR_HAZARD, "press@default")
    result = plant.predict(FAULTY, "press@default")
    assert (result.drill, result.real_result, plant.read_real_alarms()) == (True, None, [])


def test_persistent_real_sensor_failure_during_drill_is_a_real_incident(plant):
    plant.inject_hazard(SINGULAR_HAZARD)
    windows, incident = HEALTHY.copy(), Incident(Topic.SOURCE, "press", "a", T0, ())
    windows[:, 0] = np.nan
    for _ in range(Reflexes().opens_after):
        assert plant.injections.is_caused_by_injection(incident, T0)
        plant.predict(windows)
    assert not plant.injections.is_caused_by_injection(incident, T0)
    assert plant.injections.is_caused_by_injection(
        Incident(Topic.PIPELINES, "press", "a", T0, ()), T0
    )


def test_alarm_names_the_deviant_sensor_and_the_time_of_its_window(plant):
    windows, (sd, _) = HEALTHY[:10].copy(), BUNDLE.reference.compute_channel_statistics()
    windows[:, 1] += 20 * sd[1]
    result = plant.predict(windows, window_observed_at=encode_times(1000.0 + np.arange(10)))
    assert (result.anomaly_score > 1).all()
    assert {names[0] for names in result.top_channels} == {BUNDLE.channels[1]}
    (alarm,) = plant.read_real_alarms()
    sensor = alarm.sensors[0]
    assert (sensor.channel, sensor.statistic, alarm.observed_at) == (
        BUNDLE.channels[1],
        "mean",
        1004.0,
    )
    assert sensor.observed == pytest.approx(windows[:, 1].mean(), abs=3 * sd[1])
    assert sensor.expected == pytest.approx(HEALTHY[:, 1].mean(), abs=5 * sd[1])


@pytest.mark.parametrize("context", [None, HEALTHY[:0], HEALTHY[:15]])
def test_context_reaches_the_guard_on_a_retry(plant, guard_contexts, context):
    plant.submit_task(FAULTY, context=None if context is None else to_tensor(context))
    plant.router.detach_node(plant.router.connections["a"])
    plant.run_node("b")
    (received,) = guard_contexts
    assert (received is None) == (context is None)
    np.testing.assert_array_equal(received, context)


def test_standby_windows_get_the_standby_context(plant, guard_contexts):
    plant.apply_mitigation(Action.USE_STANDBY)
    contexts = {"context": to_tensor(HEALTHY[:3]), "standby_context": to_tensor(HEALTHY[3:5])}
    plant.predict(FAULTY, standby=to_tensor(FAULTY), **contexts)
    standby_context, source_check_context = guard_contexts
    np.testing.assert_array_equal(standby_context, HEALTHY[3:5])
    np.testing.assert_array_equal(source_check_context, HEALTHY[:3])


@pytest.mark.parametrize("hazard", DATA_HAZARDS)
def test_data_hazard_corrupts_only_the_drill_context(plant, guard_contexts, hazard):
    plant.inject_hazard(hazard)
    plant.predict(FAULTY, context=to_tensor(HEALTHY[:15]))
    drill_context, real_context = guard_contexts
    assert not np.array_equal(drill_context, HEALTHY[:15])
    np.testing.assert_array_equal(real_context, HEALTHY[:15])
    assert plant.predict(FAULTY, context=to_tensor(HEALTHY[:0])).drill


def test_resent_task_with_another_context_gets_the_stored_result(plant):
    plant.predict(FAULTY, context=to_tensor(HEALTHY[:15]))
    plant.task_count = 0
    _, replies = plant.submit_task(FAULTY, context=to_tensor(HEALTHY[:0]))
    assert take_message(replies).results[0].HasField("prediction")


@pytest.mark.parametrize(
    "fields",
    [
        {"context": to_tensor(HEALTHY[:, :2])},
        {"context": pb.Tensor(shape=HEALTHY.shape)},
        {"context": to_tensor(HEALTHY), "standby_context": pb.Tensor()},
        {"window_observed_at": encode_times([T0])},
    ],
)
def test_malformed_context_or_times_are_rejected(plant, fields):
    _, replies = plant.submit_task(FAULTY, **fields)
    assert take_message(replies).results[0].error.code in ("wrong_shape", "bad_task")


@pytest.mark.parametrize(
    "fields",
    [
        {"anomaly_scores": b"\0" * 3},
        {"anomaly_scores": np.float32("nan").tobytes()},
        {"deviations": b"\0" * 14},
        {"deviations": b"\1" + b"\0" * 14},
        {"deviations": b"\0" * 6 + b"\7" + b"\0" * 8},
    ],
)
def test_malformed_scores_are_a_violation(fields):
    prediction = pb.Prediction(
        classes=b"\0\0",
        status=b"\0",
        probabilities=to_tensor([[1]]),
        anomaly_scores=b"\0" * 4,
        deviations=b"\0" * 15,
        deviation_channels=["a"],
    )
    assert validate_prediction(prediction, 1, 1) == ""
    prediction.MergeFrom(pb.Prediction(**fields))
    assert validate_prediction(prediction, 1, 1)


def test_table_may_omit_an_optional_channel():
    bundle = BundleMetadata("", ("count", "flow"), 1, ("x",), None, (), ("count",))
    task = pb.Task(windows=to_tensor([[2], [3]]), columns=["flow"])
    windows = reshape_request(TaskRequest.from_task(task), bundle).to_array()
    np.testing.assert_array_equal(windows[..., 0], [[np.nan, 2], [np.nan, 3]])


@pytest.mark.parametrize(
    ("label", "suggestion"),
    [("helthy", "healthy"), ("Laek", "leak"), ("leaks", "leak"), ("OK", "healthy")],
)
def test_misspelt_label_is_rejected_unless_new_classes_are_allowed(label, suggestion):
    classes = ["healthy", "leak"]
    with pytest.raises(PlantError, match=f"no class '{label}'. Did you mean '{suggestion}'"):
        normalize_labels([label], classes, 2, allow_new_classes=False)
    assert normalize_labels([label], classes, 2, allow_new_classes=True) == [label] * 2


def test_distinct_label_is_kept_as_a_new_class():
    labels = normalize_labels([" wear", "LEAK"], ["healthy", "leak"], 2, allow_new_classes=False)
    assert labels == ["wear", "leak"]
