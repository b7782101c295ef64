"""Small tmpfs file systems that the soak can fill, in a private mount namespace."""

import contextlib
import errno
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

MOUNT_NAMESPACE_COMMAND = "unshare", "--mount", *(("--map-root-user",) if os.geteuid() else ())
"""A command prefix. The command's mounts are private to it, and are removed when it exits."""


def can_mount() -> bool:
    command = [*MOUNT_NAMESPACE_COMMAND, "mount", "-t", "tmpfs", "tmpfs", "/mnt"]
    return bool(shutil.which("unshare")) and not (
        subprocess.run(command, capture_output=True, check=False).returncode
    )


class TmpfsDisk:
    def __init__(self, mount_point: Path) -> None:
        self.mount_point = mount_point
        self._filler_path = mount_point / "filler"

    def fill_free_space(self) -> bool:
        """Allocate all free space, and return whether one more block then fails with ENOSPC."""
        with self._filler_path.open("ab", buffering=0) as filler:
            try:
                if free_bytes := shutil.disk_usage(self.mount_point).free:
                    os.posix_fallocate(filler.fileno(), filler.tell(), free_bytes)
                filler.write(b"\0" * os.statvfs(self.mount_point).f_bsize)
            except OSError as error:
                return error.errno == errno.ENOSPC and not shutil.disk_usage(self.mount_point).free
        return False

    def release_space(self) -> None:
        self._filler_path.unlink()


@contextlib.contextmanager
def mount_tmpfs(mount_point: Path, megabytes: int) -> Iterator[TmpfsDisk]:
    mount_point.mkdir(parents=True)
    options = f"size={megabytes}m,mode=700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", mount_point], check=True)
    try:
        yield TmpfsDisk(mount_point)
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)
