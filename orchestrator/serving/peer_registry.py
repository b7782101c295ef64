"""Records the enrolled keys and their roles, and the join tokens.

It is a separate database, so that tokens can be created and keys revoked while the gateway is down.
"""

import datetime as dt
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fognode.sqlite_schema import DatabaseSchema
from fognode.wire.errors import PlantError
from fognode.wire.identity import CERTIFICATE_FILE_NAME, PeerIdentity
from fognode.wire.keys import compute_fingerprint, generate_key, key_to_pem
from fognode.wire.limits import MAX_NAME_LENGTH
from fognode.wire.state_directory import PeerRole, write_private_file
from fognode.wire.token import JoinToken
from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.serving.certificate_authority import CertificateAuthority, needs_renewal

FILE_NAME = "roster.sqlite"
MAX_PEERS = 2_000
"""The limit on agents and clients combined."""

_SCHEMA = """
CREATE TABLE peers (
    key TEXT PRIMARY KEY,
    role TEXT NOT NULL,
    name TEXT NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE tokens (
    key TEXT PRIMARY KEY,
    grants TEXT NOT NULL,
    expires_at REAL NOT NULL,
    used_by TEXT
) STRICT;
"""
# With a rollback journal, a power cut can undo a revocation at any level below EXTRA.
FORMAT = DatabaseSchema("roster", (_SCHEMA,), "PRAGMA synchronous=EXTRA", "restore a backup")
_NEW_TOKEN_HINT = "create a new one with `fogward token`"


@dataclass(frozen=True, slots=True)
class Peer:
    key_fingerprint: str
    role: PeerRole
    name: str


def validate_name(name: str) -> str:
    """Return `name` if it is valid for a node, a client or a machine, or raise `ValueError`."""
    is_well_formed = name.isprintable() and name == name.strip() and "@" not in name
    if not (is_well_formed and 0 < len(name) <= MAX_NAME_LENGTH):
        raise ValueError(
            f"a name must have 1 to {MAX_NAME_LENGTH} printable characters, with no @ and no "
            "leading or trailing space"
        )
    if name == CLOUD_NODE:
        raise ValueError(
            f"{CLOUD_NODE!r} is reserved for the orchestrator's node: choose another name"
        )
    return name


