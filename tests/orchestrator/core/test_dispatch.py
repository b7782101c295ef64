from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator.core.attempt_table import REPLY_TIMEOUT_S
from orchestrator.core.attempts import (
    AttemptType,
    CancelAttempt,
    DispatchTask,
    EvictNode,
    FailTask,
    RoutingConfig,
    SendAttempt,
)
from orchestrator.core.dispatch import (
    CLOUD_NODE,
    MAX_ATTEMPTS,
    MAX_BATCH_TASKS,
    Dispatcher,
)
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.placement import NODE_WINDOW_BYTES
from orchestrator.core.standing import (
    NODE_PENALTIES,
    Action,
    ActiveMitigation,
    MitigationState,
    ProbeNode,
)
from orchestrator.mitigation.policies import ControlPolicy, DefaultPolicy

ROUTES = {
    "press": RoutingConfig("a", DefaultPolicy.reflexes),
    "control": RoutingConfig("a", ControlPolicy.reflexes),
}
NODES = ("a", "b", CLOUD_NODE)


def build_task(task_id, machine="press", size=100, deadline=30):
    return DispatchTask(task_id, machine, size, True, deadline)


def set_node_state(dispatcher, node, state, now=0):
    return dispatcher.handle_node_state(NodeStateChanged(now, node, state))


def get_target_nodes(instructions):
    return [i.attempt.node for i in instructions if isinstance(i, SendAttempt)]


@pytest.fixture
def dispatcher():
    dispatcher = Dispatcher(ROUTES)
    for node in NODES:
        set_node_state(dispatcher, node, NodeState.READY)
    return dispatcher


def test_dispatcher_node_failure_retries_on_other_agent_then_cloud(dispatcher):
    assert get_target_nodes(dispatcher.enqueue_tasks([build_task("t")], 0)) == ["a"]
    assert get_target_nodes(set_node_state(dispatcher, "a", NodeState.UNRESPONSIVE)) == ["b"]
    assert get_target_nodes(set_node_state(dispatcher, "b", NodeState.DISCONNECTED)) == [CLOUD_NODE]


@pytest.mark.parametrize(("bytes_per_s", "expected_count"), [(12.5e6, 1), (100e6, 2)])
def test_dispatcher_sends_second_large_task_only_on_fast_link(
    dispatcher, bytes_per_s, expected_count
):
    dispatcher.record_link("a", bytes_per_s, 0.001)
    large_tasks = [build_task(f"t{n}", "control", 2 << 20) for n in range(4)]
    assert get_target_nodes(dispatcher.enqueue_tasks(large_tasks, 0)) == ["a"] * expected_count


def test_dispatcher_slow_link_has_under_100_ms_of_data_in_flight(dispatcher):
    """The bytes in flight delay both the next task and the ping that detects an outage."""
    dispatcher.record_link("a", 12.5e6, 0.001)
    dispatcher.enqueue_tasks([build_task(f"t{n}", "control", 160 << 10) for n in range(32)], 0)
    assert 0.05 < dispatcher.bytes_in_flight["a"] / 12.5e6 < 0.1


def test_dispatcher_batch_exceeds_window_by_at_most_one_task(dispatcher):
    size = NODE_WINDOW_BYTES // 13 + 1
    assert (
        len(dispatcher.enqueue_tasks([build_task(f"t{n}", "control", size) for n in range(20)], 0))
        == 13
    )


def test_dispatcher_reply_to_cancelled_attempt_is_ignored(dispatcher):
    (first,) = dispatcher.enqueue_tasks([build_task("t")], 0)
    _, second = set_node_state(dispatcher, "a", NodeState.UNRESPONSIVE)
    assert dispatcher.complete_attempt("a", first.attempt.id, 1)[0] is None
    assert dispatcher.complete_attempt("a", second.attempt.id, 1)[0] is None
    assert dispatcher.complete_attempt("b", second.attempt.id, 1)[0] == second.attempt


def test_dispatcher_control_policy_fails_tasks_without_failover(dispatcher):
    dispatcher.enqueue_tasks([build_task("sent", "control")], 0)
    instructions = set_node_state(dispatcher, "a", NodeState.DISCONNECTED)
    instructions += dispatcher.enqueue_tasks([build_task("later", "control")], 1)
    assert [type(i) for i in instructions] == [CancelAttempt, FailTask, FailTask]


def test_dispatcher_full_agents_queue_task_instead_of_using_cloud(dispatcher):
    sent = [
        i
        for n in "123"
        for i in dispatcher.enqueue_tasks([build_task(n, size=NODE_WINDOW_BYTES)], 0)
    ]
    assert get_target_nodes(sent) == ["a", "b"]
    assert get_target_nodes(dispatcher.complete_attempt("b", sent[1].attempt.id, 1)[1]) == ["b"]


