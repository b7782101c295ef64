"""The gateway's part of a reload. `serve` reads the plant file, and sends the machines here.

Ray restarts the gateway with the configuration that `serve` started with, so the reloaded machines
are also written to the state directory. A restarted gateway must have them before its first task.
"""

import asyncio
import uuid
import zipfile
from dataclasses import replace

from fognode.wire.errors import PlantError
from fognode.wire.state_directory import write_private_file
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.router import Router
from orchestrator.gateway.shadow_machines import ShadowLeaseManager
from orchestrator.history.operator_actions import ReloadChanges
from orchestrator.serving.plant_config import PlantConfig, decode_machines

MACHINES_FILE_NAME = "reloaded-machines.json"
RELOAD_TIMEOUT_S = 540.0


def resolve_reloaded_plant(plant: PlantConfig, *, is_restart: bool) -> PlantConfig:
    """Return `plant` with the machines of the last reload, if this is a restart of the gateway."""
    path = plant.state_directory / MACHINES_FILE_NAME
    if is_restart and path.exists():
        return replace(plant, machines=decode_machines(path.read_bytes()))
    path.unlink(missing_ok=True)
    return plant


class ReloadCoordinator:
    """Passes operators' reload requests to `serve`, one at a time, and applies its machines."""

    def __init__(
        self,
        plant: PlantConfig,
        bundles: BundleRegistry,
        router: Router,
        result_processor: ResultProcessor,
        shadow_leases: ShadowLeaseManager,
    ) -> None:
        self._plant, self._bundles, self._router = plant, bundles, router
        self._result_processor, self._shadow_leases = result_processor, shadow_leases
        self._lock, self._is_requested = asyncio.Lock(), asyncio.Event()
        self._request_id = ""
        self._outcome: asyncio.Future[pb.ReloadOutcome] | None = None

    async def request_reload(self) -> ReloadChanges:
        """Return once `serve` has reloaded the plant file. Raises `PlantError` if it could not."""
        async with self._lock:
            self._request_id, self._outcome = uuid.uuid4().hex, asyncio.Future()
            self._is_requested.set()
            try:
                outcome = await asyncio.wait_for(self._outcome, RELOAD_TIMEOUT_S)
            except TimeoutError:
                raise PlantError(
                    "unreachable",
                    f"`serve` has not completed the reload within {RELOAD_TIMEOUT_S:g} s: "
                    "see its log",
                ) from None
            finally:
                self._is_requested.clear()
        if outcome.error:
            raise PlantError("bad_plant_file", f"nothing was reloaded: {outcome.error}")
        fields = outcome.added, outcome.changed, outcome.removed, outcome.unapplied_keys
        return ReloadChanges(*map(tuple, fields))

    async def wait_for_request(self) -> str:
        """Return the id of the pending request, once there is one."""
        await self._is_requested.wait()
        return self._request_id

    def complete_reload(self, outcome: pb.ReloadOutcome) -> None:
        if outcome.id == self._request_id and self._outcome and not self._outcome.done():
            self._is_requested.clear()
            self._outcome.set_result(outcome)

    def set_machines(self, machines_json: bytes) -> None:
        """Replace the plant's machines, or raise `PlantError` and change nothing."""
        try:
            machines = decode_machines(machines_json)
            for name in machines.keys() - self._plant.machines.keys():
                self._bundles.read_metadata(machines[name].bundle_digest)
            write_private_file(self._plant.state_directory / MACHINES_FILE_NAME, machines_json)
        except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
            raise PlantError("bad_plant_file", f"cannot store the machines: {error}") from None
        previous_machines = self._plant.machines
        self._plant = replace(self._plant, machines=machines)
        self._bundles.set_plant(self._plant)
        self._result_processor.set_machines(machines)
        self._shadow_leases.set_plant(self._plant)  # This also gives the router its new routes.
        self._router.refresh_machines(
            [name for name, each in machines.items() if each != previous_machines.get(name)]
        )
