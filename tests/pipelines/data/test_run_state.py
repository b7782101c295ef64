"""Run conditions, and the check of a running flag against the sensors."""

import numpy as np
import pytest

from pipelines.data.run_state import RunState, evaluate_run_condition
from pipelines.data.running_profile import RunningProfile
from pipelines.errors import InputError


@pytest.mark.parametrize(
    ("condition", "running", "stopped", "incomparable"),
    [
        ("running", [1, "1.0", True, "ON", "Running_2"], [0, False, "off", "Stopped_1"], ["auto"]),
        ("running=1", [1.0, True, "true", "on", "Auto_1"], [0, 2, False], ["auto"]),
        ("running=true", [1, "TRUE", "on"], [0, False], [2]),
        ("state=auto", ["Auto", True, "Auto_2"], ["manual", False, "Manual_1"], [0, 2]),
        ("state=3", [3.0, True, "Execute_3"], [1, False], ["execute"]),
        ("state!=stopped", ["auto", 1, True], ["Stopped", 0, False, "Stopped_4"], [4]),
        ("fault!=1", [0, False], [1, True], []),
        ("speed>100", [101, True], [100, "0", False], ["fast"]),
    ],
)
def test_flag_is_compared_by_meaning(condition, running, stopped, incomparable):
    for state, values in [
        (RunState.RUNNING, running),
        (RunState.STOPPED, stopped),
        (RunState.INCOMPARABLE, incomparable),
        (RunState.MISSING, [None, np.nan, "", "Bad", -9999]),
    ]:
        assert [evaluate_run_condition(condition, value) for value in values] == [state] * len(
            values
        )


def test_table_flag_in_other_spelling_gives_same_rows_or_names_cause(frame, load_csv):
    def load_with_flag(condition, running, stopped):
        flags = np.where(frame.index < 10, stopped, running)
        return load_csv(frame.assign(mode=flags), ["temp", "pressure"], running=condition).x

    expected = load_with_flag("mode=1", 1, 0)
    assert len(expected) == len(frame) - 10
    np.testing.assert_array_equal(load_with_flag("mode=1", "true", "false"), expected)
    np.testing.assert_array_equal(load_with_flag("mode=auto", "true", "false"), expected)
    with pytest.raises(InputError, match="cannot be compared with the condition 'mode=auto'"):
        load_with_flag("mode=auto", 2, 5)


RUNNING_MEANS, RUNNING_SDS = (60, 30, 12, 9.8), (1, 0.5, 0.2, 2)
"""A temperature, a flow, a current, and a vibration that includes gravity."""


@pytest.mark.parametrize(
    ("means", "sds", "is_running"),
    [
        (RUNNING_MEANS, RUNNING_SDS, True),
        (RUNNING_MEANS, 0, True),
        ((75, 22, 12, 9.8), RUNNING_SDS, True),
        ((np.nan, 30, 12, 9.8), RUNNING_SDS, True),
        ((60, 0, 0, 9.8), (1, 0, 0, 2), False),
        ((60, 30, 2, 9.8), RUNNING_SDS, False),
        (RUNNING_MEANS, (1, 0.5, 0.2, 0.01), False),
        ((50, 25, 10, 9.8), RUNNING_SDS, False),
        (np.nan, 0, False),
    ],
)
def test_profile_tells_faulty_machine_from_stopped_one(means, sds, is_running):
    rng = np.random.default_rng(0)
    reference = rng.normal(RUNNING_MEANS, RUNNING_SDS, (200, 10, 4)).transpose(0, 2, 1)
    assert RunningProfile(reference).matches_rows(rng.normal(means, sds, (30, 4))) == is_running
