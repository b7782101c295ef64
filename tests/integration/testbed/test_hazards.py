"""Checks each hazard's measured effect, and the orchestrator's diagnosis and mitigation of it."""

import time

import psutil
import pytest

from experiments.testbed.ground_truth import (
    InjectedHazard,
    InjectionInterval,
    read_injection_intervals,
)
from experiments.testbed.hazards.inject import inject_hazards
from experiments.testbed.hazards.node_and_link import inject_node_hazard
from experiments.testbed.hazards.spec import HazardSpec
from experiments.testbed.washout import run_gray_failure_washout
from orchestrator.core.incidents import Topic
from orchestrator.core.standing import Action
from orchestrator.history import reader
from pipelines.hazards.strengths import STRENGTH_RANGES
from pipelines.kinds import Kind, Layer, Mode
from tests.waiting import wait_until

MACHINE = "machine-1"


@pytest.fixture
def run_hazard(testbed, history, rng):
    """Inject a hazard until `default` mitigates it, then send tasks until that is undone."""

    def run_hazard(hazard, topic, while_active=lambda: None):
        started_at, submissions = time.time(), []

        def send_tasks():
            testbed.send_load(
                0.1, 0.05, rng, lambda m, _, futures: m == MACHINE and submissions.append(futures)
            )

        def list_mitigations():
            subjects = ("node-1", f"{MACHINE}@default")
            recent = (m for m in reader.read_mitigations(history) if m.applied_at > started_at)
            return [
                m
                for m in recent
                if m.mitigation.subject in subjects and topic in m.mitigation.incident_id
            ]

        with inject_hazards(testbed, MACHINE, [hazard], rng) as injected:
            wait_until(list_mitigations, on_poll=send_tasks)
            send_tasks()
            while_active()
            testbed.wait_for_pending_tasks()
        wait_until(
            lambda: all(mitigation.undone_at for mitigation in list_mitigations()),
            on_poll=send_tasks,
        )
        testbed.wait_for_pending_tasks()
        testbed.ground_truth_log.flush()
        (recorded,) = (
            interval for interval in read_injection_intervals(history) if interval.id == injected.id
        )
        assert recorded.injections[0].verified_effect
        assert not any(
            futures[policy].exception() for futures in submissions for policy in ("fair", "default")
        )
        (incident,) = (
            i
            for i in reader.read_incidents(history)
            if i.id == list_mitigations()[0].mitigation.incident_id
        )
        return incident, [mitigation.mitigation for mitigation in list_mitigations()], submissions

    return run_hazard


def get_results(submissions, policy):
    return [futures[policy].result() for futures in submissions]


@pytest.mark.parametrize("mode", [Mode.KILL, Mode.FREEZE, Mode.CUT, Mode.CONGEST])
def test_node_or_link_failure_moves_tasks_away_and_back(testbed, run_hazard, rng, mode):
    worker, kind = testbed.get_worker_process("node-1"), mode.kind
    incident, mitigations, submissions = run_hazard(HazardSpec(kind, 1, mode), Topic.NODE)
    assert [finding.kind for finding in incident.findings] == [kind]
    assert (mitigations[0].action, mitigations[0].subject) == (Action.QUARANTINE_NODE, "node-1")
    assert "node-2" in {result.node for result in get_results(submissions, "default")}
    assert "node_lost" in {
        getattr(futures["none"].exception(), "code", "") for futures in submissions
    }
    assert worker.is_running() != (mode is Mode.KILL)
    testbed.wait_until_ready()

    def get_answering_node():
        batch, context = testbed.sample_batch(MACHINE, rng), testbed.build_task_context(MACHINE)
        return testbed.submit_batch(batch, context, ["default"])["default"].result().node

    # A node that was slow is bypassed until its trials are timely again.
    wait_until(lambda: get_answering_node() == "node-1")


@pytest.mark.parametrize("mode", [Mode.FREEZE, Mode.CUT, Mode.CONGEST])
def test_hazard_not_cleared_expires_with_its_lease(testbed, rng, mode):
    applied = inject_node_hazard(
        testbed, HazardSpec(mode.kind, 1, mode, lease_s=2), "machine-2", rng
    )
    wait_until(applied.verify_effect)
    wait_until(lambda: not applied.verify_effect())
    testbed.wait_until_ready()


def test_singular_pipelines_are_excluded_and_restored(testbed, run_hazard):
    incident, mitigations, submissions = run_hazard(
        HazardSpec(Kind.SINGULAR_PIPELINE, 2), Topic.PIPELINES
    )
    assert {mitigation.target for mitigation in mitigations} == incident.pipelines
    assert len(incident.pipelines) == 2
    control, repaired = submissions[0]["none"].result(), submissions[0]["default"].result()
    assert (len(set(control.labels)), control.status) == (1, "ok")
    assert (len(set(repaired.labels)) > 1, repaired.status) == (True, "repaired")
    assert submissions[0]["fair"].result().status == "untrusted"
    substituted = [
        r for r in get_results(submissions, "fair") if "pipelines of machine-2" in r.note
    ]
    assert {result.status for result in substituted} == {"substituted"}


