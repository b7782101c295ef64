"""The schema of the agent file, which `fogward agent --config` names."""

from contextlib import ExitStack
from pathlib import Path

from pydantic import field_validator

from fognode.notifications.config import NotificationSettings
from fognode.notifications.url_receivers import open_url_receivers
from fognode.sources.base_config import BaseConfig
from fognode.yaml_loader import read_settings_file


class AgentSettings(BaseConfig):
    notify: NotificationSettings

    @field_validator("notify")
    @classmethod
    def _validate_receivers(cls, notify: NotificationSettings) -> NotificationSettings:
        if not notify.list_receiver_names():
            raise ValueError("set `webhook`, `mqtt` or `apprise`")
        if notify.mqtt and notify.mqtt.results:
            raise ValueError("only the orchestrator publishes results: remove `mqtt.results`")
        return notify


def read_notification_settings(path: Path | None) -> NotificationSettings:
    """Return the `notify` section of the agent file at `path`, or no receivers if that is None.

    Raises `InputError` if the file, or a secret or a certificate that it names, is invalid.
    """
    if path is None:
        return NotificationSettings.model_validate({})
    settings = read_settings_file(path, AgentSettings).notify
    with ExitStack() as resources:
        open_url_receivers(settings, resources)
    if settings.mqtt:
        settings.mqtt.create_client()
    return settings
