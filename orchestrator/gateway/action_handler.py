"""Validates and performs operators' actions, and records each with its actor and time.

The history is the only store of their effects: each machine's overrides are read back from it after
every action, exactly as after a restart.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from dataclasses import replace

from fognode.notifications.messages import list_alarm_facts
from fognode.window_labels import LabelPeriod
from fognode.window_store import WindowStore
from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_ID_LENGTH
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.alarm_recorder import AlarmRecorder
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.label_validation import normalize_labels
from orchestrator.gateway.plant_reload import ReloadCoordinator
from orchestrator.gateway.rollout import RolloutManager
from orchestrator.history import operator_actions
from orchestrator.history.alerts import find_alert
from orchestrator.history.operator_actions import ActionKind, OperatorAction
from orchestrator.history.writer import HistoryWriter
from orchestrator.monitoring.formatting import describe_reload, format_duration
from orchestrator.serving.operator_actions import MAX_NOTE_LENGTH, MAX_SHELVE_S
from pipelines.alarms import Alarm
from pipelines.data.name_matching import find_name_index, format_list
from pipelines.errors import InputError
from pipelines.formatting import format_count, format_iso_timestamp

log = logging.getLogger(__name__)


class OperatorActionHandler:
    def __init__(
        self,
        bundles: BundleRegistry,
        alarms: AlarmRecorder,
        rollouts: RolloutManager,
        reloads: ReloadCoordinator,
        window_store: WindowStore,
        history: HistoryWriter,
        clock: Callable[[], float],
    ) -> None:
        self._bundles, self._alarms, self._window_store = bundles, alarms, window_store
        self._rollouts, self._reloads = rollouts, reloads
        self._history, self._database, self._clock = history, history.read_connection, clock
        self._lock = asyncio.Lock()
        """Each action reads what the earlier ones have committed."""
        for (machine,) in self._database.execute(
            "SELECT DISTINCT machine FROM operator_actions WHERE machine != ''"
        ).fetchall():
            self._load_overrides(machine)

    async def perform_action(self, request: pb.ActionRequest) -> OperatorAction:
        """Return the committed record of the action, or raise `PlantError` and change nothing."""
        if not request.actor.strip() or len(request.actor) > MAX_ID_LENGTH:
            raise PlantError("bad_action", f"the actor must have 1 to {MAX_ID_LENGTH} characters")
        if len(request.note) > MAX_NOTE_LENGTH:
            raise PlantError(
                "bad_action",
                f"a note has at most {MAX_NOTE_LENGTH:,} characters, not {len(request.note):,}",
            )
        self._history.commits.check_writable()
        action: OperatorAction | None = None
        # These two may take minutes, during which an alarm must still be manageable.
        if request.HasField("reload"):
            action = await self._reload_plant(request)
        elif request.HasField("roll_back_machine"):
            action = await self._roll_back_bundle(request)
        async with self._lock:
            action = action or await self._perform_immediate_action(request)
            operator_actions.record_action(self._history.commits, action)
            await self._history.commits.flush()
            if action.machine:
                self._load_overrides(action.machine)
        log.info("an operator acted", extra={"actor": action.actor, "summary": action.summary})
        return action

    async def _perform_immediate_action(self, request: pb.ActionRequest) -> OperatorAction:
        match request.WhichOneof("action"):
            case "acknowledge_alarm_id":
                alarm = await self._find_alarm(request.acknowledge_alarm_id)
                summary = f"acknowledged the alarm {alarm.id}"
                return self._build_alarm_action(request, "acknowledge", alarm, summary)
            case "shelve":
                return await self._shelve_alarm(request)
            case "close":
                return await self._close_alarm(request)
            case "label":
                return await self._label_period(request)
            case "disable_channel":
                return self._disable_channel(request)
            case "enable_channel":
                return self._enable_channel(request)
        raise PlantError("bad_action", "this gateway does not know the action: upgrade it")

    async def _shelve_alarm(self, request: pb.ActionRequest) -> OperatorAction:
        if not 0 <= (duration_s := request.shelve.duration_s) <= MAX_SHELVE_S:
            raise PlantError(
                "bad_action",
                f"an alarm is shelved for 0 to {MAX_SHELVE_S:,.0f} s, not {duration_s:g} s",
            )
        alarm = await self._find_alarm(request.shelve.alarm_id)
        summary = f"shelved the alarm {alarm.id} for {format_duration(duration_s)}"
        action = self._build_alarm_action(
            request, "shelve", alarm, summary if duration_s else f"unshelved the alarm {alarm.id}"
        )
        for shelving in operator_actions.list_shelvings(self._database, action.at):
            if shelving.target == alarm.id or shelving.covers_alarm(alarm):
                operator_actions.end_action(self._history.commits, shelving, action.at)
        return replace(action, shelved_until=action.at + duration_s)

    async def _close_alarm(self, request: pb.ActionRequest) -> OperatorAction:
        is_true_alarm = request.close.is_true_alarm
        alarm = await self._find_alarm(request.close.alarm_id)
        period = self._build_alarm_period(request, alarm)
        verb = "closed" if alarm.closed_at is None else "marked"
        summary = f"{verb} the alarm {alarm.id} as {'true' if is_true_alarm else 'false'}"
        action = replace(
            self._build_alarm_action(request, "close", alarm, summary),
            is_true_alarm=is_true_alarm,
            closes_agent_alarm=alarm.closed_at is None and bool(alarm.node),
        )
        # The labels come first, because storing them may fail.
        action = await self._apply_period(action, period) if period else action
        self._alarms.close_alarm(alarm.id, action.at)
        return action

    def _build_alarm_period(self, request: pb.ActionRequest, alarm: Alarm) -> LabelPeriod | None:
        """Return the labels that the verdict on `alarm` implies, or None if it implies none."""
        is_true_alarm, label = request.close.is_true_alarm, request.close.label
        if label and not is_true_alarm:
            raise PlantError("bad_action", "a false alarm's windows are healthy: give no label")
        if alarm.drill or (bundle := self._bundles.active_bundles.get(alarm.machine)) is None:
            return None
        if label:
            label = self._normalize_label(request, alarm.machine, label)
            if label == bundle.healthy_class:
                raise PlantError("bad_labels", f"{label!r} is healthy: close the alarm as false")
        elif not is_true_alarm:
            label = bundle.healthy_class or ""
        elif len(alarm.faults) == 1 and alarm.faults[0] in bundle.classes:
            (label,) = alarm.faults
        # Without a label, the period only removes those of an earlier verdict.
        previous = operator_actions.find_latest_action(self._database, "close", alarm.id)
        if not (label or (previous and previous.period)):
            return None
        return LabelPeriod(
            label,
            stored_since=alarm.opened_at,
            stored_until=self._clock() if alarm.closed_at is None else alarm.closed_at,
            first_task_id=alarm.task_id,
            skipped_class=bundle.healthy_class if is_true_alarm else None,
        )

    async def _label_period(self, request: pb.ActionRequest) -> OperatorAction:
        machine, since, until = request.label.machine, request.label.since, request.label.until
        self._bundles.require_machine(machine)
        if not (format_iso_timestamp(since) and format_iso_timestamp(until) and since < until):
            raise PlantError(
                "bad_action",
                f"since and until must be times after 1970, in that order; got the Unix times "
                f"{since:.3f} and {until:.3f}",
            )
        label = self._normalize_label(request, machine, request.label.label)
        period_text = f"{format_iso_timestamp(since)} to {format_iso_timestamp(until)}"
        summary = f"labelled {machine} as {label} from {period_text}"
        action = self._build_action(request, "label", machine, label, summary)
        period = LabelPeriod(label, action.at, observed_since=since, observed_until=until)
        action = await self._apply_period(action, period)
        if action.window_count == 0:
            raise PlantError(
                "bad_labels",
                f"no stored window of {machine} is from {period_text}. The period is by the "
                "source's clock: `fogward results` shows each window's `observed_at`",
            )
        return action

    async def _apply_period(self, action: OperatorAction, period: LabelPeriod) -> OperatorAction:
        """Label the gateway's stored windows, and return `action` with the outcome."""
        try:
            window_count = await asyncio.wrap_future(
                self._window_store.label_periods(action.machine, [period])
            )
        except (sqlite3.Error, OSError, InputError) as error:
            raise PlantError("history_unwritable", f"cannot store the labels: {error}") from None
        machine = self._bundles.machines.get(action.machine)
        if machine and machine.source_agent:
            outcome = f"The agent {machine.source_agent} updates the labels of its stored windows."
            return replace(action, period=period, summary=f"{action.summary} {outcome}")
        outcome = f"Labelled as {period.label}" if period.label else "Unlabelled"
        summary = f"{action.summary} {outcome}: {format_count(window_count, 'stored window')}."
        return replace(action, period=period, window_count=window_count, summary=summary)

    def _disable_channel(self, request: pb.ActionRequest) -> OperatorAction:
        machine, name = request.disable_channel.machine, request.disable_channel.name
        self._bundles.require_machine(machine)
        channels = self._bundles.active_bundles[machine].channels
        if (index := find_name_index(name, channels)) is None:
            raise PlantError(
                "unknown_channel",
                f"{machine} has no channel {name[:MAX_ID_LENGTH]!r}, only {format_list(channels)}",
            )
        name = channels[index]
        if {name, *self._bundles.list_out_of_service_channels(machine)}.issuperset(channels):
            raise PlantError(
                "bad_action",
                f"{name} is the last channel of {machine} in service. To stop monitoring the "
                "machine, remove it from the plant file and reload",
            )
        summary = f"disabled the channel {name} of {machine}"
        return self._supersede_disabling(
            self._build_action(request, "disable_channel", machine, name, summary)
        )

    def _enable_channel(self, request: pb.ActionRequest) -> OperatorAction:
        machine, name = request.enable_channel.machine, request.enable_channel.name
        self._bundles.require_machine(machine)
        disabled_names = self._bundles.list_out_of_service_channels(machine)
        if (index := find_name_index(name, disabled_names)) is None:
            raise PlantError(
                "unknown_channel",
                f"{machine} has no disabled channel {name[:MAX_ID_LENGTH]!r}. Those that operators "
                f"disabled are: {format_list(disabled_names) or 'none'}",
            )
        name = disabled_names[index]
        summary = f"enabled the channel {name} of {machine}"
        return self._supersede_disabling(
            self._build_action(request, "enable_channel", machine, name, summary)
        )

    def _supersede_disabling(self, action: OperatorAction) -> OperatorAction:
        """End the `disable_channel` action that `action` supersedes, and return `action`."""
        for disabling in operator_actions.list_disabled_channels(self._database):
            if (disabling.machine, disabling.target) == (action.machine, action.target):
                operator_actions.end_action(self._history.commits, disabling, action.at)
        return action

    async def _roll_back_bundle(self, request: pb.ActionRequest) -> OperatorAction:
        machine = request.roll_back_machine
        digest = await self._rollouts.restore_previous_bundle(machine, request.actor)
        summary = f"rolled {machine} back to the bundle {digest[:12]}"
        return self._build_action(request, "rollback", machine, digest, summary)

    async def _reload_plant(self, request: pb.ActionRequest) -> OperatorAction:
        changes = await self._reloads.request_reload()
        summary = f"reloaded the plant file: {describe_reload(changes)}"
        return replace(self._build_action(request, "reload", "", "", summary), changes=changes)

    async def _find_alarm(self, alarm_id: str) -> Alarm:
        if alarm := self._alarms.find_open_alarm(alarm_id):
            return alarm
        await self._history.commits.flush()
        alert = find_alert(self._database, alarm_id)
        if alert and isinstance(alert.details, Alarm):
            return alert.details
        cause = "is an incident, which closes by itself" if alert else "is not in the history"
        raise PlantError(
            "unknown_alarm",
            f"{alarm_id[:MAX_ID_LENGTH]!r} {cause}. `fogward status` shows the ids of open alarms",
        )

    def _normalize_label(self, request: pb.ActionRequest, machine: str, label: str) -> str:
        classes = self._bundles.active_bundles[machine].classes
        return normalize_labels([label], classes, 1, allow_new_classes=request.allow_new_classes)[0]

    def _build_alarm_action(
        self, request: pb.ActionRequest, kind: ActionKind, alarm: Alarm, predicate: str
    ) -> OperatorAction:
        action = self._build_action(request, kind, alarm.machine, alarm.id, predicate)
        facts = tuple(sorted(list_alarm_facts(alarm)))
        return replace(action, drill=alarm.drill, alarm_facts=facts)

    def _build_action(
        self, request: pb.ActionRequest, kind: ActionKind, machine: str, target: str, predicate: str
    ) -> OperatorAction:
        summary = f"{request.actor} {predicate}."
        return OperatorAction(
            self._clock(), request.actor, kind, machine, target, summary, request.note
        )

    def _load_overrides(self, machine: str) -> None:
        self._bundles.operator_overrides[machine] = operator_actions.read_overrides(
            self._database, machine, self._clock()
        )
