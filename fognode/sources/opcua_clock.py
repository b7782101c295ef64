"""Timestamps polled rows by the data source's clock.

A node's source timestamp is that of its last change, so it stands still while the value does. Such
rows are timed by the polling interval, from the latest source timestamp.
"""

from collections.abc import Mapping

from pipelines.data.windowing import GAP_PERIODS

_MIN_TOLERANCE_S = 2.0


class SourceClock:
    def __init__(self, period_s: float) -> None:
        self._tolerance_us = max(_MIN_TOLERANCE_S, GAP_PERIODS * period_s) * 1e6
        """A smaller difference between the clocks may be only the server's sampling delay."""
        self._offset_us = 0
        self._source_times_us: dict[int | str, int] = {}
        """Each node's latest source timestamp. It is kept while the node has a bad status."""
        self._last_row_us = 0
        self._has_just_changed = False

    def get_row_time_us(self, polled_us: int, source_times_us: Mapping[int | str, int]) -> int:
        """Return the time of the row polled at `polled_us`, from its nodes' `source_times_us`.

        Those of the first row may be arbitrarily old, so only a change sets the clock.
        """
        previous_us = max(self._source_times_us.values(), default=0)
        self._source_times_us |= source_times_us
        source_us = max(self._source_times_us.values(), default=0)
        row_us = polled_us + self._offset_us
        if has_changed := bool(self._last_row_us) and source_us != previous_us:
            is_next_sample = self._has_just_changed and source_us > self._last_row_us
            if is_next_sample or abs(source_us - row_us) > self._tolerance_us:
                row_us, self._offset_us = source_us, source_us - polled_us
        self._last_row_us, self._has_just_changed = row_us, has_changed
        return row_us
