"""The one polling helper of the tests."""

import time


def wait_until(condition, timeout_s=60, on_poll=lambda: time.sleep(0.02)):
    """Return the first truthy value of `condition`, calling `on_poll` after each falsy one.

    `timeout_s` only stops a hang: no test is timed.
    """
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        on_poll()
    return value
