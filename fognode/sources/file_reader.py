"""Reads watched files: NumPy arrays in this process, and other formats in a shared subprocess."""

import contextlib
import io
import subprocess
import sys
import threading

import numpy as np

from pipelines.data import file_worker
from pipelines.data.file_rows import FileReadRequest, FileRows, read_file_rows
from pipelines.errors import InputError, Message, TooFewRowsError

_ARRAY_SUFFIXES = (".npz", ".npy")


class SubprocessFileReader:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def read_file(self, request: FileReadRequest) -> FileRows:
        if request.path.suffix.lower() in _ARRAY_SUFFIXES:
            return read_file_rows(request)
        with self._lock:
            # The subprocess may have just reached its idle timeout, so one failure is retried.
            reply = self._send_request(request) or self._send_request(request)
        if not reply:
            raise InputError("the reader process exited: the file may be too large for this host.")
        arrays = np.load(io.BytesIO(reply))
        if "error_json" in arrays:
            message = Message.from_json(str(arrays["error_json"]))
            raise (TooFewRowsError if arrays["short"] else InputError)(message)
        return FileRows(
            **{name: array if array.ndim else array.item() for name, array in arrays.items()}
        )

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        with self._lock:
            self._kill_process()

    def _send_request(self, request: FileReadRequest) -> bytes | None:
        if self._closed:
            raise InterruptedError
        if self._process is None:
            command = [sys.executable, "-P", "-m", file_worker.__name__]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(request.model_dump_json().encode() + b"\n")
            requests.flush()
            size_bytes = int.from_bytes(replies.read(8))
            if size_bytes and len(reply := replies.read(size_bytes)) == size_bytes:
                return reply
        self._kill_process()
        return None

    def _kill_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
