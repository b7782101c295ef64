"""The base class of all source types: a reader thread, a window buffer and a health status."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from fognode.sources.config import SourceConfig, format_source_setting
from fognode.sources.row_counts import row_counts_to_proto
from fognode.sources.running_flag_monitor import RunningFlagMonitor
from fognode.sources.spool import Spool
from fognode.sources.window_buffer import WindowBuffer
from fognode.sources.window_context import WindowContext
from fognode.telemetry.thread_group import SOURCE_THREADS
from fognode.wire.retry import run_until_stopped
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.arrays import Floats, Windows
from pipelines.bundle import BundleManifest
from pipelines.data.dataset import ReadOptions
from pipelines.errors import Message

log = logging.getLogger(__name__)

RETRY_DELAY_S = 0.5
_FAILURE_GRACE_S = 5.0
"""How long a source must be unreachable before it is reported, so that a restart is not."""
_MAX_REPORTED_REJECTIONS = 5
_REJECTION_TTL_S = 600.0


class _Rejection(NamedTuple):
    text: str
    visible_from: float
    visible_until: float


@dataclass(frozen=True)
class SourceContext:
    machine: str
    role: str
    source: SourceConfig
    manifest: BundleManifest
    spool: Spool
    wake_worker: Callable[[], None]
    """Notifies the machine's `IngestWorker` of new data."""
    read_reference_windows: Callable[[], Windows]

    @property
    def read_options(self) -> ReadOptions:
        """The bundle's options, with the source's `running` and `good_quality`."""
        layout, source = self.manifest.layout, self.source
        return layout.model_copy(
            update={
                "running": source.running or layout.running,
                "good_quality": (*layout.good_quality, *source.good_quality),
            }
        )

    @property
    def wait_s(self) -> float:
        """The batching timeout, whose default is longer for single-step windows.

        With those, a stuck sensor is detectable only across a batch.
        """
        default_s = 2.0 if self.manifest.steps > 1 else 30.0
        return default_s if self.source.wait_s is None else self.source.wait_s


class SourceConnector(ABC):
    def __init__(self, context: SourceContext, default_silence_s: float) -> None:
        self.context = context
        self.buffer = WindowBuffer(WindowContext(context.spool, context.role, context.manifest))
        self.silence_s = context.source.silence_s or default_silence_s
        self._stopping = threading.Event()
        self._last_data_at = time.monotonic()
        self._silent_before_restart = bool(context.spool.get_offset(f"{context.role}/silent"))
        self._failure: tuple[str, float] | None = None
        self._rejections: dict[str, _Rejection] = {}
        self._silence_hint = ""
        """Describes the last unusable input. It is appended to the silence error."""
        self._flag_monitor = RunningFlagMonitor(
            context.read_options.running if context.source.verify_running else None,
            context.manifest.channels,
            context.read_reference_windows,
        )
        self._thread = threading.Thread(
            target=SOURCE_THREADS.include_thread()(run_until_stopped),
            args=(
                self._read_until_stopped,
                self._stopping,
                self._record_failure,
                self._get_retry_delay,
            ),
            name="fogward-source",
            daemon=True,
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the thread. One blocked on a share or socket is abandoned: it can commit nothing."""
        self._stopping.set()
        self._thread.join(1)

    def refill_buffer(self) -> None:  # noqa: B027
        """A hook that the `IngestWorker` calls before it reads `buffer`."""

    def get_error(self, now: float) -> str:
        """Return why the source yields no data at monotonic time `now`, or "" if healthy."""
        failure = self._failure
        if failure and (
            self._silent_before_restart or now - failure[1] >= min(_FAILURE_GRACE_S, self.silence_s)
        ):
            return failure[0]
        if not self.buffer.has_capacity():
            self._last_data_at = now
        if self._silent_before_restart or now - self._last_data_at > self.silence_s:
            silence_error = f"nothing usable from {self.name} for over {self.silence_s:g} s"
            hint = self._flag_monitor.contradiction or self._silence_hint
            return "; ".join(filter(None, [silence_error, hint]))
        return ""

    def get_rejections(self, now: float) -> list[str]:
        """Return the most recently rejected files or topics, each with its cause."""
        return [
            rejection.text
            for rejection in self._rejections.copy().values()
            if rejection.visible_from <= now < rejection.visible_until
        ][-_MAX_REPORTED_REJECTIONS:]

    def read_row_counts(self) -> pb.RowCounts:
        counts = self.context.spool.read_row_counts(self.context.role)
        return row_counts_to_proto(counts, self._count_uncommitted_rows())

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def _read_until_stopped(self) -> None:
        """Read input until `_stopping` is set. After an exception it is called again."""

    def _count_uncommitted_rows(self) -> int:
        """Return the number of rows that have arrived, and that the spool has not counted yet."""
        return self.buffer.count_uncommitted_rows()

    def _record_activity(self) -> None:
        self._last_data_at = time.monotonic()
        self._silent_before_restart, self._silence_hint = False, ""

    def _record_running_rows(self) -> None:
        """Record usable rows that the running flag does not exclude."""
        self._flag_monitor.clear_rows()
        self._record_activity()

    def _record_stopped_rows(self, x: Floats) -> None:
        """Record the rows `x`, (rows, channels), that the running flag excludes. `x` may be empty.

        They count as usable data unless their sensors show a running machine.
        """
        self._flag_monitor.add_stopped_rows(x)
        if not self._flag_monitor.contradiction:
            self._record_activity()

    def _record_rejection(self, input_name: str, cause: str, grace_s: float = 0.0) -> None:
        """Log a rejected input now, and report it in the status after `grace_s`."""
        text = Message(t"{input_name}: {cause}").render(format_source_setting)
        self._silence_hint = text[:600].encode(errors="replace").decode()
        now, previous = time.monotonic(), self._rejections.pop(input_name, None)
        if previous is None or previous.visible_until < now:
            previous = None
            log.warning(
                "cannot use %s", self._silence_hint, extra={"machine": self.context.machine}
            )
        visible_from = previous.visible_from if previous else now + grace_s
        self._rejections[input_name] = _Rejection(
            self._silence_hint, visible_from, now + grace_s + _REJECTION_TTL_S
        )
        if len(self._rejections) > 20 * _MAX_REPORTED_REJECTIONS:
            del self._rejections[next(iter(self._rejections))]

    def _record_failure(self, error: Exception) -> None:
        cause = f"{self.name}: {str(error) or type(error).__name__}"
        self._failure = cause, self._failure[1] if self._failure else time.monotonic()

    def _get_retry_delay(self, _: object) -> float:
        """Return `RETRY_DELAY_S` during the first 30 s of an outage, and 5 s afterwards."""
        return 5.0 if self._failure and time.monotonic() - self._failure[1] >= 30 else RETRY_DELAY_S
