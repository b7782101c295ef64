"""Task results and stored windows."""

import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Depends, Query
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field

from fognode.wire.limits import MAX_TASK_WINDOWS
from orchestrator.history.database import open_directory_history
from orchestrator.history.results import ResultFilter, iter_result_pages
from orchestrator.http.access import require_role
from orchestrator.http.concurrency import limit_concurrency
from orchestrator.http.context import Plant
from orchestrator.http.schemas import MAX_LIST_LENGTH, Limit, Name, RequestBody, TimeRange
from orchestrator.monitoring import result_export
from orchestrator.monitoring.serializers import JsonObject, serialize_results
from orchestrator.monitoring.window_export import load_export_arrays
from orchestrator.serving.api_keys import Role

router = APIRouter(tags=["results"])

_MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/jsonl"}
_NPZ_MEDIA_TYPE = "application/octet-stream"


class ResultPage(BaseModel):
    results: list[JsonObject] = Field(description="As the lines of `fogward results`.")
    cursor: str | None = Field(description="Pass it to get the results after these.")


class TaskLabelsRequest(RequestBody):
    task_id: Name
    labels: list[Name] = Field(
        min_length=1, max_length=MAX_TASK_WINDOWS, description="One per window, or one for all."
    )
    allow_new_classes: bool = False


class TaskLabelsResponse(BaseModel):
    new_classes: list[str] = Field(description="The labels that are not classes of the bundle.")


async def _parse_filter(
    time_range: TimeRange,
    machine: Annotated[
        list[Name] | None, Query(max_length=MAX_LIST_LENGTH, description="By default, all.")
    ] = None,
    drills: Annotated[bool, Query(description="Include the results of drills.")] = False,
) -> ResultFilter:
    return ResultFilter(machine or (), *time_range, drills)


_Filter = Annotated[ResultFilter, Depends(_parse_filter)]


@router.get("/results", dependencies=[limit_concurrency("query")])
def list_results(
    plant: Plant,
    result_filter: _Filter,
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_[0-9]{1,18}$")] = None,
) -> ResultPage:
    """Return up to `limit` tasks' results, oldest first. Repeat until `results` is empty."""
    last_key = result_filter.since, 0
    if cursor:
        timestamp, _, result_number = cursor.partition("_")
        last_key = max(last_key, (float(timestamp), int(result_number)))
    with open_directory_history(plant.state_directory) as database:
        pages = iter_result_pages(database, replace(result_filter, since=last_key[0]))
        # One page of the history at most, which bounds the response's size.
        later_pages = (
            [row for row in page if (row.at, row.result_number) > last_key] for page in pages
        )
        rows = next(filter(None, later_pages), [])[:limit]
    return ResultPage(
        results=serialize_results(rows),
        cursor=f"{rows[-1].at:.20f}_{rows[-1].result_number}" if rows else cursor,
    )


@router.get(
    "/results/export",
    dependencies=[limit_concurrency("export")],
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
def export_results(
    plant: Plant,
    result_filter: _Filter,
    output_format: Annotated[Literal["csv", "jsonl"], Query(alias="format")] = "csv",
) -> Response:
    """Stream every matching result, as `fogward results` prints them."""

    def iter_chunks() -> Iterator[str]:
        with open_directory_history(plant.state_directory) as database:
            pages = map(serialize_results, iter_result_pages(database, result_filter))
            yield from result_export.iter_export_chunks(pages, output_format)

    chunks = iter_chunks()
    first_chunk = next(chunks, "")  # A bad filter raises here, before the status is sent.
    return StreamingResponse(
        itertools.chain([first_chunk], chunks),
        media_type=_MEDIA_TYPES[output_format],
        headers={"Content-Disposition": f"attachment; filename=results.{output_format}"},
    )


@router.get(
    "/windows",
    dependencies=[limit_concurrency("export")],
    response_class=Response,
    responses={200: {"content": {_NPZ_MEDIA_TYPE: {}}}},
)
def export_windows(
    plant: Plant,
    machine: Annotated[Name, Query()],
    time_range: TimeRange,
    partitions: Annotated[
        Name, Query(description="recent, flagged, labelled or all, separated by commas.")
    ] = "all",
    answers_as_labels: bool = False,
) -> Response:
    """Return a machine's stored windows, as the `.npz` file of `fogward results --windows`."""
    arrays = load_export_arrays(
        plant.state_directory, ResultFilter([machine], *time_range), partitions, answers_as_labels
    )
    np.savez(buffer := io.BytesIO(), **arrays)
    headers = {"Content-Disposition": "attachment; filename=windows.npz"}
    return Response(buffer.getbuffer(), media_type=_NPZ_MEDIA_TYPE, headers=headers)


@router.post("/task-labels", dependencies=[require_role(Role.CLIENT), limit_concurrency("task")])
def label_task(body: TaskLabelsRequest, plant: Plant) -> TaskLabelsResponse:
    """Record the true classes of a task's windows. Needs the client role."""
    return TaskLabelsResponse(new_classes=plant.client.label_task(**body.model_dump()))
