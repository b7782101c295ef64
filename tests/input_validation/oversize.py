"""Passes oversized input to Fogward under limits on memory and CPU time.

Runs as a subprocess: `python -m tests.input_validation.oversize DIRECTORY CASE...`. Prints one JSON
line per raised exception: the case, the exception type and the message.
"""

import base64
import io
import json
import resource
import shutil
import sys
import time
import zipfile
import zlib
from functools import partial
from pathlib import Path

import psutil
from open_inference.grpc import protocol as oip

from fognode.bundle_cache import BundleCache, compute_archive_digest, pack_bundle
from fognode.sources.mqtt_payload_parser import MAX_PAYLOAD_BYTES, PayloadParser, check_payload_size
from fognode.wire.token import JoinToken
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.yaml_loader import read_settings_file
from orchestrator.gateway import inference_tensors, request_validation
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.plant_schema import PlantSettings
from pipelines.bundle import Bundle
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.training.onnx_import.onnx_model import OnnxModel

MEMORY_BUDGET_BYTES, CPU_BUDGET_S = 256 << 20, 5
BUNDLE_DIRECTORY = Path(__file__).parents[1] / "formats" / "samples" / "1" / "bundle"
MANY_CHANNELS = tuple(f"c{index}" for index in range(4096))


def extend_to_2_gib(path):
    with path.open("ab") as file:
        file.truncate(2 << 30)
    return path


def build_zip_bomb(name):
    """Return a zip archive whose only member declares an uncompressed size of 2 GiB."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(1 << 20))
        archive.getinfo(name).file_size = (2 << 30) - 1
    return buffer.getvalue()


def build_bundle_cases(directory):
    def copy_bundle(name):
        return shutil.copytree(BUNDLE_DIRECTORY, directory / name)

    graph, arrays, manifest = map(copy_bundle, ("graph", "arrays", "manifest"))
    extend_to_2_gib(graph / "pipeline-1.onnx")
    (arrays / "detectors.npz").write_bytes(build_zip_bomb("x.npy"))
    extend_to_2_gib(manifest / "bundle.json")
    archive = build_zip_bomb("guard.npz")
    cache = BundleCache(directory / "cache", lambda _: archive)
    return {
        "bundle graph": partial(Bundle.open, graph),
        "bundle packing": partial(pack_bundle, graph),
        "bundle arrays": partial(Bundle.open, arrays),
        "bundle manifest": partial(Bundle.open, manifest),
        "archive": partial(cache.open_bundle, compute_archive_digest(archive)),
        "model": partial(OnnxModel.from_file, extend_to_2_gib(directory / "model.onnx")),
    }


def build_wire_cases():
    def validate_task(shape, size, columns=(), channels=("a",)):
        tensor = pb.Tensor(shape=shape, data=bytes(size))
        task = pb.Task(id="t", timeout_s=1, windows=tensor, columns=columns)
        request_validation.compute_digest(request := request_validation.TaskRequest.from_task(task))
        request_validation.reshape_request(
            request, BundleMetadata("", channels, 1, ("x",), None, ())
        )

    request = oip.ModelInferRequest()
    request.inputs.add(datatype="FP32", shape=[1 << 30] * 3)
    token = "fogward1_" + base64.urlsafe_b64encode(zlib.compress(bytes(16 << 20), 1)).decode()
    columns = [f"other {index}" for index in range(10_001)]
    return {
        "shape": partial(validate_task, [1 << 30] * 3, 4),
        "windows": partial(validate_task, [10_001, 1, 1], 40_004),
        "tensor": partial(validate_task, [2049, 4096], 2049 << 14, channels=MANY_CHANNELS),
        "columns": partial(validate_task, [1, 10_001], 40_004, columns),
        "unmatched columns": partial(
            validate_task, [1, 10_000], 40_000, columns[1:], MANY_CHANNELS
        ),
        "Open Inference shape": partial(inference_tensors.parse_inputs, request),
        "token": partial(JoinToken.decode, token),
    }


def build_message_cases():
    parser = PayloadParser(MANY_CHANNELS, ReadOptions(), {})

    def parse_payload(payload):
        return parser.build_message("plant", parser.find_json_values("plant", payload).values)

    build_case = partial(partial, parse_payload)
    return {
        "message": partial(check_payload_size, bytes(MAX_PAYLOAD_BYTES + 1)),
        "empty rows": build_case(b"[%s{}]" % (b"{}," * 690_000)),
        "long channel": build_case(b'{"c0": [%s0]}' % (b"0," * 1_000_000)),
        "keys": build_case(b"{%s}" % b",".join(b'"k%d":0' % index for index in range(150_000))),
        "nesting": build_case(b"[" * 2_000_000),
    }


def build_file_cases(directory):
    def write_config(name, text):
        (directory / name).write_text(text)
        return partial(read_settings_file, directory / name, PlantSettings)

    aliases = "".join(f"  - &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    merges = "".join(f"  m{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
    (directory / "oversized.npz").write_bytes(build_zip_bomb("x.npy"))
    return {
        "plant file": partial(
            read_settings_file, extend_to_2_gib(directory / "big.yaml"), PlantSettings
        ),
        "machines": write_config(
            "a", json.dumps({"machines": {n: {"bundle": "b"} for n in range(501)}})
        ),
        "aliases": write_config("b", f"listen:\n  - &a0 x\n{aliases}listen: *a30"),
        "merges": write_config("c", f"machines:\n  m0: &a0 {{bundle: b}}\n{merges}  last: {{}}"),
        "nested settings": write_config("d", "[" * 900_000),
        "table": partial(load_dataset, str(extend_to_2_gib(directory / "big.csv")), ReadOptions()),
        "arrays": partial(load_dataset, str(directory / "oversized.npz"), ReadOptions()),
    }


def set_soft_limit(kind, limit):
    resource.setrlimit(kind, (int(limit), resource.getrlimit(kind)[1]))


def main(directory):
    set_soft_limit(resource.RLIMIT_CORE, 0)
    cases = (
        build_bundle_cases(directory)
        | build_wire_cases()
        | build_message_cases()
        | build_file_cases(directory)
    )
    for name in sys.argv[2:]:
        set_soft_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + MEMORY_BUDGET_BYTES)
        set_soft_limit(resource.RLIMIT_CPU, time.process_time() + 1 + CPU_BUDGET_S)
        try:
            cases[name]()
        except Exception as error:
            print(json.dumps([name, type(error).__name__, str(error)[:1000]]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
