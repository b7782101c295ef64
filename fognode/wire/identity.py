"""Loads and saves a peer's TLS credentials."""

from dataclasses import dataclass, field
from pathlib import Path

from fognode.wire.errors import PlantError
from fognode.wire.state_directory import write_private_file

GATEWAY_HOST_NAME = "gateway.fogward.invalid"
"""A name in the gateway's certificate. It is never resolved, so the address may change."""

ALLOWS_CHAOS_HEADER = "fogward-allows-chaos"
"""Its value lists the failure modes that the agent can apply, separated by commas."""

UPTIME_HEADER = "fogward-uptime-ms"
"""The age of the agent's process. Only an agent that can restart itself sends it."""

CACHED_BUNDLES_HEADER, DIGEST_PREFIX_LENGTH = "fogward-cached-bundles", 8
"""Its value lists a digest prefix for each bundle in the agent's cache, separated by commas."""

CA_FILE_NAME, KEY_FILE_NAME, CERTIFICATE_FILE_NAME = "authority.pem", "key.pem", "certificate.pem"


@dataclass(frozen=True)
class PeerIdentity:
    """The plant's CA certificate, and a peer's private key and certificate, as PEM."""

    ca_certificate: bytes
    key: bytes = field(repr=False)
    certificate: bytes

    @classmethod
    def load(cls, state_directory: Path) -> PeerIdentity:
        if not (state_directory / CERTIFICATE_FILE_NAME).exists():
            raise PlantError(
                "bad_state",
                f"{state_directory} has not joined a plant: use a token from `fogward token`",
            )
        return cls(
            *(
                (state_directory / name).read_bytes()
                for name in (CA_FILE_NAME, KEY_FILE_NAME, CERTIFICATE_FILE_NAME)
            )
        )

    def save(self, state_directory: Path) -> None:
        write_private_file(state_directory / CA_FILE_NAME, self.ca_certificate)
        write_private_file(state_directory / KEY_FILE_NAME, self.key)
        write_private_file(state_directory / CERTIFICATE_FILE_NAME, self.certificate)
