"""The `http` section of the plant file. Field names are its YAML keys."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from fognode.sources.base_config import BaseConfig, ConfigPath
from orchestrator.serving.addresses import is_loopback_host, normalize_address


def _normalize_host(host: str) -> str:
    try:
        return normalize_address(f"{host}:0").removesuffix(":0").lower()
    except ValueError:
        raise ValueError(
            "expected a host name or an IP address with no port, such as plant.example.com"
        ) from None


_UserPath = Annotated[ConfigPath, AfterValidator(Path.expanduser)]


class HttpSettings(BaseConfig):
    """`http: HOST:PORT` is short for `http: {listen: HOST:PORT}`."""

    listen: Annotated[str, AfterValidator(normalize_address)]
    hosts: tuple[Annotated[str, AfterValidator(_normalize_host)], ...] = ()
    """Names that clients dial, besides this host's own name and addresses."""
    certificate_file: _UserPath | None = None
    """A PEM certificate chain, in place of a certificate from the plant's CA."""
    key_file: _UserPath | None = None
    reports: _UserPath | None = None
    """The directory of stored reports. By default, `reports` in the state directory."""

    @model_validator(mode="before")
    @classmethod
    def _expand_address(cls, value: object) -> object:
        return {"listen": value} if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _validate_key_pair(self) -> Self:
        if bool(self.certificate_file) != bool(self.key_file):
            raise ValueError("set both certificate_file and key_file, or neither")
        return self

    @property
    def listen_host(self) -> str:
        return self.listen.rpartition(":")[0].lower()

    @property
    def uses_tls(self) -> bool:
        return bool(self.certificate_file) or not is_loopback_host(self.listen_host)
