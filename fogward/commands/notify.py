"""`fogward notify`: sends a test notification, since no drill reaches a pager."""

from pathlib import Path
from typing import Annotated

import typer

from pipelines.errors import InputError


def send_test_notification(
    settings_path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE.yaml",
            exists=True,
            dir_okay=False,
            description="A plant file or an agent file.",
        ),
    ],
    resolve: Annotated[
        bool, typer.Option("--resolve", description="Resolve the earlier test notification.")
    ] = False,
) -> None:
    """Send a test notification to the file's webhook and its chat, paging and mail services.

    It pages whoever is on call. If a receiver does not accept it, the exit status is 1.
    """
    import time
    from contextlib import ExitStack

    from fognode.notifications.config import NotifyFileSettings
    from fognode.notifications.messages import build_test_notification
    from fognode.notifications.sender import DeliveryError
    from fognode.notifications.url_receivers import open_url_receivers
    from fognode.yaml_loader import read_settings_file

    settings = read_settings_file(settings_path, NotifyFileSettings).notify
    notification = build_test_notification("resolved" if resolve else "opened", time.time())
    exit_status = 0
    with ExitStack() as resources:
        if not (receivers := open_url_receivers(settings, resources)):
            raise InputError(f"{settings_path} has no `notify.webhook` and no `notify.apprise`")
        for name, send in receivers.items():
            try:
                send(notification.body)
                print(f"{name} accepted it.")
            except DeliveryError as error:
                print(f"{name} failed: {error}.")
                exit_status = 1
    raise typer.Exit(exit_status)
