"""Resolves the settings of a plant file into the `PlantConfig` that the actors receive."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fognode.bundle_cache import compute_archive_digest
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.policy import MitigationResources
from orchestrator.history.database import HISTORY_FILE_NAME, open_directory_history
from orchestrator.history.reader import read_active_digests
from orchestrator.history.retention import RetentionLimits
from orchestrator.mitigation.policies import BUILTIN_POLICIES
from orchestrator.mitigation.policy_registry import resolve_policy
from orchestrator.serving.bundle_archive import get_archive_path
from orchestrator.serving.bundle_validation import archive_bundles
from orchestrator.serving.machine_similarity import rank_similar_machines
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from orchestrator.serving.plant_schema import PlantSettings
from pipelines.alarms import AlarmRule
from pipelines.errors import InputError
from pipelines.guard.diagnoser import Diagnoser
from pipelines.guard.settings import DIAGNOSER_FILE_NAME, read_default_diagnoser
from pipelines.node_trace import TRACE_ROWS, TRACE_WIDTH

_MAX_DONOR_MACHINES = 5
_POLICIES_WITHOUT_DONORS = BUILTIN_POLICIES.keys() - {"fair"}


def build_plant_config(settings: PlantSettings, plugin_directory: Path) -> PlantConfig:
    """Return the configuration, archiving bundles and loading policies from `plugin_directory`.

    A machine starts with the bundle that it last had in service, if that archive is intact. A
    changed bundle directory is rolled out after start-up.
    """
    state_directory = settings.state.resolve()
    with open_directory_history(state_directory, create=True) as database:
        active_digests = read_active_digests(database)
    digests = _resolve_digests(settings, state_directory, active_digests)
    donor_users = {
        n for n, m in settings.machines.items() if m.policy not in _POLICIES_WITHOUT_DONORS
    }
    rankings = rank_similar_machines(state_directory, digests, donor_users)
    policy_names = (
        *BUILTIN_POLICIES,
        *settings.campaign_policies,
        *(machine.policy for machine in settings.machines.values()),
    )
    plugins = (resolve_policy(name, plugin_directory) for name in dict.fromkeys(policy_names))
    policies = {plugin.name: (plugin, plugin.load_class()().reflexes) for plugin in plugins}
    machines = {}
    for name, machine in settings.machines.items():
        policy, task_options = policies[machine.policy]
        routing = RoutingConfig(machine.node or "", task_options)
        if not (routing.preferred_node or routing.task_options.moves):
            raise InputError(f"the policy of {name} never moves its tasks: set `node` to an agent")
        machines[name] = MachineConfig(
            digests[name],
            routing,
            policy,
            MitigationResources(machine.standby is not None, rankings[name][:_MAX_DONOR_MACHINES]),
            alarm_rule=AlarmRule(machine.alarm.faulty, machine.alarm.of, machine.alarm.clear_after),
            alarms_on_unknown_only=machine.alarm.unknown_only,
            sources=machine.sources,
            similarity_ranking=rankings[name],
        )
    return PlantConfig(
        machines,
        state_directory,
        state_directory / HISTORY_FILE_NAME,
        settings.listen,
        settings.advertise or "",
        RetentionLimits(settings.retention.days, settings.retention.gigabytes),
        settings.retention.window_megabytes,
        settings.notify.compute_receiver_ids(),
        settings.notify.resolve_after_s,
        policies,
        _read_diagnoser(settings.diagnoser) if settings.diagnoser else read_default_diagnoser(),
        bundle_megabytes=settings.bundle_megabytes,
    )


def _resolve_digests(
    settings: PlantSettings, state_directory: Path, active_digests: Mapping[str, str]
) -> dict[str, str]:
    """Return each machine's digest in `active_digests` or, failing that, its directory's."""
    stored_digests = {active_digests[name] for name in settings.machines if name in active_digests}
    intact_digests = {d for d in stored_digests if _verify_archive(state_directory, d)}
    directories = {
        name: machine.bundle
        for name, machine in settings.machines.items()
        if active_digests.get(name) not in intact_digests
    }
    new_digests = archive_bundles(dict.fromkeys(directories.values()), state_directory)
    return {
        name: new_digests[directories[name]] if name in directories else active_digests[name]
        for name in settings.machines
    }


def _read_diagnoser(path: Path) -> bytes:
    """Return the graph in `path`, after running it once, as the diagnoser actor will."""
    try:
        graph = path.read_bytes()
        Diagnoser(graph).classify_traces(np.zeros((1, TRACE_ROWS, TRACE_WIDTH), np.float32))
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise InputError(
            f"cannot use {path} as the diagnoser. It must be the {DIAGNOSER_FILE_NAME} that this "
            f"version's `fogward diagnoser train` wrote: {error}"
        ) from error
    return graph


def _verify_archive(state_directory: Path, digest: str) -> bool:
    archive_path = get_archive_path(state_directory, digest)
    if archive_path.exists() and compute_archive_digest(archive_path.read_bytes()) != digest:
        archive_path.unlink()
    return archive_path.exists()
