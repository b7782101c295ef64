from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.features import VARIATION_FLOOR, FeatureExtractor, FeatureSet

FEATURE_SETS = get_args(FeatureSet)


def fit_extractor(channels, steps, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((12, channels, steps), np.float32)
    return FeatureExtractor.fit(x, rng), x


@given(st.integers(2, 5), st.sampled_from([1, 2, 3, 7, 8, 16, 61, 600]), st.integers(0, 99))
def test_missing_channel_is_nan_and_leaves_other_channels_unchanged(channels, steps, seed):
    features, x = fit_extractor(channels, steps, seed)
    masked = x.copy()
    masked[:, 0] = np.nan
    for name in FEATURE_SETS:
        expected, actual = features(name, x), features(name, masked)
        assert expected.dtype == np.float32
        assert np.isfinite(expected).all()
        assert np.isnan(actual[:, 0]).all()
        np.testing.assert_array_equal(actual[:, 1:], expected[:, 1:])


def test_raw_features_interpolate_gaps_linearly():
    features, _ = fit_extractor(1, 6)
    with_gaps = np.array([[[np.nan, 1, np.inf, np.nan, 4, np.nan]]], np.float32)
    assert features("raw", with_gaps).tolist() == [[[1, 1, 2, 3, 4, 4]]]


def test_extractor_recomputes_after_in_place_change():
    features, x = fit_extractor(2, 32)
    before = features("summary", x)
    x[3, 1] += 5
    assert features("summary", x)[3, 1, 0] > before[3, 1, 0] + 1


@pytest.mark.parametrize("name", ["summary", "kernels"])
def test_features_are_invariant_to_channel_units(name):
    features, x = fit_extractor(2, 64)
    rng = np.random.default_rng(0)
    in_pascals = 1000 * rng.standard_normal(x.shape, np.float32) + 101_325
    other_extractor = FeatureExtractor.fit(in_pascals, rng)
    np.testing.assert_allclose(other_extractor(name, in_pascals), features(name, x), atol=0.03)


def test_spectrum_and_envelope_peak_at_carrier_and_modulation_bands():
    features, _ = fit_extractor(1, 2048)
    t = np.arange(2048)
    signal = np.sin(2 * np.pi * t * 40.5 / 128) * (1.2 + np.sin(2 * np.pi * t * 42.5 / 2048))
    window = signal.astype("f4")[None, None]
    assert features("spectrum", window).argmax() == 40
    assert features("envelope", window).argmax() == 10


@given(st.sampled_from([8, 61, 128, 600, 2048]), st.integers(0, 99))
def test_spectrum_matches_float64_reference(steps, seed):
    features, x = fit_extractor(2, steps, seed)
    signal, taper = features("signal", x).astype(float), np.hanning(steps + 2)[1:-1]
    tapered = (signal - signal.mean(-1, keepdims=True)) * taper / np.linalg.norm(taper)
    power, actual = np.abs(np.fft.rfft(tapered)[..., 1:]) ** 2, features("spectrum", x)
    edges = np.linspace(0, power.shape[-1], actual.shape[-1] + 1).astype(int)
    bands = np.stack([band.mean(-1) for band in np.split(power, edges[1:-1], -1)], -1)
    np.testing.assert_allclose(actual, np.log(bands + VARIATION_FLOOR**2) / 2, atol=1e-3)


def test_extractor_is_unaffected_by_mutation_of_earlier_input():
    features, x = fit_extractor(2, 8)
    before = x.copy()
    features("raw", x)
    x[:] = 0
    np.testing.assert_array_equal(features("raw", before), before)
