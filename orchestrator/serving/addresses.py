"""Validates and binds `HOST:PORT` addresses."""

import errno
import ipaddress
import re
import socket

from pipelines.errors import InputError


def normalize_address(address: str) -> str:
    """Return `address` as `host:port`, or raise `ValueError`. The default host is 127.0.0.1."""
    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    is_valid_host = re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*|\[[\da-fA-F:.]+\]", host, re.ASCII)
    if not (is_valid_host and re.fullmatch("[0-9]{1,5}", port) and int(port) < 1 << 16):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7443")
    return f"{host}:{int(port)}"


def bind_socket(address: str, setting: str) -> socket.socket:
    """Return a socket that listens on `address`, or raise an `InputError` that names `setting`."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InputError(f"cannot listen on {address}: {cause}. Change `{setting}`.") from None


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. Other names are not resolved."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
