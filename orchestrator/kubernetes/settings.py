"""The `kubernetes` section of the plant file."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from fognode.sources.base_config import BaseConfig, ConfigPath
from orchestrator.serving.addresses import normalize_address

_Address = Annotated[str, AfterValidator(normalize_address)]
_ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]


class KubernetesSettings(BaseConfig):
    listen: _Address
    """The address of the enrolment service."""
    gateway: _Address
    """The gateway's address for pods."""
    service_account: _ObjectName
    """The agents' service account, in the orchestrator's namespace."""
    config_map: _ObjectName
    """The ConfigMap in which the plant's CA certificate is published."""
    credentials: ConfigPath = Path("/run/secrets/kubernetes.io/serviceaccount")
    """The directory with the orchestrator's own `token`, `ca.crt` and `namespace`."""
