"""Rolls out a bundle that arrived as an archive, in place of the one in the machine's directory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from fognode.bundle_cache import unpack_bundle
from fognode.wire.errors import PlantError
from fognode.wire.task_client import TaskClient
from orchestrator.serving.bundle_deployment import deploy_bundle
from orchestrator.serving.superseded_bundles import supersede_directory_bundle
from pipelines.bundle import read_manifest, wrap_read_errors
from pipelines.errors import InputError


def deploy_archive(
    client: TaskClient,
    state_directory: Path,
    machine: str,
    configured_directory: Path,
    archive: bytes,
    *,
    force: bool = False,
) -> str:
    """Like `deploy_bundle`. The bundle stays in service until `configured_directory` changes.

    Raises `InputError` if `archive` is not a bundle's archive.
    """
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_directory:
        bundle_directory = Path(temp_directory, "upload")
        try:
            unpack_bundle(archive, bundle_directory)
            _reject_file_references(bundle_directory)
            summary = deploy_bundle(client, state_directory, machine, bundle_directory, force=force)
        except InputError as error:
            raise InputError(str(error).replace(f"{temp_directory}/", "")) from None
        except PlantError as error:
            raise PlantError(error.code, error.message.replace(f"{temp_directory}/", "")) from None
    supersede_directory_bundle(state_directory, machine, configured_directory)
    return summary


def _reject_file_references(bundle_directory: Path) -> None:
    """Raise `InputError` if the bundle would make this host or an agent read another file."""
    with wrap_read_errors(bundle_directory):
        if read_manifest(bundle_directory).layout.events:
            raise InputError("the bundle's `layout.events` names a file: remove it")
        for path in bundle_directory.glob("*.onnx"):
            for message in _iter_messages(onnx.load_model_from_string(path.read_bytes())):
                if isinstance(message, onnx.TensorProto) and message.external_data:
                    raise InputError(
                        f"{path.name} keeps a tensor in an external file: embed its weights"
                    )


def _iter_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and every message nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _iter_messages(child)
