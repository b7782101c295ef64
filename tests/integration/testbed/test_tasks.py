"""Submits tasks through a real gateway and real agents."""

import numpy as np
import psutil
import pytest

from experiments.soak.schedule import GATEWAY, OTHER_ACTORS
from fognode.wire.errors import PlantError
from fognode.wire.framing import TaskFrame, create_submit_stub
from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.limits import MAX_TASK_WINDOWS
from fognode.wire.tensors import from_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history import reader
from pipelines.runtime_metrics import FAIR_METRICS
from tests.waiting import wait_until

MACHINE = "machine-1@default"


@pytest.fixture
def windows(testbed, rng):
    return testbed.task_generators["machine-1"].sample_batch(rng).windows


def kill_actor(testbed, class_name):
    wait_until(lambda: testbed.local.deployment.find_actor_process(class_name)).kill()


def test_agent_prediction_matches_bundle(testbed, windows):
    bundle = testbed.task_generators["machine-1"].bundle
    result = testbed.client.submit_task("machine-1@none", windows).result()
    assert (result.node, result.status) == ("node-1", "ok")
    assert result.labels == [bundle.classes[index] for index in bundle.bare(windows).argmax(1)]
    np.testing.assert_allclose(result.probabilities, bundle.bare(windows), atol=1e-4)


def test_result_includes_runtime_metrics(testbed, history, windows):
    def get_runtime_trace():
        task_id = testbed.client.submit_task(MACHINE, windows).result().task_id
        return from_tensor(reader.read_results(history)[task_id].result.prediction.runtime).tolist()

    sample = dict(zip(FAIR_METRICS, wait_until(get_runtime_trace)[-1], strict=True))
    assert 0 < sample["memory_percent"] < 100
    assert sample["temperature_c"] != 0, "a missing sensor is NaN"


def test_agent_loads_no_cloud_library(testbed):
    (worker,) = psutil.Process(testbed.local.deployment.agent_processes["node-1"].pid).children()
    mapped = " ".join(region.path for region in worker.memory_maps())
    assert "/onnxruntime/" in mapped
    assert not [n for n in ("ray", "torch", "sklearn", "scipy", "pandas") if f"/{n}/" in mapped]


def test_submit_duplicate_id_returns_stored_result(testbed, history, windows):
    first, duplicate = (
        testbed.client.submit_task(MACHINE, windows, task_id="lot").result() for _ in "12"
    )
    assert duplicate.labels == first.labels
    assert sum(attempt.task_id == "lot" for attempt in reader.read_attempts(history)) == 1
    with pytest.raises(PlantError, match="id_reused"):
        testbed.client.submit_task(MACHINE, windows + 1, task_id="lot").result()


@pytest.mark.parametrize(
    ("machine", "transform", "options", "message"),
    [
        ("lathe", lambda x: x, {}, "unknown_machine.*'machine-1', 'machine-2'"),
        (MACHINE, lambda x: x[:, :3], {}, r"wrong_shape.*10 channels.*\(40, 3, 64\)"),
        (MACHINE, lambda x: x[0], {}, "wrong_shape"),
        (MACHINE, lambda x: x[:0], {}, "wrong_shape"),
        (MACHINE, lambda x: 1.0, {}, "wrong_shape"),
        (MACHINE, lambda x: x[:1].repeat(MAX_TASK_WINDOWS + 1, 0), {}, "too_large"),
        (MACHINE, lambda x: np.zeros(1 << 24, np.float32), {}, "too_large"),
        (MACHINE, lambda x: x, {"standby": np.zeros((1, 2, 3))}, "wrong_shape.*standby"),
        (MACHINE, lambda x: x, {"timeout_s": float("nan")}, "bad_task.*timeout"),
        (MACHINE, lambda x: x, {"task_id": ""}, "bad_task.*id"),
    ],
)
def test_submit_invalid_task_is_rejected_without_affecting_others(
    testbed, windows, machine, transform, options, message
):
    valid_task = testbed.client.submit_task(MACHINE, windows)
    with pytest.raises(PlantError, match=message):
        testbed.client.submit_task(machine, transform(windows), **options).result()
    assert len(valid_task.result().labels) == len(windows)


def test_submit_truncated_tensor_is_rejected(testbed, windows):
    task = pb.Task(id="short", machine=MACHINE, windows={"shape": windows.shape}, timeout_s=5)
    frame = TaskFrame(pb.TaskBatch(tasks=[task]), [windows.tobytes()[:-4], b""])
    with GatewayConnection(testbed.local.deployment.state_directory).open_channel() as channel:
        (result,) = next(create_submit_stub(channel)(iter([frame]))).results
    assert result.error.code == "bad_task"


def test_submit_nan_windows_are_untrusted(testbed, windows):
    assert testbed.client.submit_task(MACHINE, windows * np.nan).result().status == "untrusted"


def test_submit_without_agents_runs_on_cloud_node(testbed, windows):
    for node in testbed.local.deployment.agent_processes:
        testbed.inject_hazard(pb.Hazard(effect=pb.Hazard.KILL, lease_s=2, node=node))
    results = [testbed.client.submit_task(MACHINE, windows).result() for _ in range(20)]
    assert "cloud" in {result.node for result in results}


def test_submit_while_actors_are_killed_gives_one_result_per_task(testbed, history, windows):
    futures = []
    for class_name in (*OTHER_ACTORS, GATEWAY):
        futures += [testbed.client.submit_task(MACHINE, windows[:4]) for _ in range(200)]
        kill_actor(testbed, class_name)
        if class_name == GATEWAY:
            futures += [testbed.client.submit_task(MACHINE, windows[:4]) for _ in range(20)]
    ids = {future.result().task_id for future in futures}
    completed_ids = [
        a.task_id
        for a in reader.read_attempts(history)
        if a.task_id in ids and not a.failure_reason
    ]
    assert sorted(completed_ids) == sorted(ids)
    assert ids <= reader.read_results(history).keys()


def test_runtime_samples_lost_with_stream_are_resent(testbed, history):
    first = wait_until(lambda: reader.read_observations(history, "node-1")[0].tolist())[-1]
    with history:
        history.execute("DELETE FROM samples")
    kill_actor(testbed, GATEWAY)
    wait_until(lambda: first in reader.read_observations(history, "node-1")[0])


def test_task_not_resent_after_restart_fails_with_input_lost(testbed, history):
    with history:
        history.execute("INSERT INTO tasks VALUES (1000000, 'orphan', ?, x'00', 0, 1)", (MACHINE,))
    kill_actor(testbed, GATEWAY)
    outcome = wait_until(lambda: reader.read_results(history).get("orphan"))
    assert outcome.result.error.code == "input_lost"


def test_run_directory_holds_history_and_logs_but_no_keys(testbed):
    names = {
        path.name
        for path in testbed.run_directory.rglob("*")
        if not path.name.endswith(("-wal", "-shm"))
    }
    assert names == {"history.sqlite", "logs", "serve.log", "node-1.log", "node-2.log"}
