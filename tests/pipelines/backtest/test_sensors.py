"""Detectable changes, and the search for training data."""

import numpy as np
import pytest

from pipelines.backtest.sensitivity import measure_sensitivity
from pipelines.backtest.training_overlap import find_training_windows
from pipelines.guard.answer import CONTEXT_WINDOWS
from pipelines.reporting.document import Quantity
from tests.formats.names import CHANNELS, CLASSES
from tests.pipelines.backtest.conftest import STEPS, simulate_table


def to_windows(rows):
    rows = rows[: len(rows) // STEPS * STEPS]
    return rows.astype("f4").reshape(-1, STEPS, len(CHANNELS)).transpose(0, 2, 1)


def simulate_windows(window_count, seed):
    return to_windows(simulate_table(window_count, seed=seed)[list(CHANNELS)].to_numpy())


def test_reported_change_is_revealed_in_other_windows_and_a_third_of_it_is_not(guard):
    x, other = simulate_windows(100, 1), simulate_windows(100, 2)
    sensitivity = measure_sensitivity(guard, [(x, np.ones(len(x), bool))], 1_000_000)
    assert sensitivity.window_count >= 30

    def measure_faulty_rate(channel, offset):
        shifted = other.copy()
        shifted[:, channel] += offset
        context, batch = np.split(shifted, [CONTEXT_WINDOWS])
        return np.mean(guard.answer([batch], context=[context])[0].classes != guard.bundle.healthy)

    changes = [
        (index, sign * size)
        for index, channel in enumerate(sensitivity.channels)
        for sign, size in [(1, channel.increase), (-1, channel.decrease)]
        if size
    ]
    assert changes
    for index, offset in changes:
        assert measure_faulty_rate(index, offset) > 0.7
        assert measure_faulty_rate(index, offset / 3) < 0.7
    for confusion in filter(None, (channel.confusion for channel in sensitivity.channels)):
        assert (confusion.fault, confusion.offset > 0) == (CLASSES[1], True)


def test_budget_disabled_channels_and_missing_healthy_windows(guard):
    x = simulate_windows(30, 1)
    sensitivity = measure_sensitivity(guard, [(x, np.ones(30, bool))], 0, [CHANNELS[0]])
    assert [channel.channel for channel in sensitivity.channels] == [CHANNELS[1]]
    assert measure_sensitivity(guard, [(x, np.zeros(30, bool))], 0).channels == ()


@pytest.mark.parametrize("first_row", [0, 3])
def test_training_rows_are_found_at_any_window_alignment(guard, first_row):
    rows = guard.bundle.reference.x[:20].transpose(0, 2, 1).reshape(-1, len(CHANNELS))
    x = np.concatenate([to_windows(rows[first_row:]), simulate_windows(20, 1)])
    is_training = find_training_windows(guard.bundle, x)
    assert is_training[:16].all()
    assert not is_training[20:].any()
    assert not find_training_windows(guard.bundle, x[:1]).any()


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-3.5234, 44.12, ["-3.52", "44.1"]),
        (49.9812, 50.0231, ["49.981", "50.023"]),
        (-2.4e-7, 11.1, ["0", "11.1"]),
        (0, 1_234_567, ["0", "1,230,000"]),
        (np.nan, np.nan, ["\N{EN DASH}"] * 2),
    ],
)
def test_range_limits_keep_the_digits_that_differ(low, high, expected):
    assert list(map(str, Quantity.from_range(low, high))) == expected
