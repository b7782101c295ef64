"""Mutual TLS channels and credentials, and the gRPC options that Fogward overrides."""

import contextlib
import re
from collections.abc import Generator
from typing import Any

import grpc

from fognode.wire.errors import PlantError
from fognode.wire.identity import GATEWAY_HOST_NAME, PeerIdentity
from fognode.wire.limits import MAX_MESSAGE_BYTES

RECONNECT_DELAY_S = 0.2
ERROR_CODE_HEADER = "fogward-error"

_PROBE_METHOD = "/fognode.wire.v1.Gateway/ProbeServerName"
"""No gateway implements it. The reply only shows that the TLS handshake succeeded."""
_PROBE_TIMEOUT_S = 10.0
_IP_ADDRESS_PATTERN = re.compile(r"[\d.]+|\[.*\]")
_NAME_MISMATCH_PATTERN = re.compile(r"is not in peer certificate|Hostname Verification", re.I)

# Keepalive only reclaims dead connections. The gateway's pings detect failures much sooner.
_COMMON_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
SERVER_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
CHANNEL_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.ssl_target_name_override", GATEWAY_HOST_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", int(RECONNECT_DELAY_S * 1000)),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)


def create_channel(
    address: str,
    identity: PeerIdentity,
    proxy_url: str | None = None,
    server_name: str = GATEWAY_HOST_NAME,
) -> grpc.Channel:
    """Return a channel that shares its TCP connection with no other channel.

    `server_name` is sent as SNI, and the gateway's certificate must be valid for it.
    """
    options = dict(CHANNEL_OPTIONS) | {"grpc.ssl_target_name_override": server_name}
    if proxy_url:
        options |= {"grpc.enable_http_proxy": 1, "grpc.http_proxy": proxy_url}
    channel = grpc.secure_channel(address, create_channel_credentials(identity), [*options.items()])
    # A generated stub registers its methods, which segfaults in grpcio 1.86 if the channel is
    # closed. An unregistered method works the same, and raises ValueError in that case.
    channel._get_registered_call_handle = lambda _: None  # type: ignore[attr-defined]
    return channel


def open_remote_channel(
    address: str, identity: PeerIdentity, proxy_url: str | None
) -> grpc.Channel:
    """Return a channel whose SNI is the host name in `address`, which firewalls and routers read.

    gRPC verifies the name that it sends. So `GATEWAY_HOST_NAME` is sent if the host is an IP
    address, or if a first call shows that the gateway's certificate does not list the host.
    """
    host = address.rpartition(":")[0]
    if not _IP_ADDRESS_PATTERN.fullmatch(host):
        channel = create_channel(address, identity, proxy_url, host)
        probe: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_PROBE_METHOD)
        try:
            probe(b"", timeout=_PROBE_TIMEOUT_S)
        except grpc.RpcError as error:
            if not is_name_mismatch(str(error.details())):
                return channel
        channel.close()
    return create_channel(address, identity, proxy_url)


def is_name_mismatch(error_message: str) -> bool:
    """Return whether a call failed because the certificate does not list the name sent as SNI."""
    return bool(_NAME_MISMATCH_PATTERN.search(error_message))


def create_channel_credentials(identity: PeerIdentity) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(
        identity.ca_certificate, identity.key or None, identity.certificate or None
    )


@contextlib.contextmanager
def translate_rpc_errors(address: str) -> Generator[None]:
    """Raise `grpc.RpcError` as `PlantError`, with the gateway's code or else `unreachable`."""
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        if code := dict(trailers).get(ERROR_CODE_HEADER):
            raise PlantError(code, str(error.details())) from None
        raise PlantError(
            "unreachable",
            f"the gateway at {address} is unreachable, or belongs to another plant: "
            f"{error.details()}",
        ) from None


def create_server_credentials(identity: PeerIdentity) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials(
        [(identity.key, identity.certificate)], identity.ca_certificate, require_client_auth=True
    )
