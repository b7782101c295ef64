"""The worker process that reads the tables of watched directories.

It reads one JSON `FileReadRequest` per line from stdin, writes a length-prefixed npz reply to
stdout, and exits after `_IDLE_TIMEOUT_S` without a request. Agents read tables in this worker so
that pandas neither stays in their memory nor delays their heartbeats, and so that a reader crash
affects only one file.
"""

import io
import select
import signal
import sys

import numpy as np

from pipelines.data.file_rows import FileReadRequest, read_file_rows
from pipelines.errors import InputError, TooFewRowsError

_IDLE_TIMEOUT_S = 60.0


def _serve_requests() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit silently if the agent was killed.
    reply_stream, sys.stdout = sys.stdout.buffer, sys.stderr
    while select.select([sys.stdin], [], [], _IDLE_TIMEOUT_S)[0] and (
        line := sys.stdin.buffer.readline()
    ):
        reply = io.BytesIO()
        try:
            np.savez(reply, **read_file_rows(FileReadRequest.model_validate_json(line))._asdict())
        except InputError as error:
            np.savez(
                reply, error_json=error.message.to_json(), short=isinstance(error, TooFewRowsError)
            )
        reply_stream.write(reply.tell().to_bytes(8))
        reply_stream.write(reply.getbuffer())
        reply_stream.flush()


if __name__ == "__main__":
    _serve_requests()
