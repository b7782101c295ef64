"""Stores the HTTP API's keys and the browser sessions that they opened.

Only SHA-256 digests are stored. A secret has 256 random bits, so a slow hash would add nothing.
It is a separate database, so that keys can be created and revoked while `serve` is down.
"""

import hashlib
import secrets
import threading
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from fognode.sqlite_schema import DatabaseSchema
from orchestrator.serving.peer_registry import validate_name
from pipelines.errors import InputError
from pipelines.formatting import format_suggestion

FILE_NAME = "api-keys.sqlite"
KEY_PREFIX = "fogward_key_"
MAX_KEYS = 1_000
MAX_SESSIONS_PER_KEY = 32
SESSION_LIFETIME_S = 24 * 3600

_SCHEMA = """
CREATE TABLE keys (
    digest TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    created_at REAL NOT NULL,
    revoked_at REAL
) STRICT;
CREATE UNIQUE INDEX active_key_names ON keys (name) WHERE revoked_at IS NULL;
CREATE TABLE sessions (
    digest TEXT PRIMARY KEY,
    key_digest TEXT NOT NULL,
    expires_at REAL NOT NULL
) STRICT;
"""
# With a rollback journal, a power cut can undo a revocation at any level below EXTRA.
FORMAT = DatabaseSchema(
    "API key store", (_SCHEMA,), "PRAGMA synchronous=EXTRA", "restore a backup, or remove it"
)


class Role(StrEnum):
    """In ascending order. Each role has the permissions of those before it."""

    VIEWER = "viewer"
    CLIENT = "client"
    OPERATOR = "operator"

    def includes(self, other: Role) -> bool:
        return list(Role).index(self) >= list(Role).index(other)


@dataclass(frozen=True, slots=True)
class ApiKey:
    """A key's record, which does not contain its secret."""

    digest: str
    name: str
    role: Role
    created_at: float
    revoked_at: float | None


class ApiKeyStore:
    """Thread-safe. Nothing is cached, so a revocation by another process applies at once."""

    def __init__(self, state_directory: Path) -> None:
        (state_directory / FILE_NAME).touch(0o600)
        self._database = FORMAT.open_database(state_directory / FILE_NAME)
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    def create_key(self, name: str, role: Role, now: float) -> str:
        """Return the secret of a new key. No active key may have `name`."""
        try:
            validate_name(name)
        except ValueError as error:
            raise InputError(str(error)) from None
        secret = KEY_PREFIX + secrets.token_hex(32)
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            active_names = self._list_active_names()
            if name in active_names:
                raise InputError(
                    f"an API key named {name!r} exists: choose another name, or revoke that key"
                )
            if len(active_names) >= MAX_KEYS:
                raise InputError(f"a plant has at most {MAX_KEYS:,} API keys: revoke one")
            self._database.execute(
                "INSERT INTO keys VALUES (?,?,?,?,NULL)", (_hash_secret(secret), name, role, now)
            )
        return secret

    def revoke_key(self, name: str, now: float) -> None:
        """Revoke the active key `name`, which also invalidates its sessions."""
        with self._lock, self._database:
            query = "UPDATE keys SET revoked_at = ? WHERE name = ? AND revoked_at IS NULL"
            if not self._database.execute(query, (now, name)).rowcount:
                raise InputError(
                    f"the active API key {format_suggestion(name, self._list_active_names())}"
                )

    def list_keys(self) -> list[ApiKey]:
        """Return every key, revoked ones included, oldest first."""
        return self._select_keys("ORDER BY rowid")

    def find_key(self, secret: str) -> ApiKey | None:
        """Return the active key whose secret is `secret`."""
        keys = self._select_keys("WHERE revoked_at IS NULL AND digest = ?", _hash_secret(secret))
        return keys[0] if keys else None

    def find_session_key(self, session_token: str, now: float) -> ApiKey | None:
        """Return the active key that opened the session, unless the session expired by `now`."""
        keys = self._select_keys(
            "WHERE revoked_at IS NULL "
            "AND digest = (SELECT key_digest FROM sessions WHERE digest = ? AND expires_at > ?)",
            _hash_secret(session_token),
            now,
        )
        return keys[0] if keys else None

    def create_session(self, key: ApiKey, now: float) -> str:
        """Return a new session's token. Beyond `MAX_SESSIONS_PER_KEY`, the oldest session ends."""
        session_token = secrets.token_urlsafe(32)
        with self._lock, self._database:
            self._database.execute(
                "INSERT INTO sessions VALUES (?,?,?)",
                (_hash_secret(session_token), key.digest, now + SESSION_LIFETIME_S),
            )
            self._database.execute(
                "DELETE FROM sessions WHERE expires_at <= ? OR rowid IN (SELECT rowid "
                "FROM sessions WHERE key_digest = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (now, key.digest, MAX_SESSIONS_PER_KEY),
            )
        return session_token

    def delete_session(self, session_token: str) -> None:
        with self._lock, self._database:
            query = "DELETE FROM sessions WHERE digest = ?"
            self._database.execute(query, (_hash_secret(session_token),))

    def _list_active_names(self) -> list[str]:
        return [key.name for key in self._select_keys("WHERE revoked_at IS NULL")]

    def _select_keys(self, clause: str, *parameters: str | float) -> list[ApiKey]:
        with self._lock:
            rows = self._database.execute(f"SELECT * FROM keys {clause}", parameters).fetchall()
        return [ApiKey(digest, name, Role(role), *times) for digest, name, role, *times in rows]


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
