"""The console's pages. They only read: each form posts to a route of the HTTP API."""

import sqlite3
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import Response
from fastapi.staticfiles import StaticFiles

from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.history.alerts import ALERT_TYPES, Alert, AlertType, find_alert
from orchestrator.history.database import open_directory_history
from orchestrator.history.operator_actions import list_actions
from orchestrator.http import access, errors, stored_reports
from orchestrator.http.console import machine_charts
from orchestrator.http.console.alert_views import build_alert_view, list_closed_alerts
from orchestrator.http.console.fleet_view import FleetView, build_fleet_view
from orchestrator.http.console.incident_chart import build_incident_chart
from orchestrator.http.console.node_metrics import METRIC_GROUPS, RuntimeRecorder
from orchestrator.http.console.rendering import render_page
from orchestrator.http.context import Plant
from orchestrator.monitoring.expected_ranges import load_range_model
from orchestrator.monitoring.node_runtime import decode_throttling_flags
from orchestrator.monitoring.snapshot import take_snapshot
from orchestrator.monitoring.timeline import build_timeline
from pipelines.alarms import Alarm
from pipelines.kinds import MODES_BY_KIND, Layer

MAX_LISTED_ROWS = 50
"""The length of a list on the Fleet page, until all rows are asked for, and on the Log page."""
_MAX_RECENT_ROWS = 8
_PERIODS_S = {"latest": None, "hour": 3600, "day": 86_400, "week": 604_800, "month": 2_592_000}

router = APIRouter(include_in_schema=False)


def mount_console(app: FastAPI) -> None:
    app.state.runtime_recorder = RuntimeRecorder()
    app.include_router(router)
    app.mount("/assets", StaticFiles(packages=[("orchestrator.http.console", "assets")]))
    for error_type in errors.HANDLED_ERRORS:
        app.add_exception_handler(error_type, _build_error_response)


async def _build_error_response(request: Request, error: Exception) -> Response:
    if request.method != "GET" or not access.accepts_html(request):
        return await errors.build_error_response(request, error)
    status, body = errors.describe_error(error)
    return render_page(request, "error", status, title=HTTPStatus(status).phrase, error=body.error)


def _open_database(plant: Plant) -> Iterator[sqlite3.Connection]:
    with open_directory_history(plant.state_directory) as database:
        yield database


Database = Annotated[sqlite3.Connection, Depends(_open_database)]


def _read_fleet(request: Request, plant: Plant, database: Database) -> FleetView:
    fleet = build_fleet_view(database, take_snapshot(plant.state_directory, plant.client))
    request.app.state.runtime_recorder.record_samples(fleet.nodes, fleet.snapshot.taken_at)
    return fleet


Fleet = Annotated[FleetView, Depends(_read_fleet)]
AlertId = Annotated[str, Query(alias="id")]


@router.get(access.LOGIN_PATH)
def show_login(
    request: Request, next_path: Annotated[str, Query(alias="next")] = "/", error: str = ""
) -> Response:
    return render_page(request, "login", next_path=next_path, error=error)


@router.get("/")
def show_fleet(
    request: Request,
    fleet: Fleet,
    search: str = "",
    shows_all: Annotated[bool, Query(alias="all")] = False,
) -> Response:
    return render_page(
        request,
        "fleet",
        fleet=fleet,
        machines=[
            machine
            for name, machine in fleet.machines.items()
            if search.strip().casefold() in name.casefold()
        ],
        search=search,
        layers=list(Layer),
        row_limit=None if shows_all else MAX_LISTED_ROWS,
    )


