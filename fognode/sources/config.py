"""The plant file's settings for a machine's sources."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fognode.sources.base_config import BaseConfig, ConfigPath, Credentials, validate_url
from fognode.sources.mqtt_connection import MqttConnectionSettings
from fognode.wire.limits import MAX_TASK_WINDOWS
from pipelines.data.value_parsing import COMPARISONS, parse_run_condition, parse_threshold
from pipelines.errors import InputError, Setting

_TOPIC_FILTER_PATTERN = r"(?:(?:[^/+#\0]*|\+)/)*(?:[^/+#\0]*|[+#])"
_NODE_ID_PATTERN = r"(?:ns=\d+;|nsu=[^;]+;)?(?:i=\d+|[sgb]=.+)"
TABLE_KEYS = ("encoding", "decimal", "date_order", "sheet", "quality", "time_format", "timezone")
"""The keys of a directory source that replace the bundle's `ReadOptions` of the same names."""
_DIRECTORY_ONLY_KEYS = ("files", "settle_s", *TABLE_KEYS)
_READER_SETTINGS = ("period_s", "running", "good_quality", *TABLE_KEYS)


class MqttSourceConfig(MqttConnectionSettings):
    topic: str = Field(min_length=1)
    """A topic filter, which may contain the wildcards `+` and `#`."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Maps a channel to the end of its path, where that differs from its name."""
    rebirth: bool = True
    """Whether to ask a Sparkplug B edge node for a birth when its state is unknown."""

    @field_validator("topic")
    @classmethod
    def _validate_topic_filter(cls, topic: str) -> str:
        if not re.fullmatch(_TOPIC_FILTER_PATTERN, topic):
            raise ValueError(
                "+ and # must each fill a whole topic level, and # comes last, as in plant/+/#"
            )
        return topic


class OpcUaSourceConfig(Credentials):
    url: str
    nodes: dict[str, str] = Field(min_length=1)
    """The node id of each channel."""
    trigger: str | None = None
    """The id of a node such as a part counter. If set, a row is recorded only when it changes."""
    timestamps: Literal["source", "poll"] = "source"
    """The clock of a row's timestamp: the nodes' source timestamps, or the reader's clock."""
    security: Literal["encrypt", "sign", "none"] | None = None
    """Defaults to `encrypt` if a user or a certificate is set, and to `none` otherwise."""
    server_certificate: ConfigPath | None = None
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        return validate_url(url, ["opc.tcp"])

    @model_validator(mode="after")
    def _validate_nodes_and_security(self) -> Self:
        for node_id in filter(None, [*self.nodes.values(), self.trigger]):
            if not re.fullmatch(_NODE_ID_PATTERN, node_id):
                raise ValueError(
                    f"{node_id!r} is not a node id, such as ns=2;s=Temp or ns=3;i=1001"
                )
        if self.security_mode != "none" and not (
            self.server_certificate and self.certificate and self.key
        ):
            raise ValueError(
                "a secure connection needs server_certificate, certificate and key. "
                "To connect unsecured, which exposes any password, add `security: none`"
            )
        return self

    @property
    def security_mode(self) -> str:
        has_credentials = self.user or self.server_certificate or self.certificate or self.key
        return self.security or ("encrypt" if has_credentials else "none")


class SourceConfig(BaseConfig):
    folder: ConfigPath | None = None
    mqtt: MqttSourceConfig | None = None
    opcua: OpcUaSourceConfig | None = None

    agent: str | None = Field(None, min_length=1)
    """The agent that reads the source. By default `serve` reads it."""
    batch: int = Field(40, gt=0, le=MAX_TASK_WINDOWS)
    """The maximum number of windows in a task."""
    wait_s: float | None = Field(None, ge=0, le=3600)
    """The maximum time that a window waits for its batch to fill."""
    silence_s: float | None = Field(None, gt=0)
    spool_megabytes: float = Field(256, ge=0.01)
    period_s: float | None = Field(None, ge=1e-6)
    machine: str | None = None
    """The value to select in the data's machine column, if it has one."""
    running: str | None = Field(None, min_length=1)
    """Replaces the bundle's run condition, for a source that spells its flag differently."""
    verify_running: bool = True
    """Whether a flag that says "stopped" is checked against the sensors."""
    good_quality: tuple[str, ...] = ()
    """Quality codes that mean a good value, in addition to the standard ones and the bundle's."""

    files: str | None = Field(None, min_length=1)
    """A glob pattern for file names, such as `press-*.csv`."""
    settle_s: float = Field(1.0, ge=0)
    """How long a file must stay unchanged to count as complete."""
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: str | None = None
    quality: str | None = None
    time_format: str | None = None
    timezone: str | None = None

    @field_validator("running")
    @classmethod
    def _validate_run_condition(cls, condition: str | None) -> str | None:
        if condition:
            column, comparison, operand = parse_run_condition(condition)
            if not (column and operand):
                raise ValueError("running must be a flag or a test, such as state=2 or speed>100")
            if comparison in COMPARISONS:
                try:
                    parse_threshold(comparison, operand)
                except InputError as error:
                    raise ValueError(error.message.render(format_source_setting)) from None
        return condition

    @model_validator(mode="after")
    def _validate_source_type(self) -> Self:
        if sum(kind is not None for kind in (self.folder, self.mqtt, self.opcua)) != 1:
            raise ValueError("set exactly one of folder, mqtt and opcua")
        for key in _DIRECTORY_ONLY_KEYS:
            if not self.folder and getattr(self, key) != SourceConfig.model_fields[key].default:
                raise ValueError(f"{key} applies only to a folder")
        return self

    def has_same_input(self, other: SourceConfig) -> bool:
        keys = "folder", "files", "mqtt", "opcua", "machine"
        return all(getattr(self, key) == getattr(other, key) for key in keys)


class MachineSources(BaseConfig):
    source: SourceConfig
    standby: SourceConfig | None = None


def format_source_setting(setting: Setting) -> str | None:
    """Return a data reader's `setting` as a key of a source, or None if a source lacks it."""
    if setting.name not in _READER_SETTINGS:
        return None
    if setting.value is None:
        return f"{setting.name}:"
    value_format = "{!r}" if setting.name == "decimal" else "{}"  # A bare comma is invalid YAML.
    if isinstance(setting.value, float):
        value_format = "{:g}"
    return f"{setting.name}: {value_format.format(setting.value)}"
