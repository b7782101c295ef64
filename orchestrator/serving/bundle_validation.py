"""Validates and archives the bundle directories of a plant file, in parallel if there are many."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.bundle import Bundle

MIN_BUNDLES_PER_PROCESS = 32
"""For fewer, starting a worker process takes as long as it saves."""
_MAX_PROCESSES = 4


def archive_bundles(directories: Collection[Path], state_directory: Path) -> dict[Path, str]:
    """Return each directory's digest. Raises `InputError` for the first invalid bundle."""
    digests: dict[Path, str | None] = {}
    process_count = min(
        len(directories) // MIN_BUNDLES_PER_PROCESS, os.process_cpu_count() or 1, _MAX_PROCESSES
    )
    if process_count > 1:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(process_count, context, _start_parent_watchdog) as pool:
            results = pool.map(partial(_try_archive_bundle, state_directory), directories)
            digests.update(zip(directories, results, strict=True))
    # A bundle that failed in a worker fails again here, which raises the original exception.
    return {
        path: digests.get(path) or _archive_bundle(state_directory, path) for path in directories
    }


def _archive_bundle(state_directory: Path, directory: Path) -> str:
    """Skip the fsync, because each start replaces a damaged archive from `directory`."""
    bundle = Bundle.open(directory)
    return BundleMetadata.create_archive(bundle, state_directory, wait_for_disk=False).digest


def _try_archive_bundle(state_directory: Path, directory: Path) -> str | None:
    with contextlib.suppress(Exception):
        return _archive_bundle(state_directory, directory)
    return None


def _start_parent_watchdog() -> None:
    """Exit with the parent process, since a worker of a killed pool would wait forever."""

    def watch_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
