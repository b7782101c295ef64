"""Creates the copies of the plant's machines that a campaign sends its tasks to.

A shadow machine has its base machine's bundle and preferred node, and one of the campaign's
policies. Shadows exist only while a lease names them, so those of a campaign that dies are removed.
The leases are also written to the state directory: a restarted gateway must know the shadows before
it accepts its first task, because senders resend as soon as they reconnect.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping

from google.protobuf.message import DecodeError

from fognode.wire.errors import PlantError
from fognode.wire.limits import MAX_LEASE_S
from fognode.wire.state_directory import write_private_file
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.core.attempts import RoutingConfig
from orchestrator.core.policy import MitigationResources, Reflexes
from orchestrator.core.shadow_names import UNGUARDED_SHADOW, format_shadow_name
from orchestrator.serving.plant_config import MachineConfig, PlantConfig

log = logging.getLogger(__name__)

LEASES_FILE_NAME = "shadow-leases.pb"


class ShadowLeaseManager:
    """Tracks the leases, and calls `set_shadows` with all shadows whenever they change."""

    def __init__(
        self,
        plant: PlantConfig,
        set_shadows: Callable[[Mapping[str, MachineConfig]], None],
        clock: Callable[[], float],
    ) -> None:
        self._plant, self._set_shadows, self._clock = plant, set_shadows, clock
        self._path = plant.state_directory / LEASES_FILE_NAME
        self._leases: dict[str, pb.ShadowLease] = {}
        self._expires_at: dict[str, float] = {}
        with contextlib.suppress(FileNotFoundError, DecodeError):
            for lease in pb.ShadowLeaseList.FromString(self._path.read_bytes()).leases:
                with contextlib.suppress(PlantError):  # The plant file no longer has its policy.
                    self.renew_lease(lease)

    def renew_lease(self, lease: pb.ShadowLease) -> None:
        """Create or extend `lease`, or release it if `lease.lease_s` is 0."""
        if not 0 <= lease.lease_s <= MAX_LEASE_S:
            raise PlantError(
                "bad_lease", f"lease_s must be from 0 to {MAX_LEASE_S:g}, not {lease.lease_s:g}"
            )
        if unknown_names := set(lease.policies) - self._plant.policies.keys():
            raise PlantError(
                "unknown_policy",
                f"the plant has not loaded the policy {min(unknown_names)}: add it to "
                "`campaign_policies` in the plant file, and restart `fogward serve`",
            )
        self._expires_at[lease.id] = self._clock() + lease.lease_s
        self._replace_leases(self._leases | {lease.id: lease})

    def set_plant(self, plant: PlantConfig) -> None:
        """Create the shadows again, for the machines of the reloaded `plant`."""
        self._plant = plant
        self._create_shadows()

    def remove_expired_leases(self) -> None:
        self._replace_leases(self._leases)

    def _replace_leases(self, leases: Mapping[str, pb.ShadowLease]) -> None:
        """Make the unexpired `leases` current. If two define one shadow, the newer lease wins."""
        now = self._clock()
        self._expires_at = {lease_id: at for lease_id, at in self._expires_at.items() if at > now}
        active = {lease_id: leases[lease_id] for lease_id in self._expires_at}
        if active == self._leases:
            return
        self._leases = active
        self._create_shadows()
        try:
            stored = pb.ShadowLeaseList(leases=active.values())
            write_private_file(self._path, stored.SerializeToString())
        except OSError as error:  # A full disk must not stop the gateway.
            log.warning("cannot write %s: %s", self._path, error)

    def _create_shadows(self) -> None:
        shadows = (create_shadow_machines(self._plant, lease) for lease in self._leases.values())
        self._set_shadows({name: machine for group in shadows for name, machine in group.items()})


def create_shadow_machines(plant: PlantConfig, lease: pb.ShadowLease) -> dict[str, MachineConfig]:
    """Return, by name, each machine's shadow for each of `lease.policies`, and its unguarded one.

    A shadow's similar machines are the shadows with the same policy, never real machines.
    """
    shadows = {}
    for name, base in plant.machines.items():
        similar = base.similarity_ranking if lease.all_similar else base.resources.similar
        for policy_name in lease.policies:
            policy, task_options = plant.policies[policy_name]
            donors = tuple(format_shadow_name(other, policy_name) for other in similar)
            shadows[format_shadow_name(name, policy_name)] = MachineConfig(
                base.bundle_digest,
                RoutingConfig(base.routing.preferred_node, task_options),
                policy,
                MitigationResources(lease.has_standby, donors),
                include_features=lease.include_features and policy_name == lease.policies[-1],
                shadow_of=name,
            )

        shadows[format_shadow_name(name, UNGUARDED_SHADOW)] = MachineConfig(
            base.bundle_digest,
            RoutingConfig(
                base.routing.preferred_node,
                Reflexes(guard="off", moves=False, heeds_quarantine=False),
            ),
            plant.policies["none"][0],
            MitigationResources(),
            shadow_of=name,
        )
    return shadows
