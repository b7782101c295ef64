import numpy as np
import pytest

from fognode.serde import fill_prediction
from fognode.window_store import WindowStore
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.results import HistoryResultRow
from orchestrator.monitoring.expected_ranges import load_range_model
from orchestrator.monitoring.sensor_series import build_sensor_series, rank_channels
from orchestrator.monitoring.window_series import WindowSeries
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.guard.guard import Guard
from tests.orchestrator.history.history_builder import T0

WINDOW_COUNT, FIRST_OFFSET_WINDOW = 24, 20


@pytest.mark.parametrize("is_stored", [True, False])
def test_sensor_with_an_offset_leaves_its_expected_range(task_generator, tmp_path, is_stored):
    bundle = task_generator.bundle
    column = bundle.channels.index("sheath_flow")
    windows = bundle.reference.x[bundle.reference.y == bundle.healthy][:WINDOW_COUNT].copy()
    windows[FIRST_OFFSET_WINDOW:, column] += 20 * task_generator.sd[column]
    result = pb.Result(class_names=bundle.classes)
    (answer,) = Guard(bundle).answer([windows])
    fill_prediction(result.prediction, answer, bundle.channels, pb.Tensor())
    if is_stored:
        with WindowStore(tmp_path) as store:
            store.try_store_windows("lot", "press", bundle.channels, windows, result, T0)
    model = load_range_model(tmp_path, BundleMetadata.create_archive(bundle, tmp_path).digest)
    series = WindowSeries.from_rows([HistoryResultRow(1, 1, "lot", "press", T0, T0, result, None)])

    sensors = build_sensor_series(tmp_path, model, series, np.arange(WINDOW_COUNT), ())

    is_outside = (sensors.values < sensors.low) | (sensors.values > sensors.high)
    assert is_outside[FIRST_OFFSET_WINDOW:, column].all()
    assert is_outside[:FIRST_OFFSET_WINDOW].mean() < 0.02
    assert sensors.values[-1, column] == pytest.approx(windows[-1, column].mean(), rel=1e-4)
    assert rank_channels(bundle.channels, sensors, [])[0] == column
    assert np.isfinite(sensors.values).all() == is_stored
