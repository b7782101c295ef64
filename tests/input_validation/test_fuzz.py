"""Fuzzes Fogward's parsers: each input is parsed correctly or rejected with a Fogward error."""

import contextlib
import datetime as dt
import json
import math
import shutil
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st
from open_inference.grpc import protocol as oip

from fognode.bundle_cache import BundleCache, compute_archive_digest, pack_bundle
from fognode.sources.spool import Spool, list_spool_paths
from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.state_directory import PeerRole
from fognode.wire.tensors import from_blob, from_tensor
from fognode.wire.token import JoinToken
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway import inference_tensors, request_validation
from orchestrator.gateway.response_validation import validate_prediction
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.peer_registry import PeerRegistry
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard.guard import Guard
from tests.fognode.sources.message_replay import MessageReplay
from tests.formats.names import CHANNELS
from tests.pipelines.training.tampering import rewrite_bundle_file

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "formats" / "samples" / "1"
BUNDLE_DIRECTORY = SAMPLES_DIRECTORY / "bundle"


def corrupt_bytes(content):
    """Return a strategy for `content` with 1 to 12 corrupted bytes and an optional truncation."""
    indices = st.randoms(use_true_random=True).map(lambda rng: rng.randrange(len(content)))

    def apply_corruption(flips, end):
        corrupted = bytearray(content)
        for index, mask in flips:
            corrupted[index] ^= mask
        return bytes(corrupted[:end])

    flips = st.lists(st.tuples(indices, st.integers(1, 255)), min_size=1, max_size=12)
    return st.builds(apply_corruption, flips, st.one_of(st.none(), st.none(), indices))


def json_documents(keys, leaves):
    def nest_values(children):
        return st.lists(children, max_size=4) | st.dictionaries(st.sampled_from(keys), children)

    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
    return st.recursive(scalars | st.sampled_from(leaves), nest_values, max_leaves=12)


@st.composite
def tensors(draw, extreme_sizes=(2**31, 2**32 - 1)):
    shape = draw(st.lists(st.sampled_from([2, 2, 2, 1, 0, 4, *extreme_sizes]), max_size=4))
    size = 4 * math.prod(shape)
    return shape, bytes(draw(st.sampled_from([size, size, 0, 3])) if 0 <= size < 9999 else 16)


def expect_rejection_unless(is_valid):
    return contextlib.nullcontext() if is_valid else pytest.raises(PlantError)


@given(
    tensors(),
    st.none() | tensors(),
    st.sampled_from([(), (), ("a", "b"), ("B", "A"), ("a", "a"), ("a", "b", "", "c")]),
    st.sampled_from([1, 2]),
)
@example(([2, 2, 2], bytes(32)), ([2, 2, 2], bytes(32)), (), 2)
@example(([4, 2], bytes(32)), None, ("B", "A"), 2)
@example(([4, 2], bytes(32)), None, (), 1)
@settings(max_examples=200)
def test_task_is_reshaped_if_valid_and_otherwise_rejected(windows, standby, columns, steps):
    windows_tensor, standby_tensor = (
        spec and pb.Tensor(shape=spec[0], data=spec[1]) for spec in (windows, standby)
    )
    task = pb.Task(
        id="t", timeout_s=1, windows=windows_tensor, standby=standby_tensor, columns=columns
    )
    shape = windows[0]
    if columns:
        is_valid = columns in (("a", "b"), ("B", "A")) and shape[1:] == [2]
        is_valid |= len(columns) == 4 and shape[1:] == [4]
        is_valid = is_valid and shape[0] % steps == 0
    else:
        is_valid = shape[1:] == [2, steps] or (steps == 1 and shape[1:] == [2])
    is_valid &= len(windows[1]) == 4 * math.prod(shape) > 0 and standby in (None, windows)
    with expect_rejection_unless(is_valid):
        request_validation.compute_digest(request := request_validation.TaskRequest.from_task(task))
        reshaped = request_validation.reshape_request(
            request, BundleMetadata("", ("a", "b"), steps, ("x",), None, ())
        )
        assert len(reshaped.list_tensors()) == 1 + bool(standby)
        for tensor, data in reshaped.list_tensors():
            assert from_blob(data, tensor.shape).shape[1:] == (2, steps)
            assert len(data) == len(reshaped.windows) > 0


@given(st.lists(st.binary(max_size=9), max_size=4), st.lists(st.integers(0, 2**40)), st.data())
def test_frame_round_trips_and_corruption_raises_or_stays_in_bounds(blobs, pings, data):
    encoded = NodeCommandFrame(pb.NodeCommands(pings=pings), blobs).to_bytes()
    decoded = NodeCommandFrame.from_bytes(encoded)
    assert (list(map(bytes, decoded.blobs)), decoded.message.pings) == (blobs, pings)
    with contextlib.suppress(DecodeError):
        corrupted = data.draw(corrupt_bytes(encoded))
        assert corrupted.startswith(b"".join(NodeCommandFrame.from_bytes(corrupted).blobs))


