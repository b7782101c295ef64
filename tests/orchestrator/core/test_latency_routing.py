"""Placement and hedging, with simulated nodes that run attempts in order on a simulated clock."""

import heapq
import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from orchestrator.core.attempts import (
    AttemptType,
    DispatchTask,
    FailTask,
    RoutingConfig,
    SendAttempt,
)
from orchestrator.core.dispatch import CLOUD_NODE, Dispatcher
from orchestrator.core.hedging import HEDGES_PER_TASK, MAX_HEDGE_BURST
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.policy import Reflexes
from orchestrator.core.standing import Action, ActiveMitigation, MitigationState

TICK_S = 0.025


class Simulation:
    """One machine that prefers the node `a`."""

    def __init__(self, service_s=0.01, nodes=("a", "b", CLOUD_NODE), moves=True, seed=0):
        self.dispatcher = Dispatcher({"press": RoutingConfig("a", Reflexes(moves=moves))})
        self.service_s = dict.fromkeys(nodes, service_s)
        self.round_trip_s = defaultdict(float)
        self.is_duty_cycled = False
        """Whether `a` runs for only 20 ms in every 270."""
        self.now, self.free_at = 0.0, defaultdict(float)
        self.submitted_at, self.outcomes, self.attempt_counts = {}, {}, Counter()
        self.random = np.random.default_rng(seed)
        self._events, self._event_ids = [], itertools.count()
        for node in nodes:
            self.dispatcher.handle_node_state(NodeStateChanged(0, node, NodeState.READY))
        self._check_timeouts()

    def set_round_trip(self, node, round_trip_s):
        self.round_trip_s[node] = round_trip_s
        self.dispatcher.record_link(node, 2e6, round_trip_s)

    def run_tasks(self, count, interval_s, timeout_s=30.0, size_bytes=1000):
        """Return the (node or error code, latency) of each of `count` new tasks."""
        task_ids = [str(len(self.submitted_at) + index) for index in range(count)]
        for index, task_id in enumerate(task_ids):
            self.submitted_at[task_id] = at = self.now + index * interval_s
            task = DispatchTask(task_id, "press", int(size_bytes), False, at + timeout_s)
            self._schedule_call(at, self._submit_task, task)
        while len(self.outcomes) < len(self.submitted_at):
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        return [self.outcomes[task_id] for task_id in task_ids]

    def _schedule_call(self, at, function, *arguments):
        heapq.heappush(self._events, (at, next(self._event_ids), function, arguments))

    def _check_timeouts(self):
        self._execute_instructions(self.dispatcher.check_timeouts(self.now))
        self._schedule_call(self.now + TICK_S, self._check_timeouts)

    def _submit_task(self, task):
        self._execute_instructions(self.dispatcher.enqueue_tasks([task], self.now))

    def _receive_reply(self, sent):
        attempt, instructions = self.dispatcher.complete_attempt(sent.node, sent.id, self.now)
        if attempt and attempt.type is AttemptType.INFERENCE:
            self._record_outcome(attempt.task_id, attempt.node)
        self._execute_instructions(instructions)

    def _record_outcome(self, task_id, outcome):
        assert task_id not in self.outcomes
        self.outcomes[task_id] = outcome, self.now - self.submitted_at[task_id]

    def _execute_instructions(self, instructions):
        for instruction in instructions:
            match instruction:
                case FailTask(task_id, code):
                    self._record_outcome(task_id, code)
                case SendAttempt(attempt):
                    node, delay_s = attempt.node, self.round_trip_s[attempt.node] / 2
                    self.attempt_counts[attempt.type, node] += 1
                    work_s = self.service_s[node] * self.random.uniform(0.8, 1.2)
                    at = max(self.free_at[node], self.now + delay_s)
                    if node == "a" and self.is_duty_cycled:
                        cycle_count, phase_s = divmod(at, 0.27)
                        extra_count, phase_s = divmod(min(phase_s, 0.02) + work_s, 0.02)
                        self.free_at[node] = (cycle_count + extra_count) * 0.27 + phase_s
                    else:
                        self.free_at[node] = at + work_s
                    self._schedule_call(self.free_at[node] + delay_s, self._receive_reply, attempt)


def count_outcomes(results):
    return Counter(outcome for outcome, _ in results)


def get_max_latency_s(results):
    return max(latency_s for _, latency_s in results)


@pytest.mark.parametrize("interval_s", [0, 0.05, 0.5, 3])
@pytest.mark.parametrize("other_node", ["b", CLOUD_NODE])
def test_node_slower_than_timeout_from_first_task_loses_no_task(interval_s, other_node):
    simulation = Simulation(nodes=("a", other_node))
    simulation.service_s["a"] = 2
    results = simulation.run_tasks(40, interval_s, timeout_s=1.5)
    assert count_outcomes(results) == {other_node: 40}


def test_backlog_of_slow_node_does_not_grow():
    simulation = Simulation()
    simulation.service_s["a"] = 2
    simulation.run_tasks(300, 0.2, timeout_s=1.5)
    assert simulation.free_at["a"] < simulation.now + 2.5


