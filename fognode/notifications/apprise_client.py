"""Sends notifications to a chat, paging or mail service, through Apprise in a child process.

Apprise takes its proxy and its trust anchors from the environment, logs secrets, and keeps some
40 MB. The child has an environment of its own and no log, and exits when it is idle.
"""

import contextlib
import importlib.util
import json
import os
import select
import ssl
import subprocess
import sys
from typing import Any, Self

from fognode.notifications.config import AppriseSettings
from fognode.notifications.sender import DeliveryError, NotificationRejectedError
from fognode.tls import create_client_context
from pipelines.errors import InputError

REPLY_TIMEOUT_S = 90.0
_validated_urls: set[str] = set()
"""A validation takes seconds, and an agent opens its receivers three times as it starts."""


class AppriseClient:
    """A context manager that ends the child on exit. One thread at a time may send."""

    def __init__(self, receiver_name: str, settings: AppriseSettings) -> None:
        """Raises `InputError` if Apprise is missing, or a file of `settings` cannot be read."""
        if importlib.util.find_spec("apprise") is None:
            raise InputError(
                f"the receiver {receiver_name} needs Apprise: install Fogward's extra `notify`"
            )
        self._receiver_name, self._url = receiver_name, settings.read_url_text()
        self._environment = _build_environment(settings)
        self._worker: subprocess.Popen[bytes] | None = None
        self._last_rejection = "", ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if worker := self._worker:
            worker.kill()
            with contextlib.suppress(OSError), worker:  # Closes its pipes, and reaps it.
                self._worker = None

    def validate_url(self) -> None:
        """Raise `InputError` if Apprise does not accept the URL. Nothing is sent."""
        if self._url in _validated_urls:
            return
        try:
            with self:
                self._call_worker(None)
            _validated_urls.add(self._url)
        except DeliveryError as error:
            raise InputError(f"the receiver {self._receiver_name}: {error}") from None

    def send_notification(self, notification: dict[str, Any]) -> None:
        # A retry would repeat the message to the recipients that did accept it.
        if self._last_rejection[0] == notification["id"]:
            raise NotificationRejectedError(self._last_rejection[1])
        try:
            self._call_worker(notification)
        except NotificationRejectedError as error:
            self._last_rejection = notification["id"], str(error)
            raise

    def _call_worker(self, notification: dict[str, Any] | None) -> None:
        request = json.dumps({"url": self._url, "notification": notification})
        line = b""
        with contextlib.suppress(OSError, ValueError):  # ValueError: the exit closed a pipe.
            worker = self._ensure_worker()
            assert worker.stdin is not None
            assert worker.stdout is not None
            worker.stdin.write(f"{request}\n".encode())
            worker.stdin.flush()
            poller = select.poll()
            poller.register(worker.stdout, select.POLLIN)
            if poller.poll(1000 * REPLY_TIMEOUT_S):
                line = worker.stdout.readline()
        if not line:
            self.__exit__()
            raise DeliveryError(f"Apprise exited, or did not reply within {REPLY_TIMEOUT_S:g} s")
        reply = json.loads(line)
        if reply["error"]:
            raise (NotificationRejectedError if reply["is_rejected"] else DeliveryError)(
                reply["error"]
            )

    def _ensure_worker(self) -> subprocess.Popen[bytes]:
        if (worker := self._worker) is None or worker.poll() is not None:
            self.__exit__()
            worker = self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "fognode.notifications.apprise_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
            )
        return worker


def _build_environment(settings: AppriseSettings) -> dict[str, str]:
    """Return this process's environment, with the proxy and the trust anchors of `settings`."""
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    environment["NETRC"] = os.devnull
    if settings.proxy:
        environment["http_proxy"] = environment["https_proxy"] = settings.proxy.get_secret_value()
    create_client_context(settings.ca_file)  # Reports a file that cannot be loaded.
    ca_file = settings.ca_file.expanduser() if settings.ca_file else None
    if trust_anchors := ca_file or ssl.get_default_verify_paths().cafile:
        environment["REQUESTS_CA_BUNDLE"] = environment["SSL_CERT_FILE"] = str(trust_anchors)
    return environment
