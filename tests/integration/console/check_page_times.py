"""Times each page of the console in Chromium, on a history of ten million results.

It needs 5 GB of disk and an idle host, so `make test` leaves it out. Run it with `pytest -s`.
"""

import statistics
import time

import numpy as np
import pytest

from experiments.bench.synthetic_history import write_history
from experiments.demo.live_plant import submit_tasks
from experiments.demo.machine_replay import create_replays
from experiments.testbed.launcher import LocalDeployment
from orchestrator.history.database import open_directory_history
from orchestrator.http.console.machine_charts import MAX_TASKS
from orchestrator.http.console.rendering import build_url
from orchestrator.http.server import URL_FILE_NAME
from orchestrator.serving.api_keys import Role
from tests.integration.console.console_user import create_key, log_in

RESULT_COUNT, WINDOWS_PER_RESULT = 10_000_000, 4
MACHINES = [f"machine-{number}" for number in range(1, 101)]
LOAD_COUNT, MAX_LOAD_TIME_S = 5, 1.0


@pytest.mark.timeout(1800)
def test_each_page_loads_within_a_second(browser, task_generator, tmp_path):
    write_history(tmp_path / "state", MACHINES, RESULT_COUNT, WINDOWS_PER_RESULT, time.time())
    assert max(measure_pages(browser, task_generator, tmp_path)) < MAX_LOAD_TIME_S


def measure_pages(browser, task_generator, directory):
    """Yield each page's slowest load, from the start of the navigation to its `load` event."""
    machines = {name: {"bundle": task_generator.bundle.directory} for name in MACHINES}
    with LocalDeployment(directory, {"machines": machines, "http": "127.0.0.1:0"}) as deployment:
        deployment.start_agent("agent-1")
        deployment.wait_until_ready()
        # The generated results have no sensor readings, so one machine gets real ones.
        replays = create_replays({MACHINES[0]: task_generator}, np.random.default_rng(0))
        for age_s in range(MAX_TASKS, 0, -1):
            submit_tasks(deployment, replays, time.time() - age_s)[0].result()
        url = (deployment.state_directory / URL_FILE_NAME).read_text()
        page = browser.new_page()
        page.goto(f"{url}/login?next=/healthz")
        log_in(page, create_key(deployment.state_directory, str(time.time()), Role.OPERATOR))
        for path in list_paths(deployment.state_directory):
            times_s = []
            for _ in range(LOAD_COUNT):
                assert page.goto(url + path).ok
                script = "performance.getEntriesByType('navigation')[0].loadEventStart / 1000"
                times_s.append(page.evaluate(script))
            print(f"median {statistics.median(times_s):.2f} s, max {max(times_s):.2f} s: {path}")
            yield max(times_s)


def list_paths(state_directory):
    paths = ["/", "/?all=1", "/node?name=agent-1", "/log", "/drills", "/reports"]
    for period in ("latest", "hour", "day", "week", "month"):
        paths.append(build_url("/machine", name=MACHINES[0], period=period))
    with open_directory_history(state_directory) as database:
        for alert_type in ("alarm", "incident"):
            for order in ("ASC", "DESC"):
                query = f"SELECT id FROM {alert_type}s ORDER BY revision {order} LIMIT 1"
                paths.append(build_url(f"/{alert_type}", id=database.execute(query).fetchone()[0]))
    return paths
