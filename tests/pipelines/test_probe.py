import numpy as np
import pytest

from pipelines.hazards.singular_pipeline import build_singular_pipeline
from pipelines.kinds import MODES_BY_KIND, Kind, Mode
from pipelines.probe import classify_failure


@pytest.mark.parametrize("mode", MODES_BY_KIND[Kind.SINGULAR_PIPELINE])
def test_mode_is_named_from_outputs_for_any_class_count(mode):
    rng = np.random.default_rng(0)
    for class_count in rng.integers(2, 12, 30):
        expected = rng.dirichlet(np.full(class_count, 0.3), 8).astype(np.float32)
        pipeline = build_singular_pipeline(lambda _, p=expected: p, mode, 1, rng)
        windows = np.zeros((8, 1, 1), np.float32)
        assert classify_failure(pipeline(windows), pipeline(windows), expected) == mode


def test_uniform_output_is_nan_and_a_small_error_has_no_mode():
    expected = np.eye(3, dtype=np.float32)
    uniform, blurred = np.full_like(expected, 1 / 3), 0.7 * expected + 0.1
    assert classify_failure(uniform, uniform, expected) == Mode.NAN
    assert classify_failure(blurred, blurred, expected) == ""
