"""MLServer over gRPC. It needs an older interpreter, so it runs as a program from the PATH."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from open_inference.grpc import protocol as oip
from open_inference.grpc import service

from experiments.bench.baselines import find_free_port
from experiments.bench.baselines.guard_process import build_guard_command
from experiments.bench.baselines.handler import decode_classes
from experiments.bench.fogward_target import WORKER_COUNT
from experiments.bench.load_generator import LoadResult, generate_load_with_coroutines
from experiments.bench.workloads import PreparedWorkload
from experiments.testbed.launcher import stop_process, wait_until
from pipelines.arrays import Ints, Windows

_Stub: Any = service.GRPCInferenceServiceStub
_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500))


@dataclass(frozen=True)
class MLServerTarget:
    address: str

    def run_load(self, prepared: PreparedWorkload, in_flight: int, duration_s: float) -> LoadResult:
        async def generate_load() -> LoadResult:
            async with grpc.aio.insecure_channel(self.address, _CHANNEL_OPTIONS) as channel:
                infer = _Stub(channel).ModelInfer

                async def predict(windows: Windows) -> Ints:
                    request = oip.ModelInferRequest(model_name=prepared.workload.name)
                    tensor = request.inputs.add(name="x", datatype="BYTES", shape=[1])
                    tensor.contents.bytes_contents.append(windows.tobytes())
                    (output,) = (await infer(request)).outputs
                    return decode_classes(output.contents.bytes_contents[0], len(windows))

                return await generate_load_with_coroutines(
                    predict, LoadResult(prepared, duration_s), in_flight
                )

        return asyncio.run(generate_load())

    def is_ready(self, model_name: str) -> bool:
        with (
            grpc.insecure_channel(self.address, _CHANNEL_OPTIONS) as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            request = oip.ModelReadyRequest(name=model_name)
            return bool(_Stub(channel).ModelReady(request, timeout=1).ready)
        return False


def is_installed() -> bool:
    return shutil.which("mlserver") is not None


@contextlib.contextmanager
def start_mlserver(workloads: Sequence[PreparedWorkload]) -> Generator[MLServerTarget]:
    ports = {"grpc_port": find_free_port(), "http_port": find_free_port()}
    settings = {"host": "127.0.0.1", "parallel_workers": WORKER_COUNT, "debug": False, **ports}
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_directory:
        Path(temp_directory, "settings.json").write_text(
            json.dumps(settings | {"metrics_endpoint": None})
        )
        for prepared in workloads:
            model = {
                "name": prepared.workload.name,
                "implementation": "mlserver_runtime.GuardRuntime",
                "parameters": {
                    "extra": {"command": build_guard_command(prepared.bundle_directory)}
                },
            }
            (model_directory := Path(temp_directory, prepared.workload.name)).mkdir()
            (model_directory / "model-settings.json").write_text(json.dumps(model))
            Path(__file__).with_name("mlserver_runtime.py").copy_into(model_directory)
        with (log_path := Path(temp_directory, "log")).open("wb") as log_file:
            command = ["mlserver", "start", temp_directory]
            process = subprocess.Popen(
                command, cwd=temp_directory, stdout=log_file, stderr=log_file
            )

        def are_models_ready() -> bool:
            if process.poll() is not None:
                raise ChildProcessError(f"MLServer did not start: {log_path.read_text()[-2000:]}")
            return all(server.is_ready(prepared.workload.name) for prepared in workloads)

        try:
            server = MLServerTarget(f"127.0.0.1:{ports['grpc_port']}")
            wait_until(are_models_ready, "MLServer's start")
            yield server
        finally:
            stop_process(process)
