"""A node's runtime values, restrictions and failure mode, in each monitoring output."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.standing import Action, ActiveMitigation
from orchestrator.monitoring.formatting import describe_mitigation
from orchestrator.monitoring.prometheus_metrics import collect_snapshot_metrics
from orchestrator.monitoring.snapshot import take_snapshot
from orchestrator.monitoring.status_json import serialize_status
from orchestrator.monitoring.status_view import render_status
from orchestrator.monitoring.timeline import build_timeline
from pipelines.kinds import Kind, Mode
from pipelines.runtime_metrics import RuntimeSample
from tests.orchestrator.history.history_builder import T0, HistoryBuilder

BUSY_SAMPLE = RuntimeSample(
    50, 61, 4, memory_headroom_bytes=2e9, cpu_pressure_percent=80, temperature_is_simulated=0
)
NODES = [
    pb.NodeStatus(name="busy", state="ready", runtime=BUSY_SAMPLE, hedged_attempt_count=2),
    pb.NodeStatus(name="old", state="ready", runtime=BUSY_SAMPLE[:6]),
    pb.NodeStatus(
        name="drill",
        state="ready",
        runtime=RuntimeSample(temperature_c=95, temperature_is_simulated=1),
    ),
    pb.NodeStatus(
        name="pi",
        state="ready",
        avoided=True,
        failed_probe_count=1,
        runtime=BUSY_SAMPLE._replace(throttling_flags=5, memory_headroom_bytes=3e7),
    ),
]


class StubClient:
    def get_plant_state(self, timeout_s):
        return pb.PlantStatus(nodes=NODES, started_at=T0)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = HistoryBuilder(tmp_path_factory.mktemp("state"))
    for node, is_drill in ("pi", False), ("drill", True):
        incident = history.add_incident(node, T0, Kind.NODE_FAILURE, drill=is_drill)
        findings = (replace(incident.findings[0], mode=Mode.THROTTLE),)
        history.save_alert(incident, is_drill, findings=findings)
        history.add_mitigation(incident, Action.AVOID_NODE, T0)
    return history


@pytest.fixture(scope="module")
def snapshot(history):
    return take_snapshot(history.state_directory, StubClient())


def test_status_shows_signs_only_for_the_impaired_node(snapshot):
    console = Console(file=(output := io.StringIO()), width=200)
    console.print(render_status(serialize_status(snapshot)))
    lines = [" ".join(line.split()) for line in output.getvalue().splitlines()]
    assert lines[-5:] == [
        "busy ready 0 ms 50% 4% 61 °C 0",
        "old ready 0 ms 50% 4% 61 °C 0",
        "drill ready 0 ms - - 95 °C (simulated) 0",
        "pi ready, avoided 0 ms 50% 4% 61 °C 0",
        "pi: its firmware reports under voltage, throttled; 30 MB of memory left; "
        "CPU pressure 80%; 1 failed probe so far",
    ]
    assert "Fogward moved tasks from pi to healthy nodes" in lines


def test_status_json_omits_what_is_not_measured(snapshot):
    _, old, drill, pi = serialize_status(snapshot)["nodes"]
    assert old["runtime"] == {"cpu_percent": 50, "temperature_c": 61, "memory_percent": 4}
    assert drill["runtime"] == {"simulated_temperature_c": 95}
    assert (old["throttling"], pi["throttling"]) == (None, ["under_voltage", "throttled"])


def test_prometheus_omits_missing_values_and_a_drill(snapshot):
    samples = {
        family.name.removeprefix("fogward_"): {
            " ".join(sample.labels.values()): sample.value for sample in family.samples
        }
        for family in collect_snapshot_metrics(snapshot)
    }
    assert samples["node_temperature_celsius"] == {"busy": 61, "old": 61, "pi": 61}
    assert samples["node_simulated_temperature_celsius"] == {"drill": 95}
    assert samples["node_pressure_ratio"] == {"busy cpu": 0.8, "pi cpu": 0.8}
    assert samples["node_cgroup_cpu_ratio"] == {}
    assert samples["node_throttling"] == {
        "pi under_voltage": 1,
        "pi frequency_capped": 0,
        "pi throttled": 1,
        "pi soft_temperature_limit": 0,
    }
    assert samples["incident_finding"] == {"pi node node_failure throttle": 1}


def test_explain_gives_the_mode_and_its_evidence(history):
    timeline = build_timeline(history.state_directory, f"pi/node/{T0:.3f}")
    assert "node_failure (throttle): <pi> looks wrong" in timeline.events[0][1]


@pytest.mark.parametrize("action", Action)
def test_every_action_has_a_description(action):
    description = describe_mitigation(ActiveMitigation("id", action, "subject", "target"))
    assert "subject" in description or "target" in description
