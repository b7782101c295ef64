"""The Open Inference Protocol and health checks, on a real gateway."""

import json
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st
from open_inference.grpc import protocol as oip
from open_inference.grpc.service import GRPCInferenceServiceStub

from fognode.wire.errors import PlantError
from fognode.wire.identity import PeerIdentity
from fognode.wire.state_directory import PeerRole
from fognode.wire.tensors import from_tensor
from fognode.wire.transport import create_channel
from orchestrator.gateway import inference_tensors


def build_typed_request(windows, **fields):
    contents = {"fp32_contents": windows.ravel().tolist()}
    tensor = {"name": "input-0", "datatype": "FP32", "shape": windows.shape, "contents": contents}
    return oip.ModelInferRequest(model_name="lathe", inputs=[tensor], **fields)


def test_tritonclient_predictions_match_fogward_client(deployment, run_fogward, batch, tmp_path):
    token = deployment.create_token("triton", PeerRole.CLIENT)
    assert run_fogward("join", token, "--state", tmp_path / "client").returncode == 0
    np.save(tmp_path / "x.npy", windows := batch.windows.astype(np.float32))
    script = Path(__file__).with_name("triton_session.py")
    command = [sys.executable, "-P", script, tmp_path / "client", "lathe", tmp_path / "x.npy"]
    observed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    expected = deployment.client.submit_task("lathe", windows).result()

    assert (observed["ready"], observed["unknown_ready"], observed["server"]) == (
        [True] * 3,
        False,
        "fogward",
    )
    assert observed["model"]["inputs"][0]["shape"] == ["-1", *map(str, windows.shape[1:])]
    full_response, fp64_response = observed["fp32"], observed["fp64"]
    assert (full_response["labels"], full_response["status"]) == (
        expected.labels,
        expected.window_status,
    )
    np.testing.assert_allclose(full_response["probabilities"], expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(full_response["anomaly_score"], expected.anomaly_score, rtol=1e-3)
    assert full_response["top_channels"] == expected.top_channels
    assert (full_response["id"], fp64_response["id"], fp64_response["labels"]) == (
        "1",
        "1",
        expected.labels[:3],
    )
    assert observed["with_task_id"] == {
        "labels": expected.labels,
        "id": "",
        "task_id": "triton-lot",
    }
    assert (
        "was answered"
        in run_fogward(
            "explain", full_response["task_id"], "--state", deployment.state_directory
        ).stdout
    )
    assert "ALREADY_EXISTS id_reused" in observed["reused"]
    assert "INVALID_ARGUMENT wrong_shape" in observed["wrong_shape"]
    assert "NOT_FOUND unknown_machine" in observed["unknown"]
    assert "NOT_FOUND the only version" in observed["stale"]


def test_typed_contents_request_gets_typed_response(deployment, batch):
    expected = deployment.client.submit_task("lathe", batch.windows[:2]).result()
    with create_channel(
        deployment.address, PeerIdentity.load(deployment.state_directory)
    ) as channel:
        response = GRPCInferenceServiceStub(channel).ModelInfer(
            build_typed_request(batch.windows[:2])
        )
    labels, _, probabilities, scores, _ = (output.contents for output in response.outputs)
    assert [label.decode() for label in labels.bytes_contents] == expected.labels
    np.testing.assert_allclose(
        probabilities.fp32_contents, expected.probabilities.ravel(), atol=1e-5
    )
    np.testing.assert_allclose(scores.fp32_contents, expected.anomaly_score, rtol=1e-3)
    assert not response.raw_output_contents


def test_agent_role_may_check_health_but_not_infer(deployment, batch):
    with create_channel(
        deployment.address, PeerIdentity.load(deployment.directory / "pi-1")
    ) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        assert next(health.Watch(HealthCheckRequest())).status == HealthCheckResponse.SERVING
        assert health.List(HealthListRequest()).statuses[""].status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"))
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            GRPCInferenceServiceStub(channel).ModelInfer(build_typed_request(batch.windows[:1]))


@given(
    shape=st.lists(st.sampled_from([-1, 0, 1, 2, 3, 2**40]), max_size=4),
    datatype=st.sampled_from(["FP16", "FP32", "FP64", "INT16", "BYTES", ""]),
    raw=st.lists(
        st.sampled_from([0, 3, 4, 8, 16, 24]).map(lambda size: b"\x7f" * size), max_size=2
    ),
    typed_values=st.lists(st.floats(width=32), max_size=4),
)
def test_parse_inputs_preserves_shape_or_raises_known_code(shape, datatype, raw, typed_values):
    tensor = {"datatype": datatype, "shape": shape, "contents": {"fp32_contents": typed_values}}
    try:
        windows, _ = inference_tensors.parse_inputs(
            oip.ModelInferRequest(inputs=[tensor], raw_input_contents=raw)
        )
    except PlantError as error:
        outcome = error.code
    else:
        outcome = list(from_tensor(windows).shape)
    assert outcome in (shape, "bad_task", "wrong_shape", "too_large")
