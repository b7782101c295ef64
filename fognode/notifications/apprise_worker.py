"""The child process that calls Apprise. It reads one JSON request a line, and replies to each.

A request has the service's `url`, and a `notification` unless the URL is only to be validated.
A reply has an `error`, empty on success, and `is_rejected`. Neither quotes the URL.
"""

import hashlib
import json
import logging
import select
import smtplib
import ssl
import sys
from collections.abc import Callable
from typing import Any

import apprise
import requests
from apprise.plugins.email import NotifyEmail
from apprise.plugins.pagerduty import NotifyPagerDuty, PagerDutyAction

from fognode.notifications.sender import REJECTION_STATUS_CODES

IDLE_TIMEOUT_S = 30.0

# Without an image mask, no message makes its reader fetch a picture from Apprise's site.
_ASSET = apprise.AppriseAsset(
    app_id="Fogward",
    app_desc="Fogward",
    app_url="",
    image_url_mask="",
    image_url_logo="",
    http_redirects=False,
    async_mode=False,
)
_failures: list[tuple[str, bool]] = []
"""The current request's failed transfers: the cause, and whether a retry would fail too."""


def _record_failures(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `transfer`, since Apprise itself reports only whether a notification was sent."""

    def run_transfer(*arguments: Any, **keywords: Any) -> Any:
        try:
            response = transfer(*arguments, **keywords)
        except OSError as error:
            _failures.append(_classify_error(error))
            raise
        if isinstance(response, requests.Response) and (status := response.status_code) >= 300:
            _failures.append((f"it returned HTTP {status}", status in REJECTION_STATUS_CODES))
        return response

    return run_transfer


def _classify_error(error: OSError) -> tuple[str, bool]:
    match error:
        case smtplib.SMTPRecipientsRefused(recipients=recipients):
            code = min(code for code, _ in recipients.values())
            return f"it refused a recipient with SMTP {code}", code >= 500
        case smtplib.SMTPResponseException(smtp_code=code):
            is_rejected = isinstance(error, smtplib.SMTPDataError) and code >= 500
            return f"it returned SMTP {code}", is_rejected
        case requests.exceptions.SSLError() | ssl.SSLError():
            return "TLS failed: if its certificate is not trusted, set ca_file to its CA", False
    return type(error).__name__, False


def _handle_request(url: str, notification: dict[str, Any] | None) -> tuple[str, bool]:
    """Return the error, and whether it is a rejection of `notification`."""
    service = apprise.Apprise.instantiate(url, asset=_ASSET)
    if service is None:
        return "Apprise does not accept its URL: see that service's page in Apprise's manual", False
    if notification is None:
        return "", False
    if isinstance(service, NotifyPagerDuty):  # One PagerDuty incident for each episode.
        episode = notification.get("episode", notification["id"])
        service.action, service.source = PagerDutyAction.MAP, notification["subject"]
        service.dedup = hashlib.sha256(episode.encode()).hexdigest()
    _failures.clear()
    alert_type, event = notification["type"], notification["event"]
    if event == "resolved":
        notify_type = apprise.NotifyType.SUCCESS
    elif alert_type in ("alarm", "outage", "test"):
        notify_type = apprise.NotifyType.FAILURE
    else:
        notify_type = apprise.NotifyType.WARNING
    title = f"{alert_type.capitalize()} {event.replace('_', ' ')}"
    if isinstance(service, NotifyEmail):  # Apprise does not escape markup in other titles.
        title += f": {notification['subject']}"
    is_sent = apprise.Apprise([service], asset=_ASSET).notify(
        notification["summary"],
        title if service.title_maxlen else "",
        notify_type,
        body_format=apprise.NotifyFormat.TEXT,
    )
    if is_sent:
        return "", False
    # A failure that may be temporary takes precedence, so that the notification is retried.
    return min(_failures, key=lambda failure: failure[1], default=("Apprise failed", False))


def main() -> None:
    logging.disable()
    for owner, names in {
        requests.Session: ["send"],
        smtplib.SMTP: ["connect", "starttls", "login", "sendmail"],
    }.items():
        for name in names:
            setattr(owner, name, _record_failures(getattr(owner, name)))
    replies, sys.stdout = sys.stdout, sys.stderr
    while select.select([sys.stdin], [], [], IDLE_TIMEOUT_S)[0] and (line := sys.stdin.readline()):
        error, is_rejected = _handle_request(**json.loads(line))
        print(json.dumps({"error": error, "is_rejected": is_rejected}), file=replies, flush=True)


if __name__ == "__main__":
    main()
