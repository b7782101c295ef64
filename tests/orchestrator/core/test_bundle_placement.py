"""The dispatcher and the bundle planner, against simulated nodes that check each instruction."""

import random
from collections import Counter

import pytest

from orchestrator.core.attempts import (
    AttemptType,
    DispatchTask,
    EvictBundle,
    FailTask,
    LoadBundle,
    RoutingConfig,
    SendAttempt,
)
from orchestrator.core.bundle_placement import MAX_PENDING_LOADS, REPLICA_COUNT
from orchestrator.core.bundle_table import BundleRequirement, BundleTable
from orchestrator.core.dispatch import CLOUD_NODE, Dispatcher
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.policy import Reflexes
from orchestrator.core.standing import Action, ActiveMitigation, MitigationState, ProbeNode

STEP_S = 0.25


class SimulatedPlant:
    """The machine `m3` has the bundle `m3`, of size 1. A node replies after one step."""

    def __init__(self, machine_count, budget, agents, preferred_node="", moves=True, sources=()):
        self.machines = [f"m{index}" for index in range(machine_count)]
        self.table, self.now, self.task_count = BundleTable(budget), 0.0, 0
        for machine in self.machines:
            self.table.add_bundle(machine, 1)
        self.table.set_requirements(
            {
                name: BundleRequirement(name, preferred_node, "a" if name in sources else "")
                for name in self.machines
            }
        )
        route = RoutingConfig(preferred_node, Reflexes(moves=moves))
        self.dispatcher = Dispatcher(dict.fromkeys(self.machines, route), self.table)
        self.loaded, self.inboxes, self.result_nodes, self.errors = {}, {}, {}, {}
        self.load_counts, self.probe_nodes = Counter(), []
        self.frozen_nodes, self.stalled_loaders, self.failing_loaders = set(), set(), set()
        for node in (*agents, CLOUD_NODE):
            self.attach_node(node)

    def attach_node(self, node, cached_digests=()):
        digests = self.dispatcher.bundle_planner.add_node(node, cached_digests, self.now)
        self.loaded[node], self.inboxes[node] = set(digests), []
        self.execute(self.dispatcher.handle_bundles_loaded(node, digests, self.now))
        self._set_state(node, NodeState.READY)

    def kill_node(self, node):
        del self.loaded[node], self.inboxes[node]
        self._set_state(node, NodeState.DISCONNECTED)
        self.table.remove_node(node)

    def _set_state(self, node, state):
        self.execute(self.dispatcher.handle_node_state(NodeStateChanged(self.now, node, state)))

    def apply_mitigation(self, action, subject, target=""):
        state = MitigationState([ActiveMitigation("incident", action, subject, target)])
        self.execute(self.dispatcher.set_mitigations(state, self.now))

    def submit_task(self, machine):
        self.task_count += 1
        task = DispatchTask(str(self.task_count), machine, 100, False, self.now + 30, "", machine)
        self.execute(self.dispatcher.enqueue_tasks([task], self.now))
        return task.id

    def run_tasks(self, machines):
        """Return the node that ran one task of each of `machines`."""
        task_ids = [self.submit_task(machine) for machine in machines]
        self.wait_for_tasks()
        return [self.result_nodes[task_id] for task_id in task_ids]

    def wait_for_tasks(self):
        while len(self.result_nodes) + len(self.errors) < self.task_count:
            self.step()
        assert not self.errors

    def execute(self, instructions):
        for instruction in instructions:
            match instruction:
                case LoadBundle(node) | SendAttempt(attempt=(_, _, node, *_)):
                    self.inboxes[node].append(instruction)
                case EvictBundle(node, digest):
                    self.loaded[node].remove(digest)
                case FailTask(task_id, code):
                    self.errors[task_id] = code

    def step(self, count=1):
        for _ in range(count):
            self.now += STEP_S
            for node in sorted(self.inboxes.keys() - self.frozen_nodes):
                inbox, self.inboxes[node] = self.inboxes[node], []
                for instruction in inbox:
                    self._run_instruction(node, instruction)
            self.execute(self.dispatcher.check_timeouts(self.now))
            self.execute(self.dispatcher.bundle_planner.rebalance_bundles(self.now))

    def _run_instruction(self, node, instruction):
        if isinstance(instruction, SendAttempt):
            sent = instruction.attempt
            assert {sent.machine, sent.overrides.pipeline_donor} - {""} <= self.loaded[node]
            attempt, instructions = self.dispatcher.complete_attempt(node, sent.id, self.now)
            if attempt and attempt.type is AttemptType.INFERENCE:
                assert self.result_nodes.setdefault(attempt.task_id, node) == node
            if sent.type is AttemptType.PROBE:
                self.probe_nodes.append(node)
            self.execute(instructions)
        elif node in self.failing_loaders:
            self.load_counts[node] += 1
            self.table.record_failure(node, instruction.digest, "the disk is full", self.now)
        elif node not in self.stalled_loaders:
            self.load_counts[node] += 1
            self.loaded[node].add(instruction.digest)
            self.execute(
                self.dispatcher.handle_bundles_loaded(node, [instruction.digest], self.now)
            )

    def list_agents_with(self, digest):
        return sorted(n for n, held in self.loaded.items() if digest in held and n != CLOUD_NODE)

    def get_max_agent_usage(self):
        return max(len(held) for node, held in self.loaded.items() if node != CLOUD_NODE)


