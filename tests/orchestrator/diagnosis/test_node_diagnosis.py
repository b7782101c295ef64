"""The default MMSLA, the node rules, the incident tracker and the node mitigator together."""

import numpy as np
import pytest

from orchestrator.core.events import LabelsReceived, NodeDiagnosed, NodeObserved, ProbeCompleted
from orchestrator.core.incidents import Topic
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.standing import Action, ApplyMitigation, ProbeNode
from orchestrator.diagnosis.incident_tracker import CLOSE_AFTER_PROBES, IncidentTracker
from orchestrator.diagnosis.mmsla_diagnoser import PlantDiagnoser
from orchestrator.diagnosis.node_incidents import CLOSE_AFTER_DIAGNOSES, OPEN_AFTER_DIAGNOSES
from orchestrator.mitigation.mitigator import Mitigator
from pipelines.guard.answer import Finding
from pipelines.guard.evidence import compute_performance
from pipelines.guard.settings import read_default_diagnoser
from pipelines.kinds import Kind, Layer, Mode
from pipelines.runtime_metrics import OBSERVED_METRICS, ThrottlingFlag

HEALTHY = {
    **dict.fromkeys(OBSERVED_METRICS, 0.0),
    **{"cpu_percent": 12, "inference_percent": 10, "inference_cpu_percent": 9.5},
    **{"memory_bytes": 120e6, "memory_headroom_bytes": 3e9, "host_cpu_percent": 15},
    **{"download_bytes_per_s": 1e5, "upload_bytes_per_s": 1e4, "pause_s": 1e-4},
    **{"min_round_trip_s": 0.002, "max_round_trip_s": 0.004, "normal_round_trip_s": 0.002},
    **{"gateway_lag_s": 0.027, "latency_ratio": 1, "probe_slowdown": 1.3},
    **{"temperature_c": 55, "peer_temperature_c": 52, "peer_probe_slowdown": 1.3},
}
SATELLITE = {"min_round_trip_s": 0.6, "max_round_trip_s": 0.62}
BLOCKED = {"inference_percent": 100, "inference_cpu_percent": 0.5, "cpu_percent": 2}


class NodeHarness:
    def __init__(self):
        self.diagnoser, self.tracker = PlantDiagnoser(read_default_diagnoser()), IncidentTracker({})
        self.now, self.incidents, self.growth_bytes = 0.0, [], 0.0

    def send_event(self, event_class, *fields, **keywords):
        self.now += 0.25
        events = self.diagnoser.diagnose_events([event_class(self.now, "pi", *fields, **keywords)])
        incidents = self.tracker.process_events(events, self.incidents)
        self.incidents = [incident for incident in incidents if incident.closed_at is None]

    def observe(self, duration_s, leak_bytes_per_s=0, **metrics):
        for _ in range(round(4 * duration_s)):
            self.growth_bytes += leak_bytes_per_s / 4
            row = HEALTHY | {"memory_growth_bytes": self.growth_bytes} | metrics
            row["memory_bytes"] += self.growth_bytes
            row["memory_percent"] = row["memory_bytes"] / 4e7
            self.send_event(NodeObserved, np.array([list(row.values())], np.float32))

    def send_diagnoses(self, count, *modes):
        findings = tuple(Finding(mode.kind, 1, 0.9, "", mode=mode) for mode in modes)
        for _ in range(count):
            self.send_event(NodeDiagnosed, findings)

    @property
    def findings(self):
        return [finding for incident in self.incidents for finding in incident.findings]

    @property
    def modes(self):
        return [finding.mode for finding in self.findings]

    def plan_commands(self):
        return Mitigator(Layer.CYBER_PHYSICAL, {}).plan_commands(self.incidents, [], self.now)

    @property
    def actions(self):
        return [c.mitigation.action for c in self.plan_commands() if isinstance(c, ApplyMitigation)]


@pytest.fixture
def harness():
    harness = NodeHarness()
    harness.observe(5)
    return harness


