"""Runs a bundle's guard for one MLServer worker, until the worker closes the connection.

The arguments are the bundle directory and the connection's file descriptor.
"""

import contextlib
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from experiments.bench.baselines.handler import InferenceHandler


def build_guard_command(bundle_directory: Path) -> list[str]:
    """Return the command that starts this process. The caller appends the file descriptor."""
    return [sys.executable, "-P", "-m", __name__, str(bundle_directory)]


def main(bundle_directory: Path, descriptor: int) -> None:
    handler = InferenceHandler(bundle_directory)
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        connection.send_bytes(b"ready")
        while True:
            (reply,) = handler([connection.recv_bytes()])
            connection.send_bytes(reply)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
