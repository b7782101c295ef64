"""Opens the receivers that a URL names: the webhook and the services of Apprise."""

from contextlib import ExitStack

from fognode.notifications.apprise_client import AppriseClient
from fognode.notifications.config import AppriseSettings, NotificationSettings, WebhookSettings
from fognode.notifications.sender import SendFunction
from fognode.notifications.webhook import WebhookClient


def open_url_receivers(
    settings: NotificationSettings, resources: ExitStack
) -> dict[str, SendFunction]:
    """Return each receiver's send function, by name. Closing `resources` closes the receivers.

    Raises `InputError` if a URL, a secret or a certificate is invalid or cannot be read.
    """
    send_functions: dict[str, SendFunction] = {}
    for name, receiver in settings.get_receivers().items():
        if isinstance(receiver, WebhookSettings):
            send_functions[name] = WebhookClient(receiver).send_notification
        elif isinstance(receiver, AppriseSettings):
            client = resources.enter_context(AppriseClient(name, receiver))
            client.validate_url()
            send_functions[name] = client.send_notification
    return send_functions
