"""Join tokens: the gateway's address, the plant's CA certificate, and a single-use identity.

That identity passes mutual TLS, and is authorized only to enrol once. So the gateway needs no
second port, and accepts no peer without a certificate.
"""

import base64
import re
import zlib
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from fognode.wire.errors import PlantError
from fognode.wire.identity import PeerIdentity
from fognode.wire.keys import CURVE, key_from_pem, key_to_pem
from fognode.wire.state_directory import PeerRole
from fognode.wire.v1 import fogward_pb2 as pb

FORMAT_VERSION = 1
MAX_BYTES = 8192
_PREFIX = f"fogward{FORMAT_VERSION}_"


@dataclass(frozen=True)
class JoinToken:
    address: str
    role: PeerRole
    identity: PeerIdentity

    def encode(self) -> str:
        private_value = key_from_pem(self.identity.key).private_numbers().private_value
        ca_certificate, certificate = (
            x509.load_pem_x509_certificate(pem).public_bytes(Encoding.DER)
            for pem in (self.identity.ca_certificate, self.identity.certificate)
        )
        message = pb.JoinToken(
            address=self.address,
            role=self.role,
            ca_certificate=ca_certificate,
            certificate=certificate,
            key=private_value.to_bytes(32),
        )
        compressed = zlib.compress(message.SerializeToString(), 9)
        return _PREFIX + base64.urlsafe_b64encode(compressed).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> JoinToken:
        """Parse `text`, ignoring whitespace and enclosing quotes, or raise `PlantError`."""
        stripped_text = "".join(text.split()).strip("\ufeff\"'")
        if (prefix := re.match(r"fogward(\d{1,9})_", stripped_text)) and int(
            prefix[1]
        ) > FORMAT_VERSION:
            raise PlantError(
                "bad_token", "a newer Fogward made this token: upgrade this installation"
            )
        try:
            decompressor = zlib.decompressobj()
            compressed = base64.urlsafe_b64decode(stripped_text.removeprefix(_PREFIX) + "==")
            content = decompressor.decompress(compressed, MAX_BYTES)
            if not decompressor.eof:  # zlib verifies the checksum only at the end of the stream.
                raise ValueError("the compressed data is truncated")
            message = pb.JoinToken.FromString(content)
            ca_certificate, certificate = (
                x509.load_der_x509_certificate(der).public_bytes(Encoding.PEM)
                for der in (message.ca_certificate, message.certificate)
            )
            key = key_to_pem(ec.derive_private_key(int.from_bytes(message.key), CURVE))
            return cls(
                message.address,
                PeerRole(message.role),
                PeerIdentity(ca_certificate, key, certificate),
            )
        # The four libraries' errors share no narrower base class, and may quote the token.
        except Exception:
            raise PlantError(
                "bad_token",
                "the token is damaged or truncated: copy the whole output of `fogward token`",
            ) from None