@pytest.mark.parametrize(
    ("metrics", "mode", "evidence"),
    [
        (
            {"cpu_percent": 99, "inference_percent": 60, "inference_wait_percent": 50},
            "cpu_exhaustion",
            "99% of a core",
        ),
        (
            {
                "cpu_percent": 85,
                "inference_percent": 25,
                "inference_cpu_percent": 3,
                "pause_s": 0.007,
            },
            "cpu_exhaustion",
            "85% of a core",
        ),
        ({"pause_s": 0.02, "max_round_trip_s": 0.23}, "throttle", "pauses for 20 ms"),
        (BLOCKED | {"latency_ratio": 50}, "throttle", "50 times as long"),
        (SATELLITE, "latency", "600 ms, and normally 2 ms"),
        ({"temperature_c": 95}, "throttle", "at 95 °C"),
        ({"temperature_c": 90, "temperature_is_simulated": 1}, "throttle", "90 °C (simulated)"),
        (
            {"throttling_flags": ThrottlingFlag.UNDER_VOLTAGE | ThrottlingFlag.THROTTLED},
            "throttle",
            "under voltage, throttled",
        ),
        ({"cgroup_throttled_percent": 80}, "throttle", "quota stops it for 80%"),
    ],
)
def test_gray_failure_is_named_avoided_and_cleared(harness, metrics, mode, evidence):
    harness.observe(5, **metrics)
    (finding,) = harness.findings
    assert (finding.kind, finding.mode) == (Mode(mode).kind, mode)
    assert evidence in finding.evidence
    assert [type(command) for command in harness.plan_commands()] == [ApplyMitigation]
    assert harness.actions == [Action.AVOID_NODE]
    harness.observe(6)
    assert harness.incidents == []


@pytest.mark.parametrize(
    "metrics",
    [
        {"cpu_percent": 100, "inference_percent": 98, "inference_cpu_percent": 95},
        {
            "host_cpu_percent": 100,
            "cpu_pressure_percent": 95,
            "inference_percent": 40,
            "inference_wait_percent": 30,
            "latency_ratio": 3,
        },
        {"temperature_c": 95, "peer_temperature_c": 94},
        {"throttling_flags": ThrottlingFlag.UNDER_VOLTAGE},
        SATELLITE | {"normal_round_trip_s": 0.6},
        {"cpu_percent": 95, "source_cpu_percent": 83},
        {"inference_percent": 90, "inference_wait_percent": 80, "probe_slowdown": 11},
        SATELLITE | {"gateway_lag_s": 0.2, "peer_delay_s": 0.5},
    ],
    ids=[
        *("saturated", "busy host", "shared hot host", "under voltage only", "satellite link"),
        *("busy source", "probes wait for a core", "overloaded orchestrator"),
    ],
)
def test_benign_condition_opens_no_incident(harness, metrics):
    for _ in range(40):
        harness.observe(0.25, **metrics)
        assert harness.incidents == []


def test_backlog_of_pongs_after_an_outage_is_not_loss(harness):
    for round_trip_s in np.arange(5, 0, -0.25):
        harness.observe(0.25, min_round_trip_s=round_trip_s, max_round_trip_s=round_trip_s + 0.2)
        assert "loss" not in harness.modes


def test_leak_is_reported_at_once_and_restarted_when_severe(harness):
    harness.observe(5, leak_bytes_per_s=5e6)
    assert (harness.modes, harness.actions) == (["memory_leak"], [])
    assert "5.0 MB/s" in harness.findings[0].evidence
    harness.observe(1, leak_bytes_per_s=5e6, memory_headroom_bytes=200e6)
    assert harness.actions == [Action.RESTART_NODE]
    harness.send_event(NodeStateChanged, NodeState.DISCONNECTED)
    assert (harness.modes, harness.actions) == (["memory_leak"], [])
    harness.growth_bytes = 0
    harness.observe(5, leak_bytes_per_s=5e6, memory_headroom_bytes=200e6)
    assert harness.actions == [Action.RESTART_NODE]
    harness.observe(12)
    assert harness.incidents == []


@pytest.mark.parametrize("state", [NodeState.UNRESPONSIVE, NodeState.DISCONNECTED])
def test_mild_leak_does_not_hide_an_outage(harness, state):
    harness.send_diagnoses(OPEN_AFTER_DIAGNOSES, Mode.MEMORY_LEAK)
    harness.send_event(NodeStateChanged, state)
    assert set(harness.actions) == {Action.QUARANTINE_NODE}


