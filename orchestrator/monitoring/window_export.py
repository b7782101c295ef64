"""Selects a machine's stored windows for `fogward results --windows` and the HTTP API."""

from pathlib import Path
from typing import Any

from fognode import window_store
from orchestrator.history.results import ResultFilter
from orchestrator.monitoring.result_export import build_npz_arrays
from orchestrator.serving.bundle_archive import find_active_manifest
from pipelines.errors import InputError


def load_export_arrays(
    state_directory: Path,
    result_filter: ResultFilter,
    partition_names: str,
    predictions_as_labels: bool,
) -> dict[str, Any]:
    """Return the arrays of the `.npz` file for the one machine of `result_filter`.

    `partition_names` is separated by commas.
    """
    requested = {
        name.strip().lower().replace("labeled", window_store.LABELLED)
        for name in partition_names.split(",")
    }
    if not requested <= {*window_store.PARTITIONS, "all"}:
        raise InputError(
            f"--windows takes {', '.join(window_store.PARTITIONS)} or all; got {partition_names!r}"
        )
    (machine,) = result_filter.machines
    partitions = [
        partition for partition in window_store.PARTITIONS if requested & {partition, "all"}
    ]
    return build_npz_arrays(
        window_store.load_windows(state_directory, machine, partitions),
        result_filter,
        find_active_manifest(state_directory, machine),
        labelled_only=partitions == [window_store.LABELLED],
        trust_predictions=predictions_as_labels,
    )
