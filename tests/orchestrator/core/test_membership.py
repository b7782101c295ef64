import numpy as np
import pytest

from orchestrator.core.membership import (
    MAX_PENDING_PINGS,
    NodeMembership,
    NodeState,
    NodeStateChanged,
    OutageConfirmed,
    SendPing,
)


@pytest.fixture
def membership():
    membership = NodeMembership()
    membership.add_node("a", {"bundle"}, 0, uses_pings=True)
    membership.mark_bundle_loaded("a", "bundle", 0)
    return membership


def simulate_pings(membership, start, stop, delay_s, in_flight=0, sent=None):
    """Return the state changes from `start` to `stop` of a node whose pongs take `delay_s`."""
    changes, pongs = [], []
    for now in np.arange(start, stop, 0.05):
        while pongs and pongs[0][0] <= now:
            changes.append(membership.handle_pong("a", pongs.pop(0)[1], now)[1])
        for instruction in membership.check_liveness(
            now, {"a": in_flight}, {"a": sent(now) if sent else in_flight}
        ):
            if isinstance(instruction, SendPing):
                pongs.append((now + delay_s, instruction.sequence_number))
            elif isinstance(instruction, NodeStateChanged):
                changes.append(instruction)
    return [change for change in changes if change]


def test_node_is_ready_after_loading_every_bundle():
    membership = NodeMembership()
    membership.add_node("a", {"one", "two"}, 0, uses_pings=True)
    assert membership.mark_bundle_loaded("a", "one", 1) is None
    assert simulate_pings(membership, 1, 30, np.inf) == []
    assert membership.mark_bundle_loaded("a", "two", 30) == NodeStateChanged(
        30, "a", NodeState.READY
    )


def test_node_with_slow_timely_pongs_stays_ready(membership):
    assert simulate_pings(membership, 0, 10, delay_s=0.5) == []


@pytest.mark.parametrize("delay_s", [1.5, np.inf])
def test_node_with_overdue_pongs_is_unresponsive_within_one_second(membership, delay_s):
    (change,) = simulate_pings(membership, 0, 1.5, delay_s)
    assert change.state is NodeState.UNRESPONSIVE
    assert change.at < 1


@pytest.mark.parametrize("round_trip_s", [0.6, 1.5, 3])
@pytest.mark.parametrize("bytes_per_s", [0, 2e6])
def test_node_on_high_latency_link_is_never_unresponsive(round_trip_s, bytes_per_s):
    membership = NodeMembership()
    membership.add_node("a", {"bundle"}, -round_trip_s, uses_pings=True)
    membership.mark_bundle_loaded("a", "bundle", 0)
    load = bytes_per_s * round_trip_s, lambda now: bytes_per_s * now
    assert simulate_pings(membership, 0, 30, round_trip_s, *load) == []


@pytest.mark.parametrize("round_trip_s", [0.7, 1.5, 3])
def test_node_is_ready_again_after_round_trip_steps_up(membership, round_trip_s):
    simulate_pings(membership, 0, 10, 0.01)
    changes = simulate_pings(membership, 10.05, 40, round_trip_s)
    assert [change.state for change in changes] == [NodeState.UNRESPONSIVE, NodeState.READY]


def test_slow_load_and_pause_do_not_delay_failure_detection_on_fast_link():
    membership = NodeMembership()
    membership.add_node("a", {"bundle"}, -20, uses_pings=True)
    membership.mark_bundle_loaded("a", "bundle", 0)
    simulate_pings(membership, 0, 1, 0.01)
    simulate_pings(membership, 1, 6, np.inf)
    simulate_pings(membership, 6, 7, 0.01)
    membership.handle_pong("a", 1000, 7)
    simulate_pings(membership, 7, 8, 0.01)
    (change,) = simulate_pings(membership, 8, 10, np.inf)
    assert change.at < 8.9


