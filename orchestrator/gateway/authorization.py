"""Identifies each caller and checks its role. TLS has already verified its certificate."""

import datetime as dt
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from cryptography import x509

from fognode.wire.errors import PlantError
from fognode.wire.keys import compute_fingerprint
from fognode.wire.state_directory import PeerRole
from fognode.wire.transport import ERROR_CODE_HEADER
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.version import PROTOCOL, VERSION
from orchestrator.serving.certificate_authority import needs_renewal
from orchestrator.serving.peer_registry import Peer, PeerRegistry

# Really grpc.aio.ServicerContext, whose type stubs conflict with the generated base class.
type RpcContext = Any


class Authorizer:
    def __init__(self, peers: PeerRegistry) -> None:
        self._peers = peers
        self._streams: dict[Callable[[], None], Peer] = {}
        """The peer of each open stream, by the callback that closes the stream."""

    async def authorize_call(self, context: RpcContext, *roles: PeerRole) -> Peer:
        try:
            peer = self._peers.get_peer(_get_peer_certificate(context)[1])
            if peer.role not in roles:
                raise PlantError(
                    "forbidden",
                    f"only the {' or '.join(roles)} role may make this call, not {peer.role}",
                )
        except PlantError as error:
            await self.abort_call(context, error)
        return peer

    @staticmethod
    async def abort_call(context: RpcContext, error: PlantError) -> NoReturn:
        is_denied = error.code in ("forbidden", "revoked", "token_used", "token_expired")
        status = (
            grpc.StatusCode.PERMISSION_DENIED if is_denied else grpc.StatusCode.FAILED_PRECONDITION
        )
        # The message is sent as a percent-encoded header, and gRPC drops headers over 8 KiB.
        await context.abort(status, error.message[:650], ((ERROR_CODE_HEADER, error.code),))
        raise error  # Unreachable: `abort` raises.

    def enrol_peer(
        self, bootstrap_peer: Peer, handshake: pb.HandshakeRequest
    ) -> pb.HandshakeResponse:
        _check_protocol(handshake)
        try:
            request = x509.load_pem_x509_csr(handshake.signing_request)
            if not request.is_signature_valid:
                raise ValueError("its signature does not verify")
        except ValueError as error:
            raise PlantError("bad_token", f"invalid certificate signing request: {error}") from None
        now = dt.datetime.now(dt.UTC)
        return pb.HandshakeResponse(
            certificate=self._peers.enrol_peer(bootstrap_peer, request.public_key(), now)
        )

    def handle_handshake(
        self, peer: Peer, handshake: pb.HandshakeRequest, context: RpcContext
    ) -> pb.HandshakeResponse:
        _check_protocol(handshake)
        certificate, now = _get_peer_certificate(context)[0], dt.datetime.now(dt.UTC)
        if not needs_renewal(certificate, now):
            return pb.HandshakeResponse(now=now.timestamp())
        renewed_certificate = self._peers.authority.sign_peer_certificate(
            certificate.public_key(), peer.role, now
        )
        return pb.HandshakeResponse(certificate=renewed_certificate, now=now.timestamp())

    def register_stream(self, close: Callable[[], None], peer: Peer) -> None:
        """Have `close` called if `peer` is revoked, until `unregister_stream(close)`."""
        self._streams[close] = peer

    def unregister_stream(self, close: Callable[[], None]) -> None:
        self._streams.pop(close, None)

    def close_revoked_streams(self) -> None:
        for close, peer in list(self._streams.items()):
            try:
                self._peers.get_peer(peer.key_fingerprint)
            except PlantError:
                close()


def _get_peer_certificate(context: RpcContext) -> tuple[x509.Certificate, str]:
    """Return the caller's certificate and the fingerprint of its public key."""
    return _parse_certificate(context.auth_context()["x509_pem_cert"][0])


@functools.lru_cache(1024)
def _parse_certificate(pem: bytes) -> tuple[x509.Certificate, str]:
    certificate = x509.load_pem_x509_certificate(pem)
    return certificate, compute_fingerprint(certificate.public_key())


def _check_protocol(handshake: pb.HandshakeRequest) -> None:
    if handshake.protocol != PROTOCOL:
        outdated_side = "the orchestrator" if handshake.protocol > PROTOCOL else "this peer"
        raise PlantError(
            "wrong_version",
            f"this is Fogward {handshake.version[:40]} with protocol {handshake.protocol}, and the "
            f"orchestrator is Fogward {VERSION} with protocol {PROTOCOL}: upgrade {outdated_side}",
        )
