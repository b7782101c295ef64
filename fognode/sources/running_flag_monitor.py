"""Checks the rows that a source's running flag excludes against the bundle's reference data."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pipelines.arrays import Floats, Windows
from pipelines.data import name_matching
from pipelines.data.running_profile import RunningProfile
from pipelines.data.value_parsing import parse_run_condition


class RunningFlagMonitor:
    def __init__(
        self, condition: str | None, channels: Sequence[str], read_reference: Callable[[], Windows]
    ) -> None:
        """With no `condition`, nothing is checked. `read_reference` is called at most once."""
        self._condition, self._channels, self._read_reference = condition, channels, read_reference
        self.clear_rows()

    def clear_rows(self) -> None:
        """Forget the stopped rows, because the flag says that the machine is running."""
        self._rows = np.zeros((0, len(self._channels)), np.float32)
        self._unchecked_row_count = 0
        self.contradiction = ""
        """The message for the operator while the sensors contradict the flag, or ""."""

    def add_stopped_rows(self, x: Floats) -> None:
        """Update `contradiction` from `x`, of shape (rows, channels)."""
        if not (self._condition and len(x)):
            return
        row_count = self._profile.row_count
        self._rows = np.concatenate([self._rows, x[-row_count:]])[-row_count:]
        self._unchecked_row_count += len(x)
        if len(self._rows) < row_count or 10 * self._unchecked_row_count < row_count:
            return
        self._unchecked_row_count = 0
        if not self._profile.matches_rows(self._rows):
            self.contradiction = ""
            return
        self.contradiction = (
            f"the running flag says that the machine is stopped (its rows fail "
            f"{self._condition!r}), but the sensors show a running machine. Repair the flag, "
            "or change the condition with `running`. If the flag is right, set "
            "`verify_running: false`"
        )

    @cached_property
    def _profile(self) -> RunningProfile:
        assert self._condition
        flag_name = parse_run_condition(self._condition)[0]
        flag_index = name_matching.find_name_index(flag_name, self._channels)
        return RunningProfile(self._read_reference(), [] if flag_index is None else [flag_index])
