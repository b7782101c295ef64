"""The plant's certificate authority (CA), whose key never leaves the state directory.

A Raspberry Pi has no real-time clock, and may boot with any date. The certificates that it
verifies, the CA's and the gateway's, are therefore valid from 1950 and never expire. Only peer
certificates expire, and the gateway checks those against its own clock.
"""

import datetime as dt
import ipaddress
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from fognode.wire.identity import CA_FILE_NAME, GATEWAY_HOST_NAME, PeerIdentity
from fognode.wire.keys import generate_key, key_from_pem, key_to_pem
from fognode.wire.state_directory import PeerRole, write_private_file
from pipelines.errors import InputError

CERTIFICATE_LIFETIME = dt.timedelta(days=2 * 365)
RENEWAL_AGE = dt.timedelta(days=30)

_KEY_FILE_NAME = "authority-key.pem"
_NOT_VALID_BEFORE = dt.datetime(1950, 1, 1, tzinfo=dt.UTC)
_NO_EXPIRY = dt.datetime(9999, 12, 31, 23, 59, 59, tzinfo=dt.UTC)
_CA_COMMON_NAME = "Fogward plant authority"
_CRITICAL_EXTENSIONS = x509.BasicConstraints, x509.KeyUsage


class CertificateAuthority:
    def __init__(self, state_directory: Path) -> None:
        """Load the CA from `state_directory`, creating it if there is none."""
        if not (state_directory / CA_FILE_NAME).exists():
            write_private_file(state_directory / _KEY_FILE_NAME, key_to_pem(generate_key()))
        try:
            self._key = key_from_pem((state_directory / _KEY_FILE_NAME).read_bytes())
        except ValueError:
            raise InputError(
                f"{state_directory / _KEY_FILE_NAME} is damaged: restore a backup"
            ) from None
        if not (state_directory / CA_FILE_NAME).exists():
            root_certificate = self._sign_certificate(
                _CA_COMMON_NAME, self._key.public_key(), _NO_EXPIRY, is_ca=True
            )
            write_private_file(state_directory / CA_FILE_NAME, root_certificate)
        self.root_certificate = (state_directory / CA_FILE_NAME).read_bytes()

    def sign_peer_certificate(
        self, public_key: CertificatePublicKeyTypes, role: PeerRole, now: dt.datetime
    ) -> bytes:
        """Return a PEM client certificate. `role` is informational: `PeerRegistry` authorizes."""
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return self._sign_certificate(role, public_key, now + CERTIFICATE_LIFETIME, usage)

    def issue_gateway_identity(self, hosts: Iterable[str]) -> PeerIdentity:
        """Return the only identity with server usage, so that no peer can impersonate it.

        `hosts` are added as alternative names, for third-party clients that verify the host name.
        """
        key = generate_key()
        alternative_names = x509.SubjectAlternativeName(
            map(_build_general_name, sorted({GATEWAY_HOST_NAME, *hosts}))
        )
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        certificate = self._sign_certificate(
            "gateway", key.public_key(), _NO_EXPIRY, usage, alternative_names
        )
        return PeerIdentity(self.root_certificate, key_to_pem(key), certificate)

    def _sign_certificate(
        self,
        subject: str,
        public_key: CertificatePublicKeyTypes,
        not_valid_after: dt.datetime,
        *extensions: x509.ExtensionType,
        is_ca: bool = False,
    ) -> bytes:
        """Return a PEM certificate with `extensions` and those that RFC 5280 requires."""
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={_CA_COMMON_NAME}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=_NOT_VALID_BEFORE,
            not_valid_after=not_valid_after,
        )
        for extension in (
            x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None),
            x509.KeyUsage(
                digital_signature=not is_ca,
                key_cert_sign=is_ca,
                crl_sign=is_ca,
                content_commitment=False,
                key_encipherment=False,
                data_encipherment=False,
                key_agreement=False,
                encipher_only=False,
                decipher_only=False,
            ),
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            # Derived from the key, because a root made by version 0.1.0 has no identifier.
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, _CRITICAL_EXTENSIONS))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def needs_renewal(certificate: x509.Certificate, now: dt.datetime) -> bool:
    return now > certificate.not_valid_after_utc - CERTIFICATE_LIFETIME + RENEWAL_AGE


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
