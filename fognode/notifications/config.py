"""The `notify` section of a plant file or an agent file. No error message may quote a secret."""

import hashlib
import json
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AnyHttpUrl,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from fognode.sources.base_config import (
    BaseConfig,
    ConfigPath,
    read_secret_file,
    read_secret_variable,
)
from fognode.sources.mqtt_connection import DEFAULT_PORTS, MqttConnectionSettings
from fognode.wire.proxy import validate_proxy_url
from pipelines.errors import InputError

MAX_APPRISE_RECEIVERS = 8
_HEADER_NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]+")
_HEADER_VALUE_PATTERN = re.compile(r"[ -~]+")
_SECONDS_PER_DAY = 86_400


class _ReceiverSettings(BaseConfig):
    name: str | None = Field(None, min_length=1)
    """Identifies a receiver that an agent and the orchestrator reach at different addresses."""


class _UrlReceiverSettings(_ReceiverSettings):
    url: SecretStr | None = None
    url_file: ConfigPath | None = None
    url_env: str | None = None
    ca_file: ConfigPath | None = None
    proxy: SecretStr | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_url_shorthand(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_url_source_and_proxy(self) -> Self:
        if sum(source is not None for source in (self.url, self.url_file, self.url_env)) != 1:
            raise ValueError("set exactly one of url, url_file and url_env")
        if self.proxy is not None:
            validate_proxy_url(self.proxy.get_secret_value())
        return self

    def read_url_text(self) -> str:
        if self.url is not None:
            return self.url.get_secret_value().strip()
        path, variable = self.url_file, str(self.url_env)
        return (read_secret_file(path) if path else read_secret_variable(variable)).strip()


class AppriseSettings(_UrlReceiverSettings):
    def resolve_address(self) -> tuple[object, ...]:
        return (self.read_url_text(),)


class WebhookSettings(_UrlReceiverSettings):
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    header_files: dict[str, ConfigPath] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_url_and_headers(self) -> Self:
        if self.url is not None:
            _parse_url(self.url.get_secret_value())
        if not all(map(_HEADER_NAME_PATTERN.fullmatch, [*self.headers, *self.header_files])):
            raise ValueError(
                "a header name may contain only letters, digits, hyphens and underscores"
            )
        return self

    def resolve_url(self) -> AnyHttpUrl:
        text = self.read_url_text()
        try:
            return _parse_url(text)
        except ValueError as error:
            raise InputError(f"{self.url_file or self.url_env}: {error}") from None

    def resolve_address(self) -> tuple[object, ...]:
        url = self.resolve_url()
        return url.host, url.port, url.path, url.query

    def resolve_headers(self) -> dict[str, str]:
        values = {name: value.get_secret_value().strip() for name, value in self.headers.items()}
        values |= {name: read_secret_file(path).strip() for name, path in self.header_files.items()}
        for name, value in values.items():
            if not _HEADER_VALUE_PATTERN.fullmatch(value):
                raise InputError(f"the webhook's header {name} must be one line of ASCII text")
        return values


def _parse_url(text: str) -> AnyHttpUrl:
    try:
        if re.fullmatch(r"https?://[^\s/]\S*", text.strip(), re.IGNORECASE):
            return AnyHttpUrl(text.strip())
    except ValidationError:
        pass
    raise ValueError("the webhook URL must be https://HOST/PATH or http://HOST:PORT/PATH")


class MqttReceiverSettings(MqttConnectionSettings, _ReceiverSettings):
    topic: str = Field("fogward", max_length=200)
    """The prefix of every published topic."""
    results: bool = False
    v5: bool = True
    """On by default, because an MQTT 3.1.1 broker acknowledges messages that its ACL discards."""

    @field_validator("topic")
    @classmethod
    def _validate_topic(cls, topic: str) -> str:
        if not re.fullmatch(r"[^$+#][^+#]*", topic := topic.rstrip("/")) or not topic.isprintable():
            raise ValueError("the topic prefix must be printable text, with no +, # or leading $")
        return topic

    def resolve_address(self) -> tuple[object, ...]:
        url = urlsplit(self.url)
        return url.hostname, url.port or DEFAULT_PORTS[url.scheme], self.topic


type ReceiverSettings = WebhookSettings | MqttReceiverSettings | AppriseSettings


class NotificationSettings(BaseConfig):
    webhook: WebhookSettings | None = None
    mqtt: MqttReceiverSettings | None = None
    apprise: dict[Annotated[str, Field(pattern=r"^[\w-]{1,40}$")], AppriseSettings] = Field(
        default_factory=dict, max_length=MAX_APPRISE_RECEIVERS
    )
    incident_after_s: float = Field(30.0, ge=0, le=_SECONDS_PER_DAY)
    """How long an incident must last to be notified. An alarm is notified immediately."""
    resolve_after_s: float = Field(300.0, ge=0, le=_SECONDS_PER_DAY)
    """How long an alarm or an incident must stay closed to be notified as resolved."""

    def get_receivers(self) -> dict[str, ReceiverSettings]:
        """Return the configured receivers, by the names of their queues."""
        receivers: dict[str, ReceiverSettings | None] = {"webhook": self.webhook, "mqtt": self.mqtt}
        receivers |= {f"apprise/{key}": service for key, service in self.apprise.items()}
        return {name: receiver for name, receiver in receivers.items() if receiver}

    def list_receiver_names(self) -> list[str]:
        return list(self.get_receivers())

    def compute_receiver_ids(self) -> dict[str, str]:
        """Return, by queue name, a hash of its `name` or else its address, which may be secret.

        Raises `InputError` if a receiver's URL cannot be read.
        """
        receiver_ids = {}
        for name, receiver in self.get_receivers().items():
            identity = name.partition("/")[0], receiver.name or receiver.resolve_address()
            receiver_ids[name] = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return receiver_ids


class NotifyFileSettings(BaseConfig, extra="ignore"):
    """A plant file or an agent file, of which only the `notify` section is read."""

    notify: NotificationSettings = NotificationSettings.model_validate({})
