"""Calls a plant's HTTP API, for the commands that take `--url`."""

import contextlib
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from fognode.wire.errors import PlantError
from orchestrator.serving.addresses import is_loopback_host
from pipelines.errors import InputError

_TIMEOUT = httpx.Timeout(900.0, connect=10.0)
"""A rollout is answered only when it has ended."""


class ApiClient:
    """Follows no redirect and uses no proxy, so the key goes only to the URL that was given."""

    def __init__(self, url: str, key: str, ca_path: Path | None) -> None:
        self._url = _parse_url(url)
        if not re.fullmatch(r"[!-~]+", key):
            raise InputError(
                "the API key must be the one line that `fogward api-key create` prints"
            )
        self._headers = {"Authorization": f"Bearer {key}"}
        self._tls_context = self._url.scheme != "https" or _create_tls_context(ca_path)

    def get_json(self, path: str, **parameters: Any) -> Any:
        return self.request_json("GET", path, params=parameters)

    def post_json(self, path: str, **body: Any) -> Any:
        return self.request_json("POST", path, json=body)

    def request_json(self, method: str, path: str, **options: Any) -> Any:
        with self.open_response(method, path, **options) as response:
            return self._read_json(response)

    @contextlib.contextmanager
    def open_response(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yield the unread response of `/api/v1/{path}`. Any failure raises `PlantError`."""
        try:
            with (
                httpx.Client(
                    base_url=self._url,
                    headers=self._headers,
                    verify=self._tls_context,
                    timeout=_TIMEOUT,
                    trust_env=False,
                ) as client,
                client.stream(method, f"api/v1/{path}", **options) as response,
            ):
                if not response.is_success:
                    match self._read_json(response):
                        case {"code": str(code), "error": str(message)}:
                            raise PlantError(code, message)
                    raise self._build_response_error(response)
                yield response
        except UnicodeEncodeError:
            raise InputError("an argument is not valid UTF-8") from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            hint = (
                ". Pass the plant's authority.pem as --ca-file, and use a name from `http.hosts`"
                if "CERTIFICATE_VERIFY_FAILED" in str(error)
                else ""
            )
            message = f"the request to {self._url} failed: {error}{hint}"
            raise PlantError("unreachable", message) from None

    def _read_json(self, response: httpx.Response) -> Any:
        response.read()
        try:
            return response.json()
        except ValueError:
            raise self._build_response_error(response) from None

    def _build_response_error(self, response: httpx.Response) -> PlantError:
        status = f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
        return PlantError(
            "bad_response", f"{self._url} answered {status}, without a document of Fogward's API"
        )


def _parse_url(text: str) -> httpx.URL:
    """No error quotes `text`, which may contain a key."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL, UnicodeError:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 1 << 16:
        raise InputError("--url must be https://HOST:PORT, or http://HOST:PORT on loopback")
    if url.userinfo or url.query or url.fragment:
        raise InputError(
            "--url takes no credentials or query: put the key in FOGWARD_API_KEY or --key-file"
        )
    if url.scheme == "http" and not is_loopback_host(url.host):
        raise InputError(f"http:// would send the key to {url.host} unencrypted: use https://")
    return url


def _create_tls_context(ca_path: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_path)
    except OSError as error:
        raise InputError(f"cannot load the PEM certificate {ca_path}: {error.strerror}") from None
    if ca_path:  # The CA of a plant that version 0.1.0 created has no key identifier.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
