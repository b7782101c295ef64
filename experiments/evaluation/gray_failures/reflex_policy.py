"""The ablation's policy, in a module of its own because `serve` imports it."""

from orchestrator.core.policy import Reflexes
from orchestrator.mitigation.policies import DefaultPolicy


class ReflexOnlyPolicy(DefaultPolicy):
    """Tasks are retried, hedged and placed by latency, but ignore avoidance and quarantine."""

    reflexes = Reflexes(heeds_quarantine=False)
