"""Renders the `fogward status` document for a terminal, with the problems first."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from orchestrator.core.dispatch import CLOUD_NODE
from orchestrator.monitoring.formatting import escape_unprintable, format_duration
from orchestrator.monitoring.serializers import JsonObject
from pipelines.formatting import format_count

_NODE_COLOURS = {"ready": "green", "silent": "red", "gone": "red"}
_RESTRICTION_COLOURS = {"quarantined": "red", "avoided": "yellow"}
_LOW_HEADROOM_BYTES = 64e6
_IMPAIRMENT_SIGNS = {
    "memory_growth_bytes": (50e6, 1e-6, "its memory has grown by {:,.0f} MB"),
    "host_cpu_percent": (90, 1, "host CPU {:.0f}%"),
    "cgroup_throttled_percent": (25, 1, "at its CPU quota {:.0f}% of the time"),
    "cpu_pressure_percent": (50, 1, "CPU pressure {:.0f}%"),
    "memory_pressure_percent": (10, 1, "memory pressure {:.0f}%"),
    "io_pressure_percent": (25, 1, "I/O pressure {:.0f}%"),
}
"""By runtime metric: the minimum value that is shown, the scale to its unit, and its text."""
_EMPTY_CELL = "-"
_SPOOL_WARNING_THRESHOLD = 10


def render_status(status: JsonObject) -> Group:
    renderer = _StatusRenderer(status)
    return Group(
        *(renderer.render_agent_sections() if "agent" in status else renderer.render_sections())
    )


def render_sources(
    machines: Sequence[JsonObject], incidents: Sequence[JsonObject] = ()
) -> Iterator[RenderableType]:
    """Yield each source's row counts, its backlog, and its errors that are not in `incidents`."""
    reported = {
        (incident["subject"], finding["evidence"])
        for incident in incidents
        for finding in incident["findings"]
    }
    table = _build_table("source", "rows received ", "predicted ", "waiting ", "dropped")
    warnings = []
    for machine in machines:
        for source in machine.get("sources", ()):
            label = f"{machine['name']}'s {'standby' if source['standby'] else 'source'}"
            if rows := source["rows"]:
                counts = (f"{rows[key]:,}" for key in ("received", "predicted", "waiting"))
                dropped = (f"{count:,} {reason}" for reason, count in rows["dropped"].items())
                table.add_row(_build_text(label), *counts, _build_text(", ".join(dropped) or 0))
            for cause in (source["trouble"], *source["rejected"]):
                if cause and (machine["name"], cause) not in reported:
                    warnings.append(f"{label}: {cause}")
            if source["waiting"] > _SPOOL_WARNING_THRESHOLD:
                warnings.append(f"{label} has {source['waiting']:,} in its spool")
    if table.row_count:
        yield from ("", table)
    yield from (_indent_text(warning, "yellow") for warning in warnings)


def _build_text(content: object, style: str = "") -> Text:
    """Return `content` as literal text: neither markup nor control characters take effect."""
    return Text(escape_unprintable(str(content)), style)


def _build_table(*headers: str) -> Table:
    """Return an empty table. A header with a trailing space marks a right-aligned column."""
    columns = (
        Column(header.strip(), justify="right" if header[-1] == " " else "left", overflow="fold")
        for header in headers
    )
    return Table(*columns, box=None, pad_edge=False)


