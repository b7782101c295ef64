import itertools

import pytest

from orchestrator.core.restarts import DRAIN_TIMEOUT_S, RETURN_TIMEOUT_S, RestartCoordinator
from orchestrator.core.standing import Action, ActiveMitigation

MITIGATION = ActiveMitigation("i", Action.RESTART_NODE, "a")


def create_coordinator(uptime_s=50.0, now=100.0):
    coordinator = RestartCoordinator()
    coordinator.add_mitigation(MITIGATION, 100)
    coordinator.record_connection("a", uptime_s, now)
    return coordinator


def test_node_is_drained_then_told_once_and_paused_until_it_returns():
    coordinator = create_coordinator()
    assert coordinator.check_restarts(100, {"a"}, {"a": 9}) == []
    assert coordinator.paused_nodes == {"a"}
    assert coordinator.check_restarts(101, {"a"}, {}) == ["a"]
    for ready_nodes in ({"a"}, set()):
        assert coordinator.check_restarts(102, ready_nodes, {}) == []
        assert coordinator.paused_nodes == {"a"}
    coordinator.record_connection("a", 0.5, 103)
    for now in (104, 200):
        assert coordinator.check_restarts(now, {"a"}, {}) == []
        assert not coordinator.paused_nodes


def test_drain_and_return_are_bounded():
    coordinator = create_coordinator()
    coordinator.check_restarts(100, {"a"}, {"a": 9})
    assert coordinator.check_restarts(100 + DRAIN_TIMEOUT_S, {"a"}, {"a": 9}) == ["a"]
    for now in (101 + DRAIN_TIMEOUT_S + RETURN_TIMEOUT_S, 1000):
        assert coordinator.check_restarts(now, {"a"}, {}) == []
        assert not coordinator.paused_nodes


@pytest.mark.parametrize(("uptime_s", "expected_nodes"), [(50, ["a"]), (5, []), (None, [])])
def test_new_gateway_restarts_only_a_process_older_than_the_mitigation(uptime_s, expected_nodes):
    coordinator = create_coordinator(uptime_s, now=110)
    assert coordinator.check_restarts(110, {"a"}, {}) == expected_nodes
    assert coordinator.paused_nodes == set(expected_nodes)


def test_command_lost_with_its_stream_is_repeated():
    coordinator = create_coordinator()
    assert coordinator.check_restarts(100, {"a"}, {}) == ["a"]
    coordinator.record_connection("a", 52, 102)
    assert coordinator.check_restarts(102, {"a"}, {}) == ["a"]


def test_mitigation_undone_during_the_drain_restarts_nothing():
    coordinator = create_coordinator()
    coordinator.check_restarts(100, {"a"}, {"a": 9})
    coordinator.remove_mitigation(MITIGATION)
    assert coordinator.check_restarts(101, {"a"}, {}) == []
    assert not coordinator.paused_nodes


def test_node_that_needs_a_restart_at_once_is_restarted_less_and_less_often():
    coordinator, restart_times = create_coordinator(), []
    for now in range(100, 300):
        if coordinator.check_restarts(now, {"a"}, {}):
            restart_times.append(now)
            coordinator.remove_mitigation(MITIGATION)
            coordinator.record_connection("a", 0.1, now + 0.2)
            coordinator.add_mitigation(MITIGATION, now + 0.5)
    assert [b - a for a, b in itertools.pairwise(restart_times)] == [5, 10, 20, 40, 60, 60]
