"""Creates, validates and locks the state directory of a plant, an agent or a client."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Generator
from enum import StrEnum
from pathlib import Path

from fognode.wire.errors import PlantError

FORMAT_VERSION = 1
MARKER_FILE_NAME = "fogward-state.json"


class PeerRole(StrEnum):
    OPERATOR = "operator"
    """Any user who can read the plant's state directory."""
    AGENT = "agent"
    CLIENT = "client"
    BOOTSTRAP = "joiner"
    """The holder of a join token."""

    @property
    def possessive_label(self) -> str:
        return {PeerRole.OPERATOR: "a plant's", PeerRole.AGENT: "an agent's"}.get(
            self, "a client's"
        )


def validate_state_directory(state_directory: Path, *roles: PeerRole) -> PeerRole:
    """Return the directory's role. Raises `PlantError` if it is invalid or not one of `roles`.

    An empty `roles` accepts any role.
    """
    if not (state_directory / MARKER_FILE_NAME).is_file():
        raise PlantError(
            "bad_state",
            f"{state_directory} is not a state directory. `fogward serve` creates the plant's at "
            "the path in the plant file, and `fogward agent --join TOKEN` creates an agent's.",
        )
    try:
        marker = json.loads((state_directory / MARKER_FILE_NAME).read_bytes())
        if marker["format"] > FORMAT_VERSION:
            raise PlantError(
                "bad_state",
                f"{state_directory} has format {marker['format']}, and this Fogward reads up to "
                f"{FORMAT_VERSION}: upgrade Fogward",
            )
        role = PeerRole(marker["role"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise PlantError(
            "bad_state", f"{state_directory / MARKER_FILE_NAME} is damaged: restore it"
        ) from error
    if roles and role not in roles:
        raise PlantError(
            "bad_state",
            f"{state_directory} is {role.possessive_label} state directory, "
            f"and this needs {roles[0].possessive_label}",
        )
    return role


def create_state_directory(state_directory: Path, role: PeerRole) -> None:
    """Initialize `state_directory` for `role`, or validate it if it is already initialized."""
    if not (state_directory / MARKER_FILE_NAME).exists():
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if foreign_paths := sorted(
            [*state_directory.glob("*.pem"), *state_directory.glob("*.sqlite")]
        ):
            raise PlantError(
                "bad_state",
                f"{state_directory} holds someone else's {foreign_paths[0].name}: "
                "use an empty directory",
            )
        write_private_file(
            state_directory / MARKER_FILE_NAME,
            json.dumps({"format": FORMAT_VERSION, "role": role}).encode(),
        )
    validate_state_directory(state_directory, role)


def get_address_path(state_directory: Path) -> Path:
    """Return the path of the file that holds the gateway's `host:port`."""
    return state_directory / "gateway-address"


def get_public_address_path(state_directory: Path) -> Path:
    """Return the file that holds the address to put in join tokens."""
    return state_directory / "public-address"


def write_private_file(path: Path, content: bytes) -> None:
    """Write `content` with mode 0600. A power failure leaves either the old or the new content."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temp_directory:
        temp_path = Path(temp_directory, path.name)
        temp_path.touch(0o600)
        temp_path.write_bytes(content)
        replace_file_atomically(temp_path, path)


def replace_file_atomically(temp_path: Path, path: Path) -> None:
    """Rename `temp_path` to `path`. On return, the change survives a power failure."""
    fsync_path(temp_path)
    temp_path.replace(path)
    fsync_path(path.parent)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def acquire_process_lock(
    state_directory: Path, process_name: str, timeout_s: float = 1.0
) -> Generator[None]:
    """Hold the exclusive lock for `process_name` in `state_directory`, or raise `PlantError`.

    It waits up to `timeout_s`, since a process that was just killed may still hold the lock.
    """
    from fognode.wire.retry import wait_until  # Keeps tenacity out of `fogward --help`.

    def try_lock() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    with (state_directory / f"{process_name}.lock").open("a") as lock_file:
        try:
            wait_until(try_lock, "the release of the lock", timeout_s)
        except TimeoutError:
            message = f"another {process_name} is running on {state_directory}: stop it"
            raise PlantError("bad_state", message) from None
        yield
