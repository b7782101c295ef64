from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pipelines.bundle import Bundle
from pipelines.features import FeatureExtractor, run_predictor
from pipelines.guard.guard import Guard
from pipelines.hazards.singular_pipeline import SingularPipeline

BUNDLE_DIRECTORY = Path(__file__).parents[1] / "formats" / "samples" / "1" / "bundle"


@pytest.fixture
def bundle():
    return Bundle.open(BUNDLE_DIRECTORY)


def test_batch_computes_feature_set_once(bundle):
    batch = bundle.features.to_batch(bundle.reference.x)
    assert bundle.features.to_batch(batch)["summary"] is batch["summary"]
    np.testing.assert_array_equal(batch["summary"], bundle.features("summary", bundle.reference.x))


def test_batch_of_other_extractor_is_recomputed(bundle):
    other_extractor = FeatureExtractor(
        **bundle.features.to_arrays() | {"centre": bundle.features.centre + 1}
    )
    batch = other_extractor.to_batch(bundle.reference.x)
    np.testing.assert_array_equal(bundle.bare(batch), bundle.bare(bundle.reference.x))


def test_get_variant_reuses_batch_only_for_equal_windows(bundle):
    windows = bundle.reference.x.copy()
    batch = bundle.features.to_batch(bundle.reference.x)
    assert batch.get_variant(windows) is batch
    windows[:, 0] = np.nan
    masked = batch.get_variant(windows)
    assert np.isnan(masked["signal"][:, 0]).all()
    assert batch.get_variant(windows.copy()) is masked


def test_run_predictor_passes_array_to_plain_function(bundle):
    batch = bundle.features.to_batch(bundle.reference.x)
    assert run_predictor(lambda windows: windows, batch) is batch.windows


@pytest.mark.parametrize("hazard", ["none", "missing_channel", "noise", "singular_pipeline"])
def test_guard_computes_each_feature_set_once_per_distinct_windows(bundle, monkeypatch, hazard):
    guard, pipelines = Guard(bundle), dict(bundle.pipelines)
    windows = bundle.reference.x[:40].copy()
    if hazard == "missing_channel":
        windows[:, 0] = np.nan
    elif hazard == "noise":
        windows += bundle.features.spread * np.random.default_rng(0).normal(size=windows.shape)
    elif hazard == "singular_pipeline":
        name = next(iter(pipelines))
        pipelines[name] = SingularPipeline(pipelines[name], 1)
    call_counts, compute_feature_set = Counter(), bundle.features.compute_feature_set

    def count_call(name, batch):
        call_counts[name, batch.windows.tobytes()] += 1
        return compute_feature_set(name, batch)

    monkeypatch.setattr(bundle.features, "compute_feature_set", count_call)
    guard.answer([windows], pipelines)
    assert set(call_counts.values()) == {1}