def test_every_node_loads_every_bundle_if_they_fit_the_budget():
    plant = SimulatedPlant(10, 10, "abc")
    plant.step(20)
    assert all(held == set(plant.machines) for held in plant.loaded.values())
    assert not plant.load_counts


def test_each_bundle_gets_its_replicas_and_then_nothing_moves():
    plant = SimulatedPlant(30, 20, "abcde")
    plant.step(40)
    assert {len(plant.list_agents_with(name)) for name in plant.machines} == {REPLICA_COUNT}
    assert len(plant.loaded[CLOUD_NODE]) == 1
    plant.load_counts.clear()
    assert CLOUD_NODE not in plant.run_tasks(plant.machines)
    plant.step(20)
    assert not plant.load_counts


def test_last_copies_of_a_killed_agent_replace_other_replicas():
    plant = SimulatedPlant(30, 10, "abcd")
    plant.step(40)
    assert any(plant.list_agents_with(name) == ["a"] for name in plant.machines)
    for machine in plant.machines:
        plant.submit_task(machine)
    plant.kill_node("a")
    plant.wait_for_tasks()
    plant.step(20)
    assert all(map(plant.list_agents_with, plant.machines))
    assert plant.get_max_agent_usage() == 10


def test_cloud_holds_what_no_agent_has_memory_for_and_releases_it_later():
    plant = SimulatedPlant(30, 10, "a")
    assert Counter(plant.run_tasks(plant.machines))[CLOUD_NODE] == 20
    plant.load_counts.clear()
    plant.run_tasks(plant.machines)
    assert not plant.load_counts
    for node in "bc":
        plant.attach_node(node)
    plant.step(40)
    assert CLOUD_NODE not in plant.run_tasks(plant.machines)
    assert len(plant.loaded[CLOUD_NODE]) == 10


def test_tasks_that_cannot_move_take_turns_in_their_node_within_its_budget():
    plant = SimulatedPlant(12, 4, "ab", preferred_node="a", moves=False)
    assert set(plant.run_tasks(plant.machines * 2)) == {"a"}
    assert plant.get_max_agent_usage() == 4


def test_source_bundles_stay_beyond_the_budget_and_block_no_other_task():
    sources = {"m0", "m1", "m2"}
    plant = SimulatedPlant(6, 2, "ab", preferred_node="a", moves=False, sources=sources)
    assert set(plant.run_tasks(plant.machines)) == {"a"}
    plant.step(20)
    assert plant.loaded["a"] == sources


def test_preferred_node_that_joins_late_gets_its_machines_back():
    plant = SimulatedPlant(12, 8, "bc", preferred_node="a")
    plant.run_tasks(plant.machines)
    plant.attach_node("a")
    plant.step(20)
    assert plant.run_tasks(plant.machines).count("a") == 8


