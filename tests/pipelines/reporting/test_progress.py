import pytest

from pipelines.reporting.progress import format_progress


@pytest.mark.parametrize(
    ("fraction", "expected"),
    [(0, "Fitting: 0%"), (1e-5, "Fitting: 0%"), (0.25, "Fitting: 25%, about 0:00:45 left")],
)
def test_remaining_time_is_omitted_near_the_start(fraction, expected):
    assert format_progress("Fitting", fraction, elapsed_s=15) == expected
