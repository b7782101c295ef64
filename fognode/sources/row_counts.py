"""Accounts for every row of a source: received = predicted + waiting + dropped.

Each count is stored in the spool, in the transaction that stores what it counts, so the equation
holds after a crash. A row is waiting from its arrival until it is dropped or its task has an
outcome.
"""

from collections import Counter
from enum import StrEnum

from fognode.wire.v1 import fogward_pb2 as pb

RECEIVED, PREDICTED = "received", "predicted"

type RowCounts = Counter[str]
"""Row counts by `RECEIVED`, `PREDICTED` or `DropReason`."""


class DropReason(StrEnum):
    """Why rows are not predicted. Spools store the values, and users see them."""

    DUPLICATE = "duplicate"
    LATE = "late"
    STOPPED = "stopped"
    INVALID = "invalid"
    NO_VALUES = "no_values"
    INCOMPLETE_WINDOW = "incomplete_window"
    WRONG_RATE = "wrong_rate"
    COVERED_BY_PRIMARY = "covered_by_primary"
    TASK_FAILED = "task_failed"


def row_counts_to_proto(counts: RowCounts, buffered_row_count: int) -> pb.RowCounts:
    """Return the stored `counts`, plus `buffered_row_count` waiting rows that they exclude."""
    dropped = {name: count for name, count in counts.items() if name not in (RECEIVED, PREDICTED)}
    received_count = counts[RECEIVED] + buffered_row_count
    return pb.RowCounts(
        received=received_count,
        predicted=counts[PREDICTED],
        waiting=received_count - counts[PREDICTED] - sum(dropped.values()),
        dropped=dropped,
    )
