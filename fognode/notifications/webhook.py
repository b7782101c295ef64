"""Posts notifications to the configured URL, and to no other.

`http.client` is used because it reads no proxy variable, follows no redirect and logs nothing. Its
errors can quote the URL, which is often a secret, so only their type is reported.
"""

import base64
import http.client
import json
import os
import re
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

from fognode.notifications.config import WebhookSettings
from fognode.notifications.sender import (
    REJECTION_STATUS_CODES,
    DeliveryError,
    NotificationRejectedError,
)
from fognode.tls import create_client_context

TIMEOUT_S = 10.0
_TEAMS_HOST_PATTERN = re.compile(r".+\.(logic\.azure\.\w+|(power|apps)platform(\.[\w-]+)+)")


class WebhookClient:
    def __init__(self, settings: WebhookSettings) -> None:
        url = self._url = settings.resolve_url()
        self._tls_context = (
            create_client_context(settings.ca_file) if url.scheme == "https" else None
        )
        self._headers = {"User-Agent": "fogward", "Content-Type": "application/json"}
        if url.username or url.password:
            self._headers["Authorization"] = _encode_credentials(url.username, url.password)
        self._proxy = urlsplit(settings.proxy.get_secret_value()) if settings.proxy else None
        self._headers |= {name.title(): value for name, value in settings.resolve_headers().items()}

    def send_notification(self, notification: dict[str, Any]) -> None:
        url = self._url
        connection = self._create_connection()
        if _TEAMS_HOST_PATTERN.fullmatch(url.host or ""):
            notification = notification | {"attachments": [_build_card(notification["summary"])]}
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = self._headers | {"Idempotency-Key": notification["id"]}
        try:
            connection.request("POST", target, json.dumps(notification).encode(), headers)
            status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise DeliveryError(_describe_error(error)) from None
        finally:
            connection.close()
        if status in REJECTION_STATUS_CODES:
            raise NotificationRejectedError(f"it returned HTTP {status}")
        if not 200 <= status < 300:
            fix_hint = ", and redirects are not followed: set the final URL" if status < 400 else ""
            raise DeliveryError(f"it returned HTTP {status}{fix_hint}")

    def _create_connection(self) -> http.client.HTTPConnection:
        address, proxy = ((self._url.host or "").strip("[]"), self._url.port), self._proxy
        host, port = (proxy.hostname or "", proxy.port) if proxy else address
        connection = (
            http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=self._tls_context)
            if self._tls_context
            else http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)
        )
        if proxy:
            credentials = _encode_credentials(proxy.username, proxy.password)
            headers = {"Proxy-Authorization": credentials} if proxy.username else {}
            connection.set_tunnel(*address, headers)
        return connection


def _encode_credentials(user: str | None, password: str | None) -> str:
    credentials = unquote(f"{user or ''}:{password or ''}")
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def _build_card(text: str) -> dict[str, Any]:
    """Return an Adaptive Card. Teams accepts a body that has none, and then discards it."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    return {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "content": {"type": "AdaptiveCard", "version": "1.4", "body": [block]},
    }


def _describe_error(error: Exception) -> str:
    if status := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"the proxy returned HTTP {status[1]}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted for that host name: set ca_file to its CA"
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the request timed out" if isinstance(error, TimeoutError) else type(error).__name__
