"""Kills a local Ray's remaining processes and removes its home, once standard input closes.

Without it, Ray's two agent processes outlive a killed driver by a minute, retrying a dead server.
"""

import contextlib
import fcntl
import os
import shutil
import sys

import psutil


def main(ray_home_directory: str) -> None:
    # systemd-tmpfiles deletes old files from /tmp, but skips a locked directory.
    fcntl.flock(os.open(ray_home_directory, os.O_RDONLY), fcntl.LOCK_SH)
    sys.stdin.buffer.read()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # The working directory identifies this Ray. The command line excludes a user's process,
            # such as a shell that is reading Ray's logs.
            command = " ".join(process.cmdline())
            if process.cwd() == ray_home_directory and (
                command.startswith("ray::") or "/ray/" in command
            ):
                process.kill()
    shutil.rmtree(ray_home_directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
