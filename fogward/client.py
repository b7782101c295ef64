"""The Python client of a running plant. It requires only the base install."""

import os
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fognode.wire.result import Result
from fognode.wire.state_directory import PeerRole, validate_state_directory
from fognode.wire.task_client import TaskClient

DEFAULT_TIMEOUT_S = 30.0


class Client:
    """Submits windows to a plant. Thread-safe, but not usable across a fork.

    A rejected request, or a task that ends without a prediction, raises `PlantError`.
    """

    def __init__(self, state: str | os.PathLike[str]) -> None:
        validate_state_directory(Path(state), PeerRole.CLIENT, PeerRole.OPERATOR)
        self._task_client = TaskClient(Path(state))

    @classmethod
    def from_state(cls, state: str | os.PathLike[str]) -> Self:
        """Return a client for `state`: the plant's state directory, or an enrolled client's."""
        return cls(state)

    @classmethod
    def join(cls, token: str, state: str | os.PathLike[str]) -> Self:
        """Enrol with `token` (from `fogward token --role client`) and store the key in `state`."""
        from fognode.wire.enrolment import join_plant

        join_plant(token, Path(state), PeerRole.CLIENT)
        return cls(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.close(wait=exception_type is None)

    def close(self, wait: bool = True) -> None:
        """Close the connection. If `wait` is true, first wait for the tasks in flight."""
        with self._task_client:
            if wait:
                self._task_client.wait_for_tasks()

    def submit(
        self,
        machine: str,
        windows: ArrayLike,
        *,
        task_id: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Future[Result]:
        """Submit a task and return its future. Blocks only at the limit of tasks in flight.

        `windows` is an array of shape (windows, channels, steps) or (rows, features), or a
        DataFrame of rows in time order whose columns are matched to channels by name. Resubmitting
        a `task_id` returns its first outcome.
        """
        columns: list[str] = []
        if hasattr(windows, "columns") and any(isinstance(name, str) for name in windows.columns):
            table: Any = windows
            windows = table = table.select_dtypes(["number", "bool"])
            columns = list(map(str, table.columns))
        return self._task_client.submit_task(
            machine, windows, task_id=task_id, timeout_s=timeout_s, columns=columns
        )

    def predict(
        self,
        machine: str,
        windows: ArrayLike,
        *,
        task_id: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Result:
        """Call `submit` and wait for the result."""
        return self.submit(machine, windows, task_id=task_id, timeout_s=timeout_s).result()

    def label(self, task_id: str, truth: ArrayLike, *, allow_new_classes: bool = False) -> None:
        """Record the true classes of `task_id`. A later call replaces them.

        `truth` is one class per window, or a single class for all windows. A name that the bundle
        lacks is recorded as a new class, with a warning, or raises `PlantError` if it resembles one
        of the bundle's classes. `allow_new_classes` turns off both the warning and the error.
        """
        self._task_client.wait_for_tasks(task_id)
        labels = [
            str(int(label) if isinstance(label, float) and label.is_integer() else label)
            for label in np.ravel(np.asarray(truth, object)).tolist()
        ]
        new_classes = self._task_client.label_task(
            task_id, labels, allow_new_classes=allow_new_classes
        )
        if new_classes and not allow_new_classes:
            warnings.warn(
                f"the bundle has no class {', '.join(map(repr, new_classes[:10]))}: recorded as a "
                "new class. If that is intended, pass allow_new_classes=True; otherwise label the "
                "task again.",
                stacklevel=2,
            )
