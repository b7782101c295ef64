"""Decides when a node probes each machine's bundle, and holds the reports for the gateway.

No prediction is made under a probe older than `MAX_PROBE_AGE_S`. All of a machine's predictions
between two probes share a probe id, which is revoked if the second probe finds a new failure.
"""

import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fognode.hazards.active_hazards import ActiveHazards, alters_models
from fognode.probes.bundle_probe import BundleProbe, ProbeOutcome
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.guard.guard import Guard
from pipelines.probe import get_common_mode

log = logging.getLogger(__name__)

MAX_PROBE_AGE_S = 0.5
SCHEDULE_INTERVAL_S = 0.5
MAX_CPU_SHARE = 0.02
"""The limit on the scheduled probes' share of one core. It lengthens their interval."""
_NODE_PROBE_BUDGET_S = 0.02
_MAX_PENDING_REPORTS = 1000


class _Trigger(Enum):
    BATCH = auto()
    SCHEDULE = auto()
    REQUEST = auto()


class LoadedBundle(NamedTuple):
    guard: Guard
    probe: BundleProbe
    reload_count: int = 0


@dataclass(slots=True)
class _ProbeState:
    outcome: ProbeOutcome = field(default_factory=ProbeOutcome)
    probed_at: float = -math.inf
    scheduled_at: float = -math.inf
    """The time of the last scheduled probe, which alone computes the features."""
    is_drill: bool = False
    """Whether injected hazards altered the models that gave `outcome`."""
    probe_id: int = 0
    """0 until a prediction is made under this probe."""
    is_drill_id: bool = False
    """Whether they altered the predictions with `probe_id`. A drill revokes no real result."""
    reload_count: int = 0
    """The bundle's, when the current failure began."""


