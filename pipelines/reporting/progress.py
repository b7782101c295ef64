"""Reports progress and time remaining: a bar on a terminal, and periodic lines otherwise."""

import contextlib
import time
from collections.abc import Callable, Generator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_S = 15.0
_MIN_ESTIMATE_FRACTION = 0.05
"""Below this, start-up dominates the elapsed time, so extrapolating it is meaningless."""


@contextlib.contextmanager
def show_progress_bar(console: Console | None = None) -> Generator[Callable[[str, float], None]]:
    """Yield a callback that takes the stage's name and the completed fraction, from 0 to 1.

    `console` defaults to standard error.
    """
    console = console or Console(stderr=True)
    stage_column = TextColumn("{task.description}", markup=False)
    columns = stage_column, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    started_at = printed_at = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=1)

        def report_progress(stage: str, fraction: float) -> None:
            nonlocal printed_at
            bar.update(task, description=stage, completed=fraction)
            now = time.monotonic()
            if not console.is_terminal and now - printed_at > _LOG_INTERVAL_S:
                printed_at = now
                console.print(format_progress(stage, fraction, now - started_at), markup=False)

        yield report_progress


def format_progress(stage: str, fraction: float, elapsed_s: float) -> str:
    if fraction < _MIN_ESTIMATE_FRACTION:
        return f"{stage}: {fraction:.0%}"
    remaining = timedelta(seconds=round(elapsed_s * (1 - fraction) / fraction))
    return f"{stage}: {fraction:.0%}, about {remaining} left"
