"""The fog agent: connects to its gateway, and runs the inference requests that it receives.

One thread reads the stream and answers pings, one runs the pipelines, and one loads bundles. So a
long task does not make the node appear unresponsive, and a rollout blocks no task.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import tenacity

from fognode.agent_status import publish_agent_status
from fognode.bundle_cache import BundleCache
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.logging_config import configure_logging
from fognode.malloc_tuning import set_malloc_thresholds
from fognode.notifications.outbox import FILE_NAME as OUTBOX_FILE_NAME
from fognode.probes.scheduler import ProbeScheduler
from fognode.process_restart import restart_process, start_shutdown_timer
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.sources.source_manager import SourceManager
from fognode.telemetry.sampler import TelemetrySampler, TimedSample
from fognode.wire.errors import PlantError
from fognode.wire.framing import NodeCommandFrame, create_attach_stub
from fognode.wire.gateway_connection import GatewayConnection
from fognode.wire.identity import ALLOWS_CHAOS_HEADER, CACHED_BUNDLES_HEADER, UPTIME_HEADER
from fognode.wire.outbox import ThreadOutbox
from fognode.wire.tensors import to_tensor
from fognode.wire.transport import RECONNECT_DELAY_S, translate_rpc_errors
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.kinds import Mode

log = logging.getLogger(__name__)

_MAX_RECONNECT_DELAY_S = 2.0
_LINK_TIMEOUT_S = 5.0
"""The link is down after this long without a message. The gateway pings five times a second."""
_REVOKED_EXIT_STATUS = 2


class LocalHazardInjector(Protocol):
    """Applies injected hazards to the agent's node."""

    active_hazards: ActiveHazards

    def apply_hazard(self, hazard: pb.Hazard) -> None: ...

    def clear_hazards(self) -> None:
        """End all hazards. Called when the stream ends, which may lose the commands to end them."""

    def delay_messages(self, messages: Iterable[pb.NodeEvents]) -> Iterator[pb.NodeEvents]:
        """Yield the stream's outgoing `messages`, after any injected latency and loss."""


