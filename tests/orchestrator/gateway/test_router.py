"""The router and its components, without gRPC: invalid node messages, and shadow leases."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fognode.sources.config import MachineSources, SourceConfig
from fognode.window_store import WindowStore
from fognode.wire.errors import PlantError
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.tensors import CLASS_INDEX_DTYPE, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.events import EventQueue, SourceStatusChanged
from orchestrator.core.injections import InjectionTracker
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.core.standing import ProbeNode, ReloadBundle
from orchestrator.diagnosis.incident_tracker import IncidentTracker
from orchestrator.gateway.agent_reports import AGENT_OFFLINE_TIMEOUT_S
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.router import Router
from orchestrator.gateway.shadow_machines import ShadowLeaseManager
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history import reader
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from tests.orchestrator.history.history_builder import commit_pending_rows


@pytest.fixture
def harness(task_generator, tmp_path):
    digest = BundleMetadata.create_archive(task_generator.bundle, tmp_path).digest
    time = SimpleNamespace(now=100.0)
    sources = MachineSources(source=SourceConfig(folder=tmp_path, agent="a"))
    machine = MachineConfig(
        digest,
        RoutingConfig("a", Reflexes()),
        resolve_policy("default"),
        MitigationResources(),
        sources=sources,
    )
    policies = {name: (resolve_policy(name), Reflexes()) for name in ("none", "default")}
    plant = PlantConfig({"m": machine}, tmp_path, tmp_path / "history.sqlite", policies=policies)
    history, events, clock = HistoryWriter(plant.history_path), EventQueue(), lambda: time.now
    bundles = BundleRegistry(plant, history)
    result_processor = ResultProcessor(
        plant.machines, history, WindowStore(tmp_path), InjectionTracker(), events, clock
    )
    tasks = TaskManager(bundles, history, result_processor, clock)
    router = Router(bundles, tasks, result_processor, events, history, {"a", "b"}, clock)
    for node in "ab":
        router.attach_node(NodeConnection(node, False))
        router.handle_node_message(router.connections[node], pb.NodeEvents(loaded=[digest]))

    def read_results():
        commit_pending_rows(history)
        return {
            name: stored.result
            for name, stored in reader.read_results(history.read_connection).items()
        }

    def build_prediction(classes, kinds=()):
        return pb.Prediction(
            classes=np.array(classes, CLASS_INDEX_DTYPE).tobytes(),
            status=bytes(len(classes)),
            probabilities=to_tensor(np.zeros((len(classes), len(task_generator.bundle.classes)))),
            findings=[pb.Finding(kind=kind) for kind in kinds],
        )

    def send_agent_results(node, *predictions):
        results = (
            pb.Result(
                task_id=str(index), prediction=prediction, class_names=task_generator.bundle.classes
            )
            for index, prediction in enumerate(predictions)
        )
        reports = [pb.AgentResult(machine="m", result=result) for result in results]
        router.handle_node_message(router.connections[node], pb.NodeEvents(agent_results=reports))

    return SimpleNamespace(
        router=router,
        bundles=bundles,
        history=history,
        events=events,
        policies=policies,
        time=time,
        read_results=read_results,
        build_prediction=build_prediction,
        send_agent_results=send_agent_results,
        start_lease_manager=lambda: ShadowLeaseManager(plant, router.set_shadows, clock),
    )


@pytest.mark.parametrize(("classes", "kinds"), [([], []), ([0, 0], []), ([99], []), ([0], ["new"])])
def test_malformed_prediction_is_retried_on_another_node(harness, batch, classes, kinds):
    task = pb.Task(id="t", machine="m", windows=to_tensor(batch.windows[:1]), timeout_s=30)
    invalid_task = pb.Task(
        id="invalid",
        machine="m",
        windows=pb.Tensor(shape=[0, 2**31, 2**31]),
        columns=["a"],
        timeout_s=30,
    )
    harness.router.submit_tasks(
        [TaskRequest.from_task(task), TaskRequest.from_task(invalid_task)],
        AsyncOutbox(),
        allow_shadows=False,
    )
    for number, node, prediction in (
        (1, "a", harness.build_prediction(classes, kinds)),
        (2, "b", harness.build_prediction([0])),
    ):
        harness.router.handle_node_message(
            harness.router.connections[node],
            pb.NodeEvents(
                attempt_results=[pb.AttemptResult(attempt=number, prediction=prediction)]
            ),
        )
    assert {name: result.node for name, result in harness.read_results().items()} == {"t": "b"}


def test_agent_result_is_dropped_if_unassigned_and_failed_if_malformed(harness):
    harness.send_agent_results(
        "b",
        harness.build_prediction([0]),
        harness.build_prediction([0]),
        harness.build_prediction([0]),
    )
    harness.send_agent_results("a", harness.build_prediction([0]), harness.build_prediction([99]))
    assert [(r.node, r.error.code) for r in harness.read_results().values()] == [
        ("a", ""),
        ("a", "node_error"),
    ]


def test_agent_backlog_in_one_message_keeps_each_alarm_and_incident(harness, task_generator):
    healthy = task_generator.bundle.healthy
    fault_episode = [harness.build_prediction([1 - healthy] * 9, ["noise"])] * 2 + [
        harness.build_prediction([healthy] * 40)
    ] * 9
    harness.send_agent_results("a", *fault_episode * 2)
    harness.read_results()
    assert harness.history.read_connection.execute("SELECT count(*) FROM alarms").fetchone() == (2,)
    assert len(IncidentTracker({"m": Reflexes()}).process_events(harness.events, [])) == 2


def test_source_on_offline_agent_reports_error_even_if_drained(harness):
    harness.router.run_maintenance({"a", "b"})
    harness.router.set_node_drained("a", True)
    harness.router.detach_node(harness.router.connections["a"])
    harness.time.now += AGENT_OFFLINE_TIMEOUT_S + 1
    harness.router.run_maintenance({"a", "b"})
    (event,) = (r for r in harness.events if isinstance(r, SourceStatusChanged))
    assert (event.machine, "a is offline" in event.error) == ("m", True)


def test_node_is_ready_after_load_error_for_unused_bundle(harness):
    active = harness.bundles.active_bundles["m"]
    harness.router.activate_bundle("m", replace(active, digest="retired"))
    harness.router.activate_bundle("m", active)
    assert "a" not in harness.router.list_ready_nodes()
    harness.router.handle_node_message(
        harness.router.connections["a"],
        pb.NodeEvents(load_errors=[pb.BundleLoadError(bundle="retired")]),
    )
    assert "a" in harness.router.list_ready_nodes()


def build_lease(lease_id="first", lease_s=30, policies=("default",)):
    return pb.ShadowLease(id=lease_id, lease_s=lease_s, policies=policies)


def test_shadows_exist_until_their_last_lease_is_released_or_expires(harness):
    leases = harness.start_lease_manager()
    assert set(harness.bundles.machines) == {"m"}
    leases.renew_lease(build_lease(policies=["none", "default"]))
    leases.renew_lease(build_lease("second"))
    assert set(harness.bundles.machines) == {"m", "m@none", "m@default", "m@witness"}
    harness.time.now += 20
    leases.renew_lease(build_lease("second"))
    leases.renew_lease(build_lease(lease_s=0))
    harness.time.now += 29
    leases.remove_expired_leases()
    assert set(harness.bundles.machines) == {"m", "m@default", "m@witness"}
    harness.time.now += 2
    leases.remove_expired_leases()
    assert set(harness.bundles.machines) == set(harness.bundles.active_bundles) == {"m"}


def test_restarted_lease_manager_restores_only_unreleased_leases(harness):
    leases = harness.start_lease_manager()
    leases.renew_lease(build_lease(policies=["none"]))
    leases.renew_lease(build_lease("second"))
    leases.renew_lease(build_lease(lease_s=0))
    harness.router.set_shadows({})
    harness.time.now += 1000
    harness.start_lease_manager().remove_expired_leases()
    assert set(harness.bundles.machines) == {"m", "m@default", "m@witness"}


def test_restarted_lease_manager_skips_only_the_lease_with_a_removed_policy(harness):
    leases = harness.start_lease_manager()
    leases.renew_lease(build_lease(policies=["default"]))
    leases.renew_lease(build_lease("second", policies=["none"]))
    harness.router.set_shadows({})
    del harness.policies["default"]
    harness.start_lease_manager()
    assert set(harness.bundles.machines) == {"m", "m@none", "m@witness"}


@pytest.mark.parametrize(
    ("lease", "code"),
    [
        (build_lease(policies=["orchestrator.mitigation.policies:FairPolicy"]), "unknown_policy"),
        (build_lease(lease_s=float("nan")), "bad_lease"),
    ],
)
def test_invalid_lease_is_rejected(harness, lease, code):
    with pytest.raises(PlantError, match=code):
        harness.start_lease_manager().renew_lease(lease)
    assert set(harness.bundles.machines) == {"m"}


def test_shadows_follow_a_rollout_of_their_base_machine(harness):
    leases, bundle = (
        harness.start_lease_manager(),
        replace(harness.bundles.active_bundles["m"], digest="new"),
    )
    leases.renew_lease(build_lease())
    harness.router.activate_bundle("m", bundle)
    assert set(harness.bundles.active_bundles.values()) == {bundle}
    leases.renew_lease(build_lease("second", policies=["none"]))
    assert harness.bundles.active_bundles["m@none"] == bundle


def test_removing_a_shadow_fails_its_open_task_and_ignores_late_messages(harness, batch):
    leases = harness.start_lease_manager()
    leases.renew_lease(build_lease())
    task = pb.Task(id="t", machine="m@default", windows=to_tensor(batch.windows[:1]), timeout_s=30)
    harness.router.submit_tasks([TaskRequest.from_task(task)], AsyncOutbox(), allow_shadows=True)
    harness.router.apply_command(ProbeNode("a", "m@default"))
    leases.renew_lease(build_lease(lease_s=0))
    late_results = [
        pb.AttemptResult(attempt=1, prediction=harness.build_prediction([0])),
        pb.AttemptResult(attempt=2),
    ]
    harness.router.handle_node_message(
        harness.router.connections["a"], pb.NodeEvents(attempt_results=late_results)
    )
    harness.router.apply_command(ProbeNode("a", "m@default"))
    harness.router.apply_command(ReloadBundle("a", "m@default"))
    assert harness.read_results()["t"].error.code == "unknown_machine"
    assert [node.open_attempts for node in harness.router.list_node_statuses()] == [0, 0]
