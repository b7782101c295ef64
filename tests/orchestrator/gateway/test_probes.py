"""Scheduled probes with real executors, the router, diagnosis and mitigation, on a manual clock."""

import asyncio
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest

from fognode.bundle_cache import BundleCache
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.probes.monitor import MAX_PROBE_AGE_S
from fognode.telemetry.sampler import TelemetrySampler
from fognode.window_store import WindowStore, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.result import Result
from fognode.wire.tensors import to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.events import EventQueue, ProbeCompleted
from orchestrator.core.incidents import Topic
from orchestrator.core.injections import InjectionTracker
from orchestrator.core.policy import MitigationResources
from orchestrator.core.standing import Action, ProbeNode
from orchestrator.diagnosis.incident_tracker import IncidentTracker
from orchestrator.gateway.bundle_registry import ROLLBACK_WINDOW_S, BundleRegistry
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.rollout import RolloutManager
from orchestrator.gateway.router import Router
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history.alerts import list_latest_rollouts
from orchestrator.history.results import ResultFilter, iter_result_pages
from orchestrator.history.retention import RetentionLimits, prune_oldest_batch
from orchestrator.history.writer import HistoryWriter
from orchestrator.mitigation.mitigator import Mitigator
from orchestrator.mitigation.policies import BUILTIN_POLICIES
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.monitoring.result_export import write_results
from orchestrator.monitoring.serializers import serialize_results
from orchestrator.serving.bundle_archive import BundleMetadata, get_archive_path
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from pipelines.bundle import Bundle
from pipelines.guard.answer import Status
from pipelines.hazards.singular_pipeline import InvertedPipeline
from pipelines.kinds import Layer
from tests.orchestrator.history.history_builder import T0, commit_pending_rows

BUNDLE = Bundle.open(Path(__file__).parents[2] / "formats/samples/1/bundle")
IS_HEALTHY = BUNDLE.reference.y == BUNDLE.healthy
WINDOWS = np.concatenate([BUNDLE.reference.x[IS_HEALTHY][:4], BUNDLE.reference.x[~IS_HEALTHY][:4]])
EXPECTED_CLASSES = BUNDLE.bare(WINDOWS).argmax(1).tolist()
CORRUPT_OUTPUT = pb.Hazard(effect=pb.Hazard.CORRUPT_OUTPUT)


def build_singular_hazard(mode, pipelines=BUNDLE.pipelines):
    return pb.Hazard(effect=pb.Hazard.SINGULAR, pipelines=pipelines, mode=mode, machines=["press"])


