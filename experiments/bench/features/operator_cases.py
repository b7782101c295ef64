"""Benchmark cases for an operator's actions and for API keys."""

import json
import subprocess

from experiments.bench.features import synthetic_data
from experiments.bench.features.case import BenchmarkCase, BenchmarkContext
from experiments.bench.features.plant_cases import measure_deploy, measure_state_command
from experiments.bench.features.shared_plant import FIRST_MACHINE, RESULT_COUNTS, get_plant
from experiments.bench.resource_monitor import ResourceUsage
from experiments.testbed.launcher import FOGWARD_COMMAND, wait_until
from fognode.wire.task_client import TaskClient

_SENSOR, _KEY_NAME = synthetic_data.SENSORS[0], "on-call"


def _raise_alarm(context: BenchmarkContext) -> str:
    """Submit faulty windows until `FIRST_MACHINE` has an open alarm, and return its id."""
    state_directory = get_plant(context).deployment.state_directory
    segment_length = synthetic_data.ROWS_PER_SEGMENT // synthetic_data.STEPS
    command = [*FOGWARD_COMMAND, "status", "--json", "--state", str(state_directory)]

    def find_alarm_id() -> str:
        with TaskClient(state_directory) as client:
            for seed in range(5):
                windows = synthetic_data.simulate_windows(2 * segment_length, seed)
                client.submit_task(FIRST_MACHINE, windows[segment_length:]).result()
        status = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        return next(
            (each["id"] for each in status["alarms"] if each["machine"] == FIRST_MACHINE), ""
        )

    return wait_until(find_alarm_id, "an alarm")


def _build_alarm_case(action: str, *options: str) -> BenchmarkCase:
    def measure_action(context: BenchmarkContext, _: int) -> ResourceUsage:
        alarm_id = context.get_or_create(_raise_alarm)
        return measure_state_command(context, "alarm", action, alarm_id, *options)

    return BenchmarkCase(f"alarm {action}", measure_action, RESULT_COUNTS)


def _build_case(command: str, *arguments: str) -> BenchmarkCase:
    return BenchmarkCase(
        command,
        lambda context, _: measure_state_command(context, *command.split(), *arguments),
        RESULT_COUNTS,
    )


def _measure_rollback(context: BenchmarkContext, _: int) -> ResourceUsage:
    context.get_or_create(measure_deploy)
    return measure_state_command(context, "rollback", FIRST_MACHINE)


CASES = (
    _build_alarm_case("acknowledge"),
    _build_alarm_case("shelve"),
    _build_alarm_case("close", "--true"),
    _build_case("channel disable", FIRST_MACHINE, _SENSOR),
    _build_case("channel enable", FIRST_MACHINE, _SENSOR),
    _build_case("label", FIRST_MACHINE, "healthy", "--since", "1h"),
    BenchmarkCase("rollback", _measure_rollback, RESULT_COUNTS),
    _build_case("reload"),
    _build_case("api-key create", "--name", _KEY_NAME),
    _build_case("api-key list"),
    _build_case("api-key revoke", _KEY_NAME),
)
"""`channel enable` and `api-key revoke` undo an earlier case, so they need it to run too."""
