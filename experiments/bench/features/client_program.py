"""A client program that sends tasks to a plant, and prints the number of predictions.

Its arguments are the interface, the state directory, the machine, an `.npy` file of tasks and the
number of tasks to send.
"""

import importlib
import itertools
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fognode.wire.identity import PeerIdentity
from fognode.wire.state_directory import get_address_path
from fognode.wire.transport import create_channel
from pipelines.arrays import Windows

_IN_FLIGHT = 16


def send_with_client(state_directory: Path, machine: str, tasks: Iterable[Windows]) -> int:
    """`fogward` is imported dynamically, because it is a higher layer than this package."""
    with importlib.import_module("fogward").Client.from_state(state_directory) as client:
        futures = [client.submit(machine, task) for task in tasks]
        return sum(len(future.result().labels) for future in futures)


def send_with_open_inference(state_directory: Path, machine: str, tasks: Iterable[Windows]) -> int:
    from open_inference.grpc.protocol import ModelInferRequest
    from open_inference.grpc.service import GRPCInferenceServiceStub

    def infer(task: Windows) -> int:
        tensor = ModelInferRequest.InferInputTensor(
            name="windows", datatype="FP32", shape=task.shape
        )
        request = ModelInferRequest(
            model_name=machine, inputs=[tensor], raw_input_contents=[task.tobytes()]
        )
        return int(stub.ModelInfer(request).outputs[0].shape[0])

    with (
        create_channel(
            get_address_path(state_directory).read_text(), PeerIdentity.load(state_directory)
        ) as channel,
        ThreadPoolExecutor(_IN_FLIGHT) as pool,
    ):
        stub = GRPCInferenceServiceStub(channel)  # type: ignore[no-untyped-call]
        return sum(pool.map(infer, tasks))


if __name__ == "__main__":
    interface, state_directory, machine, tasks_path, task_count = sys.argv[1:]
    send = {"client": send_with_client, "open_inference": send_with_open_inference}[interface]
    tasks = itertools.islice(itertools.cycle(np.load(tasks_path)), int(task_count))
    print(send(Path(state_directory), machine, tasks), "predictions")