class ProbeMonitor:
    """Methods that run a probe need the inference lock. Any thread may call the others.

    The machine "" stands for the node itself, and None for a machine without its injected hazards.
    """

    def __init__(
        self,
        get_bundles: Callable[[], Mapping[str, LoadedBundle]],
        active_hazards: ActiveHazards,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._get_bundles, self._active_hazards, self._clock = get_bundles, active_hazards, clock
        self._states: dict[str, dict[str | None, _ProbeState]] = {}
        """By digest and machine."""
        self._targets: dict[str, list[str]] = {}
        self._applied_targets, self._applied_bundles = self._targets, get_bundles()
        self._next_scheduled_at = clock()
        self._reports: deque[pb.ProbeReport] = deque(maxlen=_MAX_PENDING_REPORTS)
        self._revocations: deque[pb.ProbeRevocation] = deque(maxlen=_MAX_PENDING_REPORTS)
        self._revocation_log: dict[int, pb.ProbeRevocation] = {}
        self.revocation_listeners: list[Callable[[pb.ProbeRevocation], None]] = []
        self.has_events = threading.Event()

    def set_targets(self, targets: Iterable[pb.ProbeTarget]) -> None:
        """Set the machines that `run_scheduled_probes` rotates over."""
        self._targets = {target.bundle: target.machines[:] for target in targets}

    def get_seconds_until_due(self) -> float:
        return self._next_scheduled_at - self._clock()

    def take_events(self) -> pb.NodeEvents:
        """Return and remove the pending reports and revocations."""
        self.has_events.clear()
        return pb.NodeEvents(
            probe_reports=_drain_queue(self._reports),
            probe_revocations=_drain_queue(self._revocations),
        )

    def list_revocations(self) -> list[pb.ProbeRevocation]:
        """Return the latest revocations, including those that `take_events` has returned."""
        return list(self._revocation_log.copy().values())

    def find_revocations(self, probe_ids: Iterable[int]) -> list[pb.ProbeRevocation]:
        return list(filter(None, map(self._revocation_log.get, probe_ids)))

    def get_outcome(
        self,
        digest: str,
        machine: str | None,
        hazards: list[pb.Hazard],
        max_age_s: float = MAX_PROBE_AGE_S,
    ) -> ProbeOutcome:
        """Return the last outcome, after a new probe if that is `max_age_s` old.

        A drill's outcome expires with the drill. Its start triggers no probe, as no failure does.
        """
        state = self._get_state(digest, machine)
        has_drill_ended = state.is_drill and not alters_models(hazards)
        if has_drill_ended or self._clock() - state.probed_at >= max_age_s:
            self._run_probe(digest, machine, hazards, _Trigger.BATCH)
        return state.outcome

    def get_probe_id(self, digest: str, machine: str | None, hazards: list[pb.Hazard]) -> int:
        """Return the id for a prediction made now. It is random, so no other node can revoke it."""
        state, is_drill = self._get_state(digest, machine), alters_models(hazards)
        if not state.probe_id or state.is_drill_id != is_drill:
            state.probe_id, state.is_drill_id = random.randrange(1, 1 << 63), is_drill
        return state.probe_id

    def run_scheduled_probes(self) -> None:
        """Probe the next machine in rotation, and likewise among those that are failing."""
        started_at, start_cpu_s = self._clock(), time.thread_time()
        self._apply_targets()
        states = [
            (state.scheduled_at, digest, machine, state)
            for digest, machine_states in self._states.items()
            for machine, state in machine_states.items()
            if machine
        ]
        states.sort(key=lambda entry: entry[0])
        failing_states = [entry for entry in states if entry[-1].outcome.has_failure]
        for scheduled_at, digest, machine, state in states[:1] + failing_states[:1]:
            if state.scheduled_at == scheduled_at:
                self._run_probe(digest, machine, self._get_hazards(machine), _Trigger.SCHEDULE)
        interval_s = max(SCHEDULE_INTERVAL_S, (time.thread_time() - start_cpu_s) / MAX_CPU_SHARE)
        # Keeping the phase lets a caller that polls at the same interval find every probe due.
        earliest_at = started_at + interval_s / 2
        self._next_scheduled_at = max(self._next_scheduled_at + interval_s, earliest_at)

    def run_requested_probe(self, request: pb.Probe) -> pb.AttemptResult:
        """Probe `request.bundle` or, without one, every bundle until one fails.

        Above a time budget it rotates over the bundles, starting with those that failed last.
        """
        machine, started_at = request.machine, self._clock()
        states = {
            digest: self._get_state(digest, machine)
            for digest in self._get_bundles()
            if request.bundle in ("", digest)
        }
        report = pb.ProbeReport()
        for digest in sorted(
            states, key=lambda d: (not states[d].outcome.has_failure, states[d].probed_at)
        ):
            report = self._run_probe(digest, machine, self._get_hazards(machine), _Trigger.REQUEST)
            is_over_budget = self._clock() - started_at > _NODE_PROBE_BUDGET_S
            if states[digest].outcome.has_failure or is_over_budget:
                break
        return pb.AttemptResult(
            attempt=request.attempt, failed_pipelines=report.failed_pipelines, probe_report=report
        )

    def _run_probe(
        self, digest: str, machine: str | None, hazards: list[pb.Hazard], trigger: _Trigger
    ) -> pb.ProbeReport:
        """Probe `machine` under `hazards`. The outcome holds for all with the same models."""
        if (loaded := self._get_bundles().get(digest)) is None:  # A rollout has just evicted it.
            return pb.ProbeReport()
        own_state, is_scheduled = self._get_state(digest, machine), trigger is _Trigger.SCHEDULE
        guard, started_at = self._active_hazards.wrap_guard(hazards, loaded.guard), self._clock()
        outcome = loaded.probe.run_probe(
            guard.bundle, own_state.outcome, use_cache=not is_scheduled
        )
        report = pb.ProbeReport(
            bundle=digest,
            failed_pipelines=outcome.pipeline_modes.keys(),
            pipeline_count=len(guard.bundle.pipelines),
            fallback_failed=outcome.fallback_failed,
            mode=get_common_mode(outcome.pipeline_modes),
            duration_s=self._clock() - started_at if is_scheduled else 0,
            drill=guard is not loaded.guard,
        )
        if outcome.is_worse_than(own_state.outcome):
            log.warning("%s", outcome.format_failure(), extra={"bundle": digest})
        machines, has_changed = [], False
        for name, state in self._states[digest].items():
            if name == machine or self._get_hazards(name) == hazards:
                machines.append(name)
                has_changed |= outcome != state.outcome
                self._update_state(state, outcome, report.drill, loaded.reload_count)
                state.probed_at = started_at
                state.scheduled_at = started_at if is_scheduled else state.scheduled_at
        report.after_reload = loaded.reload_count > own_state.reload_count
        if any(machines) and (
            has_changed or is_scheduled or (outcome.has_failure and trigger is _Trigger.BATCH)
        ):
            queued_report = pb.ProbeReport(machines=filter(None, machines))
            queued_report.MergeFrom(report)
            self._reports.append(queued_report)
            self.has_events.set()
        return report

    def _update_state(
        self, state: _ProbeState, outcome: ProbeOutcome, is_drill: bool, reload_count: int
    ) -> None:
        is_comparable = state.probe_id and (state.is_drill_id or not is_drill)
        if is_comparable and outcome.is_worse_than(state.outcome):
            self._revoke_probe(state.probe_id, outcome)
        if not (state.outcome.has_failure and outcome.has_failure):
            state.reload_count = reload_count
        state.outcome, state.is_drill, state.probe_id = outcome, is_drill, 0

    def _get_state(self, digest: str, machine: str | None) -> _ProbeState:
        states = self._states.setdefault(digest, {})
        return states.get(machine) or states.setdefault(machine, _ProbeState())

    def _get_hazards(self, machine: str | None) -> list[pb.Hazard]:
        return [] if machine is None else self._active_hazards.get_active_hazards(machine)

    def _apply_targets(self) -> None:
        """Drop the states of evicted bundles and removed machines, and add those of new ones."""
        bundles, targets = self._get_bundles(), self._targets
        if targets is self._applied_targets and bundles is self._applied_bundles:
            return
        self._applied_targets, self._applied_bundles = targets, bundles
        previous_states, self._states = self._states, {}
        for digest in bundles:
            states = previous_states.get(digest, {})
            used_names = [name for name, state in states.items() if state.probe_id]
            names = ("", *targets.get(digest, ()), *used_names)
            self._states[digest] = {name: states.get(name) or _ProbeState() for name in names}

    def _revoke_probe(self, probe_id: int, outcome: ProbeOutcome) -> None:
        revocation = pb.ProbeRevocation(probe_id=probe_id, reason=outcome.format_failure())
        self._revocations.append(revocation)
        self._revocation_log[probe_id] = revocation
        if len(self._revocation_log) > _MAX_PENDING_REPORTS:
            del self._revocation_log[next(iter(self._revocation_log))]
        self.has_events.set()
        for listener in self.revocation_listeners:
            listener(revocation)


def _drain_queue[T](queue: deque[T]) -> list[T]:
    items = []
    while True:
        try:
            items.append(queue.popleft())
        except IndexError:
            return items
