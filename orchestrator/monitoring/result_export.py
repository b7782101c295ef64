"""Exports results as CSV or JSON Lines, and stored windows as the arrays of an `.npz` file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fognode.window_store import StoredWindows
from fognode.wire.result import STATUS_NAMES
from orchestrator.history.results import ResultFilter
from orchestrator.monitoring.csv_escape import escape_formula
from orchestrator.monitoring.formatting import format_local_time
from orchestrator.monitoring.serializers import JsonObject
from pipelines.arrays import Floats
from pipelines.bundle import BundleManifest
from pipelines.errors import InputError
from pipelines.guard.answer import Status

CSV_COLUMNS = (
    *("at", "machine", "task_id", "window", "label", "confidence", "status", "true_label"),
    *("node", "observed_at", "drill", "note", "anomaly_score", "top_channels", "suspect"),
    "estimated_f1",
)
_escape_name = lru_cache(maxsize=4096)(escape_formula)


def iter_export_chunks(pages: Iterable[list[JsonObject]], output_format: str) -> Iterator[str]:
    """Yield the text of each page of `serialize_results`, in the format `csv` or `jsonl`.

    CSV has a header, and one row per window or failed task. JSON Lines has one line per result.
    """
    if output_format == "csv":
        yield _format_csv([CSV_COLUMNS])
    for page in pages:
        if output_format == "csv":
            yield _format_csv(row for task in page for row in _iter_csv_rows(task))
        else:
            yield "".join([f"{json.dumps(task)}\n" for task in page])


def write_results(pages: Iterable[list[JsonObject]], output_format: str, file: IO[str]) -> int:
    """Write the chunks of `iter_export_chunks`, and return the task count."""
    task_count, last_task_id = 0, None

    def count_tasks(page: list[JsonObject]) -> list[JsonObject]:
        nonlocal task_count, last_task_id
        for task in page:  # A task in a drill has two consecutive results.
            task_count += task["task_id"] != last_task_id
            last_task_id = task["task_id"]
        return page

    file.writelines(iter_export_chunks(map(count_tasks, pages), output_format))
    return task_count


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def _iter_csv_rows(task: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    leading_cells = task["at"], _escape_name(task["machine"]), escape_formula(task["task_id"])
    drill = str(task["drill"]).lower()
    if error := task.get("error"):
        note = f"{error['code']}: {error['message']}"
        trailing_cells = task["observed_at"], drill, note, "", "", "", ""
        yield *leading_cells, "", "", "", "error", "", "", *trailing_cells
        return
    node, note = _escape_name(task["node"]), escape_formula(task["note"])
    suspect = escape_formula(task["suspect"] or "")
    empty_cells = [""] * len(task["labels"])
    windows = zip(
        map(_escape_name, task["labels"]),
        task["confidence"],
        task["window_status"],
        map(_escape_name, task["true_labels"] or empty_cells),
        task["window_observed_at"],
        task["anomaly_score"] or empty_cells,
        [_escape_name("; ".join(names)) for names in task["top_channels"] or empty_cells],
        strict=True,
    )
    for index, (*cells, observed_at, score, channels) in enumerate(windows):
        yield (
            *leading_cells,
            index,
            *cells,
            node,
            observed_at,
            drill,
            note,
            score,
            channels,
            suspect,
            task["estimated_f1"],
        )


def build_npz_arrays(
    stored_windows: StoredWindows,
    result_filter: ResultFilter,
    manifest: BundleManifest | None,
    *,
    labelled_only: bool,
    trust_predictions: bool,
) -> dict[str, Any]:
    """Return the arrays of the windows in the time range of `result_filter`.

    With `labelled_only` or `trust_predictions`, they include `y` and omit windows without a class.
    A class is the window's label or, with `trust_predictions`, a known class predicted with status
    `ok`. The array `read_options` has those of the active bundle's `manifest`, as JSON, so that a
    bundle trained on the export reads the machine's data alike and has the same healthy class.
    """
    arrays = {
        "x": stored_windows.x,
        "answer": stored_windows.predicted_labels,
        "status": np.array(STATUS_NAMES)[stored_windows.status],
        "true_label": stored_windows.labels,
        "task_id": stored_windows.task_ids,
        "answered_at": _convert_to_datetimes(stored_windows.timestamps),
        "observed_at": _convert_to_datetimes(stored_windows.observed_at),
        "anomaly_score": stored_windows.anomaly_scores,
        "top_channels": stored_windows.top_channels,
    }
    is_selected = (result_filter.since <= stored_windows.timestamps) & (
        stored_windows.timestamps < result_filter.until
    )
    if not is_selected.any():
        first_time, last_time = (
            format_local_time(timestamp) for timestamp in stored_windows.timestamps[[0, -1]]
        )
        raise InputError(
            f"no stored window is in that period: they span {first_time} to {last_time}"
        )
    if labelled_only or trust_predictions:
        is_trusted = (
            (stored_windows.status == Status.OK)
            & (stored_windows.predicted_labels != "unknown")
            & trust_predictions
        )
        arrays["y"] = np.where(
            stored_windows.labels != "",
            stored_windows.labels,
            np.where(is_trusted, stored_windows.predicted_labels, ""),
        )
        is_selected &= arrays["y"] != ""
        if not is_selected.any():
            raise InputError(
                "none of these windows has a label, or a known class predicted with status ok"
            )
    metadata: dict[str, NDArray[np.str_]] = {"channels": np.array(stored_windows.channels)}
    if manifest:
        read_options = manifest.layout.model_copy(update={"healthy": manifest.healthy_class})
        metadata["read_options"] = np.array(
            read_options.model_dump_json(exclude_defaults=True, exclude={"window"})
        )
    return {name: values[is_selected] for name, values in arrays.items()} | metadata


def _convert_to_datetimes(unix_times: Floats) -> NDArray[np.datetime64]:
    """Return `unix_times` to the millisecond, with NaT for 0."""
    return np.where(unix_times > 0, np.round(unix_times * 1000), np.nan).astype("datetime64[ms]")
