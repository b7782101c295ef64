import math

import numpy as np
import pytest

from orchestrator.core.events import ProbeCompleted
from orchestrator.core.node_observer import BASELINE_HORIZON_S, Baseline, NodeObserver
from pipelines.runtime_metrics import RuntimeSample, split_columns

SAMPLE = np.array([RuntimeSample(cpu_percent=5, temperature_c=50)], np.float32)


def observe(observer, node, now, round_trips_s=(0.01,), samples=SAMPLE):
    for round_trip_s in round_trips_s:
        observer.record_round_trip(node, round_trip_s, 0.0, now)
    return split_columns(observer.build_observations(node, samples, 1.0, now))


def test_baseline_ignores_outliers_and_adopts_a_lasting_change():
    baseline = Baseline()
    assert [baseline.add_value(value, 0) for value in (9, 10, 1, 10, 90)][-1] == 10
    assert [baseline.add_value(50, BASELINE_HORIZON_S - 1) for _ in range(5)][-1] == 10
    assert [baseline.add_value(50, BASELINE_HORIZON_S + 1) for _ in range(5)][-1] == 50


def test_observation_has_round_trips_since_the_previous_one():
    observer = NodeObserver()
    observe(observer, "pi", 0, [0.6] * 5)
    columns = observe(observer, "pi", 1, [0.9, 0.7, 0.8])
    actual = [columns[f"{name}_round_trip_s"][0] for name in ("min", "max", "normal")]
    assert actual == pytest.approx([0.7, 0.9, 0.6])


def test_new_stream_gets_a_new_baseline():
    observer = NodeObserver()
    observe(observer, "pi", 0, [0.001] * 5)
    observer.remove_node("pi")
    assert observe(observer, "pi", 1, [0.6])["normal_round_trip_s"] == pytest.approx([0.6])


def test_peer_columns_exclude_the_node_itself_and_silent_nodes():
    observer = NodeObserver()
    assert math.isnan(observe(observer, "a", 0, [0.01] * 5)["peer_delay_s"][0])
    observe(observer, "a", 1, [0.51])
    assert observe(observer, "b", 1)["peer_delay_s"] == pytest.approx([0.5])
    assert observe(observer, "a", 2, [0.51])["peer_delay_s"] == pytest.approx([0])
    assert math.isnan(observe(observer, "b", 60)["peer_temperature_c"][0])


def test_probe_slowdown_is_relative_to_the_same_bundle():
    observer = NodeObserver()
    for bundle, duration_s in [("small", 0.001)] * 5 + [("large", 0.02)] * 5 + [("large", 0.06)]:
        observer.record_probe(ProbeCompleted(0, "pi", "", (), bundle, 3, duration_s=duration_s))
    assert observe(observer, "pi", 0)["probe_slowdown"] == pytest.approx([3])


def test_backlog_of_version_1_agent_is_padded_and_only_last_row_has_round_trip():
    columns = observe(NodeObserver(), "pi", 0, samples=np.ones((3, 6), np.float32))
    assert np.isnan(columns["memory_bytes"]).all()
    assert np.isnan(columns["max_round_trip_s"]).tolist() == [True, True, False]
