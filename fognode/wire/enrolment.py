"""Enrols a peer with a join token. Its private key never leaves its state directory."""

import hashlib
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from fognode.wire.errors import PlantError
from fognode.wire.gateway_connection import build_handshake_request
from fognode.wire.identity import PeerIdentity
from fognode.wire.keys import generate_key, key_from_pem, key_to_pem
from fognode.wire.proxy import read_proxy_url
from fognode.wire.state_directory import (
    PeerRole,
    create_state_directory,
    get_address_path,
    write_private_file,
)
from fognode.wire.token import JoinToken
from fognode.wire.transport import open_remote_channel, translate_rpc_errors
from fognode.wire.v1.fogward_pb2_grpc import GatewayStub

PENDING_KEY_FILE_NAME = "joining-key.pem"
_TIMEOUT_S = 10.0


def join_plant(token_text: str, state_directory: Path, role: PeerRole) -> None:
    """Enrol `state_directory` in the plant as `role`.

    Does nothing if it already enrolled with this token, so a service can keep the token in its
    command line.
    """
    token = JoinToken.decode(token_text)
    if token.role is not role:
        raise PlantError(
            "bad_token",
            f"this is {token.role.possessive_label} token: "
            f"create one with `fogward token --role {role}`",
        )
    create_state_directory(state_directory, role)
    token_digest = hashlib.sha256(token.identity.certificate).hexdigest().encode()
    token_digest_path, pending_key_path = (
        state_directory / "joined-with",
        state_directory / PENDING_KEY_FILE_NAME,
    )
    if token_digest_path.exists() and token_digest_path.read_bytes() == token_digest:
        return
    # The key is stored first, so that a request whose reply is lost can be repeated with it.
    if not pending_key_path.exists():
        write_private_file(pending_key_path, key_to_pem(generate_key()))
    key = pending_key_path.read_bytes()
    csr_builder = x509.CertificateSigningRequestBuilder(x509.Name([]))
    request = build_handshake_request()
    request.signing_request = csr_builder.sign(key_from_pem(key), hashes.SHA256()).public_bytes(
        Encoding.PEM
    )
    with (
        open_remote_channel(token.address, token.identity, read_proxy_url()) as channel,
        translate_rpc_errors(token.address),
    ):
        response = GatewayStub(channel).Enrol(request, timeout=_TIMEOUT_S)
    write_private_file(get_address_path(state_directory), token.address.encode())
    PeerIdentity(token.identity.ca_certificate, key, response.certificate).save(state_directory)
    write_private_file(token_digest_path, token_digest)
    pending_key_path.unlink()
