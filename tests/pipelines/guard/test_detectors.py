"""Each detector and the calibration on their own, without a bundle."""

from functools import partial

import numpy as np
import pytest

from pipelines.features import FeatureExtractor
from pipelines.guard.calibration import calibrate_detector, extrapolate_tail
from pipelines.guard.class_model import add_persistent_residuals
from pipelines.guard.detectors.integrity import IntegrityDetector
from pipelines.guard.detectors.novelty import NoveltyDetector
from pipelines.guard.detectors.range import LevelRangeDetector, PowerRangeDetector
from pipelines.guard.detectors.regression import JointRegression
from pipelines.guard.detectors.residual import DynamicsDetector, ResidualDetector
from pipelines.guard.drift import estimate_drift_variance
from pipelines.guard.isolation import ChannelIsolation
from pipelines.guard.reference_model import ReferenceModel
from pipelines.guard.resolution import Resolution
from pipelines.guard.robust_statistics import compute_normal_range, compute_quantiles
from pipelines.guard.sample_range import SampleRange
from pipelines.guard.shift import get_locations
from pipelines.guard.spans import Spans
from pipelines.guard.storage import flatten_arrays, unflatten_arrays
from pipelines.guard.window_features import WindowFeatures
from pipelines.training.guard.offset_estimation import estimate_residual_offset

STEPS = np.arange(32)


