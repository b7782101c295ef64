"""Plant file parsing, the limits on stored data, and bundle comparison."""

import asyncio
import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fognode.window_store import FLAGGED, LABELLED, RECENT, StoredWindows, WindowStore, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.outbox import AsyncOutbox
from fognode.wire.state_directory import (
    MARKER_FILE_NAME,
    PeerRole,
    create_state_directory,
    validate_state_directory,
)
from fognode.wire.tensors import to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.yaml_loader import read_settings_file
from orchestrator.gateway import task_manager
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.history.retention import RetentionLimits, prune_oldest_batch
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.bundle_comparison import compare_bundles
from orchestrator.serving.plant_schema import PlantSettings
from pipelines.bundle import Bundle
from pipelines.errors import InputError

DAY_S = 86_400


def test_plant_file_defaults_to_loopback_and_resolves_relative_paths(tmp_path):
    (tmp_path / "plant.yaml").write_text("machines:\n  7: {bundle: b}\n")
    settings = read_settings_file(tmp_path / "plant.yaml", PlantSettings)
    assert (settings.listen, settings.state) == ("127.0.0.1:7443", tmp_path / "state")
    assert settings.machines["7"].bundle == tmp_path / "b"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("machines:\n  a: {bundel: b}", "line 2.*Did you mean bundle"),
        ("machines:\n  a:\n    bundle: b\n    source: {foldr: c}", "line 4.*Did you mean folder"),
        ("machines:\n  a: {bundle: b, policy: defalt}", "Did you mean default"),
        ("machines:\n  a: b", "line 2.*key: value"),
        ("machines:\n  a@b: {bundle: b}", "no @"),
        ("machines:\n  a: {bundle: b}\n  a: {bundle: c}", "line 3.*duplicate"),
        ("listen: 0.0.0.0\nmachines: {a: {bundle: b}}", "line 1.*HOST:PORT"),
        ("advertise: 0.0.0.0:1\nmachines: {a: {bundle: b}}", "that agents dial"),
        ("machines: {a: {bundle: b, standby: {folder: c}}}", "needs a source"),
        (
            "notify: {mqtt: &broker {url: 'mqtt://127.0.0.1', topic: t, client_id: c}}\n"
            "machines: {a: {bundle: b, source: {mqtt: *broker}}}",
            "line 1.*machines.a.source and notify have the MQTT client_id 'c'",
        ),
    ],
)
def test_invalid_plant_file_raises_with_cause(tmp_path, text, expected_message):
    (tmp_path / "plant.yaml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_settings_file(tmp_path / "plant.yaml", PlantSettings)


def test_state_directory_rejects_other_role_newer_format_and_foreign_files(tmp_path):
    create_state_directory(tmp_path / "a", PeerRole.AGENT)
    with pytest.raises(PlantError, match="an agent's state directory, and this needs a plant's"):
        create_state_directory(tmp_path / "a", PeerRole.OPERATOR)
    (tmp_path / "a" / MARKER_FILE_NAME).write_text('{"format": 2}')
    with pytest.raises(PlantError, match="upgrade Fogward"):
        validate_state_directory(tmp_path / "a")
    (tmp_path / "key.pem").write_text("the user's own")
    with pytest.raises(PlantError, match="someone else"):
        create_state_directory(tmp_path, PeerRole.AGENT)


def test_window_store_clean_windows_evict_no_flagged_or_labelled_ones(tmp_path):
    def store_window(store, number, status):
        prediction = pb.Prediction(
            classes=bytes(2), status=bytes([status]), probabilities=to_tensor([[1]])
        )
        result = pb.Result(prediction=prediction, class_names=["fine"])
        store.try_store_windows(
            str(number), "m", ["a"], np.full((1, 1, 2500), number, "f"), result, number
        )

    with WindowStore(tmp_path, megabytes=0.3) as store:
        store_window(store, 1000, pb.UNTRUSTED)
        store_window(store, 1001, pb.OK)
        store.set_labels("1001", ["worn"])
        for number in range(1002, 1100):
            store_window(store, number, pb.OK)
    assert load_windows(tmp_path, "m", [FLAGGED]).task_ids.tolist() == ["1000"]
    assert load_windows(tmp_path, "m", [LABELLED]).labels.tolist() == ["worn"]
    assert load_windows(tmp_path, "m", [RECENT]).x[:, 0, 0].tolist() == list(range(1091, 1100))


@pytest.mark.parametrize(
    ("retention", "expected_count"),
    [(RetentionLimits(), 10), (RetentionLimits(days=4.5), 4), (RetentionLimits(gigabytes=1e-6), 2)],
)
def test_retention_deletes_oldest_tasks_but_keeps_open_ones(tmp_path, retention, expected_count):
    async def run_scenario():
        history = HistoryWriter(tmp_path / "history.sqlite")
        commit_loop = asyncio.create_task(history.commits.run_commit_loop())
        for day in range(1, 11):
            history.record_task(day, f"t{day}", "m", b"", day * DAY_S, day * DAY_S + 30)
            if day != 9:
                history.record_result(day, b"", day * DAY_S)
        history.record_completion_watermark(9)
        await history.commits.flush()
        while prune_oldest_batch(history, retention, 11 * DAY_S):
            await history.commits.flush()
        commit_loop.cancel()
        return history

    history = asyncio.run(run_scenario())
    assert [bool(history.find_task(f"t{day}")) for day in range(10, 0, -1)] == [
        n < expected_count for n in range(10)
    ]
    assert history.read_connection.execute("SELECT count(*) FROM outcomes").fetchone() == (
        expected_count - 1,
    )
    assert (list(history.read_unfinished_tasks(0)), history.get_next_sequence_number()) == (
        ["t9"],
        11,
    )


def test_full_task_queue_rejects_only_the_new_task(tmp_path):
    bundles = mock.MagicMock(active_bundles={"m": BundleMetadata("00", ("a",), 1, ("x",), "x", ())})
    bundles.machines = {"m": mock.Mock(is_shadow=False)}
    tasks = task_manager.TaskManager(
        bundles, HistoryWriter(tmp_path / "history.sqlite"), mock.Mock(), lambda: 0.0
    )
    replies = AsyncOutbox()
    for number in range(task_manager.MAX_OPEN_TASKS + 1):
        task = pb.Task(id=str(number), machine="m", windows=to_tensor([[1]]), timeout_s=1)
        tasks.accept_tasks([TaskRequest.from_task(task)], replies, allow_shadows=False)
    (rejection,) = asyncio.run(anext(aiter(replies))).results
    assert (rejection.task_id, rejection.error.code) == (
        str(task_manager.MAX_OPEN_TASKS),
        "queue_full",
    )
    assert len(tasks.in_flight) == task_manager.MAX_OPEN_TASKS


def test_compare_bundles_uses_labels_when_predictions_differ(task_generator, batch, tmp_path):
    correct_bundle = task_generator.bundle
    directory = shutil.copytree(correct_bundle.directory, tmp_path / "wrong")
    manifest = json.loads((directory / "bundle.json").read_text())
    swapped = {"classes": correct_bundle.classes[::-1], "healthy": 1 - correct_bundle.healthy}
    (directory / "bundle.json").write_text(json.dumps(manifest | swapped))
    swapped_bundle, empty_strings = Bundle.open(directory), np.full(len(batch.true_classes), "")
    windows = StoredWindows(
        batch.windows,
        correct_bundle.channels,
        empty_strings,
        empty_strings,
        batch.true_classes * 0,
        empty_strings,
        batch.true_classes,
        observed_at=np.zeros(len(empty_strings)),
        anomaly_scores=np.zeros(len(empty_strings)),
        top_channels=empty_strings[:, None],
    )
    labelled = replace(windows, labels=np.array(correct_bundle.classes)[batch.true_classes])
    assert compare_bundles(correct_bundle, correct_bundle, windows).passed
    assert not compare_bundles(swapped_bundle, correct_bundle, windows).passed
    assert compare_bundles(swapped_bundle, correct_bundle, labelled).passed
    assert not compare_bundles(correct_bundle, swapped_bundle, labelled).passed


def test_retention_is_not_blocked_by_task_with_future_timestamp(tmp_path):
    async def run_scenario():
        history = HistoryWriter(tmp_path / "history.sqlite")
        commit_loop = asyncio.create_task(history.commits.run_commit_loop())
        for number, day in enumerate([9000, 1, 11], 1):
            history.record_task(number, f"t{number}", "m", b"", day * DAY_S, day * DAY_S + 30)
        history.record_completion_watermark(4)
        await history.commits.flush()
        while prune_oldest_batch(history, RetentionLimits(gigabytes=1e-6), 11 * DAY_S):
            await history.commits.flush()
        commit_loop.cancel()
        return history.find_stored_ids(["t1", "t2", "t3"])

    assert asyncio.run(run_scenario()) == {"t3"}


def test_flush_if_overdue_commits_buffered_row_on_second_call(tmp_path):
    async def run_scenario():
        history = HistoryWriter(tmp_path / "history.sqlite")
        commit_loop = asyncio.create_task(history.commits.run_commit_loop())
        history.record_task(1, "t", "m", b"", 0, 30)
        history.commits.flush_if_overdue()
        await asyncio.sleep(0.05)
        assert not history.find_task("t")
        history.commits.flush_if_overdue()
        while not history.find_task("t"):
            await asyncio.sleep(0.01)
        commit_loop.cancel()

    asyncio.run(run_scenario())