class SteppedPlant:
    """The machines `press` and `lathe`, which prefer the first of `nodes`."""

    def __init__(self, directory, nodes="ab", policy_name="default"):
        self.directory, self.now, self.task_count = directory, T0, 0
        self.digest = BundleMetadata.create_archive(BUNDLE, directory).digest
        policy, resources = BUILTIN_POLICIES[policy_name](), MitigationResources()
        routing = RoutingConfig(nodes[0], policy.reflexes)
        machine = MachineConfig(self.digest, routing, resolve_policy(policy_name), resources)
        machines = dict.fromkeys(("press", "lathe"), machine)
        self.config = PlantConfig(machines, directory, directory / "history.sqlite")
        self.history, self.events = HistoryWriter(self.config.history_path), EventQueue()
        self.window_store, clock = WindowStore(directory), lambda: self.now
        self.bundles = BundleRegistry(self.config, self.history)
        self.processor = processor = ResultProcessor(
            machines, self.history, self.window_store, InjectionTracker(), self.events, clock
        )
        tasks = TaskManager(self.bundles, self.history, processor, clock)
        self.router = Router(
            self.bundles, tasks, processor, self.events, self.history, set(nodes), clock
        )
        self.rollouts = RolloutManager(self.router, self.bundles, self.history, clock)
        self.tracker = IncidentTracker(dict.fromkeys(machines, policy.reflexes))
        self.mitigator = Mitigator(Layer.PIPELINE, dict.fromkeys(machines, (policy, resources)))
        self.incidents, self.probe_events = [], []
        self.hazards = {node: ActiveHazards(clock) for node in nodes}
        self.executors = {}
        for node in nodes:
            cache = BundleCache(directory / node, self._read_archive)
            self.executors[node] = InferenceExecutor(
                cache, TelemetrySampler(), self.hazards[node], clock
            )
            self.router.attach_node(NodeConnection(node, True))
        self.step()

    def _read_archive(self, digest):
        return get_archive_path(self.directory, digest).read_bytes()

    def inject_hazard(self, hazard, nodes):
        for node in nodes:
            lease = pb.Hazard(lease_s=1e6)
            lease.MergeFrom(hazard)
            self.hazards[node].start_lease(lease)

    async def run_nodes(self):
        while busy := [c for c in self.router.connections.values() if c.outbox.size_bytes]:
            connection = busy[0]
            frame = NodeCommandFrame.from_bytes((await anext(aiter(connection.outbox))).to_bytes())
            executor = self.executors[connection.node]
            for reply in (*executor.sync_bundles(frame.message), *executor.run_commands(frame)):
                self.router.handle_node_message(connection, reply)

    def run_with_nodes(self, coroutine):
        async def run():
            task = asyncio.ensure_future(coroutine)
            while not task.done():
                await self.run_nodes()
                await asyncio.sleep(0.005)
            return task.result()

        self.history.commits.flush = lambda: asyncio.sleep(0)
        try:
            return asyncio.run(run())
        finally:
            del self.history.commits.flush
            commit_pending_rows(self.history)

    def step(self, count=1):
        """Advance past `count` scheduled probes, and run the control loop after each."""
        for _ in range(count):
            asyncio.run(self.run_nodes())
            self.now += max(
                MAX_PROBE_AGE_S,
                *(each.probe_monitor.get_seconds_until_due() for each in self.executors.values()),
            )
            self.now += 0.001
            for node, executor in self.executors.items():
                connection = self.router.connections[node]
                self.router.handle_node_message(connection, executor.run_due_probes())
            events = list(self.events)
            self.events.clear()
            self.probe_events += [event for event in events if isinstance(event, ProbeCompleted)]
            incidents = self.tracker.process_events(events, self.incidents)
            self.incidents = [incident for incident in incidents if incident.closed_at is None]
            active = list(self.router.mitigations.active)
            for command in self.mitigator.plan_commands(self.incidents, active, self.now):
                self.router.apply_command(command)
        commit_pending_rows(self.history)

    def predict(self, machine="press"):
        self.task_count += 1
        task = pb.Task(
            id=str(self.task_count), machine=machine, windows=to_tensor(WINDOWS), timeout_s=30
        )
        self.router.submit_tasks([TaskRequest.from_task(task)], AsyncOutbox(), allow_shadows=False)
        asyncio.run(self.run_nodes())
        commit_pending_rows(self.history)
        return Result.from_proto(self.read_rows(include_drills=True)[-1].result)

    def read_rows(self, **options):
        pages = iter_result_pages(self.history.read_connection, ResultFilter(**options))
        return [row for page in pages for row in page]

    def list_pipeline_incidents(self):
        return [incident for incident in self.incidents if incident.topic is Topic.PIPELINES]


@pytest.mark.parametrize("hazard", [CORRUPT_OUTPUT, build_singular_hazard("inverted")])
def test_task_moves_from_a_node_whose_pipelines_agree_on_wrong_classes(tmp_path, hazard):
    plant = SteppedPlant(tmp_path)
    assert plant.predict().node == "a"
    plant.inject_hazard(hazard, "a")
    plant.now += MAX_PROBE_AGE_S
    result = plant.predict()
    assert (result.node, result.classes.tolist()) == ("b", EXPECTED_CLASSES)


@pytest.mark.parametrize("nodes", ["a", "abc"])
def test_result_is_untrusted_if_every_node_computes_wrongly(tmp_path, nodes):
    plant = SteppedPlant(tmp_path, nodes)
    plant.inject_hazard(CORRUPT_OUTPUT, nodes)
    plant.now += MAX_PROBE_AGE_S
    for _ in range(3):
        result = plant.predict()
        assert set(result.window_status) == {"untrusted"}
        assert result.real_result.classes.tolist() == EXPECTED_CLASSES
        plant.step()
    assert not plant.list_pipeline_incidents()
    assert not plant.router.mitigations.overrides
    plant.router.apply_command(ProbeNode("a"))
    plant.step()
    assert [event.fallback_failed for event in plant.probe_events if not event.machine] == [True]


