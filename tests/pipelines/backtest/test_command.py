import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from fogward.cli import app
from pipelines.backtest import backtest
from pipelines.errors import InputError
from tests.formats.names import CHANNELS, CLASSES, MACHINE
from tests.pipelines.backtest.conftest import BUNDLE_DIRECTORY, STEPS, simulate_table


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backtest, "_SENSITIVITY_BUDGET_VALUES", 200_000)
    table = simulate_table(60, [(40, 50)]).assign(machine=MACHINE)
    table["state"] = np.where(table.index // STEPS // 10 == 4, CLASSES[1], CLASSES[0])
    table.to_csv("later.csv", index=False)

    def run(*arguments, data="later.csv"):
        arguments = ["backtest", str(BUNDLE_DIRECTORY), data, *arguments]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs chromium")
def test_page_shows_literal_names_and_fits_a_phone(run_command, tmp_path):
    output = run_command("--out", "pages/backtest.html", "--machine-column", "machine")
    assert "Events caught: 1 of 1" in output
    assert "Warning" not in output
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
        page.goto((tmp_path / "pages" / "backtest.html").as_uri())
        expect(page.locator(".scores b")).to_contain_text(["0", "1 of 1", "39 h"])
        expect(page.locator("svg:visible")).to_contain_text(["Alarm for an event"])
        assert page.locator("svg:visible").bounding_box()["width"] <= 390
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        text = page.locator("body").text_content()
        assert [name for name in (*CHANNELS, CLASSES[1], MACHINE) if name not in text] == []
        expect(page.locator("marquee")).to_have_count(0)


def test_many_events_are_summed_by_class(run_command):
    table = pd.read_csv("later.csv")
    table.loc[: 11 * STEPS - 1 : STEPS, "state"] = "trip"
    table.to_csv("trips.csv", index=False)
    output = run_command(data="trips.csv")
    assert re.search(r"trip +0 of 11 +0 of 0", output)
    assert "shorter than the 5 windows that open an alarm: 11." in output


def test_disabled_channel_may_be_absent_and_is_not_measured(run_command):
    pd.read_csv("later.csv").drop(columns=CHANNELS[1]).to_csv("fewer.csv", index=False)
    document = json.loads(run_command("--json", "--disable-channel", CHANNELS[1], data="fewer.csv"))
    assert (document["events_caught"], document["false_alarm_count"]) == (1, 0)
    channels = [each["channel"] for each in document["detectable_changes"]["channels"]]
    assert channels == [CHANNELS[0], CHANNELS[2]]


def test_json_warns_of_training_data(run_command, guard):
    rows = guard.bundle.reference.x[:20].transpose(0, 2, 1).reshape(-1, len(CHANNELS))
    pd.DataFrame(rows, columns=CHANNELS).to_csv("training.csv", index=False)
    document = json.loads(run_command("--json", "--alarm-faulty", "2", data="training.csv"))
    assert "overlaps the training period" in document["warnings"][0]
    assert document["alarm_rule"] == {"faulty": 2, "of": 10, "clear_after": 30}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "later.csv"], "not a report of this command"),
        (["--out", str(BUNDLE_DIRECTORY / "card.html")], "inside a bundle"),
        (["--alarm-of", "3"], r"--alarm-faulty \(5\) must not exceed --alarm-of \(3\)"),
        (["--disable-channel", "absent"], "--disable-channel names the channel 'absent'"),
    ],
)
def test_invalid_option_is_rejected(run_command, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(*arguments)
