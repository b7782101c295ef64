from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

from experiments.soak.schedule import (
    AGENTS,
    CLIENT,
    GATEWAY,
    NO_KILL_TASK_FRACTION,
    OTHER_ACTORS,
    SERVE,
    FailureKind,
    SoakSchedule,
)

seeds = st.integers(0, 2**32)


def test_schedule_is_determined_by_seed():
    assert (
        SoakSchedule.from_seed(1, 9000, 40)
        == SoakSchedule.from_seed(1, 9000, 40)
        != SoakSchedule.from_seed(2, 9000, 40)
    )


@given(seeds, st.integers(0, 200))
def test_schedule_has_requested_failure_count_and_no_early_kill(seed, faults):
    schedule = SoakSchedule.from_seed(seed, 100_000, faults)
    assert [fault.number for fault in schedule.failures] == list(range(faults))
    starts = [failure_round.after_tasks for failure_round in schedule.rounds]
    assert starts == sorted(starts)
    for failure_round in schedule.rounds:
        killed = {fault.target for fault in failure_round.faults if fault.kind == "kill"}
        assert not killed & {CLIENT, AGENTS[-1]}
        assert not killed or 100_000 * NO_KILL_TASK_FRACTION < failure_round.after_tasks < 100_000


@given(seeds)
def test_schedule_of_twenty_failures_covers_every_kind_and_process(seed):
    faults = SoakSchedule.from_seed(seed, 4000, 20).failures
    assert {fault.kind for fault in faults} == set(get_args(FailureKind))
    killed = {fault.target for fault in faults if fault.kind == "kill"}
    assert killed == {SERVE, GATEWAY, *OTHER_ACTORS, *AGENTS[:-1]}
