"""The incident tracker and the mitigators in a closed harness, with their commands applied."""

import numpy as np
import pytest

from orchestrator.core.events import BatchChecked, HeartbeatReceived, ProbeCompleted
from orchestrator.core.incidents import MAX_BACKOFF_FACTOR, Topic
from orchestrator.core.membership import NodeState, NodeStateChanged
from orchestrator.core.policy import MitigationResources, Remedy
from orchestrator.core.standing import (
    Action,
    ApplyMitigation,
    MitigationState,
    ProbeNode,
    ReloadBundle,
    ReportPolicyError,
    RoutingOverrides,
    UndoMitigation,
)
from orchestrator.diagnosis.channel_dropouts import LOOKBACK_BATCHES
from orchestrator.diagnosis.class_balance import BASELINE_LIFETIME_S
from orchestrator.diagnosis.incident_tracker import CLOSE_AFTER_PROBES, IncidentTracker
from orchestrator.mitigation.mitigator import Mitigator, has_work
from orchestrator.mitigation.policies import DefaultPolicy, FairPolicy
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind, Layer

CLOSE_AFTER_BATCHES = DefaultPolicy.reflexes.closes_after
STUCK = Finding(Kind.SENSOR_FAILURE, 1, 0.9, "stuck", channels=("TS2",))
MISSING = Finding(Kind.SENSOR_FAILURE, 1, 1.0, "missing", channels=("TS3",))
NOISY = Finding(Kind.NOISE, 2, 0.9, "noisy")
IMBALANCED = Finding(Kind.IMBALANCE, 2, 0.9, "uneven")


def build_singular_finding(*pipelines):
    return Finding(Kind.SINGULAR_PIPELINE, 1, 0.9, "constant", pipelines=pipelines)


class ControlLoopHarness:
    def __init__(self, policy=DefaultPolicy):
        self.policy = policy()
        self.now, self.open_incidents, self.mitigations, self.commands = (
            0,
            [],
            MitigationState(),
            [],
        )
        self.restart_actors()

    def restart_actors(self):
        self.tracker = IncidentTracker(dict.fromkeys(("press", "lathe"), self.policy.reflexes))
        rules = {
            "press": (self.policy, MitigationResources(True, ("lathe",))),
            "lathe": (self.policy, MitigationResources()),
        }
        self.mitigators = [Mitigator(layer, rules) for layer in Layer]

    def send_event(self, event_class, *fields):
        self.now += 1
        incidents = self.tracker.process_events(
            [event_class(self.now, "a", *fields)], self.open_incidents
        )
        self.open_incidents = [incident for incident in incidents if incident.closed_at is None]
        active = list(self.mitigations.active)
        for layer, mitigator in zip(Layer, self.mitigators, strict=True):
            commands = mitigator.plan_commands(self.open_incidents, active, self.now)
            assert has_work(layer, self.open_incidents, active) or not commands
            for command in commands:
                self.commands.append(command)
                if isinstance(command, ApplyMitigation | UndoMitigation):
                    self.mitigations = self.mitigations.apply_command(command)

    def send_batches(self, count, *findings, machine="press", standby=False, majority=1.0):
        maskable_channels = MISSING.channels if MISSING in findings else ()
        for _ in range(count):
            self.send_event(BatchChecked, machine, standby, findings, maskable_channels, majority)

    @property
    def finding_kinds(self):
        return [finding.kind for incident in self.open_incidents for finding in incident.findings]


@pytest.fixture
def harness():
    return ControlLoopHarness()


def test_isolated_flagged_batches_open_no_incident(harness):
    for _ in range(10):
        harness.send_batches(1, STUCK)
        harness.send_batches(1)
    assert (harness.open_incidents, harness.commands) == ([], [])


def test_standby_is_used_until_primary_is_clean(harness):
    harness.send_batches(2, STUCK)
    harness.send_batches(20, standby=True)
    harness.send_batches(CLOSE_AFTER_BATCHES - 1)
    assert harness.mitigations.overrides == {"press": RoutingOverrides(use_standby=True)}
    harness.send_batches(1)
    assert [type(command) for command in harness.commands] == [ApplyMitigation, UndoMitigation]


def test_affected_standby_is_not_used_again(harness):
    harness.send_batches(2, NOISY)
    harness.send_batches(2, NOISY, standby=True)
    harness.send_batches(20, NOISY)
    assert [type(command) for command in harness.commands] == [ApplyMitigation, UndoMitigation]
    assert harness.finding_kinds == [Kind.NOISE]


def test_machine_without_standby_gets_incident_but_no_mitigation(harness):
    harness.send_batches(2, STUCK, machine="lathe")
    assert (harness.finding_kinds, harness.commands) == ([Kind.SENSOR_FAILURE], [])


