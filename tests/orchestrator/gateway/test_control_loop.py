"""The diagnoser is called immediately if that can change an incident, else when idle."""

import pytest

from orchestrator.core.events import BatchChecked
from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.standing import Action, ActiveMitigation
from orchestrator.gateway.control_loop import IDLE_INTERVAL_S, POLL_INTERVAL_S, should_reconcile
from pipelines.guard.answer import Finding
from pipelines.kinds import Kind


def build_batch_event(*kinds):
    return BatchChecked(0, "pi", "press", False, tuple(Finding(kind, 1, 1.0, "") for kind in kinds))


def build_incident(kind):
    return Incident(Topic.from_kind(kind), "press", "pi", 0, build_batch_event(kind).findings)


@pytest.mark.parametrize(
    ("events", "incidents", "mitigations", "expected_immediately", "expected_when_idle"),
    [
        ([], [], [], False, False),
        ([build_batch_event()], [], [], False, True),
        ([build_batch_event(), build_batch_event(Kind.NOISE)], [], [], True, True),
        ([], [build_incident(Kind.IMBALANCE)], [], False, True),
        ([build_batch_event()], [build_incident(Kind.NOISE)], [], True, True),
        ([], [build_incident(Kind.NOISE), build_incident(Kind.NODE_FAILURE)], [], True, True),
        ([], [build_incident(Kind.SINGULAR_PIPELINE)], [], True, True),
        ([], [], [ActiveMitigation("closed", Action.USE_STANDBY, "press")], False, True),
    ],
)
def test_should_reconcile_depends_on_urgency_and_elapsed_time(
    events, incidents, mitigations, expected_immediately, expected_when_idle
):
    assert should_reconcile(events, incidents, mitigations, POLL_INTERVAL_S) is expected_immediately
    assert (
        should_reconcile(events, incidents, mitigations, IDLE_INTERVAL_S + POLL_INTERVAL_S)
        is expected_when_idle
    )
