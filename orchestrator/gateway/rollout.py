"""Activates a new bundle once the nodes have loaded it and it has passed its probe.

Until then every task uses the old bundle, so a rollback only has to skip the switch. A bundle
that fails after the switch is rolled back by loading the previous one in the same way.
"""

import asyncio
import logging
import zipfile
from collections.abc import Callable
from typing import NoReturn

from fognode.wire.errors import PlantError
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.standing import Action
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.router import Router
from orchestrator.history.writer import BundleChange, HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 120.0
"""After this long the rollout proceeds, and a node that is still loading gets no tasks."""
_POLL_INTERVAL_S = 0.02
_ROLLBACK_POLL_INTERVAL_S = 0.5
_ROLLBACK_REASON = "its pipelines failed the known-answer probe on every node, even after a reload"


class RolloutManager:
    def __init__(
        self,
        router: Router,
        bundles: BundleRegistry,
        history: HistoryWriter,
        clock: Callable[[], float],
    ) -> None:
        self._router, self._bundles, self._history, self._clock = router, bundles, history, clock
        self._lock = asyncio.Lock()

    async def deploy_bundle(self, request: pb.DeployRequest) -> None:
        async with self._lock:
            self._bundles.require_machine(request.machine)
            try:
                if request.is_automatic and request.bundle == self._bundles.get_failed_digest(
                    request.machine
                ):
                    raise PlantError(
                        "rolled_back",
                        "this bundle has already failed in service, or an operator rolled it back",
                    )
                if request.held_back:
                    await self._record_rollout(request, "held_back", request.comparison)
                elif request.bundle != self._bundles.active_bundles[request.machine].digest:
                    await self._roll_out_bundle(request)
            finally:
                self._bundles.delete_unused_archives()

    async def restore_previous_bundle(self, machine: str, actor: str) -> str:
        """Undo the latest rollout to `machine` for `actor`, and return the restored digest."""
        async with self._lock:
            self._bundles.require_machine(machine)
            if not (digest := self._bundles.get_previous_digest(machine)):
                raise PlantError(
                    "no_previous_bundle",
                    f"{machine} has had no rollout since it was added or last rolled back. To "
                    "use another bundle, copy it into the machine's bundle directory",
                )
            request = pb.DeployRequest(machine=machine, bundle=digest)
            await self._roll_out_bundle(request, f"{actor} requested it")
            return digest

    async def run_rollback_loop(self) -> NoReturn:
        """Carry out each active `ROLL_BACK_BUNDLE` mitigation, once."""
        while True:
            await asyncio.sleep(_ROLLBACK_POLL_INTERVAL_S)
            await self.run_required_rollbacks()

    async def run_required_rollbacks(self) -> None:
        for mitigation in self._router.mitigations.active:
            if mitigation.action is Action.ROLL_BACK_BUNDLE:
                async with self._lock:
                    machine = mitigation.subject
                    if machine in self._bundles.machines and self._router.can_roll_back(machine):
                        await self._roll_back_bundle(machine)

    async def _roll_back_bundle(self, machine: str) -> None:
        now = self._clock()
        previous_digest = self._bundles.get_rollback_digest(machine, now)
        request = pb.DeployRequest(machine=machine, bundle=previous_digest)
        try:
            await self._roll_out_bundle(request, _ROLLBACK_REASON)
        except PlantError as error:
            log.error("cannot roll back: %s", error.message, extra={"machine": machine})
            self._bundles.record_change(machine, BundleChange(now))

    async def _roll_out_bundle(self, request: pb.DeployRequest, rollback_reason: str = "") -> None:
        """Activate `request.bundle`. With `rollback_reason`, the active bundle is marked failed."""
        machine = request.machine
        try:
            bundle = self._bundles.read_metadata(request.bundle)
        except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
            raise PlantError(
                "unknown_bundle", f"cannot read the bundle's archive: {error}"
            ) from None
        self._bundles.add_reference(bundle.digest)
        try:
            if failure_reason := await self._load_on_nodes(bundle):
                await self._record_rollout(request, "rolled_back", failure_reason)
                raise PlantError(
                    "rolled_back", f"{failure_reason}. The old bundle stays in service."
                )
            if machine not in self._bundles.machines:
                raise PlantError("unknown_machine", f"a reload removed {machine} in the meantime")
            replaced_digest, now = self._bundles.active_bundles[machine].digest, self._clock()
            self._router.activate_bundle(machine, bundle)
            if rollback_reason:
                self._bundles.record_change(machine, BundleChange(now, "", replaced_digest))
                detail = f"{rollback_reason}. Bundle {bundle.digest[:12]} is back in service"
                failed_request = pb.DeployRequest(machine=machine, bundle=replaced_digest)
                await self._record_rollout(failed_request, "rolled_back", detail)
            else:
                self._bundles.record_change(machine, BundleChange(now, replaced_digest))
                await self._record_rollout(request, "in_service", request.comparison)
        finally:
            self._bundles.remove_reference(bundle.digest)

    async def _load_on_nodes(self, bundle: BundleMetadata) -> str | None:
        """Wait until the nodes load `bundle`. Return why the rollout must fail, or None."""
        digest, connections = bundle.digest, self._router.connections.values()  # A live view.
        for connection in connections:
            connection.request_load(digest)
        deadline = self._clock() + LOAD_TIMEOUT_S
        while True:
            for connection in connections:
                if digest in connection.load_errors:
                    return f"on {connection.node}, {connection.load_errors[digest]}"
            loaded_nodes = {
                connection.node for connection in connections if digest in connection.loaded_digests
            }
            timed_out = self._clock() > deadline
            if loaded_nodes and (
                timed_out or loaded_nodes.issuperset(self._router.list_ready_nodes())
            ):
                return None
            if timed_out:
                return f"no node had loaded it after {LOAD_TIMEOUT_S:g} s"
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _record_rollout(self, request: pb.DeployRequest, state: str, detail: str) -> None:
        self._history.record_rollout(request.machine, request.bundle, state, detail, self._clock())
        await self._history.commits.flush()
