"""Tracks each machine's active bundle, and the bundles that the nodes must keep loaded.

A task runs on the bundle that was active when it was accepted, so a replaced bundle stays on the
nodes until its last task completes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType

from fognode.wire.errors import PlantError
from fognode.wire.identity import DIGEST_PREFIX_LENGTH
from fognode.wire.limits import MAX_ID_LENGTH
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.bundle_table import BundleRequirement, BundleTable
from orchestrator.core.standing import NO_OVERRIDES, MitigationState
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.history.reader import read_active_digests
from orchestrator.history.writer import BundleChange, HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata, get_archive_path
from orchestrator.serving.plant_config import MachineConfig, PlantConfig
from pipelines.data.name_matching import format_list

MAX_UNUSED_ARCHIVES = 10
ROLLBACK_WINDOW_S = 86_400.0
"""A bundle that fails this long after its rollout is no longer rolled back."""


class BundleRegistry:
    def __init__(self, plant: PlantConfig, history: HistoryWriter) -> None:
        self._machines: dict[str, MachineConfig] = {}
        self._active_bundles: dict[str, BundleMetadata] = {}
        self.machines = MappingProxyType(self._machines)
        self.active_bundles = MappingProxyType(self._active_bundles)
        self._reference_counts: Counter[str] = Counter()
        """The number of open tasks and rollouts that need each bundle, by digest."""
        self.operator_overrides: dict[str, pb.OperatorOverrides] = {}
        """By machine, for those that an operator has acted on."""
        self.table = BundleTable()
        self._plant, self._history = plant, history
        self._last_changes = history.read_bundle_changes()
        for name, digest in read_active_digests(history.read_connection).items():
            if name in plant.machines and get_archive_path(plant.state_directory, digest).exists():
                self._active_bundles[name] = self.read_metadata(digest)
        self.set_plant(plant)

    def set_plant(self, plant: PlantConfig) -> None:
        """Replace the machines with those of `plant`, and remove every shadow machine.

        A machine that stays keeps its active bundle, and a new one gets its `bundle_digest`. If an
        archive cannot be read, this raises and changes nothing.
        """
        bundles = {
            name: self._active_bundles.get(name) or self.read_metadata(machine.bundle_digest)
            for name, machine in plant.machines.items()
        }
        for name in self._plant.machines.keys() - plant.machines.keys():
            self.record_change(name, BundleChange())  # A later machine of that name starts anew.
        self._plant = plant
        self._agent_source_machines = {n: m for n, m in plant.machines.items() if m.source_agent}
        self._machines.clear()
        self._machines.update(plant.machines)
        self._active_bundles.clear()
        self._history.delete_other_machines(plant.machines)
        for name, bundle in bundles.items():
            self._record_active_bundle(name, bundle)
        self.table.budget_bytes = plant.bundle_megabytes * 1e6
        self._update_requirements()

    def require_machine(self, name: str) -> None:
        """Raise `PlantError` unless `name` is a machine of the plant file."""
        if name not in self._plant.machines:
            raise PlantError(
                "unknown_machine",
                f"the running plant has no machine {name[:MAX_ID_LENGTH]!r}, only "
                f"{format_list(list(self._plant.machines))}",
            )

    def list_out_of_service_channels(self, machine: str) -> list[str]:
        overrides = self.operator_overrides.get(machine)
        return overrides.out_of_service_channels[:] if overrides else []

    def read_metadata(self, digest: str) -> BundleMetadata:
        return BundleMetadata.from_archive(self._plant.state_directory, digest)

    def find_cached_digests(self, digest_prefixes: Collection[str]) -> list[str]:
        """Return the active bundles that are among a node's `digest_prefixes`."""
        return [d for d in self.table.active_digests if d[:DIGEST_PREFIX_LENGTH] in digest_prefixes]

    def set_shadows(self, shadows: Mapping[str, MachineConfig]) -> None:
        """Replace all shadow machines with `shadows`, each on its base machine's active bundle."""
        for name in self._machines.keys() - self._plant.machines.keys():
            del self._machines[name], self._active_bundles[name]
        self._machines.update(shadows)
        self._active_bundles.update(
            {n: self._active_bundles[m.shadow_of or n] for n, m in shadows.items()}
        )
        self._update_requirements()

    def add_reference(self, digest: str) -> None:
        """Keep the bundle `digest` on the nodes until the matching `remove_reference`."""
        if digest not in self.table.memory_bytes:
            self.table.add_bundle(digest, self.read_metadata(digest).memory_bytes)
        self._reference_counts[digest] += 1

    def remove_reference(self, digest: str) -> None:
        self._reference_counts[digest] -= 1

    def get_required_digests(self) -> set[str]:
        self._reference_counts = +self._reference_counts
        return {*self._reference_counts, *self.table.active_digests}

    def remove_unused_bundles(self) -> None:
        """Remove the bundles that no machine, task or rollout needs from every node's share."""
        self.table.retain_bundles(self.get_required_digests())

    def get_required_archive(self, digest: str) -> Path:
        if digest not in self.get_required_digests():
            raise PlantError("unknown_bundle", f"no machine uses the bundle {digest[:64]!r}")
        return get_archive_path(self._plant.state_directory, digest)

    def activate_bundle(self, machine: str, bundle: BundleMetadata) -> None:
        """Make `bundle` the active one of `machine` and of its shadows."""
        self._record_active_bundle(machine, bundle)
        self._active_bundles.update(
            {n: bundle for n, m in self._machines.items() if m.shadow_of == machine}
        )
        self._update_requirements()

    def record_change(self, machine: str, change: BundleChange) -> None:
        self._last_changes[machine] = change
        self._history.record_bundle_change(machine, change)

    def get_previous_digest(self, machine: str) -> str:
        """Return the bundle that the last change of `machine` replaced, if that was a rollout."""
        return self._last_changes.get(machine, BundleChange()).previous_digest

    def get_rollback_digest(self, machine: str, now: float) -> str:
        """Return the bundle that a recent rollout to `machine` replaced, or "" if none did."""
        change = self._last_changes.get(machine, BundleChange())
        return change.previous_digest if now - change.at < ROLLBACK_WINDOW_S else ""

    def get_failed_digest(self, machine: str) -> str:
        """Return the bundle that was rolled back in service, or "" if another came since."""
        return self._last_changes.get(machine, BundleChange()).failed_digest

    def delete_unused_archives(self) -> None:
        directory, required = self._plant.state_directory / "bundles", self.get_required_digests()
        required.update(change.previous_digest for change in self._last_changes.values())
        unused_paths = [
            path for path in directory.glob("[0-9a-f]" * 64 + ".zip") if path.stem not in required
        ]
        for path in sorted(unused_paths, key=lambda path: path.stat().st_mtime)[
            :-MAX_UNUSED_ARCHIVES
        ]:
            path.unlink()

    def send_assignments(
        self, connections: Iterable[NodeConnection], mitigations: MitigationState
    ) -> None:
        """Send each node its assignment if that has changed and its sources' bundles are loaded."""
        self.remove_unused_bundles()
        for connection in connections:
            source_assignments = [
                self._build_source_assignment(name, mitigations)
                for name, machine in self._agent_source_machines.items()
                if machine.source_agent == connection.node
            ]
            if any(source.bundle not in connection.loaded_digests for source in source_assignments):
                continue
            digests = self._list_node_digests(connection)
            assignment = pb.Assignment(bundles=digests, source_assignments=source_assignments)
            for digest in digests:
                if machines := self._machines_by_digest.get(digest):
                    assignment.probe_targets.add(bundle=digest, machines=machines)
            if assignment != connection.assignment:
                connection.assignment = assignment
                connection.loaded_digests.intersection_update(self.table.memory_bytes)
                connection.send_commands(pb.NodeCommands(assignments=[assignment]))

    def _list_node_digests(self, connection: NodeConnection) -> list[str]:
        """Return the bundles that the node must not evict."""
        bundles = self.table.nodes[connection.node]
        digests = {*bundles.load_times, *bundles.pending_digests, *connection.requested_digests}
        return sorted(digests & self.table.memory_bytes.keys())

    def _update_requirements(self) -> None:
        requirements = {}
        self._machines_by_digest: dict[str, list[str]] = defaultdict(list)
        for name, bundle in self._active_bundles.items():
            machine = self._machines[name]
            self.table.add_bundle(bundle.digest, bundle.memory_bytes)
            self._machines_by_digest[bundle.digest].append(name)
            requirements[name] = BundleRequirement(
                bundle.digest, machine.routing.preferred_node, machine.source_agent or ""
            )
        self.table.set_requirements(requirements)

    def _build_source_assignment(
        self, name: str, mitigations: MitigationState
    ) -> pb.SourceAssignment:
        machine, overrides = self._machines[name], mitigations.overrides.get(name, NO_OVERRIDES)
        return pb.SourceAssignment(
            machine=name,
            bundle=self.active_bundles[name].digest,
            # An older agent rejects the keys that it does not know, so defaults are omitted.
            sources=machine.sources.model_dump_json(exclude_defaults=True)
            if machine.sources
            else "",
            guard_mode=machine.guard_mode,
            disabled_pipelines=overrides.disabled_pipelines,
            disabled_channels=overrides.disabled_channels,
            use_standby=overrides.use_standby,
            window_megabytes=self._plant.window_megabytes,
            alarm_rule=pb.AlarmRule(**asdict(machine.alarm_rule)),
            resolve_after_s=self._plant.resolve_after_s,
            operator_overrides=self.operator_overrides.get(name),
        )

    def _record_active_bundle(self, name: str, bundle: BundleMetadata) -> None:
        machine = self._plant.machines[name]
        self._active_bundles[name] = bundle
        self._history.record_machine(
            name, machine.routing.preferred_node, machine.policy.name, bundle.digest
        )
