from fognode.telemetry.sampler import SAMPLE_INTERVAL_S
from orchestrator.core.incidents import MAX_BACKOFF_FACTOR, Incident, Topic
from orchestrator.core.injections import RECOVERY_TIMEOUT_S, InjectionTracker
from orchestrator.diagnosis.node_incidents import CLOSE_AFTER_DIAGNOSES
from pipelines.guard.answer import Finding
from pipelines.kinds import Mode
from pipelines.node_trace import TRACE_ROWS


def test_injection_explains_only_incidents_of_its_subject_and_interval():
    injections = InjectionTracker()
    injections.start_or_extend_injection("pi", True, "kill", 100, 10)
    incident = Incident(Topic.NODE, "pi", "pi", 101, ())
    assert injections.is_caused_by_injection(incident, 120)
    assert injections.is_caused_by_injection(Incident(Topic.SILENCE, "press", "pi", 105, ()), 106)
    assert not injections.is_caused_by_injection(incident, 111 + RECOVERY_TIMEOUT_S)
    assert not injections.is_caused_by_injection(Incident(Topic.NODE, "pi", "pi", 99, ()), 105)
    assert not injections.is_caused_by_injection(Incident(Topic.SOURCE, "pi", "pi", 101, ()), 105)
    injections.start_or_extend_injection("pi", True, "kill", 115, 10)
    assert injections.is_caused_by_injection(incident, 120, was_injected=True)


def test_injected_data_incident_becomes_real_only_after_real_finding():
    injections, incident = InjectionTracker(), Incident(Topic.SOURCE, "press", "pi", 101, ())
    injections.start_or_extend_injection("press", False, "noise", 100, 10)
    assert injections.is_caused_by_injection(incident, 10_000)
    injections.record_real_finding("press", Topic.BALANCE, 10_000)
    assert injections.is_caused_by_injection(incident, 10_000)
    injections.record_real_finding("press", Topic.SOURCE, 10_000)
    assert not injections.is_caused_by_injection(incident, 10_000)


def test_corrupt_output_explains_machine_incidents_on_its_node_only():
    injections = InjectionTracker()
    injections.start_or_extend_injection("pi", True, "corrupt_output", 100, 10)
    injections.start_or_extend_injection("hot", True, "throttle", 100, 10)
    for topic in (Topic.SOURCE, Topic.PIPELINES):
        assert injections.is_caused_by_injection(Incident(topic, "press", "pi", 101, ()), 105)
        assert not injections.is_caused_by_injection(Incident(topic, "press", "hot", 101, ()), 105)
        injections.record_real_finding("press", topic, 104)
        assert not injections.is_caused_by_injection(Incident(topic, "press", "pi", 101, ()), 105)


def test_wrong_output_during_a_latency_drill_is_real():
    injections = InjectionTracker()
    injections.start_or_extend_injection("pi", True, "latency", 100, 600)
    for mode, is_drill in ((Mode.LATENCY, True), (Mode.CORRUPT_OUTPUT, False)):
        incident = Incident(Topic.NODE, "pi", "pi", 101, (Finding(mode.kind, 1, 1, "", mode=mode),))
        assert injections.is_caused_by_injection(incident, 105) is is_drill


def test_gray_drill_stays_a_drill_for_the_longest_time_that_its_finding_takes_to_clear():
    injections = InjectionTracker()
    injections.start_or_extend_injection("pi", True, "loss", 100, 10)
    clearing_s = SAMPLE_INTERVAL_S * (CLOSE_AFTER_DIAGNOSES * MAX_BACKOFF_FACTOR + TRACE_ROWS)
    assert injections.is_caused_by_injection(
        Incident(Topic.NODE, "pi", "pi", 101, ()), 110 + clearing_s
    )
