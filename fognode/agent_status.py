"""Shares a running agent's status with `fogward status`, through a file in its state directory.

The file is rewritten only when its content changes. Its modification time is the heartbeat.
"""

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from google.protobuf.message import DecodeError

from fognode.wire.v1 import fogward_pb2 as pb

STATUS_FILE_NAME = "agent-status.pb"
WRITE_INTERVAL_S = 1.0
HEARTBEAT_TIMEOUT_S = 15.0

type ProcessState = Literal["running", "unresponsive", "stopped"]


@contextlib.contextmanager
def publish_agent_status(
    state_directory: Path, get_status: Callable[[], pb.AgentStatus]
) -> Iterator[None]:
    """Keep the status file current during the block."""
    path, stop_event = state_directory / STATUS_FILE_NAME, threading.Event()

    def write_statuses() -> None:
        written_status = None
        while True:
            with contextlib.suppress(OSError):  # The reader reports the missing heartbeat.
                if (status := get_status()) == written_status and path.exists():
                    path.touch()
                else:
                    temp_path = path.with_suffix(".tmp")
                    temp_path.write_bytes(status.SerializeToString())
                    temp_path.replace(path)
                    written_status = status
            if stop_event.wait(WRITE_INTERVAL_S):
                return

    threading.Thread(target=write_statuses, name="status", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def read_agent_status(state_directory: Path) -> tuple[ProcessState, pb.AgentStatus]:
    """Return the state of the agent's process, and its status, which is empty unless it runs."""
    if not _is_agent_lock_held(state_directory):
        return "stopped", pb.AgentStatus()
    path = state_directory / STATUS_FILE_NAME
    with contextlib.suppress(FileNotFoundError, DecodeError):
        if abs(time.time() - path.stat().st_mtime) < HEARTBEAT_TIMEOUT_S:
            return "running", pb.AgentStatus.FromString(path.read_bytes())
    return "unresponsive", pb.AgentStatus()


def _is_agent_lock_held(state_directory: Path) -> bool:
    try:
        with (state_directory / "agent.lock").open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