def test_task_waits_for_a_load_instead_of_running_on_a_quarantined_node():
    plant = SimulatedPlant(20, 10, "ab")
    plant.step(20)
    plant.apply_mitigation(Action.QUARANTINE_NODE, "a")
    assert "a" not in plant.run_tasks(plant.machines)


def test_quarantined_node_is_used_if_no_other_can_load_the_bundle():
    plant = SimulatedPlant(20, 10, "ab")
    plant.step(20)
    machine = min(plant.loaded["a"] - plant.loaded["b"] - plant.loaded[CLOUD_NODE])
    plant.failing_loaders = {"b", CLOUD_NODE}
    plant.apply_mitigation(Action.QUARANTINE_NODE, "a")
    assert plant.run_tasks([machine]) == ["a"]


def test_donor_bundle_is_loaded_beside_the_machines_own():
    plant = SimulatedPlant(20, 10, "ab")
    plant.step(20)
    machine, donor = (min(plant.loaded[node] - plant.loaded[CLOUD_NODE]) for node in "ab")
    plant.apply_mitigation(Action.BORROW_PIPELINES, machine, donor)
    (node,) = plant.run_tasks([machine])
    assert {machine, donor} <= plant.loaded[node]


@pytest.mark.parametrize("fault", ["stalled_loaders", "failing_loaders"])
def test_agent_that_cannot_load_loses_no_task(fault):
    plant = SimulatedPlant(30, 20, "abc")
    getattr(plant, fault).add("a")
    plant.run_tasks(plant.machines)
    assert plant.load_counts["a"] <= 2 * MAX_PENDING_LOADS


@pytest.mark.parametrize(("agents", "expected_nodes"), [("abc", "bc"), ("ab", [CLOUD_NODE])])
def test_task_on_the_only_node_with_its_bundle_is_hedged_if_that_stalls(agents, expected_nodes):
    plant = SimulatedPlant(20, 10, agents)
    plant.step(20)
    machines = plant.loaded["a"] - plant.loaded[CLOUD_NODE]
    machine = min(name for name in machines if plant.list_agents_with(name) == ["a"])
    plant.frozen_nodes.add("a")
    assert plant.run_tasks([machine])[0] in expected_nodes


def test_probe_of_a_machine_goes_to_a_node_with_its_bundle():
    plant = SimulatedPlant(20, 10, "ab")
    plant.step(20)
    machine = min(plant.loaded["b"] - plant.loaded["a"])
    plant.execute(plant.dispatcher.request_probe(ProbeNode("a", machine), plant.now))
    plant.step()
    assert plant.probe_nodes == ["b"]


def test_reconnecting_agent_keeps_its_cached_bundles_up_to_the_budget():
    plant = SimulatedPlant(20, 5, "")
    plant.attach_node("a", plant.machines[10:])
    assert plant.loaded["a"] == set(plant.machines[10:15])


def test_bundle_larger_than_the_budget_still_runs_on_an_agent():
    table = BundleTable(100)
    table.add_bundle("large", 1000)
    table.set_requirements({"press": BundleRequirement("large")})
    assert not table.is_sharded


@pytest.mark.parametrize("seed", range(10))
def test_random_failures_lose_no_task_and_exceed_no_budget(seed):
    rng = random.Random(seed)
    budget = rng.randint(2, 20)
    plant = SimulatedPlant(40, budget, "abcde", preferred_node=rng.choice(["", "a"]))
    for _ in range(120):
        for machine in rng.sample(plant.machines, 3):
            plant.submit_task(machine)
        node, event = rng.choice("abcde"), rng.random()
        if event < 0.15 and node in plant.loaded:
            plant.kill_node(node)
        elif event < 0.5 and node not in plant.loaded:
            plant.attach_node(node, rng.sample(plant.machines, 5))
        elif event > 0.95:
            plant.apply_mitigation(Action.QUARANTINE_NODE, node)
        plant.step()
        assert all(len(held) <= budget for n, held in plant.loaded.items() if n != CLOUD_NODE)
    plant.wait_for_tasks()