@pytest.mark.parametrize("mode", ["constant", "nan", "random", "inverted"])
def test_fallback_predicts_if_all_pipelines_fail_on_every_node(tmp_path, mode):
    plant = SteppedPlant(tmp_path)
    plant.inject_hazard(build_singular_hazard(mode), "ab")
    plant.now += MAX_PROBE_AGE_S
    result = plant.predict()
    assert result.classes.tolist() == BUNDLE.fallback(WINDOWS).argmax(1).tolist()
    assert "by the fallback" in result.note
    assert "ok" not in result.window_status
    findings = plant.read_rows(include_drills=True)[-1].result.prediction.findings
    assert [f.mode for f in findings if f.kind == "singular_pipeline"] == [mode]
    assert "without" not in plant.predict("lathe").note


def test_healthy_node_keeps_pipelines_that_all_fail_on_another(tmp_path):
    plant = SteppedPlant(tmp_path)
    plant.inject_hazard(build_singular_hazard("inverted"), "a")
    plant.step(3)
    assert set(plant.router.mitigations.overrides["press"].disabled_pipelines) == {
        *BUNDLE.pipelines
    }
    result = plant.predict()
    assert (result.node, result.status) == ("b", "ok")
    assert result.classes.tolist() == EXPECTED_CLASSES


def test_drill_affects_no_result_before_or_after_it(tmp_path):
    plant = SteppedPlant(tmp_path, "a")
    plant.predict()
    plant.inject_hazard(CORRUPT_OUTPUT, "a")
    assert plant.predict().classes.tolist() != EXPECTED_CLASSES
    plant.step()
    plant.hazards["a"].clear()
    after = plant.predict()
    assert (after.status, after.classes.tolist()) == ("ok", EXPECTED_CLASSES)
    rows = plant.read_rows(include_drills=True)
    assert [row.result.task_id for row in rows if row.suspect_reason] == ["2"]


def test_busy_bundle_takes_its_turn_in_the_scheduled_probes(tmp_path):
    plant = SteppedPlant(tmp_path, "a")
    plant.inject_hazard(build_singular_hazard("inverted", []), "a")  # Separates the two machines.
    plant.probe_events.clear()
    for _ in range(4):
        plant.now += MAX_PROBE_AGE_S
        plant.predict()
        plant.step()
    assert {event.machine for event in plant.probe_events} == {"press", "lathe"}


def test_control_policy_is_not_probed_and_opens_no_incident(tmp_path):
    plant = SteppedPlant(tmp_path, policy_name="none")
    plant.inject_hazard(build_singular_hazard("inverted"), "a")
    plant.step(3)
    result = plant.predict()
    assert (result.node, result.status) == ("a", "ok")
    assert result.classes.tolist() != EXPECTED_CLASSES
    assert not plant.incidents


def test_idle_failure_opens_incident_until_the_failing_node_passes(tmp_path):
    plant, name = SteppedPlant(tmp_path), next(iter(BUNDLE.pipelines))
    plant.inject_hazard(build_singular_hazard("inverted", [name]), "b")
    plant.step(2)
    (incident,) = plant.list_pipeline_incidents()
    assert (incident.subject, incident.node, incident.pipelines) == ("press", "b", {name})
    assert incident.findings[0].mode == "inverted"
    for _ in range(5):
        plant.router.apply_command(ProbeNode("a", "press"))
        plant.step()
    assert plant.list_pipeline_incidents() == [incident]
    plant.hazards["b"].clear()
    plant.step(4)
    assert not plant.incidents
    assert not plant.router.mitigations.active
    assert all(event.bundle == plant.digest for event in plant.probe_events)
    assert {event.pipeline_count for event in plant.probe_events} == {len(BUNDLE.pipelines)}


