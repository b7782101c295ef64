"""Calls a plant with tritonclient, whose stubs cannot share a process with Fogward's.

Arguments: a client's state directory, a machine, and an .npy of windows. Prints responses as JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

state_directory, machine, windows = Path(sys.argv[1]), sys.argv[2], np.load(sys.argv[3])
client = triton.InferenceServerClient(
    (state_directory / "gateway-address").read_text(),
    ssl=True,
    root_certificates=str(state_directory / "authority.pem"),
    private_key=str(state_directory / "key.pem"),
    certificate_chain=str(state_directory / "certificate.pem"),
)


def run_inference(values, model=machine, **options):
    tensor = triton.InferInput("windows", values.shape, np_to_triton_dtype(values.dtype))
    try:
        result = client.infer(model, [tensor.set_data_from_numpy(values)], **options)
    except InferenceServerException as error:
        return f"{error.status()} {error.message()}"
    response = result.get_response()
    arrays = {output.name: result.as_numpy(output.name) for output in response.outputs}
    outputs = {
        name: (np.vectorize(bytes.decode)(array) if array.dtype == object else array).tolist()
        for name, array in arrays.items()
    }
    return outputs | {"id": response.id, "task_id": response.parameters["task_id"].string_param}


task_id_options = {"parameters": {"task_id": "triton-lot"}}
observed = {
    "ready": [client.is_server_live(), client.is_server_ready(), client.is_model_ready(machine)],
    "unknown_ready": client.is_model_ready("absent"),
    "server": client.get_server_metadata().name,
    "model": client.get_model_metadata(machine, as_json=True),
    "fp32": run_inference(windows, request_id="1"),
    "fp64": run_inference(windows[:3].astype(float), request_id="1"),
    "with_task_id": run_inference(
        windows, outputs=[triton.InferRequestedOutput("labels")], **task_id_options
    ),
    "reused": run_inference(windows[:1], **task_id_options),
    "wrong_shape": run_inference(windows[:, :1]),
    "unknown": run_inference(windows, "absent"),
    "stale": run_inference(windows, model_version="1"),
}
print(json.dumps(observed))