def test_leak_too_slow_for_a_trace_is_restarted_before_memory_runs_out(harness):
    harness.observe(2, memory_growth_bytes=300e6, memory_headroom_bytes=100e6)
    assert harness.incidents == []
    harness.observe(2, memory_growth_bytes=330e6, memory_headroom_bytes=70e6)
    assert (harness.modes, harness.actions) == (["memory_leak"], [Action.RESTART_NODE])


def test_interrupted_diagnoses_open_no_incident(harness):
    for _ in range(5):
        harness.send_diagnoses(OPEN_AFTER_DIAGNOSES - 1, Mode.LOSS)
        harness.send_diagnoses(1)
    assert harness.incidents == []


@pytest.mark.parametrize(("second_mode", "factor"), [(Mode.LOSS, 2), (Mode.THROTTLE, 1)])
def test_only_relapse_of_same_mode_clears_later(harness, second_mode, factor):
    harness.send_diagnoses(OPEN_AFTER_DIAGNOSES, Mode.LOSS)
    harness.send_diagnoses(CLOSE_AFTER_DIAGNOSES)
    harness.send_diagnoses(OPEN_AFTER_DIAGNOSES, second_mode)
    harness.send_diagnoses(factor * CLOSE_AFTER_DIAGNOSES - 1)
    assert harness.modes == [second_mode]
    harness.send_diagnoses(1)
    assert harness.incidents == []


def test_gray_finding_replaces_missed_pings_and_outlasts_probes(harness):
    harness.send_event(NodeStateChanged, NodeState.UNRESPONSIVE)
    assert harness.actions == [Action.QUARANTINE_NODE]
    harness.send_diagnoses(OPEN_AFTER_DIAGNOSES, Mode.LOSS)
    for _ in range(CLOSE_AFTER_PROBES):
        harness.send_event(ProbeCompleted, "", ())
    harness.send_diagnoses(CLOSE_AFTER_DIAGNOSES - 1)
    assert (harness.modes, harness.actions) == (["loss"], [Action.AVOID_NODE])
    harness.send_diagnoses(1)
    assert harness.incidents == []


def test_lost_stream_replaces_gray_finding(harness):
    harness.send_diagnoses(OPEN_AFTER_DIAGNOSES, Mode.THROTTLE)
    harness.send_event(NodeStateChanged, NodeState.DISCONNECTED)
    assert [finding.kind for finding in harness.findings] == [Kind.NODE_FAILURE, Kind.LINK_FAILURE]


def test_failed_fallback_probe_quarantines_node_until_it_passes(harness):
    harness.send_event(ProbeCompleted, "press", ("forest",), "digest", 3, True)
    assert (harness.modes, harness.actions) == (["corrupt_output"], [Action.QUARANTINE_NODE])
    assert ProbeNode("pi") in harness.plan_commands()
    harness.observe(5)
    for _ in range(CLOSE_AFTER_PROBES):
        assert [incident.topic for incident in harness.incidents] == [Topic.NODE]
        harness.send_event(ProbeCompleted, "", ())
    assert harness.incidents == []


@pytest.mark.parametrize(
    ("metrics", "expected_kind"),
    [
        ({}, Kind.SHIFT),
        ({"failed_pipeline_fraction": 1}, Kind.SINGULAR_PIPELINE),
        ({"failed_pipeline_fraction": 1, "fallback_failed": 1}, Kind.NODE_FAILURE),
    ],
)
def test_contradicting_labels_are_attributed_to_a_layer(harness, metrics, expected_kind):
    harness.observe(4, **metrics)
    true_classes = np.arange(40) % 2
    performance = compute_performance(1 - true_classes[None], true_classes, 0)[None]
    harness.send_event(LabelsReceived, "press", (False,) * 40, ("",) * 40, performance=performance)
    (incident,) = harness.incidents
    assert (incident.topic, incident.findings[0].kind) == (Topic.LABELS, expected_kind)
    assert harness.plan_commands() == []


def test_memory_that_grows_with_a_burst_of_load_is_no_leak(harness):
    for _ in range(3):
        harness.observe(1, leak_bytes_per_s=12e6)
        for _ in range(12):
            harness.observe(0.25)
            assert harness.incidents == []
