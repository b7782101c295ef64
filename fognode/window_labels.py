"""Selects the stored windows that an operator's label applies to."""

import math
from dataclasses import dataclass

from pydantic import TypeAdapter

from fognode.wire.result import Result, list_window_times
from fognode.wire.v1 import fogward_pb2 as pb


@dataclass(frozen=True, slots=True)
class LabelPeriod:
    """One label for the windows that meet every condition. Times are Unix seconds."""

    label: str
    """Empty removes the windows' labels."""
    stored_until: float
    stored_since: float = 0.0
    first_task_id: str = ""
    """A task that counts as stored in the period: an agent stores it before its alarm opens."""
    observed_since: float | None = None
    observed_until: float | None = None
    """By the source's clock, exclusive. A window with no such time has the time it was stored."""
    skipped_class: str | None = None
    """A window that was predicted as this class keeps its label."""

    def select_windows(self, task_id: str, stored_at: float, result: pb.Result) -> list[int]:
        """Return the indices of the task's windows that get `label`."""
        if (
            task_id != self.first_task_id
            and not self.stored_since <= stored_at <= self.stored_until
        ):
            return []
        since = -math.inf if self.observed_since is None else self.observed_since
        until = math.inf if self.observed_until is None else self.observed_until
        times = list_window_times(result)
        indices = [index for index, at in enumerate(times) if since <= (at or stored_at) < until]
        if not indices or self.skipped_class is None:
            return indices
        predicted_labels = Result.from_proto(result).labels
        return [index for index in indices if predicted_labels[index] != self.skipped_class]


PERIOD_ADAPTER = TypeAdapter(LabelPeriod)
