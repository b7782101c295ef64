"""Runs the HTTP server on a thread of the `serve` process, so that it outlives a gateway."""

import contextlib
import logging
import socket
import ssl
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

import psutil
import uvicorn

from fognode.wire.retry import wait_until
from fognode.wire.state_directory import write_private_file
from fognode.wire.task_client import TaskClient
from orchestrator.http.app import create_app
from orchestrator.http.context import PlantContext
from orchestrator.http.protocol import IDLE_TIMEOUT_S, IdleTimeoutProtocol
from orchestrator.http.settings import HttpSettings
from orchestrator.serving.addresses import bind_socket
from orchestrator.serving.api_keys import ApiKeyStore
from orchestrator.serving.certificate_authority import CertificateAuthority
from pipelines.errors import InputError

log = logging.getLogger(__name__)

URL_FILE_NAME = "http-url"
"""In the state directory. It holds the URL for clients on this host while the server runs."""
MAX_CONNECTIONS = 512

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_START_TIMEOUT_S = 60.0
_SHUTDOWN_TIMEOUT_S = 2


@contextlib.contextmanager
def serve_http(
    state_directory: Path,
    settings: HttpSettings,
    client: TaskClient,
    advertised_address: str | None = None,
    bundle_directories: Mapping[str, Path] = MappingProxyType({}),
) -> Iterator[str]:
    """Serve for the block, and yield the URL. The host of `advertised_address` is also allowed."""
    hosts = _list_allowed_hosts(settings, advertised_address)
    tls = _create_tls_context(state_directory, settings, hosts) if settings.uses_tls else None
    with bind_socket(settings.listen, "http") as listener, ApiKeyStore(state_directory) as keys:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        reports_directory = settings.reports or state_directory / "reports"
        plant = PlantContext(state_directory, client, keys, reports_directory, bundle_directories)
        config = uvicorn.Config(
            create_app(plant, hosts),
            ssl_context_factory=(lambda *_: tls) if tls else None,
            http=IdleTimeoutProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=IDLE_TIMEOUT_S,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        server = uvicorn.Server(config)
        host = _LOOPBACK_BY_WILDCARD.get(settings.listen_host, settings.listen_host)
        url = f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, "the start of the HTTP server", _START_TIMEOUT_S)
            write_private_file(state_directory / URL_FILE_NAME, url.encode())
            log.info("serving HTTP", extra={"url": url})
            yield url
        finally:
            server.should_exit = True
            thread.join(2 * _SHUTDOWN_TIMEOUT_S)
            (state_directory / URL_FILE_NAME).unlink(missing_ok=True)


def _list_allowed_hosts(settings: HttpSettings, advertised_address: str | None) -> set[str]:
    """Return the names for the `Host` check, which defeats DNS rebinding, and the certificate."""
    hosts = {"localhost", *_LOOPBACK_BY_WILDCARD.values(), settings.listen_host, *settings.hosts}
    if advertised_address:
        hosts.add(advertised_address.rpartition(":")[0].lower())
    if settings.uses_tls:
        hosts.add(socket.gethostname().lower())
    if settings.listen_host in _LOOPBACK_BY_WILDCARD:
        for addresses in psutil.net_if_addrs().values():
            for family, address, *_ in addresses:
                if family == socket.AF_INET:
                    hosts.add(address)
                elif family == socket.AF_INET6 and "%" not in address:
                    hosts.add(f"[{address}]")
    return hosts - _LOOPBACK_BY_WILDCARD.keys()


def _create_tls_context(
    state_directory: Path, settings: HttpSettings, hosts: Collection[str]
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if settings.certificate_file:
        try:
            # Without `password`, OpenSSL prompts for that of an encrypted key.
            context.load_cert_chain(settings.certificate_file, settings.key_file, password="")
        except OSError as error:
            raise InputError(
                f"cannot load {settings.certificate_file} and {settings.key_file}: "
                f"{error.strerror}. `http` needs a PEM certificate and its unencrypted key."
            ) from None
        return context
    identity = CertificateAuthority(state_directory).issue_gateway_identity(hosts)
    with tempfile.NamedTemporaryFile(dir=state_directory) as file:  # `ssl` loads only from a path.
        file.write(identity.key + identity.certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context