class _StatusRenderer:
    def __init__(self, status: JsonObject) -> None:
        self._status = status
        self._is_gateway_up = status["gateway"] == "up"

    def render_sections(self) -> Iterator[RenderableType]:
        status = self._status
        yield from self._render_gateway()
        if "alarms" in status:
            yield from self._render_alerts("Alarms", status["alarms"])
            yield from self._render_alerts("Incidents", status["incidents"])
        else:
            yield _build_text(
                "Alarms and incidents are shown only for the plant's state directory."
            )
        if disablings := status.get("disabled_channels"):
            yield from ("", _build_text("Channels out of service", "bold"))
            for action in disablings:
                text = self._describe_action(
                    f"{action['machine']}, {action['target']}: disabled", action
                )
                yield _indent_text(text, "yellow")
        if status["machines"]:
            yield from ("", *self._render_machines())
        if status["nodes"]:
            yield from ("", *self._render_nodes())
        if rollouts := status.get("rollouts"):
            yield from ("", _build_text("Latest rollouts", "bold"))
            for rollout in rollouts:
                age = self._format_relative_time(rollout["at"])
                yield _indent_text(
                    f"{rollout['machine']}, {age}: {rollout['summary']}",
                    "" if rollout["state"] == "in_service" else "yellow",
                )

    def render_agent_sections(self) -> Iterator[RenderableType]:
        status = self._status
        if self._is_gateway_up:
            yield _build_text(f"The agent is connected to the gateway at {status['address']}.")
        elif status["agent"] == "running":
            yield _build_text("The agent is running, with no link to the gateway.", "bold red")
            yield _build_text(status["trouble"], "dim")
        else:
            yield _build_text(
                f"The agent is {status['agent']}. The rest may be out of date.", "bold red"
            )
        yield from self._render_backlogs()
        yield from self._render_alerts("Alarms", status["alarms"])
        if not status["machines"]:
            yield from ("", _build_text("No source is assigned to this agent."))
            return
        table = _build_table("machine", "bundle")
        for machine in status["machines"]:
            table.add_row(_build_text(machine["name"]), _build_text(machine["bundle"][:12]))
        yield from ("", table, *render_sources(status["machines"]))

    def _format_age(self, timestamp: str) -> str:
        difference = datetime.fromisoformat(self._status["at"]) - datetime.fromisoformat(timestamp)
        return format_duration(abs(difference.total_seconds()))

    def _format_relative_time(self, timestamp: str | None) -> str:
        return f"{self._format_age(timestamp)} ago" if timestamp else _EMPTY_CELL

    def _describe_action(self, verb: str, action: JsonObject) -> str:
        text = f"{verb} by {action['actor']} {self._format_relative_time(action['at'])}"
        return f"{text}: {action['note']}" if action["note"] else text

    def _render_gateway(self) -> Iterator[Text]:
        status = self._status
        if self._is_gateway_up:
            yield _build_text(
                f"The gateway has been up for {self._format_age(status['started_at'])}, "
                f"with {format_count(status['open_tasks'], 'task')} open."
            )
            if status["trouble"]:
                yield _build_text(
                    f"The history is unwritable, so tasks are rejected: {status['trouble']}",
                    "bold red",
                )
        else:
            yield _build_text(
                "The gateway is down: it does not respond. Is `fogward serve` running?", "bold red"
            )
            yield _build_text(status["trouble"], "dim")
            if "last_result_at" in status:
                last_result_at = status["last_result_at"]
                last_result_text = (
                    f"Its last result is from {self._format_relative_time(last_result_at)}."
                    if last_result_at
                    else "It has no results."
                )
                yield _build_text(
                    f"The rest is from the history, and may be out of date. {last_result_text}"
                )
        yield from self._render_backlogs()
        for injection in status.get("drills", ()):
            remaining = self._format_age(injection["ends_at"])
            yield _build_text(
                f"Drill: {injection['kind']} on {injection['subject']}, for another {remaining}.",
                "cyan",
            )

    def _render_backlogs(self) -> Iterator[Text]:
        for receiver, backlog in self._status.get("undelivered_notices", {}).items():
            yield _build_text(
                f"Undelivered: {format_count(backlog['count'], 'notification')} for the {receiver} "
                f"receiver, the oldest from {self._format_relative_time(backlog['oldest_at'])}.",
                "yellow",
            )

    def _render_alerts(self, title: str, alerts: list[JsonObject]) -> Iterator[RenderableType]:
        yield ""
        yield (
            _build_text(title, "bold")
            if alerts
            else _build_text(f"No open {title.lower()}.", "green")
        )
        for alert in sorted(alerts, key=lambda alert: bool(_get_alert_tag(alert))):
            tag = _get_alert_tag(alert)
            subject = alert.get("machine") or alert["subject"]
            heading = (
                f"{f'({tag}) ' if tag else ''}{subject}, for {self._format_age(alert['opened_at'])}"
            )
            yield _indent_text(f"{heading}: {alert['summary']}", "cyan" if tag else "red")
            for mitigation in alert.get("mitigations", ()):
                if not mitigation["undone_at"]:
                    yield _indent_text(f"Fogward {mitigation['summary']}", indent_width=4)
            if action := alert.get("acknowledged"):
                yield _indent_text(self._describe_action("Acknowledged", action), indent_width=4)
            if action := alert.get("shelved"):
                verb = f"Shelved for another {self._format_age(action['shelved_until'])},"
                yield _indent_text(self._describe_action(verb, action), indent_width=4)
            yield _indent_text(f"id {alert['id']}", "dim", indent_width=4)

    def _render_machines(self) -> Iterator[RenderableType]:
        activity_headers = (
            ["answered ", "untrusted ", "est. F1 ", "errors ", "last answer "]
            if self._is_gateway_up
            else []
        )
        table = _build_table("machine", "bundle", "policy", *activity_headers)
        for machine in self._status["machines"]:
            cells = [machine["name"], machine["bundle"][:12], machine["policy"]]
            if self._is_gateway_up:
                window_count = sum(machine["windows"].values())
                cells += [
                    f"{machine['answered']:,}",
                    f"{machine['windows']['untrusted'] / window_count:.1%}"
                    if window_count
                    else _EMPTY_CELL,
                    _EMPTY_CELL if (f1 := machine["estimated_f1"]) is None else f"{f1:.2f}",
                    f"{sum(machine['errors'].values()):,}",
                    self._format_relative_time(machine["answered_at"]),
                ]
            table.add_row(*map(_build_text, cells))
        yield table
        yield from render_sources(self._status["machines"], self._status.get("incidents", ()))

    def _render_nodes(self) -> Iterator[RenderableType]:
        nodes = self._status["nodes"]
        if not self._is_gateway_up:
            table = _build_table("node", "last known state", "since ")
            for node in nodes:
                table.add_row(
                    _build_text(node["name"]),
                    _build_text(node["last_state"]),
                    self._format_relative_time(node["since"]),
                )
            yield table
            return
        table = _build_table("node", "state", "ping ", "CPU ", "memory ", "temperature ", "tasks ")
        for node in nodes:
            is_connected = node["state"] != "gone"
            runtime = node["runtime"] if is_connected else {}
            units = [("cpu_percent", "%"), ("memory_percent", "%"), ("temperature_c", " °C")]
            if "simulated_temperature_c" in runtime:
                units[-1] = "simulated_temperature_c", " °C (simulated)"
            restrictions = [key for key in _RESTRICTION_COLOURS if node[key]][:1]
            colour = _NODE_COLOURS.get(node["state"], "yellow")
            if restrictions and colour != "red":
                colour = _RESTRICTION_COLOURS[restrictions[0]]
            table.add_row(
                _build_text(node["name"]),
                _build_text(", ".join([node["state"], *restrictions]), colour),
                format_duration(node["round_trip_s"])
                if is_connected and node["name"] != CLOUD_NODE
                else _EMPTY_CELL,
                *(
                    f"{runtime[key]:.0f}{unit}" if key in runtime else _EMPTY_CELL
                    for key, unit in units
                ),
                str(node["open_attempts"]),
            )
        yield table
        subjects = {incident["subject"] for incident in self._status.get("incidents", ())}
        for node in nodes:
            is_impaired = node["name"] in subjects or node["quarantined"] or node["avoided"]
            signs = "; ".join(_iter_node_signs(node, is_impaired=is_impaired))
            for text in filter(None, (node["trouble"], signs)):
                yield _indent_text(f"{node['name']}: {text}", "yellow")


