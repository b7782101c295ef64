"""Runs faults and benign activity on a plant, and collects what the plant observed and found."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from experiments.evaluation.gray_failures.faults import OUTAGES, Fault, FaultRun, try_apply_fault
from experiments.evaluation.gray_failures.load import TaskLoad, TaskOutcome, run_disturbances
from experiments.evaluation.gray_failures.plant import GrayFailurePlant
from orchestrator.core.incidents import Incident, Topic
from orchestrator.history import reader
from orchestrator.history.database import open_directory_history
from pipelines.kinds import Mode
from pipelines.training.guard.recorded_traces import Episode, NodeRecording

FAULT_S, OUTAGE_S, REST_S = (6.0, 8.0), (0.4, 3.0), (5.0, 8.0)
"""The ranges from which durations are drawn."""
_WARM_UP_S = 5.0
_POLL_INTERVAL_S = 0.1


class AppliedFault(NamedTuple):
    node: str
    name: str
    strength: float
    episode: Episode


class ReportedFinding(NamedTuple):
    """The first time that an open incident had a finding of this kind and mode."""

    at: float
    incident_id: str
    node: str
    kind: str
    mode: str


class FindingLog:
    def __init__(self) -> None:
        self.findings: list[ReportedFinding] = []
        self._keys_by_incident: dict[str, set[tuple[str, str]]] = {}

    def add_incident(self, incident: Incident, now: float) -> None:
        """Record those findings of `incident` that its previous revision did not have."""
        keys = {(finding.kind.value, finding.mode) for finding in incident.findings}
        new_keys = keys - self._keys_by_incident.get(incident.id, set())
        self.findings += [
            ReportedFinding(now, incident.id, incident.subject, *key) for key in new_keys
        ]
        self._keys_by_incident[incident.id] = keys


@dataclass
class SessionLog:
    faults: list[AppliedFault] = field(default_factory=list)
    findings: list[ReportedFinding] = field(default_factory=list)
    outcomes: list[TaskOutcome] = field(default_factory=list)
    recordings: dict[str, NodeRecording] = field(default_factory=dict)
    duration_s: float = 0.0

    @property
    def failed_task_count(self) -> int:
        return sum(not outcome.answered_by for outcome in self.outcomes)


def run_session(
    plant: GrayFailurePlant,
    faults: Sequence[Fault],
    duration_s: float,
    seed: int,
    steady_load: tuple[float, int] | None = None,
    fault_range_s: tuple[float, float] = FAULT_S,
) -> SessionLog:
    """Apply `faults` in turn to every agent, independently, for about `duration_s`.

    `steady_load` is each machine's tasks per second and windows per task. It replaces the varying
    load and the disturbances, and the first agent alone gets faults.
    """
    log, stop, rng = SessionLog(), threading.Event(), np.random.default_rng(seed)
    nodes = list(plant.proxies)
    loads = [TaskLoad(plant, node, *rng.spawn(1)) for node in nodes]
    schedule, schedule_lock = _iter_schedule(faults, *rng.spawn(1)), threading.Lock()

    def apply_faults(node: str, rng: np.random.Generator) -> None:
        while not stop.wait(rng.uniform(*REST_S)):
            plant.deployment.wait_until_ready(node)
            with schedule_lock:
                fault, strength = next(schedule)
            fault_s = rng.uniform(*(OUTAGE_S if fault in OUTAGES else fault_range_s))
            started_at = time.time()
            if try_apply_fault(fault, FaultRun(plant, node, fault.mode, strength, fault_s)):
                episode = Episode(fault.mode, started_at, time.time())
                log.faults.append(AppliedFault(node, fault.name, strength, episode))

    is_finished = threading.Event()
    with ThreadPoolExecutor(2 * len(nodes) + 2) as pool:
        background = [pool.submit(_poll_findings, plant, log, is_finished)]
        if steady_load:
            background += [pool.submit(x.run_steady_load, is_finished, *steady_load) for x in loads]
        else:
            background += [pool.submit(load.run_varying_load, is_finished) for load in loads]
            background.append(pool.submit(run_disturbances, plant, stop, *rng.spawn(1)))
        try:
            time.sleep(_WARM_UP_S)
            targets = nodes[: 1 if steady_load else None] if faults else []
            injectors = [pool.submit(apply_faults, node, *rng.spawn(1)) for node in targets]
            time.sleep(duration_s)
            stop.set()
            for future in injectors:
                future.result()
            time.sleep(1)
        finally:
            stop.set()
            is_finished.set()
        for future in background:
            future.result()
    plant.deployment.client.wait_for_tasks()
    log.outcomes = [outcome for load in loads for outcome in load.outcomes]
    log.recordings = _read_recordings(plant, log.faults)
    log.duration_s = float(np.ptp(log.recordings[nodes[0]].times))
    return log


def _iter_schedule(
    faults: Sequence[Fault], rng: np.random.Generator
) -> Iterator[tuple[Fault, float]]:
    """Yield every fault once in each round, in random order, with its next strength."""
    offsets = rng.integers(60, size=len(faults))
    for round_index in itertools.count():
        for index in rng.permutation(len(faults)).tolist():
            strengths = faults[index].strengths
            yield faults[index], strengths[(offsets[index] + round_index) % len(strengths)]


def _poll_findings(plant: GrayFailurePlant, log: SessionLog, stop: threading.Event) -> None:
    """The history keeps only an incident's latest findings, so it is read while they change."""
    query = "SELECT revision, incident FROM incidents WHERE revision > ? ORDER BY revision"
    revision, finding_log = 0, FindingLog()
    log.findings = finding_log.findings
    with open_directory_history(plant.deployment.state_directory) as database:
        while not stop.wait(_POLL_INTERVAL_S):
            for row_revision, text in database.execute(query, (revision,)).fetchall():
                revision = row_revision
                incident = reader.INCIDENT_ADAPTER.validate_json(text)
                if incident.topic in (Topic.NODE, Topic.PIPELINES):
                    finding_log.add_incident(incident, time.time())


def _read_recordings(
    plant: GrayFailurePlant, faults: Sequence[AppliedFault]
) -> dict[str, NodeRecording]:
    """A fault inside a worker ends when the worker restarts, and a hazard when its stream ends."""
    query = "SELECT min(at) FROM node_states WHERE node = ? AND state = 'gone' AND at > ?"
    recordings = {}
    with open_directory_history(plant.deployment.state_directory) as database:
        for node in plant.proxies:
            episodes = []
            for episode in (fault.episode for fault in faults if fault.node == node):
                (lost_at,) = database.execute(query, (node, episode.started_at)).fetchone()
                if lost_at and episode.mode is not Mode.KILL:
                    episode = episode._replace(ended_at=min(episode.ended_at, lost_at))
                episodes.append(episode)
            recordings[node] = NodeRecording(*reader.read_observations(database, node), episodes)
    return recordings