@pytest.mark.parametrize(
    "hazard",
    [HazardSpec(Kind.SENSOR_FAILURE, 1), HazardSpec(Kind.NOISE, 2), HazardSpec(Kind.SHIFT, 2)],
)
def test_data_hazard_switches_to_standby_and_back(testbed, run_hazard, rng, hazard):
    incident, mitigations, submissions = run_hazard(hazard, Topic.SOURCE)
    assert hazard.kind in {finding.kind for finding in incident.findings}
    assert [mitigation.action for mitigation in mitigations] == [Action.USE_STANDBY]
    assert {r.status for r in get_results(submissions, "default") if "standby" in r.note} == {
        "repaired"
    }
    assert {r.status for r in get_results(submissions, "fair") if "from the data of" in r.note} == {
        "substituted"
    }
    after = testbed.submit_batch(
        testbed.sample_batch(MACHINE, rng), testbed.build_task_context(MACHINE)
    )
    assert "standby" not in after["default"].result().note


def test_diagnoser_with_decoy_ground_truth_finds_injected_hazard(
    testbed, history, run_hazard, monkeypatch
):
    """During diagnosis, the ground-truth log holds a decoy hazard and lacks the injected one.

    An import contract in `pyproject.toml` prevents access to the injector's state.
    """
    now = time.time()
    decoy = InjectedHazard(Kind.NOISE, Layer.DATA, 2, "a decoy", verified_effect="none needed")
    testbed.ground_truth_log.record_interval(
        InjectionInterval("decoy", "machine-2", (decoy,), now, now + 60)
    )
    testbed.ground_truth_log.flush()
    channel, diagnosed = testbed.task_generators[MACHINE].bundle.channels[2], {}

    def record_diagnoses():
        assert [
            interval.id for interval in read_injection_intervals(history) if interval.ended_at > now
        ] == ["decoy"]
        for incident in reader.read_incidents(history):
            if incident.opened_at > now and incident.topic is Topic.SOURCE:
                diagnosed[incident.subject] = incident.findings[0].channels
        monkeypatch.undo()

    monkeypatch.setattr(testbed.ground_truth_log, "record_interval", lambda interval: None)
    run_hazard(
        HazardSpec(Kind.SENSOR_FAILURE, 1, channels=(channel,)), Topic.SOURCE, record_diagnoses
    )
    assert diagnosed == {f"{MACHINE}@default": (channel,), f"{MACHINE}@fair": (channel,)}


ACTIONS_BY_MODE = {
    **dict.fromkeys(STRENGTH_RANGES, Action.AVOID_NODE),
    Mode.MEMORY_LEAK: Action.RESTART_NODE,
    Mode.CORRUPT_OUTPUT: Action.QUARANTINE_NODE,
    **dict.fromkeys([Mode.NAN, Mode.RANDOM, Mode.INVERTED], Action.BENCH_PIPELINE),
}


@pytest.mark.parametrize("mode", ACTIONS_BY_MODE, ids=str)
def test_gray_failure_or_erratic_pipeline_is_verified_diagnosed_and_mitigated(
    testbed, history, rng, mode
):
    def is_diagnosed_and_mitigated():
        incident_ids = {
            incident.id
            for incident in reader.read_incidents(history)
            if incident.subject in ("node-1", f"{MACHINE}@default")
            and incident.closed_at is None
            and mode in (finding.mode for finding in incident.findings)
        }
        return any(
            row.mitigation.incident_id in incident_ids
            and row.mitigation.action is ACTIONS_BY_MODE[mode]
            for row in reader.read_mitigations(history)
        )

    with inject_hazards(testbed, MACHINE, [HazardSpec(mode.kind, 1, mode)], rng) as interval:
        (injection,) = testbed.active_hazards[-1].verification.result().injections
        wait_until(is_diagnosed_and_mitigated, on_poll=lambda: testbed.send_load(0.1, 0.1, rng))
    assert (injection.mode, bool(injection.verified_effect)) == (mode, True)
    run_gray_failure_washout(testbed, [interval], rng)
    windows = testbed.sample_batch(MACHINE, rng).windows
    result = wait_until(lambda: testbed.run_trial_task(MACHINE, "node-1", windows))
    expected = testbed.task_generators[MACHINE].bundle.bare(windows)
    assert result.probabilities == pytest.approx(expected, abs=1e-4)
    assert testbed.get_worker_process("node-1").cpu_affinity() == psutil.Process().cpu_affinity()
