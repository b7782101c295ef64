"""`fogward results`: exports a plant's results or its retained windows."""

import contextlib
import io
import itertools
import json
import math
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fognode.wire.state_directory import PeerRole, validate_state_directory
from fogward.options import SinceOption, UntilOption, parse_time_range
from fogward.remote_options import PlantTarget, add_plant_options, format_api_time
from pipelines.errors import InputError
from pipelines.formatting import format_count

if TYPE_CHECKING:
    from orchestrator.history.results import ResultFilter

_REMOTE_PAGE_LINES = 500
_FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@add_plant_options()
def run_results(
    plant: PlantTarget,
    machines: Annotated[
        list[str] | None,
        typer.Option(
            "--machine", metavar="NAME", description="Export only this machine. Repeatable."
        ),
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    include_injected: Annotated[
        bool, typer.Option("--drills", description="Include the results of drills.")
    ] = False,
    output_format: Annotated[
        Literal["csv", "jsonl"] | None,
        typer.Option(
            "--format",
            metavar="csv|jsonl",
            description="CSV has one row per window; JSON Lines has one line per task.",
        ),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", description="A new .csv, .jsonl or, for windows, .npz."
        ),
    ] = None,
    window_partitions: Annotated[
        str | None,
        typer.Option(
            "--windows",
            metavar="PARTITION,...",
            description="Export retained windows as DATA: recent, flagged, labelled or all.",
        ),
    ] = None,
    predictions_as_labels: Annotated[
        bool,
        typer.Option(
            "--answers-as-labels",
            description="Label each unlabelled window with its prediction, if the status is ok.",
        ),
    ] = False,
) -> None:
    """Export results as CSV or JSON Lines, or retained windows as DATA for train or rebaseline."""
    from orchestrator.history.results import ResultFilter

    result_filter = ResultFilter(machines or (), *parse_time_range(since, until), include_injected)
    if window_partitions is None:
        if predictions_as_labels or (output_path and output_path.suffix.lower() == ".npz"):
            raise InputError("to export windows, add --windows recent, flagged, labelled or all")
        if (
            output_path
            and not output_format
            and output_path.suffix.lower() not in _FORMAT_BY_SUFFIX
        ):
            raise InputError(
                f"cannot infer the format of {output_path}: use .csv or .jsonl, or give --format"
            )
        _export_results(
            plant,
            result_filter,
            output_format
            or _FORMAT_BY_SUFFIX[output_path.suffix.lower() if output_path else ".csv"],
            output_path,
        )
    elif not output_path or output_path.suffix != ".npz":
        raise InputError("windows are written to a file: add --out NAME.npz")
    elif include_injected or output_format:
        raise InputError("--drills and --format apply only to results, not to windows")
    else:
        _export_windows(plant, result_filter, window_partitions, predictions_as_labels, output_path)


@contextlib.contextmanager
def _open_result_pages(
    plant: PlantTarget, result_filter: ResultFilter
) -> Generator[Iterator[list[dict[str, Any]]]]:
    """Yield the pages of serialized results, from the history or from the API."""
    if isinstance(plant, Path):
        from orchestrator.history.database import open_directory_history
        from orchestrator.history.results import iter_result_pages
        from orchestrator.monitoring.serializers import serialize_results

        validate_state_directory(plant, PeerRole.OPERATOR)
        with open_directory_history(plant) as database:
            yield map(serialize_results, iter_result_pages(database, result_filter))
        return
    query = _build_query(result_filter, drills=result_filter.include_drills, format="jsonl")
    with plant.open_response("GET", "results/export", params=query) as response:
        results = map(json.loads, response.iter_lines())
        yield map(list, itertools.batched(results, _REMOTE_PAGE_LINES, strict=False))


def _build_query(result_filter: ResultFilter, **parameters: object) -> dict[str, object]:
    bounds = {"since": result_filter.since, "until": result_filter.until}
    return {
        "machine": list(result_filter.machines),
        **{name: format_api_time(bound) for name, bound in bounds.items() if math.isfinite(bound)},
        **parameters,
    }


def _export_results(
    plant: PlantTarget, result_filter: ResultFilter, output_format: str, output_path: Path | None
) -> None:
    from orchestrator.monitoring.result_export import write_results

    with _open_result_pages(plant, result_filter) as pages:
        if output_path is None:
            assert isinstance(sys.stdout, io.TextIOWrapper)
            sys.stdout.reconfigure(encoding="utf-8")
            task_count = write_results(pages, output_format, sys.stdout)
        else:
            # Excel requires the byte order mark.
            encoding = "utf-8-sig" if output_format == "csv" else "utf-8"
            with (
                _stage_new_file(output_path) as temp_path,
                temp_path.open("w", encoding=encoding, newline="") as file,
            ):
                task_count = write_results(pages, output_format, file)
    if output_path or not task_count:
        destination = f" to {output_path}" if output_path else ""
        print(
            f"Wrote {format_count(task_count, 'task')}{destination}",
            file=sys.stderr,
        )


def _export_windows(
    plant: PlantTarget,
    result_filter: ResultFilter,
    partition_names: str,
    predictions_as_labels: bool,
    output_path: Path,
) -> None:
    import numpy as np

    if len(result_filter.machines) != 1:
        raise InputError("--windows exports one machine's windows: give exactly one --machine")
    if isinstance(plant, Path):
        from orchestrator.monitoring.window_export import load_export_arrays

        validate_state_directory(plant, PeerRole.OPERATOR, PeerRole.AGENT)
        arrays = load_export_arrays(plant, result_filter, partition_names, predictions_as_labels)
    else:
        query = _build_query(
            result_filter, partitions=partition_names, answers_as_labels=predictions_as_labels
        )
        with plant.open_response("GET", "windows", params=query) as response:
            arrays = dict(np.load(io.BytesIO(response.read()), allow_pickle=False))
    with _stage_new_file(output_path) as temp_path, temp_path.open("wb") as file:
        np.savez(file, **arrays)
    window_count, labelled_count = len(arrays["x"]), int((arrays["true_label"] != "").sum())
    if "y" not in arrays:
        label_summary = (
            "with no labels. `fogward rebaseline` needs none, but `fogward train` would treat them "
            "all as healthy: for training, export --windows labelled"
        )
    elif labelled_count < window_count:
        label_summary = (
            f"of which {window_count - labelled_count:,} are labelled with the model's predictions"
        )
    else:
        label_summary = "each with its reported label"
    healthy_class = json.loads(str(arrays.get("read_options", "{}"))).get("healthy")
    if "y" in arrays and healthy_class not in (None, *arrays["y"]):
        label_summary += (
            f". None has the healthy class {healthy_class!r}, which `fogward train` needs"
        )
    print(f"Wrote {window_count:,} windows to {output_path}, {label_summary}.", file=sys.stderr)


@contextlib.contextmanager
def _stage_new_file(output_path: Path) -> Generator[Path]:
    """Yield a temporary path that is renamed to `output_path` if the block succeeds.

    An existing file is never replaced, because it may hold data that retention has since deleted.
    """
    import tempfile

    if output_path.exists():
        raise InputError(f"{output_path} exists: choose another name, or delete it")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".fogward-") as temp_directory:
        yield Path(temp_directory, output_path.name)
        Path(temp_directory, output_path.name).replace(output_path)
