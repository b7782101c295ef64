"""Certificates as version 0.1.0 issued them: with no key identifiers and no key usage."""

import datetime as dt
from dataclasses import replace

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from fognode.wire.keys import key_from_pem
from fognode.wire.state_directory import PeerRole, create_state_directory
from orchestrator.serving.peer_registry import PeerRegistry


def create_legacy_state(state_directory):
    """Create a plant's state directory with a legacy CA and a legacy operator certificate."""
    create_state_directory(state_directory, PeerRole.OPERATOR)
    issue_legacy_identity(state_directory, PeerRole.OPERATOR).save(state_directory)


def issue_legacy_identity(state_directory, role, age=dt.timedelta()):
    """Register a peer named after `role`, and return its identity as issued `age` ago."""
    with PeerRegistry(state_directory) as registry:
        identity = registry.issue_identity(role, role, dt.datetime.now(dt.UTC) - age)
    ca_key = key_from_pem((state_directory / "authority-key.pem").read_bytes())
    return replace(
        identity,
        ca_certificate=_strip_extensions(identity.ca_certificate, ca_key),
        certificate=_strip_extensions(identity.certificate, ca_key),
    )


def _strip_extensions(pem, ca_key):
    certificate = x509.load_pem_x509_certificate(pem)
    builder = x509.CertificateBuilder(
        issuer_name=certificate.issuer,
        subject_name=certificate.subject,
        public_key=certificate.public_key(),
        serial_number=certificate.serial_number,
        not_valid_before=certificate.not_valid_before_utc,
        not_valid_after=certificate.not_valid_after_utc,
    )
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.BasicConstraints | x509.ExtendedKeyUsage):
            builder = builder.add_extension(extension.value, extension.critical)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)
