"""The resolved configuration of a plant and its machines, as the actors receive it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from fognode.sources.config import MachineSources
from fognode.window_store import DEFAULT_MEGABYTES
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.bundle_table import DEFAULT_BUNDLE_MEGABYTES
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.history.retention import RetentionLimits
from orchestrator.serving.plugin_loader import Plugin
from pipelines.alarms import AlarmRule
from pipelines.guard.settings import read_default_diagnoser


@dataclass(frozen=True)
class MachineConfig:
    bundle_digest: str
    """The digest of the bundle that is active at start-up."""
    routing: RoutingConfig
    policy: Plugin
    resources: MitigationResources
    include_features: bool = False
    """Whether to record diagnoser inputs for every batch, even a clean one, as training data."""
    alarm_rule: AlarmRule = field(default_factory=AlarmRule)
    alarms_on_unknown_only: bool = False
    """Whether a bundle with no healthy class is intended, and so opens no incident."""
    sources: MachineSources | None = None
    similarity_ranking: tuple[str, ...] = ()
    """All compatible machines, most similar first. `resources.similar` is a prefix of it."""
    shadow_of: str | None = None
    """For a campaign's shadow machine, the name of its base machine."""

    @property
    def is_shadow(self) -> bool:
        """Whether only the operator may submit its tasks, all of which count as injected."""
        return self.shadow_of is not None

    @functools.cached_property
    def guard_mode(self) -> pb.InferenceRequest.GuardMode.ValueType:
        return {
            "repair": pb.InferenceRequest.REPAIR,
            "watch": pb.InferenceRequest.DETECT,
            "off": pb.InferenceRequest.OFF,
        }[self.routing.task_options.guard]

    @property
    def source_agent(self) -> str | None:
        """The agent that runs its sources, or None if `serve` runs them or it has none."""
        return self.sources.source.agent if self.sources else None


_MACHINES_ADAPTER = TypeAdapter(dict[str, MachineConfig])


def encode_machines(machines: Mapping[str, MachineConfig]) -> bytes:
    return _MACHINES_ADAPTER.dump_json(dict(machines), exclude_defaults=True)


def decode_machines(machines_json: bytes) -> dict[str, MachineConfig]:
    """Return the machines with their paths unchanged: `~` is for a source's own host to expand."""
    return _MACHINES_ADAPTER.validate_json(machines_json, context=Path())


@dataclass(frozen=True)
class PlantConfig:
    """Immutable data with absolute paths, sufficient to restart the gateway."""

    machines: Mapping[str, MachineConfig]
    state_directory: Path
    history_path: Path
    listen_address: str = "127.0.0.1:0"
    """Port 0 selects a free port."""
    advertised_address: str = ""
    """The address in join tokens. If empty, they carry the listening address."""
    retention: RetentionLimits = field(default_factory=RetentionLimits)
    window_megabytes: float = DEFAULT_MEGABYTES
    receiver_ids: Mapping[str, str] = field(default_factory=dict)
    """From `NotificationSettings.compute_receiver_ids`."""
    resolve_after_s: float | None = None
    policies: Mapping[str, tuple[Plugin, Reflexes]] = field(default_factory=dict)
    """By name, the only policies that a shadow machine may use: built in, or in the plant file."""
    diagnoser: bytes = field(default_factory=read_default_diagnoser, repr=False)
    """The ONNX graph of the diagnoser actor's MMSLA."""
    bundle_megabytes: float = DEFAULT_BUNDLE_MEGABYTES
