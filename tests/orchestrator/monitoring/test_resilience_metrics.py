import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.monitoring.resilience import PerformanceCurve, compute_all_resilience_metrics

THRESHOLD = 0.75


def build_curve(*steps):
    return PerformanceCurve(*np.array(steps, float).T)


@st.composite
def curves(draw):
    """Draw times in quarters of a second and values in sixteenths, so that sums are exact."""
    steps = draw(st.lists(st.tuples(st.integers(1, 24), st.integers(0, 16)), min_size=1))
    widths, values = np.array(steps).T
    return PerformanceCurve(np.cumsum(widths) / 4, values / 16)


def flatten_metrics(incidents):
    return [
        value for metrics in incidents for value in (metrics.fd, metrics.re, metrics.pr, metrics.rr)
    ]


def test_metrics_worked_example_matches_expected_values():
    (incident,) = compute_all_resilience_metrics(
        build_curve((0, 0.9), (10, 0.4), (13, 0.6), (16, 0.85)), THRESHOLD, 5, [12]
    )
    assert (incident.t1, incident.t2, incident.t3) == (10, 12, 16)
    assert flatten_metrics([incident]) == pytest.approx([6, 2 / 3, 0.5, 17 / 18])


def test_metrics_curve_at_threshold_has_no_incident():
    assert (
        compute_all_resilience_metrics(build_curve((0, 1), (1, 0.75), (2, 1)), THRESHOLD, 5, [1])
        == []
    )


def test_metrics_unrecovered_incident_is_reported_without_t3():
    (incident,) = compute_all_resilience_metrics(build_curve((0, 1), (3, 0.2)), THRESHOLD, 5, [4])
    assert (incident.t1, incident.t2, incident.t3, incident.fd) == (3, 4, None, None)


def test_metrics_curve_starting_degraded_has_no_rr():
    (incident,) = compute_all_resilience_metrics(build_curve((0, 0.5), (2, 1)), THRESHOLD, 5)
    assert flatten_metrics([incident]) == [2, None, 0.5, None]


@pytest.mark.parametrize(("mitigated_at", "t2", "re"), [(1, 10, 1), (99, 16, 0)])
def test_metrics_mitigation_outside_incident_clamps_t2(mitigated_at, t2, re):
    (incident,) = compute_all_resilience_metrics(
        build_curve((0, 1), (10, 0), (16, 1)), THRESHOLD, 5, [mitigated_at]
    )
    assert (incident.t2, incident.re) == (t2, re)


def test_metrics_adjacent_incident_truncates_delta():
    steps = build_curve((0, 1), (10, 0), (11, 0.8), (12, 0), (14, 1))
    first, second = compute_all_resilience_metrics(steps, THRESHOLD, 5, [13])
    assert (first.rr, second.rr) == pytest.approx((0.8, 1.25))
    assert (first.t2, second.t2) == (None, 13)


@given(curves(), st.floats(0, 100))
def test_metrics_any_curve_stays_in_range(steps, mitigated_at):
    for incident in compute_all_resilience_metrics(steps, THRESHOLD, 5, [mitigated_at]):
        if incident.t3 is not None:
            assert incident.fd > 0
            assert 0 <= incident.pr < THRESHOLD
            assert incident.re is None or 0 <= incident.re <= 1
            assert incident.rr is None or THRESHOLD <= incident.rr <= 1 / THRESHOLD


@given(curves())
def test_metrics_any_curve_matches_dense_sampling(steps):
    ticks = np.arange(steps.times[0], steps.times[-1], 0.25)
    samples = np.array([steps.values[steps.times <= tick][-1] for tick in ticks])
    for incident in compute_all_resilience_metrics(steps, THRESHOLD, 5):
        if incident.t3 is not None:
            degraded_samples = samples[(ticks >= incident.t1) & (ticks < incident.t3)]
            assert (incident.fd, incident.pr) == pytest.approx(
                (len(degraded_samples) / 4, degraded_samples.mean())
            )
            assert degraded_samples.max() < THRESHOLD


@given(curves(), st.integers(-(10**9), 10**9))
def test_metrics_shifted_times_are_unchanged(steps, shift):
    shifted_incidents = compute_all_resilience_metrics(
        PerformanceCurve(steps.times + shift, steps.values), THRESHOLD, 5, [7 + shift]
    )
    assert flatten_metrics(shifted_incidents) == pytest.approx(
        flatten_metrics(compute_all_resilience_metrics(steps, THRESHOLD, 5, [7]))
    )


@given(curves())
def test_metrics_repeated_values_are_unchanged(steps):
    denser_curve = PerformanceCurve(
        np.sort(np.r_[steps.times, steps.times + 0.125]), steps.values.repeat(2)
    )
    expected = flatten_metrics(compute_all_resilience_metrics(steps, THRESHOLD, 5, [7]))
    assert flatten_metrics(
        compute_all_resilience_metrics(denser_curve, THRESHOLD, 5, [7])
    ) == pytest.approx(expected)


@given(curves())
def test_metrics_scaled_times_scale_only_fd(steps):
    scaled_incidents = compute_all_resilience_metrics(
        PerformanceCurve(steps.times * 4, steps.values), THRESHOLD, 20, [28]
    )
    for original, scaled in zip(
        compute_all_resilience_metrics(steps, THRESHOLD, 5, [7]), scaled_incidents, strict=True
    ):
        assert flatten_metrics([scaled]) == pytest.approx(
            [original.fd and original.fd * 4, original.re, original.pr, original.rr]
        )
