"""Serves Prometheus metrics from the `serve` process, so that they survive a gateway restart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from fognode.wire.task_client import TaskClient
from orchestrator.monitoring import prometheus_metrics, snapshot
from pipelines.errors import InputError


class _PlantCollector(Collector):
    def __init__(self, state_directory: Path, client: TaskClient) -> None:
        self._state_directory, self._client = state_directory, client

    def collect(self) -> Iterator[Metric]:
        yield from prometheus_metrics.collect_snapshot_metrics(
            snapshot.take_snapshot(self._state_directory, self._client)
        )
        yield from prometheus_metrics.collect_disk_metrics(self._state_directory)


@contextmanager
def serve_metrics(state_directory: Path, address: str, client: TaskClient) -> Iterator[int]:
    """Serve on `address` for the block, and yield the port. Each scrape takes a new snapshot."""
    registry = CollectorRegistry()
    registry.register(_PlantCollector(state_directory, client))
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except OSError as error:
        raise InputError(
            f"cannot serve metrics on {address}: {error.strerror}. Change `metrics`."
        ) from error
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