@pytest.mark.parametrize("interval_s", [0.02, 0.1, 0.27])
@pytest.mark.parametrize("fault", ["slowdown", "duty_cycle"])
def test_degraded_node_is_bypassed_until_it_recovers(fault, interval_s):
    simulation, count = Simulation(), round(5 / interval_s)
    normal_s = get_max_latency_s(simulation.run_tasks(count, interval_s))
    if fault == "slowdown":
        simulation.service_s["a"] *= 10
    else:
        simulation.is_duty_cycled = True
    assert count_outcomes(simulation.run_tasks(count, interval_s, 1.5)).keys() <= {"a", "b"}
    assert get_max_latency_s(simulation.run_tasks(4 * count, interval_s)) < 2 * normal_s + 0.05
    simulation.service_s["a"], simulation.is_duty_cycled = simulation.service_s["b"], False
    simulation.run_tasks(count, interval_s)
    assert count_outcomes(simulation.run_tasks(10, interval_s)) == {"a": 10}


@pytest.mark.parametrize(
    ("round_trip_s", "service_s", "timeout_s"), [(0.6, 0.01, 1), (1.5, 0.01, 30), (0, 0.09, 30)]
)
def test_node_that_is_only_slower_than_its_peer_keeps_its_tasks(round_trip_s, service_s, timeout_s):
    simulation = Simulation()
    simulation.set_round_trip("a", round_trip_s)
    simulation.service_s["a"] = service_s
    simulation.run_tasks(200, 0.1, timeout_s)
    assert simulation.attempt_counts == {(AttemptType.INFERENCE, "a"): 200}


def test_node_that_was_slow_during_a_rollout_gets_tasks_again():
    simulation = Simulation()
    simulation.dispatcher.set_routes({"press": RoutingConfig("", Reflexes())})
    simulation.run_tasks(200, 0.007)
    simulation.service_s["a"] = 0.2
    simulation.run_tasks(400, 0.007)
    simulation.dispatcher.reset_normal_latency("press")
    simulation.service_s["a"] = 0.01
    assert count_outcomes(simulation.run_tasks(400, 0.007))["a"] > 100


def test_node_that_reconnects_over_a_slower_link_keeps_its_tasks():
    simulation = Simulation()
    simulation.run_tasks(50, 0.05)
    for state in (NodeState.DISCONNECTED, NodeState.READY):
        simulation.dispatcher.handle_node_state(NodeStateChanged(simulation.now, "a", state))
    simulation.set_round_trip("a", 0.6)
    assert count_outcomes(simulation.run_tasks(50, 0.5)) == {"a": 50}


def test_slow_node_keeps_its_tasks_if_only_the_cloud_or_a_slower_agent_is_left():
    simulation = Simulation()
    simulation.set_round_trip("b", 0.6)
    simulation.run_tasks(20, 0.2)
    simulation.service_s["a"] *= 10
    assert count_outcomes(simulation.run_tasks(50, 0.2)) == {"a": 50}


def test_policy_without_moves_gets_no_hedge_and_no_trial():
    simulation = Simulation(moves=False)
    simulation.run_tasks(20, 0.1)
    simulation.service_s["a"] = 2
    assert count_outcomes(simulation.run_tasks(8, 0.5, 1.5)) == {"timed_out": 8}
    assert simulation.attempt_counts == {(AttemptType.INFERENCE, "a"): 28}


@pytest.mark.parametrize(("interval_s", "timeout_s"), [(0, 30), (0, 5), (0.002, 1), (0.002, 3)])
def test_overload_adds_few_attempts(interval_s, timeout_s):
    simulation = Simulation()
    simulation.run_tasks(1500, interval_s, timeout_s, size_bytes=5000)
    assert simulation.attempt_counts.total() <= 1500 * (1 + HEDGES_PER_TASK) + MAX_HEDGE_BURST


def test_latency_ratio_excludes_queueing_and_follows_a_slowdown():
    simulation = Simulation()
    simulation.run_tasks(50, 0.1)
    simulation.dispatcher.pop_latency_ratio("a", simulation.now)
    assert math.isnan(simulation.dispatcher.pop_latency_ratio("a", simulation.now))
    simulation.run_tasks(100, 0)
    assert simulation.dispatcher.pop_latency_ratio("a", simulation.now) == pytest.approx(1, 0.2)
    simulation.service_s["a"] *= 10
    mitigation = ActiveMitigation("i", Action.AVOID_NODE, "a")
    simulation.dispatcher.set_mitigations(MitigationState([mitigation]), simulation.now)
    assert count_outcomes(simulation.run_tasks(300, 0.1)) == {"b": 300}
    assert simulation.dispatcher.pop_latency_ratio("a", simulation.now) == pytest.approx(10, 0.2)


def test_latency_ratio_includes_late_open_attempt():
    simulation = Simulation()
    simulation.run_tasks(20, 0.1)
    dispatcher, now = simulation.dispatcher, simulation.now
    dispatcher.enqueue_tasks([DispatchTask("late", "press", 1000, False, now + 30)], now)
    assert dispatcher.pop_latency_ratio("a", now + 1) == pytest.approx(100, 0.2)


@pytest.mark.parametrize("seed", range(10))
def test_each_task_has_one_outcome_under_random_speeds(seed):
    simulation = Simulation(seed=seed)
    choose = simulation.random.choice
    for _ in range(8):
        for node in simulation.service_s:
            simulation.service_s[node] = choose([0.002, 0.02, 0.3, 2])
        simulation.run_tasks(20, choose([0, 0.02, 0.2]), choose([0.3, 1.5, 5]), choose([9, 10**6]))
    assert all(a.type is AttemptType.TRIAL for a in simulation.dispatcher.attempts.values())
    assert simulation.outcomes.keys() == simulation.submitted_at.keys()
