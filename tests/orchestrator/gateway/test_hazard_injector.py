from types import SimpleNamespace

import pytest

from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.injections import InjectionTracker
from orchestrator.gateway.hazard_injector import HazardInjector
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.history.writer import HistoryWriter


@pytest.fixture
def gateway(tmp_path):
    """The agent `old` has the chaos header of version 0.1.0."""
    gateway = SimpleNamespace(now=100, injections=InjectionTracker())
    gateway.connections = {
        "pi": NodeConnection("pi", True),
        "old": NodeConnection("old", True, ["yes"]),
        "protected": NodeConnection("protected", False),
    }
    history = HistoryWriter(tmp_path / "history.sqlite")
    gateway.injector = HazardInjector(
        {}, gateway.connections, history, gateway.injections, lambda: gateway.now
    )
    return gateway


@pytest.mark.parametrize(
    ("node", "strength", "message"),
    [
        ("pi", 201, "a rate in MB/s, from 0.1 to 200, not 201"),
        ("old", 0, "old must be upgraded before memory_leak"),
        ("protected", 0, "--allow-chaos"),
    ],
)
def test_gray_failure_that_cannot_be_applied_is_rejected(gateway, node, strength, message):
    hazard = pb.Hazard(effect=pb.Hazard.MEMORY_LEAK, node=node, lease_s=60, strength=strength)
    with pytest.raises(PlantError, match=message):
        gateway.injector.inject_hazard(hazard)
    assert not gateway.connections[node].outbox.size_bytes


def test_agent_of_earlier_version_accepts_its_own_modes(gateway):
    gateway.injector.inject_hazard(pb.Hazard(effect=pb.Hazard.CONGEST, node="old", lease_s=60))
    assert gateway.connections["old"].outbox.size_bytes


def test_failure_after_restart_has_ended_leak_is_real(gateway):
    def is_drill(opened_at):
        incident = Incident(Topic.NODE, "pi", "pi", opened_at, ())
        return gateway.injections.is_caused_by_injection(incident, opened_at)

    gateway.injector.inject_hazard(pb.Hazard(effect=pb.Hazard.MEMORY_LEAK, node="pi", lease_s=600))
    assert is_drill(200)
    gateway.now = 110
    del gateway.connections["pi"]
    gateway.injector.end_stream_hazards("pi")
    assert (is_drill(105), is_drill(114), is_drill(200)) == (True, True, False)
    gateway.now = 199
    gateway.injector.inject_hazard(pb.Hazard(effect=pb.Hazard.MEMORY_LEAK, node="pi", lease_s=0))
    assert not is_drill(200)