def test_imbalance_is_not_mitigated_and_masks_no_later_hazard(harness):
    harness.send_batches(3, majority=0.6)
    harness.send_batches(10, IMBALANCED, majority=0.9)
    assert harness.commands == []
    harness.send_batches(2, IMBALANCED, STUCK, majority=0.9)
    assert [(i.topic, i.opened_at) for i in harness.open_incidents] == [
        (Topic.BALANCE, 5),
        (Topic.SOURCE, 15),
    ]


@pytest.mark.parametrize("earlier_majority", [None, 1.0, 0.6])
def test_healthy_machine_with_wrong_predictions_has_no_imbalance(harness, earlier_majority):
    if earlier_majority:
        harness.send_batches(10, majority=earlier_majority)
    harness.send_batches(5)
    for fault_count in np.random.default_rng(0).binomial(40, 0.05, 100):
        findings = [IMBALANCED] if fault_count else []
        harness.send_batches(1, *findings, majority=1 - fault_count / 40)
        assert harness.open_incidents == []


def test_imbalance_closes_once_the_new_class_mix_is_normal(harness):
    harness.send_batches(3, majority=0.6)
    harness.send_batches(20, IMBALANCED, majority=0.75)
    assert harness.finding_kinds == [Kind.IMBALANCE]
    harness.now += BASELINE_LIFETIME_S
    harness.send_batches(CLOSE_AFTER_BATCHES, IMBALANCED, majority=0.75)
    assert harness.open_incidents == []


def test_missing_channel_is_disabled_until_it_recovers_during_another_hazard(harness):
    harness.send_batches(2, MISSING, machine="lathe")
    harness.restart_actors()
    harness.send_batches(CLOSE_AFTER_BATCHES - 1, NOISY, machine="lathe")
    assert harness.mitigations.overrides == {"lathe": RoutingOverrides(disabled_channels=("TS3",))}
    harness.send_batches(1, NOISY, machine="lathe")
    assert (len(harness.open_incidents), harness.mitigations.overrides) == (1, {})


def test_channel_is_disabled_only_without_a_sound_standby(harness):
    harness.send_batches(5, MISSING)
    assert harness.mitigations.overrides == {"press": RoutingOverrides(use_standby=True)}
    harness.send_batches(2, NOISY, standby=True)
    assert harness.mitigations.overrides == {"press": RoutingOverrides(disabled_channels=("TS3",))}


@pytest.mark.parametrize("clean_count", [1, 3, 7])
def test_intermittent_channel_is_disabled_once(harness, clean_count):
    for _ in range(30):
        harness.send_batches(clean_count, machine="lathe")
        harness.send_batches(1, MISSING, machine="lathe")
    harness.send_batches(LOOKBACK_BATCHES - 1, machine="lathe")
    assert [type(command) for command in harness.commands] == [ApplyMitigation]
    harness.send_batches(1, machine="lathe")
    assert (harness.open_incidents, harness.mitigations.overrides) == ([], {})


def test_incident_findings_are_revised_by_later_batches(harness):
    harness.send_batches(2, NOISY)
    harness.send_batches(4, STUCK)
    assert harness.finding_kinds == [Kind.SENSOR_FAILURE]


def test_disabled_pipeline_is_enabled_only_after_consecutive_passed_probes(harness):
    harness.send_batches(2, build_singular_finding("forest"))
    assert {ReloadBundle("a", "press"), ProbeNode("a", "press")} <= set(harness.commands)
    harness.send_batches(1, build_singular_finding("kernels"))
    harness.send_batches(20)
    for failed in [()] * (CLOSE_AFTER_PROBES - 1) + [("forest",)] + [()] * (CLOSE_AFTER_PROBES - 1):
        harness.send_event(ProbeCompleted, "press", failed)
    assert harness.mitigations.overrides["press"].disabled_pipelines == ("forest", "kernels")
    harness.send_event(ProbeCompleted, "press", ())
    assert not harness.mitigations.active


def test_reenabled_pipeline_is_not_disabled_by_one_flagged_batch(harness):
    harness.send_batches(2, build_singular_finding("forest"))
    for _ in range(CLOSE_AFTER_PROBES):
        harness.send_event(ProbeCompleted, "press", ())
    harness.send_batches(1)
    harness.send_batches(1, build_singular_finding("forest"))
    assert harness.open_incidents == []


