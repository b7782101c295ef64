"""A gateway that restarts between accepting a task and recording its result."""

import asyncio
from unittest import mock

import pytest

from fognode.wire.outbox import AsyncOutbox
from fognode.wire.tensors import to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.request_validation import TaskRequest
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata
from tests.orchestrator.history.history_builder import commit_pending_rows

WEEK_S = 7 * 86_400


def build_request(task_id="accepted"):
    return TaskRequest.from_task(
        pb.Task(id=task_id, machine="m", windows=to_tensor([[1]]), timeout_s=30)
    )


def read_stored_result(history):
    result = history.find_task("accepted").result
    return result and pb.Result.FromString(result)


@pytest.fixture
def restart_gateway(tmp_path):
    """Commit one accepted task; return a function that starts the next gateway's components."""

    def start_gateway(now=0.0, machine="m", channels=("a",)):
        bundle = BundleMetadata("00", channels, 1, ("x",), "x", ())
        history = HistoryWriter(tmp_path / "history.sqlite")
        bundles = mock.MagicMock(
            active_bundles={machine: bundle}, machines={machine: mock.Mock(is_shadow=False)}
        )
        return TaskManager(bundles, history, mock.Mock(), lambda: now), history

    tasks, history = start_gateway()
    tasks.accept_tasks([build_request()], AsyncOutbox(), allow_shadows=False)
    commit_pending_rows(history)
    return start_gateway


def test_full_disk_rejects_new_task_but_resumes_recovered_task(restart_gateway):
    (tasks, history), replies = restart_gateway(), AsyncOutbox()
    history.commits.last_error = "database or disk is full"
    assert tasks.accept_tasks([build_request()], replies, allow_shadows=False)
    assert not tasks.accept_tasks([build_request("new")], replies, allow_shadows=False)
    (rejection,) = asyncio.run(anext(aiter(replies))).results
    assert (rejection.task_id, rejection.error.code) == ("new", "history_unwritable")


def test_recovered_task_timeout_restarts_after_long_outage(restart_gateway):
    tasks, history = restart_gateway(WEEK_S)
    tasks.run_maintenance(WEEK_S + 29)
    assert tasks.accept_tasks([build_request()], AsyncOutbox(), allow_shadows=False)
    commit_pending_rows(history)
    assert not read_stored_result(history)


def test_recovered_task_not_resent_fails_with_input_lost(restart_gateway):
    tasks, history = restart_gateway(WEEK_S)
    tasks.run_maintenance(WEEK_S + 31)
    commit_pending_rows(history)
    assert read_stored_result(history).error.code == "input_lost"


@pytest.mark.parametrize(
    ("config_change", "code"),
    [({"machine": "other"}, "unknown_machine"), ({"channels": ("a", "b")}, "wrong_shape")],
)
def test_recovered_task_invalid_after_config_change_gets_stored_error(
    restart_gateway, config_change, code
):
    (tasks, history), replies = restart_gateway(**config_change), AsyncOutbox()
    tasks.accept_tasks([build_request()], replies, allow_shadows=False)
    assert not replies.size_bytes
    commit_pending_rows(history)
    (reply,) = asyncio.run(anext(aiter(replies))).results
    assert (reply.error.code, reply) == (code, read_stored_result(history))
