"""Decides when a task whose attempt is late gets a second attempt, a hedge, on another node.

Hedges add load when nodes are slowest, so they have a budget. Only a hedge that saves a task from
timing out on a stalled node is exempt. That node gets no new task, so its window bounds those.
"""

from orchestrator.core.attempt_table import AttemptTable
from orchestrator.core.attempts import Attempt, DispatchTask
from orchestrator.core.placement import SAFE_TIMEOUT_FRACTION, NodeSelector
from orchestrator.core.policy import Reflexes

HEDGES_PER_TASK, MAX_HEDGE_BURST = 0.1, 32
"""The budget: a token bucket that each accepted task adds to."""
HEDGE_TIMEOUT_FRACTION = 0.5
"""A task at risk is hedged once its attempt has used this much of the time until its deadline."""


class HedgePlanner:
    def __init__(self, table: AttemptTable, selector: NodeSelector) -> None:
        self._latencies, self._selector = table.latencies, selector
        self._token_count = float(MAX_HEDGE_BURST)

    def record_tasks(self, task_count: int) -> None:
        self._token_count = min(self._token_count + HEDGES_PER_TASK * task_count, MAX_HEDGE_BURST)

    def is_late(self, task: DispatchTask, attempt: Attempt, now: float) -> bool:
        """Return whether `attempt` may need a hedge. This is the cheap part of the decision."""
        return attempt.node in self._selector.overdue_nodes or is_near_deadline(task, attempt, now)

    def select_hedge_node(
        self,
        task: DispatchTask,
        attempt: Attempt,
        task_options: Reflexes,
        tried_nodes: list[str],
        now: float,
    ) -> str | None:
        """Return the node for a hedge of the late `attempt` and charge the budget, or None."""
        selector, latency = self._selector, self._latencies[attempt.node]
        remaining_s = latency.estimate_remaining_s(now)
        safe_s = SAFE_TIMEOUT_FRACTION * (task.deadline - attempt.sent_at)
        is_at_risk = (
            is_near_deadline(task, attempt, now) and now + remaining_s > attempt.sent_at + safe_s
        )
        is_overdue = attempt.node in selector.overdue_nodes
        is_stalled = is_overdue or latency.is_slow or latency.last_reply_at <= attempt.sent_at
        is_exempt = is_at_risk and is_stalled
        if not (is_exempt or ((is_at_risk or is_overdue) and self._token_count >= 1)):
            return None
        node = selector.find_faster_node(
            task, task_options, tried_nodes, remaining_s, now, is_at_risk=is_at_risk
        )
        if node is None or node in selector.overdue_nodes or selector.get_capacity_bytes(node) <= 0:
            return None
        self._token_count = max(self._token_count - 1, 0)
        return node


def is_near_deadline(task: DispatchTask, attempt: Attempt, now: float) -> bool:
    return now - attempt.sent_at >= HEDGE_TIMEOUT_FRACTION * (task.deadline - attempt.sent_at)
