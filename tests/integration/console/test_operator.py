"""An operator handles an alarm in Chromium, on the plant that `fogward demo --serve` starts."""

import itertools
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from experiments.demo.live_plant import start_live_plant, submit_tasks
from experiments.demo.machine_replay import create_replays
from experiments.testbed.launcher import stop_process
from experiments.testbed.task_generator import TaskGenerator
from orchestrator.http.server import URL_FILE_NAME
from orchestrator.serving.api_keys import Role
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset
from tests.formats.names import CHANNELS, CLASSES, MACHINE
from tests.integration.console.console_user import check_page, create_key, follow_link, log_in
from tests.pipelines.backtest.conftest import BUNDLE_DIRECTORY, STEPS, simulate_table
from tests.waiting import wait_until

SENSOR = CHANNELS[1]
"""The replay lets this channel drift, since the bundle relies on it least."""


@pytest.fixture
def task_generators():
    bundle = Bundle.open(BUNDLE_DIRECTORY)
    rows = simulate_table(200)[list(CHANNELS)].to_numpy(np.float32)
    windows = rows.reshape(-1, STEPS, len(CHANNELS)).transpose(0, 2, 1)
    holdout = Dataset(windows, CHANNELS, bundle.read_options, "simulated")
    return {MACHINE: TaskGenerator(bundle, holdout)}


@pytest.fixture
def deployment(task_generators, tmp_path):
    (tmp_path / "report.html").write_text("<h1>Resilience report</h1>")
    with start_live_plant(task_generators, tmp_path, agent_count=1) as deployment:
        yield deployment


@pytest.fixture
def send_tasks(deployment, task_generators):
    """Return a function that replays tasks one at a time, each a second later than the last."""
    replays = create_replays(task_generators, np.random.default_rng(0))
    times = itertools.count(time.time() - 3600)

    def send(task_count):
        for _ in range(task_count):
            for future in submit_tasks(deployment, replays, next(times)):
                future.result()

    return send


def open_console(page, deployment):
    page.goto((deployment.state_directory / URL_FILE_NAME).read_text())


def submit_dialog(page, button_text):
    """Submit the open dialog, and wait until its action has succeeded."""
    with page.expect_response("**/api/v1/**") as response:
        page.get_by_role("dialog").get_by_role("button", name=button_text).click()
    assert response.value.ok, response.value.text()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_operator_handles_a_failed_sensor_and_it_survives_a_restart(page, deployment, send_tasks):
    send_tasks(30)
    open_console(page, deployment)
    log_in(page, create_key(deployment.state_directory, "on-call", Role.OPERATOR))
    expect(page.locator("#alerts")).to_contain_text("No open alarm")

    # The alarm appears with no reload, and names the sensor.
    send_tasks(30)
    alarm = page.locator(".alert", has=page.get_by_role("link", name="Timeline"))
    follow_link(alarm.get_by_role("link", name=f"{SENSOR} is"))
    check_page(page, MACHINE)
    sensor = page.locator(".sensor").first
    expect(sensor.locator("h3")).to_have_text(SENSOR)
    expect(page.locator(".sensor .badge")).to_have_text(["Deviant"])

    alarm.get_by_role("button", name="Acknowledge").click()
    page.get_by_role("dialog").get_by_label("Note").fill("<marquee>loose cable")
    submit_dialog(page, "Acknowledge")
    expect(alarm.locator("header .badge")).to_have_text("Alarm, acknowledged")

    sensor.get_by_role("button", name="Disable").click()
    submit_dialog(page, "Disable")
    expect(sensor).to_contain_text("Disabled by on-call")
    state = page.locator("#summary .heading .badge")
    wait_until(lambda: state.inner_text() == "Normal", 120, on_poll=lambda: send_tasks(1))

    stop_process(deployment.serve_process)
    expect(page.locator("#refresh-error")).to_contain_text("cannot be updated")
    deployment.start_serve()
    send_tasks(20)
    open_console(page, deployment)
    follow_link(page.locator("#machines").get_by_role("link", name=MACHINE))
    expect(state).to_have_text("Normal")
    expect(sensor).to_contain_text("Disabled by on-call")
    expect(page.locator("#records")).to_contain_text("<marquee>loose cable")
    check_page(page, MACHINE)

    check_remaining_forms(page, send_tasks)
    check_drill_node_and_report(page, deployment)


def check_remaining_forms(page, send_tasks):
    page.get_by_role("button", name="Label a period").click()
    page.get_by_role("dialog").get_by_label("Class", exact=True).fill(CLASSES[0])
    submit_dialog(page, "Label")

    page.get_by_role("button", name="Roll bundle back").click()
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Failed: ")
    page.get_by_role("button", name="Cancel").click()

    page.get_by_role("button", name="Enable").click()
    submit_dialog(page, "Enable")
    send_tasks(10)
    follow_link(page.get_by_role("link", name="Fleet"))
    for text in ("Shelve", "End shelving"):
        page.get_by_role("button", name=text).click()
        submit_dialog(page, text)
    page.get_by_role("button", name="Close").click()
    page.get_by_label("False").check()
    submit_dialog(page, "Record")
    page.get_by_role("button", name="Reload plant file").click()
    submit_dialog(page, "Reload")

    follow_link(page.get_by_role("link", name="Log", exact=True))
    expect(page.locator("#log")).to_contain_text("Marked false")
    expect(page.locator("#log ol").first.locator("li")).to_contain_text(["on-call"] * 8)


def check_drill_node_and_report(page, deployment):
    deployment.wait_until_ready()
    follow_link(page.get_by_role("link", name="Drills"))
    for hazard, title in (
        ("Singular pipeline: nan", f"singular pipeline on {MACHINE}"),
        ("Link failure: latency", "link failure (latency) on node-1"),
    ):
        page.get_by_role("combobox", name="Hazard").select_option(label=hazard)
        page.get_by_role("combobox", name="Duration").select_option(label="1 hour")
        page.get_by_role("button", name="Start drill").click()
        expect(page.locator("#running")).to_contain_text(title)
        page.get_by_role("button", name="End now").click()
        expect(page.locator("#running")).to_contain_text("No drill is running")

    wait_until(lambda: any(node.runtime for node in deployment.get_status().nodes))
    follow_link(page.get_by_role("link", name="Fleet"))
    follow_link(page.locator("#machines").get_by_role("link", name="node-1"))
    check_page(page, "node-1")
    expect(page.get_by_role("img", name="Memory over time")).to_be_visible()

    follow_link(page.get_by_role("link", name="Reports"))
    follow_link(page.get_by_role("link", name="demo"))
    expect(page.locator("h1")).to_have_text("Resilience report")
