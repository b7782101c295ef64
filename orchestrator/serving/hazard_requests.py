"""Builds and validates the `Hazard` message for the options of `fogward inject`."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from fognode.hazards.active_hazards import sample_data_hazard
from fognode.hazards.effects import EFFECTS_BY_MODE
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.serving.bundle_archive import BundleMetadata, open_archive
from pipelines.data import name_matching
from pipelines.errors import InputError
from pipelines.formatting import format_suggestion
from pipelines.kinds import Kind, Mode

NODE_KINDS = Kind.NODE_FAILURE, Kind.LINK_FAILURE
INJECTABLE_KINDS = Kind.SENSOR_FAILURE, Kind.NOISE, Kind.SHIFT, Kind.SINGULAR_PIPELINE, *NODE_KINDS


def build_node_hazard(
    status: pb.PlantStatus, mode: Mode, node: str | None, strength: float
) -> pb.Hazard:
    node = _select_name(
        node,
        [node_status.name for node_status in status.nodes if node_status.name != CLOUD_NODE],
        "--node",
    )
    return pb.Hazard(effect=EFFECTS_BY_MODE[mode], node=node, strength=strength)


def build_machine_hazard(
    status: pb.PlantStatus,
    state_directory: Path,
    kind: Kind,
    machine: str | None,
    level: int,
    channels: Sequence[str],
    mode: Mode | None,
) -> pb.Hazard:
    digests = {machine_status.name: machine_status.bundle for machine_status in status.machines}
    machine = _select_name(machine, list(digests), "--machine")
    metadata = BundleMetadata.from_archive(state_directory, digests[machine])
    if channels and kind is not Kind.SENSOR_FAILURE:
        raise InputError(f"--channel applies only to {Kind.SENSOR_FAILURE}")
    if kind is Kind.SINGULAR_PIPELINE:
        return pb.Hazard(
            effect=pb.Hazard.SINGULAR,
            machines=[machine],
            pipelines=metadata.pipelines[:level],
            constant_class=secrets.randbelow(len(metadata.classes)),
            mode=mode or "",
        )
    hazard = pb.Hazard(
        effect=pb.Hazard.CORRUPT_DATA,
        machines=[machine],
        kind=kind,
        level=level,
        channels=[
            name_matching.require_name_index(name, metadata.channels, "--channel", "channel")
            for name in channels
        ],
        seed=secrets.randbits(63),
    )
    with open_archive(state_directory, metadata.digest) as bundle:
        # A hazard that cannot be sampled is rejected here, instead of failing every task.
        sample_data_hazard(hazard, bundle)
    return hazard


def _select_name(requested: str | None, choices: Sequence[str], option: str) -> str:
    """Return `requested` if it is one of `choices`. It may be None if there is only one choice."""
    if not choices:
        raise InputError("no agent has joined the plant")
    if requested is None and len(choices) > 1:
        raise InputError(f"say which with {option}: {name_matching.format_list(choices)}")
    if requested is not None and requested not in choices:
        raise InputError(f"{option} {format_suggestion(requested, choices)}")
    return requested or choices[0]
