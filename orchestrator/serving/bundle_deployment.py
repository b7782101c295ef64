"""Archives a machine's changed bundle, compares it with the active one, and requests a rollout."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fognode.bundle_cache import compute_archive_digest, pack_bundle
from fognode.window_store import NoStoredWindowsError, load_windows
from fognode.wire.errors import PlantError
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving.bundle_archive import BundleMetadata, open_archive
from orchestrator.serving.bundle_comparison import compare_bundles
from orchestrator.serving.superseded_bundles import check_superseded
from pipelines.bundle import Bundle
from pipelines.errors import InputError

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
DIRECTORIES_PER_POLL_INTERVAL = 100
_IDLE_TO_CPU_RATIO = 4
"""Limits the CPU share of comparing every directory with its active bundle at start-up."""
_ROLLOUT_TIMEOUT_S = 600.0


def deploy_bundle(
    client: TaskClient,
    state_directory: Path,
    machine: str,
    bundle_directory: Path,
    *,
    force: bool = False,
    is_automatic: bool = False,
) -> str:
    """Roll out `bundle_directory` for `machine`, and return the summary of the comparison.

    Raises `PlantError` if the bundle is held back or rolled back. `force` overrides a failed
    comparison, but not a bundle that cannot be loaded. With `is_automatic`, a bundle that was
    rolled back in service is not deployed again.
    """
    active_digests = _fetch_active_digests(client)
    if machine not in active_digests:
        raise PlantError(
            "unknown_machine", f"the running plant has no machine {machine!r}: run `fogward reload`"
        )
    request = pb.DeployRequest(machine=machine, is_automatic=is_automatic)
    try:
        request.bundle = compute_archive_digest(pack_bundle(bundle_directory))
        if is_automatic and check_superseded(state_directory, machine, request.bundle):
            return "an uploaded bundle has replaced this one"
        if request.bundle == active_digests[machine]:
            return "this bundle is already in service"
        # Only the archive is read from here on, so the directory may change again.
        request.bundle = BundleMetadata.create_archive(
            Bundle.open(bundle_directory, run_probe=False), state_directory
        ).digest
        with (
            open_archive(state_directory, active_digests[machine]) as active_bundle,
            open_archive(state_directory, request.bundle) as candidate_bundle,
        ):
            # If the probe fails here, it also fails on the nodes, which triggers a rollback.
            if not candidate_bundle.probe(candidate_bundle.pipelines):
                windows = None
                with contextlib.suppress(NoStoredWindowsError):
                    windows = load_windows(state_directory, machine)
                comparison = compare_bundles(active_bundle, candidate_bundle, windows)
                request.comparison = comparison.summary
                request.held_back = not (comparison.passed or force)
        fix_hint = "To deploy it regardless, run `fogward deploy` with --force."
    except (InputError, OSError) as error:
        request.comparison, request.held_back, fix_hint = str(error).rstrip("."), True, ""
    client.deploy_bundle(request, _ROLLOUT_TIMEOUT_S)
    if request.held_back:
        message = f"{request.comparison}. The old bundle stays in service. {fix_hint}"
        raise PlantError("held_back", message.strip())
    return request.comparison


@contextlib.contextmanager
def watch_bundle_directories(
    client: TaskClient, state_directory: Path, bundle_directories: Mapping[str, Path]
) -> Iterator[None]:
    """Deploy each machine's directory at the start and after each change, during the block.

    A directory is deployed once it has been unchanged between two polls. The interval is
    `POLL_INTERVAL_S` for up to `DIRECTORIES_PER_POLL_INTERVAL` directories, and grows with more.
    """
    stop_event = threading.Event()

    def poll_directories() -> None:
        current_stats: dict[str, object] = {}
        attempted_stats: dict[str, object] = {}
        while not stop_event.wait(
            POLL_INTERVAL_S * max(1, len(bundle_directories) / DIRECTORIES_PER_POLL_INTERVAL)
        ):
            directories, previous_stats = dict(bundle_directories), current_stats
            current_stats = {name: _stat_directory(path) for name, path in directories.items()}
            attempted_stats = {n: s for n, s in attempted_stats.items() if n in directories}
            active_digests: dict[str, str] = {}
            for machine, stats in current_stats.items():
                is_stable = stats and stats == previous_stats.get(machine)
                if not is_stable or stats == attempted_stats.get(machine):
                    continue
                attempted_stats[machine] = stats
                try:
                    active_digests = active_digests or _fetch_active_digests(client)
                    directory, start_cpu_s = directories[machine], time.thread_time()
                    if _has_digest(directory, active_digests.get(machine)):
                        stop_event.wait(_IDLE_TO_CPU_RATIO * (time.thread_time() - start_cpu_s))
                    elif _stat_directory(directory) == stats:
                        deploy_bundle(
                            client, state_directory, machine, directory, is_automatic=True
                        )
                except PlantError as error:  # The history records and reports a rejection.
                    if error.code == "unreachable":
                        del attempted_stats[machine]
                except Exception:
                    if not stop_event.is_set():  # Otherwise the client was closed during the call.
                        log.exception("a rollout failed", extra={"machine": machine})
                if stop_event.is_set():
                    return

    threading.Thread(target=poll_directories, name="bundles", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _fetch_active_digests(client: TaskClient) -> dict[str, str]:
    return {status.name: status.bundle for status in client.get_plant_state().machines}


def _has_digest(directory: Path, digest: str | None) -> bool:
    with contextlib.suppress(InputError, OSError):
        return compute_archive_digest(pack_bundle(directory)) == digest
    return False


def _stat_directory(directory: Path) -> object:
    """Return a value that changes with any file of `directory`. It is empty during a swap."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        stats = {entry.name: entry.stat() for entry in entries}
        return {name: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}
    return {}