def test_dispatcher_window_filled_by_other_machine_keeps_preferred_node(dispatcher):
    dispatcher.enqueue_tasks([build_task("1", "control", size=NODE_WINDOW_BYTES)], 0)
    assert get_target_nodes(dispatcher.enqueue_tasks([build_task("2")], 0)) == ["a"]


@pytest.mark.parametrize("replies", [True, False])
def test_dispatcher_evicts_node_only_if_it_never_replies(dispatcher, replies):
    (sent,) = dispatcher.enqueue_tasks([build_task("t", deadline=1)], 0)
    assert [type(i) for i in dispatcher.check_timeouts(2)] == [CancelAttempt, FailTask]
    if replies:
        dispatcher.complete_attempt("a", sent.attempt.id, 3)
    assert dispatcher.check_timeouts(REPLY_TIMEOUT_S + 9) == ([] if replies else [EvictNode("a")])


def test_dispatcher_fails_task_after_max_attempts(dispatcher):
    instructions = dispatcher.enqueue_tasks([build_task("t")], 0)
    for _ in range(MAX_ATTEMPTS):
        attempt = instructions[-1].attempt
        instructions = dispatcher.fail_attempt(attempt.node, attempt.id, "boom", 0)
    assert instructions[-1].code == "attempts_exhausted"


def test_dispatcher_applies_active_mitigations_to_attempt(dispatcher):
    mitigations = [
        ActiveMitigation("i", Action.QUARANTINE_NODE, "a"),
        ActiveMitigation("j", Action.USE_STANDBY, "press"),
        ActiveMitigation("k", Action.BENCH_PIPELINE, "press", "forest"),
    ]
    dispatcher.set_mitigations(MitigationState(mitigations), 0)
    inference, check = (i.attempt for i in dispatcher.enqueue_tasks([build_task("1")], 0))
    assert (
        inference.node,
        inference.overrides.use_standby,
        inference.overrides.disabled_pipelines,
    ) == (
        "b",
        True,
        ("forest",),
    )
    assert (check.type, check.overrides.use_standby) == (AttemptType.SOURCE_CHECK, False)
    assert len(dispatcher.enqueue_tasks([build_task("2")], 0)) == 1, (
        "a source check is already open"
    )


class DispatcherStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatcher = Dispatcher(ROUTES)
        self.now, self.task_count, self.ready = 0, 0, set(NODES)
        for node in NODES:
            set_node_state(self.dispatcher, node, NodeState.READY)
        self.abandoned_attempts = set()
        self.sent, self.open_attempts, self.completion_counts = [], set(), Counter()

    def record_instructions(self, instructions):
        for instruction in instructions:
            match instruction:
                case SendAttempt(attempt):
                    assert attempt.node in self.ready
                    assert not self.completion_counts[attempt.task_id]
                    self.sent.append(attempt)
                    self.open_attempts.add(attempt)
                    if attempt.type is AttemptType.INFERENCE:
                        nodes = [
                            other.node
                            for other in self.open_attempts
                            if other.task_id == attempt.task_id and other.type is attempt.type
                        ]
                        max_count = 1 if attempt.machine == "control" else 2
                        assert len(set(nodes)) == len(nodes) <= max_count
                case CancelAttempt(attempt):
                    self.open_attempts.remove(attempt)
                    self.abandoned_attempts.add(attempt)
                case FailTask(task_id):
                    self.completion_counts[task_id] += 1

    @rule(machine=st.sampled_from(list(ROUTES)), size=st.sampled_from([1, NODE_WINDOW_BYTES]))
    def enqueue_task(self, machine, size):
        self.task_count += 1
        new_task = build_task(str(self.task_count), machine, size, self.now + 3)
        self.record_instructions(self.dispatcher.enqueue_tasks([new_task], self.now))

    @rule(node=st.sampled_from(NODES), state=st.sampled_from([NodeState.READY, *NodeState]))
    def change_node(self, node, state):
        if state is NodeState.READY:
            self.ready.add(node)
        else:
            self.ready.discard(node)
        self.record_instructions(set_node_state(self.dispatcher, node, state, self.now))
        if state is not NodeState.READY:
            self.abandoned_attempts = {a for a in self.abandoned_attempts if a.node != node}

    @precondition(lambda self: self.sent)
    @rule(offset=st.integers(0, 5), fails=st.booleans())
    def reply_to_recent_attempt(self, offset, fails):
        sent = self.sent[-1 - offset % len(self.sent)]
        if fails:
            self.record_instructions(
                self.dispatcher.fail_attempt(sent.node, sent.id, "boom", self.now)
            )
            self.abandoned_attempts.discard(sent)
            return
        attempt, instructions = self.dispatcher.complete_attempt(sent.node, sent.id, self.now)
        self.abandoned_attempts.discard(sent)
        if attempt:
            self.open_attempts.remove(attempt)
            if attempt.type is AttemptType.INFERENCE:
                self.completion_counts[attempt.task_id] += 1
        self.record_instructions(instructions)

    @rule(
        standby=st.booleans(),
        node=st.sampled_from(NODES),
        action=st.sampled_from(list(NODE_PENALTIES)),
    )
    def set_mitigations_and_probe(self, standby, node, action):
        mitigations = [ActiveMitigation("i", action, node)]
        if standby:
            mitigations.append(ActiveMitigation("j", Action.USE_STANDBY, "press"))
        self.record_instructions(
            self.dispatcher.set_mitigations(MitigationState(mitigations), self.now)
        )
        self.record_instructions(self.dispatcher.request_probe(ProbeNode(node), self.now))

    @rule(seconds=st.sampled_from([0, 0.25, 1, 1.5]))
    def advance_clock(self, seconds):
        self.now += seconds
        self.abandoned_attempts = {
            a for a in self.abandoned_attempts if a.sent_at >= self.now - REPLY_TIMEOUT_S
        }
        self.record_instructions(self.dispatcher.check_timeouts(self.now))

    @invariant()
    def check_bytes_in_flight(self):
        for node in NODES:
            attempts = self.open_attempts | self.abandoned_attempts
            sizes = [attempt.size_bytes for attempt in attempts if attempt.node == node]
            assert self.dispatcher.bytes_in_flight[node] == sum(sizes)

    def teardown(self):
        self.advance_clock(10)
        assert +self.completion_counts == {str(n + 1): 1 for n in range(self.task_count)}


