"""Prints one line for each demo event and, on a TTY, a live table of each machine's macro F1."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from experiments.campaign.report import formatting
from experiments.testbed.ground_truth import InjectionInterval
from experiments.testbed.task_generator import LabelledBatch
from experiments.testbed.testbed import FuturesByPolicy, PlantTestbed
from fognode.wire.result import Result
from orchestrator.core.shadow_names import get_base_name
from orchestrator.history import reader
from orchestrator.history.database import open_directory_history
from orchestrator.monitoring.formatting import describe_findings
from pipelines.metrics import compute_macro_f1

_POLL_INTERVAL_S = 0.25
_EVENT_COLOURS = {
    "hazard": "yellow",
    "cleared": "yellow",
    "diagnosed": "magenta",
    "mitigated": "blue",
    "undone": "green",
}


class LiveView:
    def __init__(
        self, testbed: PlantTestbed, console: Console, history: sqlite3.Connection
    ) -> None:
        self._testbed, self._console, self._history = testbed, console, history
        self._started_at = self._polled_at = time.time()
        self.duration_s = 1.0
        self._hazards: dict[str, str] = {}
        self._latest_results: dict[tuple[str, str], tuple[float, Result | None]] = {}
        self._printed_keys: set[object] = set()

    def report_injection(self, interval: InjectionInterval) -> None:
        (injection,) = interval.injections
        self._hazards[interval.machine] = injection.kind
        text = f"{interval.machine}: {injection.kind}: {injection.description}"
        self._print_event(interval.started_at, "hazard", text)

    def report_hazards_cleared(self) -> None:
        self.print_new_events()
        self._print_event(time.time(), "cleared", ", ".join(dict.fromkeys(self._hazards.values())))
        self._hazards = {}

    def track_batch(self, machine: str, batch: LabelledBatch, futures: FuturesByPolicy) -> None:
        for policy, future in futures.items():
            future.add_done_callback(partial(self._record_result, machine, policy, batch))
        if time.time() - self._polled_at > _POLL_INTERVAL_S:
            self.print_new_events()

    def print_new_events(self) -> None:
        """Print the incidents and mitigations that the history has gained since the last call.

        An incident is printed again if the kinds of its findings change.
        """
        self._polled_at = time.time()
        events: dict[object, tuple[float, str, str]] = {}
        for incident in reader.read_incidents(self._history):
            text = f"{get_base_name(incident.subject)}: {describe_findings(incident.findings)}"
            event_time = (
                self._polled_at if incident.id in self._printed_keys else incident.opened_at
            )
            events[incident.id, *sorted(finding.kind for finding in incident.findings)] = (
                event_time,
                "diagnosed",
                text,
            )
            self._printed_keys.add(incident.id)
        for record in reader.read_mitigations(self._history):
            text = formatting.format_action(record.mitigation)
            events[record.mitigation, "applied"] = record.applied_at, "mitigated", text
            if record.undone_at:
                events[record.mitigation, "undone"] = record.undone_at, "undone", text
        for event in sorted(
            event for key, event in events.items() if key not in self._printed_keys
        ):
            self._print_event(*event)
        self._printed_keys.update(events)

    def __rich__(self) -> Group:
        policies, now = list(self._testbed.config.policies)[::-1], time.time()
        f1_headers = (f"F1, policy {policy}" for policy in policies)
        table = Table(
            "machine", "hazard", *f1_headers, "status", "node", box=None, header_style="dim"
        )
        for machine in self._testbed.task_generators:
            latest_results = [
                self._latest_results.get((machine, policy), (0.0, None)) for policy in policies
            ]
            result = latest_results[0][1]
            table.add_row(
                Text(machine),
                Text(f"{self._hazards.get(machine, ''):17}", "yellow"),
                *(self._render_gauge(f1) for f1, _ in latest_results),
                f"{result.status if result else '':9}",
                result.node if result else "",
            )
        return Group("", table, ProgressBar(self.duration_s, now - self._started_at, width=76))

    def _render_gauge(self, f1: float) -> Text:
        colour = "green" if f1 >= self._testbed.config.parameters.threshold else "red"
        return Text(f"{f1:.2f} " + "\N{BLACK SQUARE}" * round(10 * f1), colour)

    def _record_result(
        self, machine: str, policy: str, batch: LabelledBatch, future: Future[Result]
    ) -> None:
        if future.exception():
            self._latest_results[machine, policy] = 0.0, None
        else:
            macro_f1 = compute_macro_f1(batch.true_classes, future.result().classes)
            self._latest_results[machine, policy] = macro_f1, future.result()

    def _print_event(self, event_time: float, event_type: str, text: str) -> None:
        timestamp = f"{event_time - self._started_at:5.1f} s  "
        self._console.print(
            Text.assemble(
                (timestamp, "dim"), (f"{event_type:10}", _EVENT_COLOURS[event_type]), text
            ),
            soft_wrap=True,
        )


@contextlib.contextmanager
def show_live_view(testbed: PlantTestbed, console: Console) -> Iterator[LiveView]:
    with open_directory_history(testbed.run_directory) as history:
        view = LiveView(testbed, console, history)
        with Live(view, console=console, refresh_per_second=5, transient=True):
            yield view
        view.print_new_events()
