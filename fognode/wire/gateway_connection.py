"""Connects an agent or a client to its gateway, and renews its certificate."""

import contextlib
import logging
import threading
import time
from pathlib import Path

import grpc

from fognode.wire.errors import PlantError
from fognode.wire.identity import CERTIFICATE_FILE_NAME, PeerIdentity
from fognode.wire.proxy import read_proxy_url
from fognode.wire.state_directory import (
    PeerRole,
    get_address_path,
    validate_state_directory,
    write_private_file,
)
from fognode.wire.transport import create_channel, open_remote_channel, translate_rpc_errors
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import GatewayStub
from fognode.wire.version import PROTOCOL, VERSION

log = logging.getLogger(__name__)

HANDSHAKE_INTERVAL_S = 6 * 3600.0
_HANDSHAKE_TIMEOUT_S = _RELAY_TIMEOUT_S = 10.0


def build_handshake_request() -> pb.HandshakeRequest:
    return pb.HandshakeRequest(protocol=PROTOCOL, version=VERSION)


class GatewayConnection:
    """Rereads `state_directory` for each channel, since the certificate and address may change."""

    def __init__(self, state_directory: Path) -> None:
        self._is_remote = validate_state_directory(state_directory) is not PeerRole.OPERATOR
        self._proxy_url = read_proxy_url() if self._is_remote else None
        PeerIdentity.load(state_directory)
        self._state_directory = state_directory.resolve()
        self._gateway_epoch: float | None = None

    @property
    def address(self) -> str:
        return get_address_path(self._state_directory).read_text().strip()

    @property
    def identity(self) -> PeerIdentity:
        return PeerIdentity.load(self._state_directory)

    def get_plant_time(self) -> float:
        """Return Unix time by the gateway's clock or, before any handshake, by this host's."""
        epoch = self._gateway_epoch
        return time.time() if epoch is None else epoch + time.monotonic()

    def open_channel(self) -> grpc.Channel:
        if self._is_remote:
            return open_remote_channel(self.address, self.identity, self._proxy_url)
        return create_channel(self.address, self.identity)

    def perform_handshake(self, channel: grpc.Channel) -> None:
        """Check protocol compatibility, and store the renewed certificate if the gateway sends one.

        The gateway decides when to renew, so the peer's clock is irrelevant.
        """
        with translate_rpc_errors(self.address):
            response = GatewayStub(channel).Greet(
                build_handshake_request(), timeout=_HANDSHAKE_TIMEOUT_S
            )
        if response.now:
            self._gateway_epoch = response.now - time.monotonic()
        if response.certificate:
            try:
                write_private_file(
                    self._state_directory / CERTIFICATE_FILE_NAME, response.certificate
                )
            except OSError as error:
                log.warning("cannot store the renewed certificate: %s", error)

    def run_renewal_loop(self, stop: threading.Event) -> None:
        """Repeat the handshake until `stop` is set, since a stream may outlast its certificate."""
        while not stop.wait(HANDSHAKE_INTERVAL_S):
            with contextlib.suppress(PlantError), self.open_channel() as channel:
                self.perform_handshake(channel)

    def fetch_bundle(self, digest: str) -> bytes:
        """Download the archive `digest` on a separate connection, so that it delays no task."""
        with self.open_channel() as channel, translate_rpc_errors(self.address):
            chunks = GatewayStub(channel).FetchBundle(pb.BundleId(digest=digest))
            return b"".join(chunk.data for chunk in chunks)

    def relay_notification(self, request: pb.RelayRequest) -> pb.RelayResponse:
        with self.open_channel() as channel, translate_rpc_errors(self.address):
            return GatewayStub(channel).RelayNotification(request, timeout=_RELAY_TIMEOUT_S)

    def wait_for_lease_end(self, lease_s: float) -> None:
        """Block until `lease_s` elapses, the operator ends the hazard, or the connection fails."""
        with self.open_channel() as channel, contextlib.suppress(grpc.RpcError):
            GatewayStub(channel).AwaitRelease(pb.Empty(), timeout=lease_s)
