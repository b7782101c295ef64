"""Renders the console's templates. Every value is escaped, and every time is in UTC."""

import math
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse

from fognode.wire.version import VERSION
from orchestrator.http.console import drill_views
from orchestrator.monitoring import formatting
from orchestrator.serving.api_keys import Role
from pipelines.formatting import format_count, format_iso_timestamp
from pipelines.reporting.document import MISSING_VALUE
from pipelines.reporting.html import create_environment

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def format_utc_time(unix_time: float, time_format: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A source's clock may be out of range."""
    is_valid = format_iso_timestamp(unix_time)
    return (
        datetime.fromtimestamp(unix_time, UTC).strftime(time_format) if is_valid else MISSING_VALUE
    )


def format_age(age_s: float) -> str:
    """A young age has one text, so that a live page does not flicker."""
    return "just now" if age_s < 10 else f"{formatting.format_duration(age_s)} ago"


def format_measurement(value: float | None, unit: str = "", scale: float = 1) -> str:
    if value is None or not math.isfinite(value):
        return MISSING_VALUE
    value *= scale
    separator = " " if unit and not unit.startswith("%") else ""
    return f"{value:,.{0 if abs(value) >= 10 else 1}f}{separator}{unit}"


def build_url(path: str, **parameters: object) -> str:
    """Return `path` with the `parameters` that are not None. Names and ids may hold slashes."""
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return f"{path}?{query}" if query else path


_environment = create_environment("orchestrator.http.console")
_environment.filters.update(
    utc=format_utc_time,
    duration=formatting.format_duration,
    age=format_age,
    count=format_count,
    measurement=format_measurement,
    build_end_request=drill_views.build_end_request,
    describe_drill=drill_views.describe_drill,
    describe_alert=formatting.describe_alert,
    describe_mitigation=formatting.describe_mitigation,
    describe_rollout=formatting.describe_rollout,
)
_environment.globals.update(build_url=build_url, version=VERSION)


def render_page(request: Request, name: str, status: int = 200, **context: Any) -> HTMLResponse:
    key = getattr(request.state, "api_key", None)
    page = _environment.get_template(f"{name}.html.jinja").render(
        page_name=name,
        key=key,
        can_act=bool(key and key.role.includes(Role.OPERATOR)),
        now=time.time(),
        **context,
    )
    return HTMLResponse(page, status, {"Content-Security-Policy": CONTENT_SECURITY_POLICY})