def _iter_node_signs(node: JsonObject, *, is_impaired: bool) -> Iterator[str]:
    """Yield the abnormal values of `node`. Those that a load peak explains need `is_impaired`."""
    if node["state"] == "gone":
        return
    runtime = node["runtime"]
    if flags := node["throttling"]:
        yield f"its firmware reports {', '.join(flags).replace('_', ' ')}"
    if (headroom_bytes := runtime.get("memory_headroom_bytes", math.inf)) < _LOW_HEADROOM_BYTES:
        yield f"{max(headroom_bytes, 0) / 1e6:,.0f} MB of memory left"
    if not is_impaired:
        return
    for key, (min_value, scale, template) in _IMPAIRMENT_SIGNS.items():
        if runtime.get(key, 0) >= min_value:
            yield template.format(runtime[key] * scale)
    for key, noun in (("failed_probes", "failed probe"), ("hedged_attempts", "late attempt")):
        if node[key]:
            yield f"{format_count(node[key], noun)} so far"


def _get_alert_tag(alert: JsonObject) -> str:
    return "drill" if alert["drill"] else "advice" if alert.get("topic") == "balance" else ""


def _indent_text(content: str, style: str = "", indent_width: int = 2) -> Padding:
    return Padding(_build_text(content, style), (0, 0, 0, indent_width), expand=False)