class Agent:
    """Without `hazard_injector` it does not send `ALLOWS_CHAOS_HEADER`, and ignores hazards."""

    def __init__(
        self,
        state_directory: Path,
        config_path: Path | None = None,
        hazard_injector: LocalHazardInjector | None = None,
    ) -> None:
        set_malloc_thresholds()
        configure_logging(logging.StreamHandler())
        self._connection = GatewayConnection(state_directory)
        self._hazard_injector = hazard_injector
        active_hazards = hazard_injector.active_hazards if hazard_injector else ActiveHazards()
        self._telemetry = TelemetrySampler(
            get_simulated_temperature_c=active_hazards.get_simulated_temperature_c
        )
        self._cache = BundleCache(state_directory / "bundles", self._connection.fetch_bundle)
        self._executor = InferenceExecutor(self._cache, self._telemetry, active_hazards)
        self._probe_scheduler = ProbeScheduler(self._executor)
        self._state_directory, self._config_path = state_directory, config_path
        self._alarm_feed = AlarmFeed(config_path is not None, self._connection.get_plant_time)
        self._source_manager = SourceManager(state_directory, self._executor, self._alarm_feed)
        self._last_frame_at, self._link_error = -math.inf, ""
        self._started_at, self._is_restarting = time.monotonic(), False

    def run_connection_loop(self) -> int:
        """Serve and reconnect until the agent's key is revoked, then return an exit status.

        If the gateway asks for a restart, this shuts down and replaces the process instead.
        """
        threading.Thread(
            target=self._connection.run_renewal_loop, args=(threading.Event(),), daemon=True
        ).start()
        threading.Thread(target=self._probe_scheduler.run_loop, name="probes", daemon=True).start()
        last_message = ""
        backoff = tenacity.wait_exponential(RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S)
        with (
            self._telemetry,
            self._run_notifier(),
            self._source_manager,
            publish_agent_status(self._state_directory, self._build_status),
        ):
            for attempt in tenacity.Retrying(wait=backoff):
                started_at = time.monotonic()
                error = self._run_stream()
                self._last_frame_at, self._link_error = -math.inf, error.message
                if error.code == "revoked" or self._is_restarting:
                    break
                # A stream that lasted this long was connected, so the backoff is reset.
                if time.monotonic() - started_at > _MAX_RECONNECT_DELAY_S:
                    attempt.retry_state.attempt_number, last_message = 1, ""
                if error.message != last_message:
                    log.warning("%s; reconnecting", error.message, extra={"code": error.code})
                last_message = error.message
                with attempt:
                    raise error
        if self._is_restarting:
            restart_process()
        log.error(error.message, extra={"code": error.code})
        return _REVOKED_EXIT_STATUS

    def _run_notifier(self) -> AbstractContextManager[None]:
        """Return the notifier. Without receivers, it only empties an earlier run's outbox."""
        if not (self._config_path or (self._state_directory / OUTBOX_FILE_NAME).exists()):
            return nullcontext()
        from fognode.agent_settings import read_notification_settings
        from fognode.notifications.agent_notifier import run_agent_notifier

        return run_agent_notifier(
            self._state_directory,
            read_notification_settings(self._config_path),
            self._alarm_feed,
            self._connection.relay_notification,
            self._is_connected,
        )

    def _is_connected(self) -> bool:
        return time.monotonic() - self._last_frame_at < _LINK_TIMEOUT_S

    def _build_status(self) -> pb.AgentStatus:
        sources = self._source_manager.list_source_statuses()
        if self._is_connected():
            return pb.AgentStatus(connected=True, sources=sources)
        link_error = self._link_error or f"the gateway at {self._connection.address} is silent"
        return pb.AgentStatus(link_error=link_error, sources=sources)

    def _run_stream(self) -> PlantError:
        """Serve one stream until it ends, and return the cause."""
        outbox: ThreadOutbox[pb.NodeEvents] = ThreadOutbox()
        work_queue = _start_worker_thread(self._executor.run_commands, outbox)
        bundle_queue = _start_worker_thread(self._handle_assignment, outbox)
        injector = self._hazard_injector
        headers = ((ALLOWS_CHAOS_HEADER, ",".join(Mode)),) if injector else ()
        messages = injector.delay_messages(outbox) if injector else iter(outbox)
        try:
            with (
                self._connection.open_channel() as channel,
                translate_rpc_errors(self._connection.address),
            ):
                self._connection.perform_handshake(channel)
                log.info("reached the gateway", extra={"address": self._connection.address})
                self._source_manager.handle_connect(
                    lambda message: outbox.put(message, message.ByteSize())
                )
                self._probe_scheduler.handle_connect(outbox)
                uptime_header = UPTIME_HEADER, f"{1000 * (time.monotonic() - self._started_at):.0f}"
                cache_header = CACHED_BUNDLES_HEADER, self._cache.format_digest_prefixes()
                metadata = *headers, uptime_header, cache_header
                stream = create_attach_stub(channel)(messages, metadata=metadata)
                self._dispatch_commands(stream, work_queue, bundle_queue, outbox)
            return PlantError("unreachable", "the gateway closed the stream")
        except PlantError as error:
            return error
        finally:
            self._source_manager.handle_disconnect()
            for queue in (work_queue, bundle_queue, outbox):
                queue.close()
            if self._hazard_injector:
                self._hazard_injector.clear_hazards()

    def _dispatch_commands(
        self,
        stream: Iterator[NodeCommandFrame],
        work_queue: ThreadOutbox[NodeCommandFrame],
        bundle_queue: ThreadOutbox[NodeCommandFrame],
        outbox: ThreadOutbox[pb.NodeEvents],
    ) -> None:
        # Each stream resends the whole backlog, since the previous one may have lost samples.
        reported_until = 0.0
        for frame in stream:
            commands = frame.message
            self._last_frame_at, self._link_error = time.monotonic(), ""
            if commands.pings:
                backlog = self._telemetry.get_samples_since(reported_until)
                reported_until = backlog[0].monotonic_time if backlog else reported_until
                outbox.put(pb.NodeEvents(pongs=[self._build_pong(commands.pings[-1], backlog)]))
            if commands.acked_task_ids:
                self._source_manager.handle_acks(list(commands.acked_task_ids))
            if commands.restart:
                self._is_restarting = True
                start_shutdown_timer()
                return
            if commands.load or commands.reload or commands.assignments:
                bundle_commands = pb.NodeCommands(
                    load=commands.load, reload=commands.reload, assignments=commands.assignments
                )
                bundle_queue.put(NodeCommandFrame(bundle_commands))
            if self._hazard_injector:
                for hazard in commands.hazards:
                    self._hazard_injector.apply_hazard(hazard)
            if commands.inference_requests or commands.probes:
                work_queue.put(frame, sum(map(len, frame.blobs)))

    def _build_pong(self, ping: int, backlog: list[TimedSample]) -> pb.Pong:
        return pb.Pong(
            ping=ping,
            uninterrupted_uptime_s=self._telemetry.get_uninterrupted_uptime_s(),
            samples=to_tensor([entry.sample for entry in backlog]),
            sampled_at=[entry.unix_time for entry in backlog],
        )

    def _handle_assignment(self, frame: NodeCommandFrame) -> Iterator[pb.NodeEvents]:
        if assignments := frame.message.assignments:
            self._source_manager.set_assignment(assignments[-1])
        return self._executor.sync_bundles(frame.message)


def _start_worker_thread(
    handler: Callable[[NodeCommandFrame], Iterator[pb.NodeEvents]],
    outbox: ThreadOutbox[pb.NodeEvents],
) -> ThreadOutbox[NodeCommandFrame]:
    """Return the inbox of a new thread that runs `handler` on each frame until the inbox closes."""
    inbox: ThreadOutbox[NodeCommandFrame] = ThreadOutbox()

    def process_commands() -> None:
        try:
            for frame in inbox:
                for reply in handler(frame):
                    outbox.put(reply, reply.ByteSize())
        except Exception:
            log.exception("cannot process the gateway's commands")
            outbox.close()  # Ends the stream, so that the gateway reassigns the tasks immediately.

    threading.Thread(target=process_commands, daemon=True).start()
    return inbox
