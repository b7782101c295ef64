"""A disabled channel, through the gateway and a real executor."""

import numpy as np
import pytest

from fognode.disabled_channels import list_maskable_channels
from fognode.wire.tensors import to_tensor
from orchestrator.core.events import BatchChecked
from orchestrator.core.standing import Action
from pipelines.guard.fallback import is_critical
from pipelines.guard.guard import Guard
from tests.orchestrator.gateway.test_drills_and_context import (
    BUNDLE,
    DATA_HAZARDS,
    FAULTY,
    HEALTHY,
    InProcessPlant,
)

GUARD = Guard(BUNDLE)
IS_CRITICAL = is_critical(BUNDLE, np.eye(len(BUNDLE.channels), dtype=bool))
SPARE_INDEX = int(IS_CRITICAL.argmin())
SPARE_NAME = BUNDLE.channels[SPARE_INDEX]
SDS, _ = BUNDLE.reference.compute_channel_statistics()


@pytest.fixture
def plant(tmp_path):
    plant = InProcessPlant(tmp_path)
    plant.apply_mitigation(Action.DISABLE_CHANNEL, SPARE_NAME)
    return plant


def replace_readings(index, value):
    windows = HEALTHY.copy()
    windows[index] = value
    return windows


@pytest.mark.parametrize(
    ("windows", "expected_names"),
    [
        (replace_readings(np.s_[:5, SPARE_INDEX], np.nan), [SPARE_NAME]),
        (replace_readings(np.s_[:, SPARE_INDEX, 3], np.nan), []),
        (replace_readings(np.s_[:, SPARE_INDEX], HEALTHY[0, SPARE_INDEX, 0]), []),
        (HEALTHY + 20 * (SDS * (np.arange(len(SDS)) == SPARE_INDEX))[:, None], []),
        (replace_readings(np.s_[:5], np.nan), []),
    ],
    ids=["dropout", "short gap", "stuck", "offset", "every channel"],
)
def test_only_a_spare_channel_with_missing_readings_is_maskable(windows, expected_names):
    (prediction,) = GUARD.answer([windows])
    assert prediction.status.any()
    assert list_maskable_channels(BUNDLE, windows, prediction) == expected_names


def test_result_names_the_channel_and_findings_show_its_recovery(plant):
    for windows in (replace_readings(np.s_[:, SPARE_INDEX], np.nan), HEALTHY):
        result = plant.predict(windows)
        assert (result.status, result.note.split("; ")[0]) == ("repaired", f"disabled {SPARE_NAME}")
    events = [event for event in plant.events if isinstance(event, BatchChecked)]
    assert [(len(event.findings), event.maskable_channels) for event in events] == [
        (1, (SPARE_NAME,)),
        (0, ()),
    ]


def test_new_fault_on_a_disabled_channel_raises_an_alarm_in_the_first_task(plant):
    windows = HEALTHY[:10].copy()
    windows[:, SPARE_INDEX] += 20 * SDS[SPARE_INDEX]
    assert BUNDLE.healthy not in plant.predict(windows).classes
    (alarm,) = plant.read_real_alarms()
    assert alarm.sensors[0].channel == SPARE_NAME


@pytest.mark.parametrize("seed", range(4))
def test_disabled_channels_cancel_no_fault_and_raise_no_trust(plant, seed):
    rng = np.random.default_rng(seed)
    for name in rng.choice(BUNDLE.channels, seed, replace=False):
        plant.apply_mitigation(Action.DISABLE_CHANNEL, str(name))
    windows = np.concatenate([HEALTHY[:20], FAULTY])
    windows += (rng.random((30, len(SDS), 1)) < 0.05) * 8 * SDS[:, None].astype("f4")
    windows[rng.random(30) < 0.3, SPARE_INDEX] = np.nan
    (expected,), result = GUARD.answer([windows]), plant.predict(windows)
    is_fault = expected.classes != BUNDLE.healthy
    assert result.classes[is_fault].tolist() == expected.classes[is_fault].tolist()
    assert [status == "untrusted" for status in result.window_status] == list(expected.status == 3)


def test_real_result_of_a_drill_and_the_standby_use_every_channel(plant):
    plant.inject_hazard(DATA_HAZARDS[1])
    real_result = plant.predict(HEALTHY).real_result
    assert (real_result.status, real_result.note) == ("ok", "")
    plant.apply_mitigation(Action.USE_STANDBY)
    assert "disabled" not in plant.predict(HEALTHY, standby=to_tensor(HEALTHY)).note


def test_channel_that_the_bundle_lacks_is_ignored(tmp_path):
    plant = InProcessPlant(tmp_path)
    plant.apply_mitigation(Action.DISABLE_CHANNEL, "removed by a rollout")
    assert plant.predict(HEALTHY).status == "ok"


def test_healthy_batch_and_stream_have_no_imbalance_finding():
    mixed = np.concatenate([HEALTHY[:36], FAULTY[:4]])
    answers = GUARD.answer([HEALTHY, mixed, mixed], context=[None, HEALTHY[:0], None])
    kinds = [[finding.kind for finding in answer.findings] for answer in answers]
    assert kinds == [[], [], ["imbalance"]]
