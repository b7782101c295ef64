"""Retry and polling loops, on tenacity. They are too slow for the per-task path."""

import math
import threading
from collections.abc import Callable

import tenacity


def wait_until[T](
    condition: Callable[[], T | None],
    description: str,
    timeout_s: float = math.inf,
    interval_s: float = 0.05,
) -> T:
    """Call `condition` every `interval_s`, and return its first truthy value.

    An exception from `condition` propagates. After `timeout_s`, raises a `TimeoutError` that
    names the awaited event by `description`.
    """
    value = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda value: not value),
        wait=tenacity.wait_fixed(interval_s),
        stop=lambda state: (state.seconds_since_start or 0) > timeout_s,
        retry_error_callback=lambda _: None,
    )(condition)
    if not value:
        raise TimeoutError(f"{description} did not happen within {timeout_s:g} s")
    return value


def run_until_stopped(
    operation: Callable[[], object],
    stop: threading.Event,
    on_error: Callable[[Exception], object],
    wait: Callable[[tenacity.RetryCallState], float],
    retry_on: type[Exception] | tuple[type[Exception], ...] = Exception,
) -> None:
    """Call `operation` repeatedly until `stop` is set.

    An exception of type `retry_on` is passed to `on_error`, and the next call is delayed by the
    tenacity strategy `wait`. Setting `stop` ends the delay. A call that returns resets the backoff,
    and the next call follows immediately.
    """

    def run_attempt() -> None:
        try:
            if not stop.is_set():
                operation()
        except retry_on as error:
            on_error(error)
            raise tenacity.TryAgain from None

    retrying = tenacity.Retrying(
        tenacity.sleep_using_event(stop), wait=wait, retry=tenacity.retry_never
    )
    while not stop.is_set():
        retrying(run_attempt)