def simulate_windows(count, seed):
    """Channels 0 to 3 follow one load. 4 is a tone, and 5 follows 4 one step later."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 0.1, (count, 6, len(STEPS)))
    x[:, :4] += 40 + 5 * rng.normal(size=(count, 1, 1)) + rng.normal(0, 0.2, (count, 4, 1))
    phases = rng.uniform(0, 7, (count, 1))
    x[:, 4] += np.sin(0.9 * STEPS + phases)
    x[:, 5] += np.sin(0.9 * (STEPS - 1) + phases)
    return x.astype("f4")


REFERENCE = simulate_windows(800, 0)
EXTRACTOR = FeatureExtractor.fit(REFERENCE, np.random.default_rng(0))


def compute_features(x):
    return WindowFeatures.from_batch(EXTRACTOR.to_batch(x), Spans.from_stream(len(x)))


def fit_model(x=REFERENCE, false_alarm_rate=0.01, y=None):
    y = np.zeros(len(x), int) if y is None else y
    return ReferenceModel.fit(EXTRACTOR, x, y, np.arange(len(x)) // 50, 0, false_alarm_rate)


def score_stream(model, x):
    scores = model.score(compute_features(x), np.zeros(len(x), int))
    add_persistent_residuals(scores, Spans.from_stream(len(x)))
    return scores


@pytest.fixture(scope="module")
def model():
    return fit_model()


def change_channel(channel, change):
    x = simulate_windows(50, 1)
    x[:, channel] = change(x[:, channel])
    return x


DETECTED_CHANGES = {
    LevelRangeDetector: (0, lambda signal: signal + 60),
    PowerRangeDetector: (4, lambda signal: 5 * signal),
    ResidualDetector: (1, lambda signal: signal + 3),
    DynamicsDetector: (5, lambda signal: -signal),
    NoveltyDetector: (4, lambda signal: np.sin(2.5 * STEPS) + 0.1 * signal),
    IntegrityDetector: (2, lambda signal: signal[:, :1]),
}


@pytest.fixture(scope="module", params=DETECTED_CHANGES, ids=lambda each: each.__name__)
def calibrated(request):
    return calibrate_detector(request.param, compute_features(REFERENCE), 0.01)[0]


def test_detector_finds_its_change_and_keeps_false_alarm_rate(calibrated):
    channel, change = DETECTED_CHANGES[type(calibrated.detector)]
    changed = calibrated.score(compute_features(change_channel(channel, change)))
    clean = calibrated.score(compute_features(simulate_windows(1000, 2)))
    assert (changed[:, channel].max(1) > 1).all()
    assert np.mean(clean.max((1, 2)) > 1) <= 0.01


def test_detector_ignores_missing_channel(calibrated):
    channel, _ = DETECTED_CHANGES[type(calibrated.detector)]
    scores = calibrated.score(compute_features(change_channel(channel, lambda _: np.nan)))
    assert not scores[:, channel].any()
    assert np.mean(scores.max((1, 2)) > 1) <= 0.02


def test_range_detector_sees_common_drift_that_residuals_miss():
    reference, x = compute_features(REFERENCE), simulate_windows(50, 1)
    x[:, :4] += 50
    level_range, residual = (
        calibrate_detector(each, reference, 0.01)[0].score(compute_features(x))
        for each in (LevelRangeDetector, ResidualDetector)
    )
    assert np.mean(level_range.max((1, 2)) > 1) == 1 > 0.1 > np.mean(residual.max((1, 2)) > 1)


def test_integrity_detector_accepts_resting_level_and_coarse_sensor():
    reference, x = REFERENCE.copy(), simulate_windows(60, 1)
    reference[100:200, 4], x[:30, 4], x[30:, 4] = 0, 0, 0.5
    reference[:, 0], x[:, 0] = reference[:, 0].round(), x[:, 0].round()
    detector, _ = calibrate_detector(IntegrityDetector, compute_features(reference), 0.01)
    is_flagged = detector.score(compute_features(x)).max(2) > 1
    assert is_flagged[30:, 4].all()
    assert is_flagged.sum() == 30


def test_integrity_detector_does_not_learn_frozen_feed():
    reference = REFERENCE.copy()
    for start in range(50, 800, 150):
        reference[start : start + 4] = reference[start, :, :1]
    detector, _ = calibrate_detector(IntegrityDetector, compute_features(reference), 0.01)
    frozen = np.repeat(simulate_windows(1, 1)[..., :1], len(STEPS), 2)
    assert (detector.score(compute_features(frozen)).max(2) > 1).all()


def test_false_alarm_rate_orders_flagged_fractions_and_bounds_them():
    x = simulate_windows(3000, 3)
    rates = (0.001, 0.01, 0.2)
    flagged = [np.mean(score_stream(fit_model(REFERENCE, rate), x).by_window > 1) for rate in rates]
    assert all(fraction <= rate for fraction, rate in zip(flagged, rates, strict=True))
    assert flagged[2] > max(flagged[1], 0.002)


def test_calibration_with_bad_reference_windows_still_finds_small_offset():
    reference = REFERENCE.copy()
    reference[300:324, 1] -= np.linspace(10, 40, 24, dtype="f4")[:, None]
    scores = score_stream(fit_model(reference), change_channel(1, lambda signal: signal + 3))
    assert (scores.by_channel.argmax(1) == 1).all()
    assert (scores.by_window > 1).all()


def test_extrapolate_tail_matches_exponential_quantile_despite_outliers():
    values = np.random.default_rng(0).exponential(size=20_000)
    values[:600] = 1e6
    assert extrapolate_tail(values, 0.001) == pytest.approx(np.log(1000), rel=0.1)


def test_persistent_residual_finds_offset_below_window_threshold_and_then_clears(model):
    x = simulate_windows(120, 4)
    x[40:80, 1] += 0.7
    scores = score_stream(model, x)
    alone = model.score(compute_features(x), np.zeros(len(x), int))
    assert np.mean(alone.by_window[56:80] > 1) < 0.5 < 0.8 < np.mean(scores.by_window[56:80] > 1)
    assert np.mean(scores.by_window[80:96] > 1) < 0.25
    assert (scores.by_window[96:] <= 1).all()


def test_isolation_names_only_changed_channel_with_expected_level(model):
    clean = simulate_windows(50, 1)
    features, classes = compute_features(change_channel(1, lambda s: s + 8)), np.zeros(50, int)
    scores = model.score(features, classes)
    assert (scores.by_channel > 1).sum(1).min() > 1
    isolation = ChannelIsolation.from_scores(model, features, classes, scores, np.ones(50, bool))
    assert np.mean((isolation.is_suspect == (np.arange(6) == 1)).all(1)) > 0.95
    expected = isolation.expected_levels[:, 1] * EXTRACTOR.spread[1] + EXTRACTOR.centre[1]
    assert np.median(np.abs(expected - clean[:, 1].mean(1))) < 0.3


def test_noise_on_all_channels_is_tolerated_and_on_one_is_not():
    model = fit_model(y=np.arange(800) // 50 % 2)
    x, rng = simulate_windows(100, 5), np.random.default_rng(0)
    noise = rng.normal(0, 0.3, x.shape).astype("f4") * EXTRACTOR.spread
    everywhere = score_stream(model, x + noise)
    one_channel = score_stream(model, x + noise * (np.arange(6) == 0)[:, None])
    assert everywhere.is_noisy.mean() > 0.95 > 0.05 > np.mean(everywhere.by_window > 1)
    assert np.mean(one_channel.by_window > 1) > 0.95


@pytest.mark.parametrize(
    ("rows", "offset", "is_found"),
    [
        (np.s_[::2], [4, -4, 2, 0, 0, 0], True),
        (np.s_[20:], [4, -4, 2, 0, 0, 0], False),
        (np.s_[::2], [4, 0, 0, 0, 0, 0], False),
    ],
    ids=["alternating", "lasting", "one channel"],
)
def test_shift_estimator_finds_only_alternating_offset_on_several_channels(rows, offset, is_found):
    estimator, x = fit_model(y=np.arange(800) // 50 % 2).shift, simulate_windows(40, 6)
    x[rows] += np.array(offset, "f4")[:, None]
    shift = estimator.estimate_shift(get_locations(EXTRACTOR.to_batch(x)))
    assert (shift is not None) == is_found
    if shift:
        assert np.array_equal(np.flatnonzero(shift[0]), np.arange(40)[rows])
        estimated = shift[1] * EXTRACTOR.spread[:, 0]
        assert np.diff(estimated[:4]) == pytest.approx(np.diff(offset[:4]), abs=0.5)


def test_resolution_excuses_rounded_channel_but_not_dead_or_changed_one():
    rng = np.random.default_rng(0)
    x = rng.normal([3, 20, 30, 40, 50], [0.004, 2, 2, 2, 2], (500, 5))[..., None].astype("f4")
    resolution = Resolution.fit(x, FeatureExtractor.fit(x, rng))
    find_coarse = partial(resolution.find_coarse_channels, sample_range=SampleRange.fit(x))
    rounded = x[:100].astype(float).round(2).astype("f4")
    assert not find_coarse(x).any()
    assert find_coarse(rounded).mean(0) == pytest.approx([1, 0, 0, 0, 0], abs=0.1)
    rounded[:, 0] = 3.1
    assert not find_coarse(rounded).any()
    assert not find_coarse(np.full_like(rounded, 3)).any()


def test_joint_regression_marginalization_equals_fit_without_variable():
    values = REFERENCE.mean(2)
    full = JointRegression.fit_all_rows(values, np.zeros((6, 6)))
    reduced = JointRegression.fit_all_rows(values[:, 1:], np.zeros((5, 5)))
    marginalized = full.marginalize(np.arange(6) == 0)
    np.testing.assert_allclose(marginalized[1:, 1:], reduced.precision, rtol=0.02, atol=0.02)


def test_drift_variance_is_large_only_for_slow_channel():
    rng = np.random.default_rng(0)
    levels = np.column_stack([rng.normal(size=400), np.linspace(-2, 2, 400), np.zeros(400)])
    independent, trending, constant = estimate_drift_variance(levels, 1)
    assert constant == 0 < independent < 0.01 < 100 < trending


def test_robust_statistics_ignore_missing_values_and_outliers():
    values = np.column_stack([np.arange(1001.0), np.full(1001, np.nan)])
    assert compute_quantiles(values, [0.1, 0.5]).tolist() == [[100, 0], [500, 0]]
    values[:20, 0] = -1e9
    assert compute_normal_range(values)[0][0] > -3000


def test_spans_are_causal_in_stream_and_whole_in_independent_task():
    spans = Spans.from_segments([20, 4], [True, False])
    assert (spans.start[[0, 15, 19, 20, 23]].tolist()) == [0, 0, 4, 20, 20]
    assert (spans.stop[[0, 15, 19, 20, 23]].tolist()) == [1, 16, 20, 24, 24]
    assert spans.compute_mean(np.ones(24))[[0, 19, 20]].tolist() == [1 / 16, 1, 4 / 16]
    repeats = spans.count_repeats(np.arange(24)[:, None] > 0)[:, 0]
    assert repeats.tolist() == [*range(16), 15, 15, 15, 15, 3, 3, 3, 3]


def test_stored_reference_model_gives_same_scores(model):
    restored, x = (
        unflatten_arrays(ReferenceModel, flatten_to_ndarrays(model)),
        simulate_windows(9, 7),
    )
    assert np.array_equal(score_stream(restored, x).values, score_stream(model, x).values)


def flatten_to_ndarrays(model):
    return {name: np.asarray(value) for name, value in flatten_arrays(model).items()}


def test_integrity_detector_finds_frozen_feed_of_mostly_idle_machine():
    reference = REFERENCE.copy()
    reference[np.arange(800) % 24 >= 8] = 0
    detector, _ = calibrate_detector(IntegrityDetector, compute_features(reference), 0.01)
    repeated = np.repeat(simulate_windows(1, 1), 5, 0)
    assert (detector.score(compute_features(repeated))[2:].max(2) > 1).all()
    assert not detector.score(compute_features(np.zeros_like(repeated))).any()


def test_healthy_class_with_few_windows_is_checked_against_all_classes():
    model = fit_model(y=(np.arange(800) >= 3).astype(int))
    assert (score_stream(model, change_channel(1, lambda signal: signal + 70)).by_window > 1).all()


def test_estimate_residual_offset_finds_offset_within_channel_range(model):
    levels = compute_features(change_channel(3, lambda signal: signal + 2)).level
    offset = estimate_residual_offset(model.class_models[0], levels) * EXTRACTOR.spread[:, 0]
    assert offset == pytest.approx([0, 0, 0, 2, 0, 0], abs=0.1)


def test_intermittent_gross_error_names_no_other_channel(model):
    x = simulate_windows(120, 8)
    x[::2, 1] += 70
    scores = score_stream(model, x)
    assert (scores.by_window[::2] > 1).all()
    assert (scores.by_channel[scores.by_window > 1].argmax(1) == 1).all()
