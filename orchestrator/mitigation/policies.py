"""The built-in mitigation policies."""

from collections.abc import Iterable, Iterator

from orchestrator.core.incidents import Incident, Topic
from orchestrator.core.policy import MitigationResources, Reflexes, Remedy
from orchestrator.core.standing import Action


class ControlPolicy:
    """No guard and no failover. Every prediction has the status `ok`."""

    reflexes = Reflexes(guard="off", moves=False)

    def remedies(self, incident: Incident, means: MitigationResources) -> Iterable[Remedy]:
        return ()


class ObservePolicy(ControlPolicy):
    """`ControlPolicy` with diagnosis: FAIR's setting for collecting diagnoser training data."""

    reflexes = Reflexes(guard="watch", moves=False)


class RetryPolicy(ControlPolicy):
    """Failover with no guard, as an ordinary model server gives: the control for the guard."""

    reflexes = Reflexes(guard="off", heeds_quarantine=False)


class FairPolicy:
    """FAIR, section 3.3: use the most similar machine's data or pipelines, or another node.

    It acts on a single diagnosis, as in the paper. Unlike there, the diagnosis uses no labels.
    """

    reflexes = Reflexes(guard="watch", heeds_quarantine=False, opens_after=1, closes_after=1)

    def remedies(self, incident: Incident, means: MitigationResources) -> Iterator[Remedy]:
        action_by_topic = {
            Topic.SOURCE: Action.BORROW_DATA,
            Topic.PIPELINES: Action.BORROW_PIPELINES,
        }
        if means.similar and incident.topic in action_by_topic:
            yield Remedy(action_by_topic[incident.topic], means.similar[0])


class DefaultPolicy:
    """Switches to the machine's standby source, and disables its failed pipelines.

    Without a sound standby, it disables the channels whose readings are missing, and relies on the
    guard's repairs for other hazards.
    """

    reflexes = Reflexes()

    def remedies(self, incident: Incident, means: MitigationResources) -> Iterator[Remedy]:
        if (
            incident.topic in (Topic.SOURCE, Topic.SILENCE)
            and means.has_standby
            and not incident.standby_affected
        ):
            yield Remedy(Action.USE_STANDBY)
        else:
            yield from (Remedy(Action.DISABLE_CHANNEL, name) for name in incident.maskable_channels)
        for pipeline in sorted(incident.pipelines):
            yield Remedy(Action.BENCH_PIPELINE, pipeline)
        if incident.bundle_failed:
            yield Remedy(Action.ROLL_BACK_BUNDLE)


BUILTIN_POLICIES = {
    "none": ControlPolicy,
    "observe": ObservePolicy,
    "retry": RetryPolicy,
    "fair": FairPolicy,
    "default": DefaultPolicy,
}