TestDispatcherCompletesEachTaskOnce = DispatcherStateMachine.TestCase
TestDispatcherCompletesEachTaskOnce.settings = settings(max_examples=60, stateful_step_count=60)


def test_dispatcher_order_is_cloud_then_avoided_then_quarantined(dispatcher):
    mitigations = [
        ActiveMitigation("i", Action.QUARANTINE_NODE, "a"),
        ActiveMitigation("j", Action.AVOID_NODE, "b"),
    ]
    dispatcher.set_mitigations(MitigationState(mitigations), 0)
    assert get_target_nodes(dispatcher.enqueue_tasks([build_task("t")], 0)) == [CLOUD_NODE]
    assert get_target_nodes(set_node_state(dispatcher, CLOUD_NODE, NodeState.DISCONNECTED)) == ["b"]
    assert get_target_nodes(set_node_state(dispatcher, "b", NodeState.DISCONNECTED)) == ["a"]


def test_dispatcher_window_holds_bandwidth_delay_product(dispatcher):
    dispatcher.record_link("a", 10e6, 0.6)
    dispatcher.enqueue_tasks([build_task(f"t{n}", size=100_000) for n in range(200)], 0)
    assert 6e6 < dispatcher.bytes_in_flight["a"] < 13e6


@pytest.mark.parametrize("winner_index", [0, 1])
def test_dispatcher_first_reply_to_hedged_task_wins(dispatcher, winner_index):
    sent = dispatcher.enqueue_tasks([build_task("t", deadline=1)], 0)
    sent += dispatcher.check_timeouts(0.5)
    winner, loser = sent[winner_index].attempt, sent[1 - winner_index].attempt
    attempt, (cancellation,) = dispatcher.complete_attempt(winner.node, winner.id, 0.6)
    assert (attempt, cancellation.attempt) == (winner, loser)
    assert cancellation.is_redundant == (loser.node == "b")
    assert dispatcher.complete_attempt(loser.node, loser.id, 0.7) == (None, [])
    assert not +dispatcher.bytes_in_flight


def test_dispatcher_batches_small_queued_tasks():
    dispatcher = Dispatcher({"press": RoutingConfig("", DefaultPolicy.reflexes)})
    for node in NODES:
        set_node_state(dispatcher, node, NodeState.READY)
    sent = dispatcher.enqueue_tasks(
        [build_task(str(number)) for number in range(MAX_BATCH_TASKS + 3)], 0
    )
    assert get_target_nodes(sent) == ["a"] * MAX_BATCH_TASKS + ["b"] * 3
