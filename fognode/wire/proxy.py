"""The HTTP proxy that a user names. Variables such as `https_proxy` are never read."""

import os
import re
from urllib.parse import unquote

from fognode.wire.errors import PlantError

PROXY_VARIABLE = "FOGWARD_PROXY"

_URL_PATTERN = re.compile(
    r"http://(?:(?P<credentials>[\w.~%!$&'()*+,;=:-]+)@)?"
    r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\d{1,5})/?",
    re.ASCII,
)


def validate_proxy_url(url: str) -> str:
    """Return `url`, or raise a `ValueError` that does not quote it, as it may hold a password."""
    match = _URL_PATTERN.fullmatch(url)
    if not (match and 0 < int(match["port"]) < 1 << 16):
        raise ValueError(
            "the proxy must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with special "
            "characters in USER and PASSWORD percent-encoded"
        )
    return url


def read_proxy_url() -> str | None:
    """Return the URL in `PROXY_VARIABLE`, or None. Raises `PlantError` if gRPC cannot use it."""
    if not (url := os.environ.get(PROXY_VARIABLE, "").strip()):
        return None
    try:
        # gRPC splits the URL after decoding it, and connects directly if it cannot parse it.
        if unquote(validate_proxy_url(url)).count("@") > 1:
            raise ValueError("the proxy's user name and password must not contain @")
    except ValueError as error:
        raise PlantError("bad_proxy", f"--proxy or {PROXY_VARIABLE}: {error}") from None
    # Otherwise gRPC bypasses even an explicit proxy for the hosts in `no_proxy`.
    os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
    return url