def test_idle_node_is_pinged_four_times_per_second(membership):
    ping_count = 0
    for now in np.arange(0, 10, 0.03):
        for ping in membership.check_liveness(now, {}, {}):
            membership.handle_pong("a", ping.sequence_number, now)
            ping_count += 1
    assert ping_count >= 40


def test_unresponsive_node_is_ready_after_timely_pong(membership):
    simulate_pings(membership, 0, 2, np.inf)
    assert [change.state for change in simulate_pings(membership, 2, 4, 0.01)] == [NodeState.READY]


def test_ping_deadline_includes_queued_bytes(membership):
    assert (
        simulate_pings(
            membership, 0, 10, delay_s=2, in_flight=4e6, sent=lambda now: 4e6 + now * 2e6
        )
        == []
    )


def test_gateway_stall_changes_no_node_state(membership):
    membership.check_liveness(0, {}, {})
    assert not any(isinstance(i, NodeStateChanged) for i in membership.check_liveness(5, {}, {}))


def test_pending_pings_to_dead_node_are_bounded(membership):
    instruction_lists = (membership.check_liveness(now, {}, {}) for now in np.arange(0, 60, 0.05))
    assert (
        sum(isinstance(i, SendPing) for instructions in instruction_lists for i in instructions)
        == MAX_PENDING_PINGS
    )


def test_ping_deadline_excludes_acknowledged_bytes(membership):
    assert simulate_pings(membership, 0, 1, delay_s=0.01, in_flight=4_000_000) == []
    (change,) = simulate_pings(membership, 1, 4, np.inf, in_flight=4_000_000)
    assert change.at < 1.8


def test_ping_deadline_uses_measured_throughput(membership):
    load = {"in_flight": 2_000_000, "sent": lambda now: int(now * 50e6)}
    assert simulate_pings(membership, 0, 1, delay_s=0.04, **load) == []
    (change,) = simulate_pings(membership, 1, 4, np.inf, **load)
    assert change.at < 1.85


def simulate_stalls(stalls_s):
    """Return the unresponsive and confirmed times by node, after `stalls_s` that start at 2 s."""
    membership, pongs, unresponsive, confirmed = NodeMembership(), [], {}, {}
    for node in stalls_s:
        membership.add_node(node, {"bundle"}, 0, uses_pings=True)
        membership.mark_bundle_loaded(node, "bundle", 0)
    for now in np.arange(0, 8, 0.025):
        due_pongs = [ping for ping in pongs if not 2 <= now < 2 + stalls_s[ping.node]]
        for ping in due_pongs:
            pongs.remove(ping)
            membership.handle_pong(ping.node, ping.sequence_number, now)
        for event in membership.check_liveness(now, {}, {}):
            if isinstance(event, SendPing):
                pongs.append(event)
            else:
                times = confirmed if isinstance(event, OutageConfirmed) else unresponsive
                assert event.node not in times
                times[event.node] = event.at
    return unresponsive, confirmed


@pytest.mark.parametrize("stalls_s", [{"a": 1}, {"a": 1, "b": 0}, {"a": 1, "b": 1, "c": 0}])
def test_outage_is_confirmed_immediately_unless_all_peers_are_late(stalls_s):
    unresponsive, confirmed = simulate_stalls(stalls_s)
    assert confirmed == unresponsive
    assert confirmed.keys() == {node for node, stall_s in stalls_s.items() if stall_s}


@pytest.mark.parametrize("peer_stall_s", [0.45, 1.2])
def test_short_stall_of_all_agents_moves_tasks_and_confirms_no_outage(peer_stall_s):
    unresponsive, confirmed = simulate_stalls({"a": 1.2, "b": peer_stall_s})
    assert unresponsive["a"] < 3
    assert confirmed == {}


def test_lasting_outage_of_all_agents_is_confirmed():
    unresponsive, confirmed = simulate_stalls({"a": 3, "b": 3})
    assert confirmed == pytest.approx({n: at + 1 for n, at in unresponsive.items()}, abs=0.03)
    assert confirmed.keys() == {"a", "b"}
