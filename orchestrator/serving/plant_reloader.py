"""Reloads the plant file in `serve`, whenever an operator asks the gateway for that.

Everything that can reject a file runs before the first change, so a bad file changes nothing.
"""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import tenacity

from fognode.wire.errors import PlantError
from fognode.wire.task_client import TaskClient
from fognode.wire.transport import RECONNECT_DELAY_S
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.yaml_loader import read_settings_file
from orchestrator.serving.config_builder import build_plant_config
from orchestrator.serving.operator_actions import reload_plant
from orchestrator.serving.plant_config import PlantConfig, encode_machines
from orchestrator.serving.plant_schema import PlantSettings
from orchestrator.serving.source_ingestion import LocalSources, select_local_sources
from pipelines.bundle import Bundle
from pipelines.errors import InputError

log = logging.getLogger(__name__)

SIGHUP_ACTOR = "SIGHUP"


class PlantReloader:
    def __init__(
        self,
        plant_path: Path,
        base_directory: Path,
        settings: PlantSettings,
        plant: PlantConfig,
        client: TaskClient,
        local_sources: LocalSources,
    ) -> None:
        """`settings` and `plant` are those that `serve` started with."""
        self._plant_path, self._base_directory = plant_path, base_directory
        self._settings, self._plant = settings, plant
        self._client, self._local_sources = client, local_sources
        self._stop_event = threading.Event()
        self.bundle_directories = _list_bundle_directories(settings)
        """By machine. A reload updates it in place."""

    @contextlib.contextmanager
    def serve_requests(self) -> Iterator[None]:
        """Perform the requested reloads on a background thread, during the block."""
        threading.Thread(target=self._run_request_loop, name="reload", daemon=True).start()
        try:
            yield
        finally:
            self._stop_event.set()

    def _run_request_loop(self) -> None:
        while not self._stop_event.is_set():
            try:
                request_id = self._client.wait_for_reload_request()
                outcome = self._try_reload()
                outcome.id = request_id
                self._client.complete_reload(outcome)
            except PlantError, ValueError:  # A closed channel raises ValueError.
                self._stop_event.wait(RECONNECT_DELAY_S)

    def _try_reload(self) -> pb.ReloadOutcome:
        try:
            outcome = self._reload_plant_file()
        except Exception as error:  # The file may name user code.
            message = error.message if isinstance(error, PlantError) else str(error) or repr(error)
            is_expected = isinstance(error, InputError | PlantError | OSError)
            log.error("nothing was reloaded: %s", message, exc_info=not is_expected)
            return pb.ReloadOutcome(error=message.encode(errors="replace").decode())
        changes = {key: getattr(outcome, key)[:] for key in ("added", "changed", "removed")}
        log.info("reloaded the plant file", extra=changes)
        if outcome.unapplied_keys:
            log.warning("only a restart applies a change of %s", ", ".join(outcome.unapplied_keys))
        return outcome

    def _reload_plant_file(self) -> pb.ReloadOutcome:
        requested = read_settings_file(self._plant_path, PlantSettings, self._base_directory)
        previous, machines = self._settings.machines, requested.machines
        self._validate_machines(requested)
        settings = self._settings.model_copy(update={"machines": machines})
        plant = build_plant_config(settings, self._base_directory)
        with self._local_sources.replace_sources(select_local_sources(plant.machines)):
            self._send_machines(plant)
        self._settings = settings
        self.bundle_directories.update(_list_bundle_directories(settings))
        for name in previous.keys() - machines.keys():
            del self.bundle_directories[name]
        return pb.ReloadOutcome(
            added=[name for name in machines if name not in previous],
            changed=[name for name, each in machines.items() if previous.get(name, each) != each],
            removed=[name for name in previous if name not in machines],
            unapplied_keys=[key for key, value in requested if value != getattr(settings, key)],
        )

    def _validate_machines(self, requested: PlantSettings) -> None:
        for name, machine in requested.machines.items():
            if machine.policy not in self._plant.policies:
                raise InputError(
                    f"the policy {machine.policy} of {name} was not loaded when `serve` started: "
                    "a new policy class needs a restart"
                )
            previous = self._settings.machines.get(name)
            if previous and previous.bundle != machine.bundle:
                Bundle.open(machine.bundle)

    def _send_machines(self, plant: PlantConfig) -> None:
        """Retry through a restart of the gateway, which may have applied the machines already."""
        request = pb.MachineConfigs(machines=encode_machines(plant.machines))
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, PlantError) and error.code == "unreachable"
            ),
            stop=tenacity.stop_when_event_set(self._stop_event),
            wait=tenacity.wait_fixed(RECONNECT_DELAY_S),
            reraise=True,
        )(self._client.set_machines, request)


def reload_on_sighup(client: TaskClient) -> None:
    """Make SIGHUP request a reload from now on. Call this on the main thread."""
    is_signalled = threading.Event()

    def request_reloads() -> None:
        while is_signalled.wait():
            is_signalled.clear()
            try:
                reload_plant(client, SIGHUP_ACTOR)
            except PlantError as error:
                if error.code != "bad_plant_file":  # `PlantReloader` has logged that.
                    log.error("cannot reload the plant file: %s", error.message)

    threading.Thread(target=request_reloads, name="sighup", daemon=True).start()
    signal.signal(signal.SIGHUP, lambda *_: is_signalled.set())


def _list_bundle_directories(settings: PlantSettings) -> dict[str, Path]:
    return {name: machine.bundle.absolute() for name, machine in settings.machines.items()}
