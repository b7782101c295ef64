"""`fogward explain`: prints a machine's sensors, or the timeline of a task, alarm or incident."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from fogward.options import JsonOption
from fogward.remote_options import PlantTarget, add_plant_options


@add_plant_options()
def run_explain(
    record_id: Annotated[
        str,
        typer.Argument(
            metavar="ID", description="A machine's name, or a task, alarm or incident id."
        ),
    ],
    plant: PlantTarget,
    as_json: JsonOption = False,
) -> None:
    """Show a machine's sensors, or the timeline of a task, an alarm or an incident.

    The gateway need not be running.
    """
    if isinstance(plant, Path):
        from fognode.wire.state_directory import PeerRole, validate_state_directory
        from orchestrator.monitoring.timeline import build_timeline, serialize_timeline

        validate_state_directory(plant, PeerRole.OPERATOR)
        document = serialize_timeline(build_timeline(plant, record_id))
    else:
        document = plant.get_json("explanation", id=record_id)
    print(json.dumps(document) if as_json else _format_timeline(document))


def _format_timeline(document: dict[str, Any]) -> str:
    from orchestrator.monitoring import formatting

    times = [datetime.fromisoformat(event["at"]).timestamp() for event in document["events"]]
    lines, is_machine = [document["summary"]], document["type"] == "machine"
    if is_machine and (sensors := document["machine"]["sensors"]):
        lines += ["", *_format_sensors(sensors)]
    if times:
        start_time = formatting.format_local_time(times[0])
        lines += ["", f"From {start_time} {formatting.get_timezone_name()}:"]
    lines += [
        f"{'+' + formatting.format_duration(timestamp - times[0]):>10}  {event['text']}"
        for timestamp, event in zip(times, document["events"], strict=True)
    ]
    if document["related"]:
        lines += ["", f"Alarms and incidents open {'now' if is_machine else 'at about that time'}:"]
        lines += [
            f"  {alert['type']} {alert['id']}: {alert['summary']}" for alert in document["related"]
        ]
    return "\n".join(map(formatting.escape_unprintable, lines))


def _format_sensors(sensors: list[dict[str, Any]]) -> list[str]:
    """Return a table of the sensors. It omits those with no value and no remark."""
    rows = [("sensor", "statistic", "value", "expected", "")]
    for sensor in sensors:
        value, low, high = sensor["value"], sensor["expected_low"], sensor["expected_high"]
        remark = "disabled" if sensor["disabled"] else "deviates" if sensor["deviant"] else ""
        if value is not None or remark:
            expected = "-" if low is None or high is None else f"{low:.5g} to {high:.5g}"
            value_text = "-" if value is None else f"{value:.5g}"
            rows.append((sensor["channel"], sensor["statistic"], value_text, expected, remark))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    if omitted_count := len(sensors) + 1 - len(rows):
        lines.append(f"Other sensors, whose values are missing or not stored here: {omitted_count}")
    return lines if len(rows) > 1 else lines[1:]