@router.get("/machine")
def show_machine(
    request: Request,
    plant: Plant,
    database: Database,
    fleet: Fleet,
    name: str,
    period: Literal["latest", "hour", "day", "week", "month"] = "latest",
    alarm_id: Annotated[str | None, Query(alias="alarm")] = None,
    sensor_page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    machine, now = _get_by_name(fleet.machines, "machine", name), fleet.snapshot.taken_at
    alarm = _get_alert(database, "alarm", alarm_id, name).details if alarm_id else None
    assert alarm is None or isinstance(alarm, Alarm)
    sample = (
        machine_charts.read_alarm_results(database, alarm, now)
        if alarm
        else machine_charts.read_period_results(database, name, _PERIODS_S[period], now)
    )
    model = load_range_model(plant.state_directory, machine.status.bundle)
    closed_alerts = [
        view
        for alert_type in ALERT_TYPES
        for view in list_closed_alerts(database, alert_type, name, _MAX_RECENT_ROWS, now)
    ]
    charts = machine_charts.build_machine_charts(
        plant.state_directory, database, machine, model, sample, sensor_page, alarm
    )
    channels = machine_charts.select_page(model.manifest.channels, sensor_page)
    return render_page(
        request,
        "machine",
        fleet=fleet,
        machine=machine,
        manifest=model.manifest,
        charts=charts,
        sensors=charts.sensors if charts else map(machine_charts.SensorChart, channels),
        periods=_PERIODS_S,
        period=period,
        alarm_id=alarm_id,
        sensor_page=sensor_page,
        sensor_page_count=-(-len(model.manifest.channels) // machine_charts.SENSORS_PER_PAGE),
        closed_alerts=closed_alerts,
        actions=list_actions(database, machine=name, limit=_MAX_RECENT_ROWS),
    )


@router.get("/node")
def show_node(request: Request, database: Database, fleet: Fleet, name: str) -> Response:
    node, now = _get_by_name(fleet.nodes, "node", name), fleet.snapshot.taken_at
    return render_page(
        request,
        "node",
        fleet=fleet,
        node=node,
        metric_charts=request.app.state.runtime_recorder.build_charts(node, now),
        metric_groups=METRIC_GROUPS,
        throttling_flags=decode_throttling_flags(node.runtime),
        closed_alerts=list_closed_alerts(database, "incident", name, _MAX_RECENT_ROWS, now),
    )


@router.get("/alarm")
def show_alarm(
    request: Request, plant: Plant, database: Database, fleet: Fleet, alarm_id: AlertId
) -> Response:
    view = build_alert_view(database, _get_alert(database, "alarm", alarm_id), time.time())
    timeline = build_timeline(plant.state_directory, alarm_id)
    return render_page(request, "alarm", fleet=fleet, view=view, timeline=timeline)


@router.get("/incident")
def show_incident(
    request: Request, plant: Plant, database: Database, fleet: Fleet, incident_id: AlertId
) -> Response:
    alert, now = _get_alert(database, "incident", incident_id), time.time()
    curve, layout = build_incident_chart(database, alert, now)
    return render_page(
        request,
        "incident",
        fleet=fleet,
        view=build_alert_view(database, alert, now),
        timeline=build_timeline(plant.state_directory, incident_id),
        curve=curve,
        layout=layout,
    )


@router.get("/log")
def show_log(request: Request, database: Database, fleet: Fleet) -> Response:
    alarms, incidents = (
        list_closed_alerts(database, alert_type, None, MAX_LISTED_ROWS, time.time())
        for alert_type in ALERT_TYPES
    )
    actions = list_actions(database, limit=MAX_LISTED_ROWS)
    return render_page(
        request,
        "log",
        fleet=fleet,
        alarms=alarms,
        incidents=incidents,
        actions=actions,
        row_limit=MAX_LISTED_ROWS,
    )


@router.get("/drills")
def show_drills(request: Request, fleet: Fleet) -> Response:
    return render_page(
        request,
        "drills",
        fleet=fleet,
        modes_by_kind=MODES_BY_KIND,
        cloud_node=CLOUD_NODE,
    )


@router.get("/reports")
def show_reports(request: Request, plant: Plant, fleet: Fleet) -> Response:
    return render_page(request, "reports", fleet=fleet, reports=stored_reports.list_reports(plant))


def _get_by_name[View](views: Mapping[str, View], noun: str, name: str) -> View:
    if name not in views:
        raise HTTPException(
            HTTPStatus.NOT_FOUND, f"The plant has no {noun} {name!r}. It may have been removed."
        )
    return views[name]


def _get_alert(
    database: sqlite3.Connection, alert_type: AlertType, alert_id: str, subject: str | None = None
) -> Alert:
    alert = find_alert(database, alert_id)
    if not alert or alert.alert_type != alert_type or subject not in (None, alert.subject):
        raise HTTPException(
            HTTPStatus.NOT_FOUND,
            f"The history has no {alert_type} {alert_id!r}. It may be older than the retention.",
        )
    return alert