def invert_loaded_pipelines(executor, digest):
    bundle = executor.load_bundle(digest)
    bundle.pipelines = {name: InvertedPipeline(each) for name, each in bundle.pipelines.items()}


def test_results_since_last_passed_probe_are_flagged_and_reload_repairs(tmp_path):
    plant = SteppedPlant(tmp_path, "a")
    with plant.window_store:
        plant.predict()
        plant.step()
        invert_loaded_pipelines(plant.executors["a"], plant.digest)
        assert plant.predict().classes.tolist() != EXPECTED_CLASSES
        plant.step()
        assert len(plant.list_pipeline_incidents()) == 2
        plant.step(4)
        assert plant.predict().classes.tolist() == EXPECTED_CLASSES
    assert not plant.list_pipeline_incidents()
    write_results([serialize_results(plant.read_rows())], "csv", output := io.StringIO())
    rows = csv.DictReader(output.getvalue().splitlines())
    assert {row["task_id"] for row in rows if row["suspect"]} == {"2"}
    stored = load_windows(tmp_path, "press")
    assert set(stored.status[stored.task_ids == "2"]) == {Status.UNTRUSTED}
    assert Status.OK in stored.status[stored.task_ids == "1"]

    later = plant.now + 10 * 86_400
    plant.router.run_maintenance({"a"})
    for expected_count, limits in ((1, RetentionLimits()), (0, RetentionLimits(days=1))):
        for _ in range(2):
            commit_pending_rows(plant.history)
            prune_oldest_batch(plant.history, limits, later)
        commit_pending_rows(plant.history)
        revoked = plant.history.read_connection.execute("SELECT * FROM revoked_probes").fetchall()
        assert len(revoked) == expected_count


@pytest.mark.parametrize("case", ["every node", "one node", "drill", "old rollout"])
def test_only_a_real_failure_of_a_recent_rollout_on_every_node_rolls_back(
    tmp_path, monkeypatch, case
):
    plant = SteppedPlant(tmp_path)
    directory = shutil.copytree(BUNDLE.directory, tmp_path / "new")
    manifest_path = directory / "bundle.json"
    manifest_path.write_text(manifest_path.read_text() + "\n")
    new_digest = BundleMetadata.create_archive(Bundle.open(directory), tmp_path).digest
    request = pb.DeployRequest(machine="press", bundle=new_digest, is_automatic=True)
    plant.run_with_nodes(plant.rollouts.deploy_bundle(request))
    plant.now += ROLLBACK_WINDOW_S if case == "old rollout" else 0
    open_bundle = BundleCache.open_bundle

    def open_failing_bundle(cache, digest):
        bundle = open_bundle(cache, digest)
        if digest == new_digest:
            bundle.pipelines = {name: InvertedPipeline(p) for name, p in bundle.pipelines.items()}
        return bundle

    if case == "drill":
        plant.inject_hazard(build_singular_hazard("inverted"), "ab")
    else:
        monkeypatch.setattr(BundleCache, "open_bundle", open_failing_bundle)
        for node in "a" if case == "one node" else "ab":
            invert_loaded_pipelines(plant.executors[node], new_digest)
    plant.step(6)
    actions = {mitigation.action for mitigation in plant.router.mitigations.active}
    assert (Action.ROLL_BACK_BUNDLE in actions) == (case == "every node")
    plant.run_with_nodes(plant.rollouts.run_required_rollbacks())
    (rollout,) = list_latest_rollouts(plant.history.read_connection)
    if case != "every node":
        assert (plant.bundles.active_bundles["press"].digest, rollout.failed) == (new_digest, False)
        return
    assert (rollout.bundle, rollout.state) == (new_digest, "rolled_back")
    plant.step(6)
    assert not plant.incidents
    assert not plant.router.mitigations.active
    with pytest.raises(PlantError, match="already failed"):
        plant.run_with_nodes(plant.rollouts.deploy_bundle(request))
    restarted = BundleRegistry(plant.config, plant.history)
    assert restarted.active_bundles["press"].digest == plant.digest
    assert restarted.get_failed_digest("press") == new_digest
