"""The mitigators' Ray actors. Each imports the policies itself, as they may be user code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from orchestrator.core.incidents import Incident
from orchestrator.core.policy import MitigationResources, Policy, Reflexes
from orchestrator.core.standing import ActiveMitigation, MitigationCommand
from orchestrator.mitigation.mitigator import Mitigator
from orchestrator.serving.plugin_loader import Plugin
from pipelines.kinds import Layer


class MachineRules(NamedTuple):
    """One machine's configuration, sent with each call because machines are added at run time."""

    policy: Plugin
    task_options: Reflexes
    resources: MitigationResources


class _MitigatorActor:
    layer: ClassVar[Layer]

    def __init__(self, policies: Iterable[Plugin]) -> None:
        """Import `policies` now, so that a slow import does not delay the first mitigation."""
        self._classes = {policy: policy.load_class() for policy in policies}
        self._loaded: dict[str, tuple[Policy, MitigationResources]] = {}
        self._mitigator = Mitigator(self.layer, self._loaded)

    def plan_commands(
        self,
        rules: Mapping[str, MachineRules],
        incidents: Sequence[Incident],
        mitigations: Sequence[ActiveMitigation],
        now: float,
    ) -> list[MitigationCommand]:
        """Return the commands for `incidents`. Each machine in `rules` has one policy instance."""
        for machine, (policy, _, resources) in rules.items():
            cls, loaded = self._classes[policy], self._loaded.get(machine)
            # A reload may have changed the machine's policy.
            instance = loaded[0] if loaded and type(loaded[0]) is cls else cls()
            self._loaded[machine] = instance, resources
        return self._mitigator.plan_commands(incidents, mitigations, now)


class DataMitigatorActor(_MitigatorActor):
    layer = Layer.DATA


class PipelineMitigatorActor(_MitigatorActor):
    layer = Layer.PIPELINE


class NodeMitigatorActor(_MitigatorActor):
    layer = Layer.CYBER_PHYSICAL
