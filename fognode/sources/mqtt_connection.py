"""Connection settings for an MQTT broker, shared by sources and notifications."""

from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from fognode.sources.base_config import ConfigPath, Credentials, validate_url
from fognode.tls import create_client_context

if TYPE_CHECKING:
    from paho.mqtt.client import Client

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_S = 15


class MqttConnectionSettings(Credentials):
    url: str
    """`mqtt://HOST:PORT`, or `mqtts://HOST:PORT` for TLS."""
    ca_file: ConfigPath | None = None
    """The CA that signed the broker's certificate. Defaults to the system's trust store."""
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None
    client_id: str | None = Field(None, min_length=1, max_length=200)
    """For a broker that restricts client ids. By default one is generated."""
    retain: bool = True
    """Whether retained messages are used: read by a source, or published by a receiver."""

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if urlsplit(validate_url(url, DEFAULT_PORTS)).path.strip("/"):
            raise ValueError("the URL must end after its port: set the topic under `topic`")
        return url

    @model_validator(mode="after")
    def _validate_tls_files(self) -> Self:
        if (self.ca_file or self.certificate) and urlsplit(self.url).scheme != "mqtts":
            raise ValueError("certificates are used only with TLS: start the url with mqtts://")
        if self.key and not self.certificate:
            raise ValueError("a key needs its certificate: set `certificate`")
        return self

    def create_client(
        self, client_id: str = "", *, durable: bool = False, v5: bool = False
    ) -> Client:
        """Return a client that connects on `loop_start()` or `reconnect()`.

        With `durable`, the broker queues messages while the client is offline, and retains each
        until `ack()`. Raises `InputError` if the password or a certificate cannot be read.
        """
        from paho.mqtt.client import Client, MQTTv5, MQTTv311
        from paho.mqtt.enums import CallbackAPIVersion

        client = Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if v5 else not durable,
            protocol=MQTTv5 if v5 else MQTTv311,
            manual_ack=durable,
        )
        # With PySocks installed, paho follows `mqtt_proxy`, and has no option to ignore it.
        client._get_proxy = lambda: None  # type: ignore[method-assign]
        address = urlsplit(self.url)
        if self.user:
            client.username_pw_set(self.user, self.read_password())
        if address.scheme == "mqtts":
            client.tls_set_context(create_client_context(self.ca_file, self.certificate, self.key))
        client.connect_timeout = 3
        client.reconnect_delay_set(1, 5)
        port = address.port or DEFAULT_PORTS[address.scheme]
        client.connect_async(str(address.hostname), port, _KEEPALIVE_S)
        return client
