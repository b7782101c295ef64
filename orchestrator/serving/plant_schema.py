"""The schema of the plant file. Field names are its YAML keys."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from fognode.notifications.config import NotificationSettings
from fognode.sources.base_config import BaseConfig, ConfigPath
from fognode.sources.config import MachineSources, SourceConfig
from fognode.window_store import DEFAULT_MEGABYTES
from fognode.yaml_loader import NestedFieldError
from orchestrator.core.bundle_table import DEFAULT_BUNDLE_MEGABYTES
from orchestrator.http.settings import HttpSettings
from orchestrator.kubernetes.settings import KubernetesSettings
from orchestrator.mitigation.policy_registry import PolicyName
from orchestrator.serving.addresses import normalize_address
from orchestrator.serving.peer_registry import validate_name
from pipelines.alarms import AlarmRule

MAX_MACHINES = 500


Address = Annotated[str, AfterValidator(normalize_address)]
Name = Annotated[str, AfterValidator(validate_name)]
UserPath = Annotated[ConfigPath, AfterValidator(Path.expanduser)]

_DEFAULT_ALARM_RULE = AlarmRule()


class AlarmSettings(BaseConfig):
    faulty: int = Field(default=_DEFAULT_ALARM_RULE.min_faulty_windows, ge=1)
    of: int = Field(default=_DEFAULT_ALARM_RULE.lookback_windows, ge=1, le=1000)
    clear_after: int = Field(default=_DEFAULT_ALARM_RULE.clear_after_windows, ge=1)
    unknown_only: bool = False
    """Accept a bundle with no healthy class, for which only `unknown` raises an alarm."""

    @model_validator(mode="after")
    def _validate_faulty_count(self) -> Self:
        if self.faulty > self.of:
            raise NestedFieldError(
                "faulty", f"`faulty` ({self.faulty}) must not exceed `of` ({self.of})"
            )
        return self


class MachineSettings(BaseConfig):
    bundle: UserPath
    node: Name | None = None
    """The agent that runs its tasks while that agent is healthy. By default, any agent."""
    policy: PolicyName = "default"
    alarm: AlarmSettings = AlarmSettings()
    source: SourceConfig | None = None
    standby: SourceConfig | None = None

    @model_validator(mode="after")
    def _validate_standby(self) -> Self:
        if self.standby and not self.source:
            raise NestedFieldError("standby", "a standby needs a source: set `source`")
        if self.source and self.standby and self.standby.agent not in (None, self.source.agent):
            raise NestedFieldError(
                "standby", "a standby runs on the agent of its source: remove `agent`"
            )
        if self.source and self.standby and self.standby.has_same_input(self.source):
            raise NestedFieldError(
                "standby", "this is the same input as `source`: set a different one"
            )
        return self

    @property
    def sources(self) -> MachineSources | None:
        return MachineSources(source=self.source, standby=self.standby) if self.source else None


class RetentionSettings(BaseConfig):
    days: float = Field(default=400, gt=0)
    gigabytes: float = Field(default=16, ge=0.001)
    window_megabytes: float = Field(default=DEFAULT_MEGABYTES, ge=0)
    """The size limit of each machine's window store."""


class PlantSettings(BaseConfig):
    listen: Address = "127.0.0.1:7443"
    advertise: Address | None = None
    state: UserPath = Field(Path("state"), validate_default=True)
    machines: dict[Name, MachineSettings] = Field(min_length=1, max_length=MAX_MACHINES)
    campaign_policies: tuple[PolicyName, ...] = ()
    """Policies that campaigns may use, besides the built-in ones and those of the machines."""
    diagnoser: UserPath | None = None
    """The MMSLA that diagnoses nodes and links, in place of the default one."""
    bundle_megabytes: float = Field(default=DEFAULT_BUNDLE_MEGABYTES, ge=1, le=1e6)
    """The memory that each node may use for loaded bundles."""
    retention: RetentionSettings = RetentionSettings()
    metrics: Address | None = None
    kubernetes: KubernetesSettings | None = None
    http: HttpSettings | None = None
    notify: NotificationSettings = NotificationSettings.model_validate({})

    @model_validator(mode="after")
    def _validate_client_ids(self) -> Self:
        connections = {
            f"machines.{name}.{role}": source.mqtt
            for name, machine in self.machines.items()
            for role, source in {"source": machine.source, "standby": machine.standby}.items()
            if source
        } | {"notify": self.notify.mqtt}
        key_paths: dict[tuple[str, str], str] = {}
        for key_path, mqtt in connections.items():
            if mqtt and mqtt.client_id:
                first = key_paths.setdefault((mqtt.url.rstrip("/"), mqtt.client_id), key_path)
                if first != key_path:
                    raise NestedFieldError(
                        key_path.partition(".")[0],
                        f"{first} and {key_path} have the MQTT client_id {mqtt.client_id!r}, so "
                        "the broker would disconnect each for the other: make them differ",
                    )
        return self

    @field_validator("advertise")
    @classmethod
    def _validate_advertised_address(cls, address: str | None) -> str | None:
        if address and re.fullmatch(r"(0\.0\.0\.0|\[::\]):\d+|.*:0", address):
            raise ValueError(
                "set the host and port that agents dial, not a wildcard address or port 0"
            )
        return address
