import threading

import pytest
import tenacity

from fognode.wire.retry import run_until_stopped, wait_until


def test_wait_until_returns_first_truthy_value():
    assert wait_until(iter([None, 0, "ready", "late"]).__next__, "readiness", 20, 0) == "ready"


def test_wait_until_times_out_and_names_event():
    with pytest.raises(TimeoutError, match=r"readiness did not happen within 0\.01 s"):
        wait_until(lambda: False, "readiness", 0.01, 0)


def test_wait_until_propagates_exception():
    with pytest.raises(ZeroDivisionError):
        wait_until(lambda: 1 / 0, "readiness")


def test_run_until_stopped_resets_backoff_after_success():
    stop, errors, attempt_numbers = threading.Event(), [], []
    steps = iter([lambda: 1 / 0, lambda: 1 / 0, lambda: None, lambda: 1 / 0, stop.set])

    def record_attempt(state):
        attempt_numbers.append(state.attempt_number)
        return 0

    run_until_stopped(lambda: next(steps)(), stop, errors.append, record_attempt, ArithmeticError)
    assert attempt_numbers == [1, 2, 1]
    assert [type(error) for error in errors] == [ZeroDivisionError] * 3


def test_run_until_stopped_makes_no_attempt_after_stop():
    stop, calls = threading.Event(), []
    wait = tenacity.wait_fixed(3600)
    run_until_stopped(lambda: calls.append(1) or 1 / 0, stop, lambda _: stop.set(), wait)
    assert calls == [1]


def test_run_until_stopped_propagates_other_exception_types():
    with pytest.raises(ZeroDivisionError):
        run_until_stopped(lambda: 1 / 0, threading.Event(), print, tenacity.wait_none(), OSError)