@pytest.mark.parametrize(("uptime_s", "kind"), [(0.2, Kind.NODE_FAILURE), (99, Kind.LINK_FAILURE)])
def test_heartbeat_uptime_distinguishes_node_from_link_failure(harness, uptime_s, kind):
    harness.send_event(NodeStateChanged, NodeState.UNRESPONSIVE)
    assert harness.finding_kinds == [Kind.NODE_FAILURE, Kind.LINK_FAILURE]
    assert [mitigation.action for mitigation in harness.mitigations.active] == [
        Action.QUARANTINE_NODE
    ]
    harness.send_event(HeartbeatReceived, 1.5, uptime_s)
    assert harness.finding_kinds == [kind]
    for _ in range(CLOSE_AFTER_PROBES):
        harness.send_event(ProbeCompleted, "", ())
    assert not harness.mitigations.active


def test_restarted_actors_apply_and_undo_mitigation_once(harness):
    harness.send_batches(2, STUCK)
    harness.restart_actors()
    harness.send_batches(3, STUCK)
    harness.restart_actors()
    harness.send_batches(CLOSE_AFTER_BATCHES)
    assert [type(command) for command in harness.commands] == [ApplyMitigation, UndoMitigation]


@pytest.mark.parametrize("clean_count", [3, 4, 5, 10])
def test_intermittent_hazard_does_not_flap_source(harness, clean_count):
    for _ in range(50):
        harness.send_batches(2, STUCK)
        harness.send_batches(clean_count)
    switch_count = sum(isinstance(command, ApplyMitigation) for command in harness.commands)
    assert switch_count <= 3 if clean_count < 2 * CLOSE_AFTER_BATCHES else switch_count == 50
    harness.send_batches(MAX_BACKOFF_FACTOR * CLOSE_AFTER_BATCHES)
    assert not harness.mitigations.active


def test_flapping_node_must_pass_more_probes(harness):
    for probe_count in (CLOSE_AFTER_PROBES, 2 * CLOSE_AFTER_PROBES, 4 * CLOSE_AFTER_PROBES):
        harness.send_event(NodeStateChanged, NodeState.UNRESPONSIVE)
        for _ in range(probe_count):
            assert harness.mitigations.quarantined_nodes == {"a"}
            harness.send_event(ProbeCompleted, "", ())
        assert not harness.mitigations.quarantined_nodes


def test_fair_policy_uses_most_similar_donor_after_one_batch():
    harness = ControlLoopHarness(FairPolicy)
    harness.send_batches(1, STUCK, build_singular_finding("forest"))
    assert harness.mitigations.overrides == {
        "press": RoutingOverrides(data_donor="lathe", pipeline_donor="lathe")
    }
    harness.send_batches(1)
    assert harness.mitigations.overrides == {"press": RoutingOverrides(pipeline_donor="lathe")}


@pytest.mark.parametrize(
    "remedy",
    [
        Remedy(Action.QUARANTINE_NODE),
        Remedy(Action.BORROW_DATA, "nobody"),
        Remedy(Action.DISABLE_CHANNEL, "typo"),
        None,
    ],
)
def test_invalid_remedy_reports_policy_error(remedy):
    class InvalidPolicy(DefaultPolicy):
        def remedies(self, incident, means):
            return [remedy]

    harness = ControlLoopHarness(InvalidPolicy)
    harness.send_batches(2, STUCK)
    assert [type(command) for command in harness.commands] == [ReportPolicyError]


def send_pipeline_probe(harness, node, failed_pipelines=()):
    """Send a probe a tenth of a second after the previous event, and return the open incidents."""
    harness.now += 0.1
    event = ProbeCompleted(harness.now, node, "press", failed_pipelines)
    incidents = harness.tracker.process_events([event], harness.open_incidents)
    harness.open_incidents = [incident for incident in incidents if incident.closed_at is None]
    return [incident for incident in harness.open_incidents if incident.subject == "press"]


@pytest.mark.parametrize(("clean_count", "flap_count"), [(0, 1), (1, 0)])
def test_pipeline_failure_after_a_clean_batch_is_no_relapse(harness, clean_count, flap_count):
    send_pipeline_probe(harness, "a", ("forest",))
    for _ in range(CLOSE_AFTER_PROBES):
        send_pipeline_probe(harness, "a")
    harness.now -= clean_count  # The batch takes no time.
    harness.send_batches(clean_count)
    (incident,) = send_pipeline_probe(harness, "a", ("forest",))
    assert incident.flap_count == flap_count


def test_failed_probe_of_a_node_without_tasks_opens_no_pipeline_incident(harness):
    harness.send_event(NodeStateChanged, NodeState.UNRESPONSIVE)
    assert send_pipeline_probe(harness, "a", ("forest",)) == []
    assert send_pipeline_probe(harness, "b", ("forest",)) != []
    for _ in range(CLOSE_AFTER_PROBES):
        send_pipeline_probe(harness, "a", ("forest",))
        incidents = send_pipeline_probe(harness, "b")
    assert incidents == []
