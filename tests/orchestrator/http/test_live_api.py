"""The routes that need a gateway, on one `fogward serve` with one agent."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import onnx
import pytest

from experiments.testbed.launcher import LocalDeployment
from fognode.bundle_cache import compute_archive_digest, pack_bundle
from orchestrator.http.server import URL_FILE_NAME
from orchestrator.serving.bundle_deployment import deploy_bundle
from tests.orchestrator.http.http_plant import (
    MACHINE,
    SAMPLE_BUNDLE,
    copy_bundle,
    create_key,
    open_client,
    run_command,
)
from tests.waiting import wait_until

MODEL_PATH = f"/v2/models/{quote(MACHINE, safe='')}"
MANIFEST = json.loads((SAMPLE_BUNDLE / "bundle.json").read_text())
REFERENCE = np.load(SAMPLE_BUNDLE / "reference.npz")
IS_HEALTHY = REFERENCE["y"] == MANIFEST["healthy"]
HEALTHY_WINDOWS, FAULTY_WINDOWS = REFERENCE["x"][IS_HEALTHY][:4], REFERENCE["x"][~IS_HEALTHY][:20]


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plant")
    bundle = {"bundle": copy_bundle(directory / "bundle")}
    settings = {"http": "127.0.0.1:0", "machines": {MACHINE: bundle, "lathe": bundle}}
    with LocalDeployment(directory, settings) as deployment:
        deployment.start_agent("pi-1", "--allow-chaos")
        deployment.wait_until_ready()
        url = (deployment.state_directory / URL_FILE_NAME).read_text()
        key = create_key(deployment.state_directory, "<b>night shift", "operator")
        yield SimpleNamespace(
            deployment=deployment,
            url=url,
            key=key,
            client=open_client(url, key),
            run=lambda *arguments: run_command(*arguments, "--url", url, FOGWARD_API_KEY=key),
        )


def build_request(windows, tensor_changes=(), **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": windows.shape, "data": windows.tolist()}
    return {"inputs": [tensor | dict(tensor_changes)], **fields}


def get_outputs(response):
    assert response.status_code == 200, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


def get_active_digest(plant, machine):
    return plant.client.get(f"/v2/models/{quote(machine)}").json()["versions"][0]


def test_inference_matches_the_grpc_client_in_every_encoding(plant):
    expected = plant.deployment.client.submit_task(MACHINE, HEALTHY_WINDOWS).result()
    metadata = plant.client.get(MODEL_PATH).json()
    assert metadata["inputs"][0]["shape"] == [-1, *HEALTHY_WINDOWS.shape[1:]]
    content = HEALTHY_WINDOWS.astype("<f8").tobytes()
    binary_tensor = {"datatype": "FP64", "parameters": {"binary_data_size": len(content)}}
    header = json.dumps(build_request(HEALTHY_WINDOWS, binary_tensor | {"data": []})).encode()
    flat_request = build_request(HEALTHY_WINDOWS, {"data": HEALTHY_WINDOWS.ravel().tolist()})
    responses = (
        plant.client.post(f"{MODEL_PATH}/infer", json=build_request(HEALTHY_WINDOWS)),
        plant.client.post(
            f"{MODEL_PATH}/versions/{metadata['versions'][0]}/infer", json=flat_request
        ),
        plant.client.post(
            f"{MODEL_PATH}/infer",
            content=header + content,
            headers={"Inference-Header-Content-Length": str(len(header))},
        ),
    )
    for outputs in map(get_outputs, responses):
        assert outputs["labels"] == expected.labels
        assert outputs["probabilities"] == pytest.approx(expected.probabilities.ravel(), abs=1e-4)
    for path in ("/v2", "/v2/health/live", "/v2/health/ready", f"{MODEL_PATH}/ready"):
        assert plant.client.get(path).status_code == 200
    assert plant.client.get("/v2/models/absent/ready").status_code == 400


def test_task_id_makes_a_request_idempotent_and_takes_labels(plant):
    request = build_request(HEALTHY_WINDOWS, id="echo", parameters={"task_id": "lot/1"})
    request["inputs"][0]["data"][0][0] = [None] * MANIFEST["steps"]
    first, second = (plant.client.post(f"{MODEL_PATH}/infer", json=request) for _ in range(2))
    assert get_outputs(first)["status"][0] != "ok"
    assert first.json() == second.json()
    assert (first.json()["id"], first.json()["parameters"]["task_id"]) == ("echo", "lot/1")
    other_request = build_request(HEALTHY_WINDOWS, parameters={"task_id": "lot/1"})
    assert plant.client.post(f"{MODEL_PATH}/infer", json=other_request).status_code == 409
    labels = {"task_id": "lot/1", "labels": ["healthy"]}
    assert plant.client.post("/api/v1/task-labels", json=labels).json() == {"new_classes": []}
    explanation = json.loads(plant.run("explain", "lot/1", "--json"))
    assert explanation["task"]["true_labels"] == ["healthy"] * 4


@pytest.mark.parametrize(
    ("path", "tensor_changes", "status", "code"),
    [
        ("/v2/models/absent", {}, 404, "unknown_machine"),
        (f"{MODEL_PATH}/versions/1", {}, 404, "unknown_machine"),
        (MODEL_PATH, {"data": [1.0]}, 400, "bad_task"),
        (MODEL_PATH, {"data": [[1.0], []]}, 400, "wrong_shape"),
        (MODEL_PATH, {"data": HEALTHY_WINDOWS.transpose(0, 2, 1).tolist()}, 400, "wrong_shape"),
        (MODEL_PATH, {"shape": [1, 1, 1], "data": [1]}, 400, "wrong_shape"),
        (MODEL_PATH, {"data": ["1"] * HEALTHY_WINDOWS.size}, 422, "bad_input"),
    ],
)
def test_invalid_inference_request_names_its_cause(plant, path, tensor_changes, status, code):
    request = build_request(HEALTHY_WINDOWS, tensor_changes)
    response = plant.client.post(f"{path}/infer", json=request)
    assert (response.status_code, response.json()["code"]) == (status, code)


def test_remote_commands_act_under_the_name_of_the_key(plant, tmp_path):
    def get_status():
        return plant.client.get("/api/v1/status").json()

    get_outputs(plant.client.post("/v2/models/lathe/infer", json=build_request(FAULTY_WINDOWS)))
    (alarm,) = wait_until(lambda: plant.client.get("/api/v1/alarms?machine=lathe").json())
    plant.run("alarm", "acknowledge", alarm["id"], "--note", "<i>on site")
    plant.run("alarm", "shelve", alarm["id"], "--for", "1h")
    plant.run("alarm", "close", alarm["id"], "--true")
    (alarm,) = plant.client.get("/api/v1/alarms?machine=lathe&state=closed").json()
    assert (alarm["acknowledged"]["note"], alarm["closed"]["is_true_alarm"]) == ("<i>on site", True)
    plant.run("channel", "disable", "lathe", channel := MANIFEST["channels"][1])
    assert [action["target"] for action in get_status()["disabled_channels"]] == [channel]
    plant.run("channel", "enable", "lathe", channel)
    label_action = json.loads(plant.run("label", "lathe", "healthy", "--since", "1h", "--json"))
    assert label_action["windows"] == len(FAULTY_WINDOWS)
    windows_path = tmp_path / "windows.npz"
    plant.run("results", "--machine", "lathe", "--windows", "labelled", "--out", windows_path)
    assert np.load(windows_path)["y"].tolist() == ["healthy"] * len(FAULTY_WINDOWS)
    actions = plant.client.get("/api/v1/actions?machine=lathe").json()
    assert [action["actor"] for action in actions] == ["<b>night shift"] * 6
    plant.deployment.wait_until_ready()
    assert "is active on lathe" in plant.run("inject", "noise", "--machine", "lathe", "--for", "1h")
    assert [drill["subject"] for drill in wait_until(lambda: get_status()["drills"])] == ["lathe"]
    plant.run("inject", "noise", "--machine", "lathe", "--for", "0")


def test_upload_stays_in_service_until_the_directory_changes(plant, tmp_path):
    deployment = plant.deployment

    def deploy_automatically(directory):  # As `serve` does when it starts.
        deploy_bundle(
            deployment.client, deployment.state_directory, MACHINE, directory, is_automatic=True
        )
        return get_active_digest(plant, MACHINE)

    original_digest = get_active_digest(plant, MACHINE)
    upload = copy_bundle(tmp_path / "upload", source="upload")
    plant.run("deploy", upload, MACHINE)
    uploaded_digest = compute_archive_digest(pack_bundle(upload))
    assert deploy_automatically(deployment.directory / "bundle") == uploaded_digest
    assert plant.client.get("/api/v1/rollouts").json()[0]["bundle"] == uploaded_digest
    plant.run("rollback", MACHINE)
    assert get_active_digest(plant, MACHINE) == original_digest
    assert deploy_automatically(copy_bundle(tmp_path / "new", source="new")) != original_digest
    assert deploy_automatically(deployment.directory / "bundle") == original_digest


def test_upload_cannot_name_a_path(plant, tmp_path):
    with zipfile.ZipFile(traversal := io.BytesIO(), "w") as archive:
        archive.writestr("../bundle.json", "{}")
    events = copy_bundle(tmp_path / "events", layout={"events": "events.csv"})
    external = copy_bundle(tmp_path / "external")
    model = onnx.load(external / "fallback.onnx")
    model.graph.sparse_initializer.add().values.external_data.add(key="location", value="a.bin")
    (external / "fallback.onnx").write_bytes(model.SerializeToString())
    for content, cause in (
        (traversal.getvalue(), "did not pack"),
        (pack_bundle(events), "layout.events"),
        (pack_bundle(external), "external file"),
    ):
        response = plant.client.post("/api/v1/rollouts?machine=lathe", content=content)
        assert response.status_code == 400
        assert cause in response.json()["error"]


def test_remote_reload_adds_a_machine_that_takes_uploads(plant):
    settings = json.loads(plant.deployment.plant_file.read_text())
    settings["machines"]["mill"] = settings["machines"]["lathe"]
    plant.deployment.plant_file.write_text(json.dumps(settings))
    assert "mill" in plant.run("reload")
    assert "already in service" in plant.run(
        "deploy", plant.deployment.directory / "bundle", "mill"
    )


def test_schemathesis_finds_no_server_error(plant, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{plant.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {plant.key}", "--checks", checks),
        *("--phases", "fuzzing", "--max-examples", "3", "--generation-deterministic"),
        *("--suppress-health-check", "all", "--request-timeout", "120"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
    assert "Traceback" not in plant.deployment.read_log("serve")