@given(tensors((-2, 2**62)), st.sampled_from(["FP16", "FP32", "INT64", "BYTES"]), st.booleans())
@example(([2, 4], bytes(32)), "FP32", False)
@example(([2, 4, 1], bytes(16)), "FP16", True)
def test_open_inference_request_is_accepted_only_if_valid(tensor, datatype, raw):
    request = oip.ModelInferRequest(raw_input_contents=[tensor[1]] * raw)
    added = request.inputs.add(datatype=datatype, shape=tensor[0])
    added.contents.fp32_contents.extend([0.0] * (len(tensor[1]) // 4))
    shape, content = tensor
    if raw:
        value_count = len(content) / {"FP16": 2, "FP32": 4, "INT64": 8}.get(datatype, math.inf)
    else:
        value_count = len(content) // 4 if datatype == "FP32" else 0
    is_valid = len(shape) in (2, 3) and min(shape) > 0 and value_count == math.prod(shape)
    with expect_rejection_unless(is_valid):
        assert list(from_tensor(inference_tensors.parse_inputs(request)[0]).shape) == tensor[0]


@given(st.binary(max_size=5), st.binary(max_size=3), tensors())
@example(b"\x01\0\xff\xff", bytes(2), ([2, 2], bytes(16)))
@example(b"\x02\0\0\0", bytes(2), ([2, 2], bytes(16)))
def test_node_prediction_is_accepted_only_if_valid(classes, status, tensor):
    probabilities = pb.Tensor(shape=tensor[0], data=tensor[1])
    prediction = pb.Prediction(classes=classes, status=status, probabilities=probabilities)
    is_valid = (
        (len(classes), len(status), tensor) == (4, 2, ([2, 2], bytes(16)))
        and set(np.frombuffer(classes, "<i2")) <= {-1, 0, 1}
        and set(status) <= set(pb.Status.values())
    )
    assert (not validate_prediction(prediction, 2, 2)) == is_valid


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def token(tmp_path_factory):
    with PeerRegistry(tmp_path_factory.mktemp("plant")) as registry:
        identity = registry.create_join_identity(PeerRole.AGENT, "pi", dt.datetime.now(dt.UTC), 60)
    return JoinToken("127.0.0.1:7443", PeerRole.AGENT, identity)


@given(st.integers(0, 1000), st.integers(0, 3), st.text(max_size=3))
def test_edited_token_raises_or_decodes_identically(token, start, length, replacement):
    text = token.encode()
    assert JoinToken.decode(f"{text[:start]}\n{text[start:]}") == token
    with contextlib.suppress(PlantError):
        assert JoinToken.decode(text[:start] + replacement + text[start + length :]) == token


def predict_reference(bundle):
    return Guard(bundle).answer([bundle.reference.x[:8]])[0].probabilities


@pytest.fixture(scope="module")
def expected_probabilities():
    return predict_reference(Bundle.open(BUNDLE_DIRECTORY))


def open_with_file(temp_directory, name, content):
    directory = shutil.copytree(BUNDLE_DIRECTORY, temp_directory / "bundle", dirs_exist_ok=True)
    (directory / name).write_bytes(content)
    return Bundle.open(directory)


FILES = sorted(path.name for path in BUNDLE_DIRECTORY.iterdir() if path.suffix in (".npz", ".onnx"))
MANIFEST = json.loads((BUNDLE_DIRECTORY / "bundle.json").read_bytes())


@given(st.sampled_from(FILES), st.data())
@settings(max_examples=40)
def test_open_corrupt_bundle_raises_or_predicts_identically(
    temp_directory, expected_probabilities, name, data
):
    content = data.draw(corrupt_bytes((BUNDLE_DIRECTORY / name).read_bytes()))
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(
            predict_reference(open_with_file(temp_directory, name, content)), expected_probabilities
        )


@given(
    st.sampled_from(sorted(MANIFEST)),
    json_documents(
        ["window", "stem", "name"], [MANIFEST["fallback"], MANIFEST["pipelines"][:1] * 2]
    ),
)
@settings(max_examples=40)
def test_open_edited_manifest_raises_or_keeps_output_shape(
    temp_directory, expected_probabilities, key, value
):
    content = json.dumps(MANIFEST | {key: value}).encode()
    with contextlib.suppress(InputError):
        assert (
            predict_reference(open_with_file(temp_directory, "bundle.json", content)).shape
            == expected_probabilities.shape
        )


@pytest.mark.parametrize("name", [name for name in MANIFEST["checksums"] if name.endswith(".npz")])
def test_open_rejects_valid_file_from_another_bundle(temp_directory, name):
    with np.load(BUNDLE_DIRECTORY / name) as arrays:
        np.savez(other := BytesIO(), **{k: np.flip(v) for k, v in arrays.items()})
    with pytest.raises(InputError, match=f"{name} does not match its checksum"):
        predict_reference(open_with_file(temp_directory, name, other.getvalue()))


def test_guard_rejects_calibration_from_another_bundle(tmp_path):
    directory = shutil.copytree(BUNDLE_DIRECTORY, tmp_path / "bundle")
    with np.load(BUNDLE_DIRECTORY / "fallback.npz") as arrays:
        rewrite_bundle_file(
            directory, "fallback.npz", **dict(arrays) | {"centre": arrays["centre"] + 1}
        )
    Guard(Bundle.open(directory))
    shutil.copy(BUNDLE_DIRECTORY / "guard.npz", directory)
    with pytest.raises(InputError, match=r"guard\.npz does not match"):
        Guard(Bundle.open(directory))


def test_open_rejects_pipeline_that_fails_probe(tmp_path):
    directory = shutil.copytree(BUNDLE_DIRECTORY, tmp_path / "bundle")
    with np.load(BUNDLE_DIRECTORY / "probe.npz") as arrays:
        rewrite_bundle_file(directory, "probe.npz", x=arrays["x"], answers=1 - arrays["answers"])
    with pytest.raises(InputError, match="known answers"):
        Bundle.open(directory)


@given(corrupt_bytes(pack_bundle(BUNDLE_DIRECTORY)[-2000:]))
@example(pack_bundle(BUNDLE_DIRECTORY)[-2000:])
@settings(max_examples=40)
def test_corrupt_archive_with_valid_digest_raises_or_predicts_identically(
    temp_directory, expected_probabilities, tail
):
    archive = pack_bundle(BUNDLE_DIRECTORY)[:-2000] + tail
    cache = BundleCache(temp_directory / "cache", lambda _: archive)
    with (
        contextlib.nullcontext()
        if archive == pack_bundle(BUNDLE_DIRECTORY)
        else contextlib.suppress(InputError)
    ):
        np.testing.assert_array_equal(
            predict_reference(cache.open_bundle(compute_archive_digest(archive))),
            expected_probabilities,
        )
    cache.evict_bundles_except([])


def test_archive_excludes_and_rejects_non_bundle_files(tmp_path):
    directory = shutil.copytree(BUNDLE_DIRECTORY, tmp_path / "bundle")
    (directory / "passwords.txt").write_text("mine")
    assert pack_bundle(directory) == pack_bundle(BUNDLE_DIRECTORY)
    with zipfile.ZipFile(buffer := BytesIO(pack_bundle(BUNDLE_DIRECTORY)), "a") as archive:
        archive.writestr("../beside", "")
    cache = BundleCache(tmp_path / "cache", lambda _: buffer.getvalue())
    with pytest.raises(InputError, match="did not pack"):
        cache.open_bundle(compute_archive_digest(buffer.getvalue()))


def read_spool_records(directory, content):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "spool").write_bytes(content)
    with contextlib.closing(Spool(directory / "spool")) as spool:
        entries = {
            *spool.read_messages_after(0, 9, 1 << 20),
            *spool.get_offsets_with_prefix("").items(),
        }
        rows = spool.read_rows("source", 0, CHANNELS, 1 << 20)
        spool.check_row_capacity()
        spool.add_rows("source", CHANNELS, rows, {"number": b"2"}, [])
    return entries | ({rows.x.tobytes()} if rows else set())


SPOOL = list_spool_paths(SAMPLES_DIRECTORY / "agent")[0].read_bytes()
NONZERO_OFFSETS = [index for index, byte in enumerate(SPOOL) if byte]


@pytest.fixture(scope="module")
def original_records(temp_directory):
    return read_spool_records(temp_directory / "spool", SPOOL)


@given(st.randoms(use_true_random=True))
def test_corrupt_spool_returns_only_written_records(temp_directory, original_records, rng):
    corrupted = bytearray(SPOOL)
    corrupted[rng.choice(NONZERO_OFFSETS)] ^= rng.randrange(1, 256)
    with contextlib.suppress(InputError):
        assert read_spool_records(temp_directory / "spool", corrupted) <= original_records


KEYS = ["temp", "flow", "time", "value", "id", "q", "machine", "lot", "state", "values", "tags"]
LEAVES = ["temp", "1e999", "0001-01-01T00:00+23:59", "9999-12-31", 1.7e9, 1.7e12, 10**400, "\ud800"]


@given(
    st.sampled_from(["plant", "plant/temp", "plant/state", "spBv1.0/plant/NBIRTH/edge"]),
    st.lists(
        json_documents(KEYS, LEAVES).map(lambda document: json.dumps(document).encode())
        | st.binary()
    ),
    st.sampled_from([None, 1.0]),
)
@settings(max_examples=150)
def test_arbitrary_mqtt_payload_raises_only_input_error(topic, messages, period_s):
    """Any error other than `InputError` would make the broker redeliver the message forever."""
    replay = MessageReplay(
        ("temp", "flow"), period_s=period_s, group="lot", running="state>0", topic="#"
    )
    for message in messages:
        replay.publish(message, topic)
    replay.restart()
    replay.publish({"temp": 20.5, "flow": 3, "state": 1}, "plant")
    assert replay.get_rows()[-1].tolist() == [20.5, 3]
