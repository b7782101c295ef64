"""The lease of a hazard that has a strength, shared between the threads that set and apply it."""

import threading
import time
from collections.abc import Callable


class Lease:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._strength, self._expires_at = 0.0, 0.0
        self._changed = threading.Condition()

    def renew(self, strength: float, lease_s: float) -> None:
        """Replace the lease with one of `lease_s` from now. 0 ends it."""
        with self._changed:
            self._strength, self._expires_at = strength, self._clock() + lease_s
            self._changed.notify_all()

    def get_strength(self) -> float:
        """Return the strength, or 0 if the lease has ended."""
        return self._strength if self._clock() < self._expires_at else 0.0

    def wait_for_start(self) -> None:
        with self._changed:
            self._changed.wait_for(self.get_strength)

    def sleep(self, duration_s: float) -> None:
        """Block for `duration_s`, or until the lease ends if that is sooner."""
        deadline = self._clock() + duration_s
        with self._changed:
            while (remaining_s := min(deadline, self._expires_at) - self._clock()) > 0:
                self._changed.wait(remaining_s)


class BackgroundHazard:
    """Calls `apply` on one thread whenever the lease starts. It must return when the lease ends."""

    def __init__(self, apply: Callable[[Lease], None]) -> None:
        self._apply, self._lease = apply, Lease()
        self._thread = threading.Thread(target=self._run_loop, name="hazard", daemon=True)

    def renew(self, strength: float, lease_s: float) -> None:
        self._lease.renew(strength, lease_s)
        if lease_s and self._thread.ident is None:
            self._thread.start()

    def _run_loop(self) -> None:
        while True:
            self._lease.wait_for_start()
            self._apply(self._lease)
