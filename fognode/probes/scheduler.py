"""Runs an agent's scheduled probes, whether or not it is connected, and sends their reports."""

import logging
import time
from typing import NoReturn

from fognode.executor import InferenceExecutor
from fognode.probes.monitor import SCHEDULE_INTERVAL_S
from fognode.wire.outbox import ThreadOutbox
from fognode.wire.v1 import fogward_pb2 as pb

log = logging.getLogger(__name__)


class ProbeScheduler:
    def __init__(self, executor: InferenceExecutor) -> None:
        self._executor, self._monitor = executor, executor.probe_monitor
        self._outbox: ThreadOutbox[pb.NodeEvents] | None = None

    def handle_connect(self, outbox: ThreadOutbox[pb.NodeEvents]) -> None:
        """Report to `outbox`, starting with the revocations that the last stream may have lost."""
        self._outbox = outbox
        if revocations := self._monitor.list_revocations():
            outbox.put(pb.NodeEvents(probe_revocations=revocations))

    def run_loop(self) -> NoReturn:
        while True:
            self._monitor.has_events.wait(self._monitor.get_seconds_until_due())
            try:
                events = self._executor.run_due_probes()
            except Exception:
                log.exception("cannot run a scheduled probe")
                time.sleep(SCHEDULE_INTERVAL_S)
                continue
            if self._outbox and events.ByteSize():
                self._outbox.put(events, events.ByteSize())