class PeerRegistry:
    def __init__(self, state_directory: Path) -> None:
        self.authority = CertificateAuthority(state_directory)
        self._state_directory = state_directory
        (state_directory / FILE_NAME).touch(0o600)
        self._database = FORMAT.open_database(state_directory / FILE_NAME)

    def __enter__(self) -> PeerRegistry:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def get_peer(self, key_fingerprint: str) -> Peer:
        query = "SELECT role, name, revoked FROM peers WHERE key = ?"
        for role, name, revoked in self._database.execute(query, (key_fingerprint,)).fetchall():
            if not revoked:
                return Peer(key_fingerprint, PeerRole(role), name)
            raise PlantError(
                "revoked",
                f"this key of {name} was revoked, or another key has joined under that name. "
                "To join again, use a new token from `fogward token`.",
            )
        raise PlantError("revoked", "this key is not enrolled in the plant: join with a new token")

    def list_names(self, role: PeerRole) -> set[str]:
        query = "SELECT name FROM peers WHERE role = ? AND NOT revoked"
        return {name for (name,) in self._database.execute(query, (role,))}

    def issue_identity(self, role: PeerRole, name: str, now: dt.datetime) -> PeerIdentity:
        """Generate and register a key for a peer on this host, which needs no join token."""
        key = generate_key()
        with self._database:
            certificate = self._register_peer(key.public_key(), role, name, now)
        return PeerIdentity(self.authority.root_certificate, key_to_pem(key), certificate)

    def ensure_operator_certificate(self, now: dt.datetime) -> None:
        """Create the state directory's operator certificate, or renew it if it is due at `now`."""
        if not (self._state_directory / CERTIFICATE_FILE_NAME).exists():
            self.issue_identity(PeerRole.OPERATOR, PeerRole.OPERATOR, now).save(
                self._state_directory
            )
        certificate = x509.load_pem_x509_certificate(
            (self._state_directory / CERTIFICATE_FILE_NAME).read_bytes()
        )
        if needs_renewal(certificate, now):
            renewed_certificate = self.authority.sign_peer_certificate(
                certificate.public_key(), PeerRole.OPERATOR, now
            )
            write_private_file(self._state_directory / CERTIFICATE_FILE_NAME, renewed_certificate)

    def create_join_identity(
        self, granted_role: PeerRole, name: str, now: dt.datetime, validity_s: float
    ) -> PeerIdentity:
        """Return the bootstrap identity of a join token that expires `validity_s` after `now`."""
        key = generate_key()
        self._check_peer_limit(granted_role, name)
        with self._database:
            row = compute_fingerprint(key.public_key()), granted_role, now.timestamp() + validity_s
            self._database.execute("INSERT INTO tokens VALUES (?,?,?,NULL)", row)
            certificate = self._register_peer(key.public_key(), PeerRole.BOOTSTRAP, name, now)
        return PeerIdentity(self.authority.root_certificate, key_to_pem(key), certificate)

    def create_join_token(self, role: PeerRole, name: str, address: str, validity_s: float) -> str:
        """Return an encoded token for the gateway at `address`, valid for `validity_s` from now."""
        identity = self.create_join_identity(role, name, dt.datetime.now(dt.UTC), validity_s)
        return JoinToken(address, role, identity).encode()

    def create_node_token(self, name: str, address: str, validity_s: float) -> str:
        """Return an agent's token for a Kubernetes node, in place of its earlier tokens.

        Raises `PlantError` if `name` was revoked, and has had no operator's token since.
        """
        with self._database:
            # A concurrent revocation precedes the check, or follows the insertion.
            self._database.execute("BEGIN IMMEDIATE")
            agent_rows = "name = ? AND (role = 'agent' OR key IN"
            agent_rows += " (SELECT key FROM tokens WHERE grants = 'agent'))"
            rows = self._database.execute(
                f"SELECT key, role, revoked FROM peers WHERE {agent_rows}", (name,)
            ).fetchall()
            if rows and all(revoked for _, _, revoked in rows):
                raise PlantError(
                    "revoked",
                    f"the node {name} was revoked. To admit it again, run "
                    f"`fogward token --name {name}` on the orchestrator.",
                )
            # An unknown key is refused like a revoked one, so restarts need not grow the registry.
            stale_keys = [
                (key,) for key, role, revoked in rows if revoked or role != PeerRole.AGENT
            ]
            self._database.executemany("DELETE FROM peers WHERE key = ?", stale_keys)
            self._database.executemany("DELETE FROM tokens WHERE key = ?", stale_keys)
            return self.create_join_token(PeerRole.AGENT, name, address, validity_s)

    def enrol_peer(
        self, bootstrap_peer: Peer, public_key: CertificatePublicKeyTypes, now: dt.datetime
    ) -> bytes:
        """Redeem the token of `bootstrap_peer`, and return a PEM certificate for `public_key`.

        The same `public_key` may redeem it again, in case the first reply was lost.
        """
        fingerprint = compute_fingerprint(public_key)
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            self.get_peer(bootstrap_peer.key_fingerprint)  # It may have been revoked meanwhile.
            granted_role, expires_at, used_by = self._database.execute(
                "SELECT grants, expires_at, used_by FROM tokens WHERE key = ?",
                (bootstrap_peer.key_fingerprint,),
            ).fetchone()
            if used_by == fingerprint:
                return self.authority.sign_peer_certificate(
                    public_key, self.get_peer(fingerprint).role, now
                )
            if used_by:
                raise PlantError(
                    "token_used", f"this token has been used already: {_NEW_TOKEN_HINT}"
                )
            if now.timestamp() > expires_at:
                expiry = dt.datetime.fromtimestamp(expires_at, dt.UTC)
                raise PlantError(
                    "token_expired", f"this token expired at {expiry:%F %T} UTC: {_NEW_TOKEN_HINT}"
                )
            if self._database.execute(
                "SELECT 1 FROM peers WHERE key = ?", (fingerprint,)
            ).fetchall():
                raise PlantError(
                    "bad_token", "this key is already enrolled: use a new state directory"
                )
            self._check_peer_limit(PeerRole(granted_role), bootstrap_peer.name)
            self._database.execute(
                "UPDATE tokens SET used_by = ? WHERE key = ?",
                (fingerprint, bootstrap_peer.key_fingerprint),
            )
            return self._register_peer(public_key, PeerRole(granted_role), bootstrap_peer.name, now)

    def revoke_peer(self, name: str) -> int:
        """Revoke every key and token of `name`, and return their count."""
        with self._database:
            return self._database.execute(
                "UPDATE peers SET revoked = 1 WHERE name = ? AND role != ?",
                (name, PeerRole.OPERATOR),
            ).rowcount

    def _check_peer_limit(self, role: PeerRole, name: str) -> None:
        peers = {
            (peer_role, peer_name)
            for peer_role in (PeerRole.AGENT, PeerRole.CLIENT)
            for peer_name in self.list_names(peer_role)
        }
        if len(peers | {(role, name)}) > MAX_PEERS:
            raise PlantError(
                "plant_full",
                f"a plant has at most {MAX_PEERS:,} agents and clients: `fogward revoke` one",
            )

    def _register_peer(
        self, public_key: CertificatePublicKeyTypes, role: PeerRole, name: str, now: dt.datetime
    ) -> bytes:
        """Return a certificate for the key, and revoke any earlier key of `role` and `name`."""
        if role is not PeerRole.BOOTSTRAP:
            self._database.execute(
                "UPDATE peers SET revoked = 1 WHERE role = ? AND name = ?", (role, name)
            )
        self._database.execute(
            "INSERT INTO peers VALUES (?,?,?,0)", (compute_fingerprint(public_key), role, name)
        )
        return self.authority.sign_peer_certificate(public_key, role, now)
