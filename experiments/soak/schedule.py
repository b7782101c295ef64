"""The soak's schedule of failures, generated from a seed before the run starts.

No process is killed in the first phase, so that a restart cannot hide a leak. The client and the
last agent are never killed.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

from pydantic import BaseModel

PREFERRED_NODES = {"press": "pi-1", "lathe": None}
"""Each machine's preferred node. With None, any agent may run its tasks."""
AGENTS = "pi-1", "pi-2", "pi-3"
CLIENT, SERVE, GATEWAY = "client", "serve", "GatewayActor"
OTHER_ACTORS = (
    "CloudNodeActor",
    "DiagnoserActor",
    "DataMitigatorActor",
    "PipelineMitigatorActor",
    "NodeMitigatorActor",
)

NO_KILL_TASK_FRACTION, NO_KILL_FAILURE_FRACTION = 0.6, 0.4
"""The fractions of the tasks and of the failures that fall in the first phase."""
LONG_HOLD_S, LONG_HOLD_PERIOD = 25.0, 8
"""Every `LONG_HOLD_PERIOD`th single blackhole lasts long enough for gRPC to close its
connections.
"""
MIN_TASKS_PER_FAILURE = 200

FailureKind = Literal["kill", "cut", "dark_up", "dark_down", "slow", "reset", "full_disk"]
_BLACKHOLE_KINDS: tuple[FailureKind, ...] = "cut", "dark_up", "dark_down"
_LINK_KINDS: tuple[FailureKind, ...] = *_BLACKHOLE_KINDS, "slow", "reset"
_FailureGroups = list[list[tuple[FailureKind, str]]]


class InjectedFailure(BaseModel):
    number: int
    kind: FailureKind
    target: str
    """The name of a process. For a link or disk failure, the process that uses the link or disk."""
    delay_s: float
    """The time from a burst of tasks to the injection, so that tasks are hit at every stage."""


class FailureRound(BaseModel):
    """`faults` are injected in order and reverted in reverse order, so the first lasts longest."""

    after_tasks: int
    faults: list[InjectedFailure]
    hold_s: float


class SoakSchedule(BaseModel):
    seed: int
    tasks: int
    rounds: list[FailureRound]

    @property
    def failures(self) -> list[InjectedFailure]:
        return [failure for failure_round in self.rounds for failure in failure_round.faults]

    @classmethod
    def from_seed(cls, seed: int, task_count: int, failure_count: int) -> Self:
        rng, failure_numbers, blackhole_numbers = (
            random.Random(seed),
            itertools.count(),
            itertools.count(1),
        )
        no_kill_count = round(failure_count * NO_KILL_FAILURE_FRACTION)
        kill_phase_start = round(task_count * NO_KILL_TASK_FRACTION)
        rounds = []
        for group_builders, count, start, end in (
            ([_build_groups_without_kills], no_kill_count, 0, kill_phase_start),
            (
                [_build_kill_groups, _build_overlapping_groups],
                failure_count - no_kill_count,
                kill_phase_start,
                task_count,
            ),
        ):
            tasks_per_failure, scheduled_count = (end - start) / (count + 1), 0
            groups = _iter_shuffled_groups(group_builders, rng)
            while scheduled_count < count:
                group = next(groups)[: count - scheduled_count]
                is_long = (
                    len(group) == 1
                    and group[0][0] in _BLACKHOLE_KINDS
                    and next(blackhole_numbers) % LONG_HOLD_PERIOD == 0
                )
                failures = [
                    InjectedFailure(
                        number=next(failure_numbers),
                        kind=kind,
                        target=target,
                        delay_s=rng.uniform(0, 0.15),
                    )
                    for kind, target in group
                ]
                after_tasks, hold_s = (
                    start + round((scheduled_count + 0.5) * tasks_per_failure),
                    rng.uniform(0, 1),
                )
                rounds.append(
                    FailureRound(
                        after_tasks=after_tasks,
                        faults=failures,
                        hold_s=LONG_HOLD_S if is_long else hold_s,
                    )
                )
                scheduled_count += len(group)
        return cls(seed=seed, tasks=task_count, rounds=rounds)


def _iter_shuffled_groups(
    group_builders: Sequence[Callable[[random.Random], _FailureGroups]], rng: random.Random
) -> Iterator[list[tuple[FailureKind, str]]]:
    """Yield all groups of each builder in turn, shuffled, so that a short run has every kind."""
    for build_groups in itertools.cycle(group_builders):
        groups = build_groups(rng)
        yield from rng.sample(groups, len(groups))


def _build_groups_without_kills(rng: random.Random) -> _FailureGroups:
    return [
        *([(kind, rng.choice(AGENTS))] for kind in _LINK_KINDS),
        [(rng.choice(_LINK_KINDS), CLIENT)],
        [("full_disk", SERVE)],
        [("full_disk", rng.choice(AGENTS))],
    ]


def _build_kill_groups(rng: random.Random) -> _FailureGroups:
    *killable_agents, surviving_agent = AGENTS
    agent_kills: list[tuple[FailureKind, str]] = [("kill", agent) for agent in killable_agents]
    return [
        [("kill", GATEWAY)],
        [("kill", actor) for actor in OTHER_ACTORS],
        [("cut", surviving_agent), *agent_kills],
        [("full_disk", SERVE), ("kill", SERVE)],
        [("kill", rng.choice(killable_agents))],
    ]


def _build_overlapping_groups(rng: random.Random) -> _FailureGroups:
    *killable_agents, surviving_agent = AGENTS
    agent, cloud, diagnoser, *_, node_actor = rng.choice(killable_agents), *OTHER_ACTORS
    agent_cuts: list[tuple[FailureKind, str]] = [("cut", agent) for agent in AGENTS]
    return [
        [("kill", SERVE)],
        [("kill", GATEWAY)],
        [("full_disk", SERVE), ("kill", GATEWAY)],
        [("full_disk", agent), ("kill", agent)],
        [(rng.choice(_LINK_KINDS), rng.choice((CLIENT, surviving_agent))), ("kill", GATEWAY)],
        [("cut", rng.choice(AGENTS)), ("kill", diagnoser), ("kill", node_actor)],
        [*agent_cuts, ("kill", cloud)],
        [("kill", rng.choice(killable_agents)), ("kill", GATEWAY)],
        [("kill", rng.choice(killable_agents))],
    ]
