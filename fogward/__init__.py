"""Fogward's public API. Each name is imported lazily, on first access."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fognode.wire.errors import PlantError
    from fognode.wire.result import Result
    from fogward.campaign_api import CampaignResult, run_campaign
    from fogward.client import Client
    from fogward.exporting.api import export
    from fogward.exporting.conversion import ExportError

__all__ = [
    "CampaignResult",
    "Client",
    "ExportError",
    "PlantError",
    "Result",
    "export",
    "run_campaign",
]

_MODULE_BY_NAME = {
    "CampaignResult": "fogward.campaign_api",
    "run_campaign": "fogward.campaign_api",
    "Client": "fogward.client",
    "PlantError": "fognode.wire.errors",
    "Result": "fognode.wire.result",
    "ExportError": "fogward.exporting.conversion",
    "export": "fogward.exporting.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'fogward' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
