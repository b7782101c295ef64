"""Runs each tutorial's commands, taken from its page, and checks the documented results.

Every test that needs the first tutorial's bundle is in this file, so that it is trained only once.
"""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from ruamel.yaml import YAML

from experiments.testbed.ground_truth import read_scenarios
from experiments.testbed.launcher import FOGWARD_COMMAND, start_process, stop_process
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from tests.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
SCENARIO_COUNT = 16


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


def test_csv_tutorial_repairs_stuck_sensor(first_tutorial):
    tutorial, (_, show_output, train_output) = first_tutorial
    assert re.search(
        r"channels +'pressure', 'flow', 'oil_temp', 'vibration', 'current'\n", show_output
    )
    assert re.search(r"healthy +normal\n", show_output)
    assert "press-1/card.html" in train_output

    predict_output = tutorial.run_next_command("fogward predict")
    assert re.search(r"leak +repaired", predict_output)
    assert not re.search(r"wear|normal +repaired", predict_output)
    check_output = tutorial.run_next_command("fogward check")
    assert re.search(r"sensor_failure.*pressure", check_output)
    assert "a hazard in 1 of 3 batches" in check_output
    assert tutorial.pending_commands == []


def test_agents_tutorial_on_one_host_raises_alarm(open_tutorial):
    tutorial = open_tutorial("agents", "press-1", "today.csv", stop_heading="## 2.")

    def start_next_command(expected_prefix):
        """Start the next command in the background.

        `start_process` appends `--tether`, so that the process cannot outlive the test.
        """
        command = tutorial.pop_command(expected_prefix)
        script = f'cd "$0"; export PATH="{tutorial.environment["PATH"]}"; exec {command} "$@"'
        process = start_process(
            ["bash", "-c", script, tutorial.directory], tutorial.directory / "log", subprocess.PIPE
        )
        cleanup_stack.callback(stop_process, process)
        return process

    with contextlib.ExitStack() as cleanup_stack:
        tutorial.run_next_command("mkdir")
        assert start_next_command("fogward serve").stdout.readline().startswith(b"ready")
        start_next_command("fogward agent")
        status_command = tutorial.pop_command("fogward status")
        wait_until(lambda: re.search(r"pi-1 +ready", tutorial.run_script(status_command)))
        tutorial.run_next_command("cp")
        results_command = tutorial.pop_command("fogward results")
        wait_until(lambda: tutorial.run_script(results_command).count("\n") > 120)
        rows = pd.read_csv(io.StringIO(tutorial.run_script(results_command)))
        assert (len(rows), set(rows.node)) == (120, {"pi-1"})
        report_command = tutorial.pop_command("fogward report")
        wait_until(lambda: "1 alarm," in tutorial.run_script(report_command))
    assert "leak" in (tutorial.directory / "plant.html").read_text("utf-8")
    assert tutorial.pending_commands == []


@pytest.fixture(scope="module")
def campaign(open_tutorial):
    tutorial = open_tutorial("campaign", "press-1", "holdout.csv")
    tutorial.run_next_command("fogward campaign run")
    return tutorial


@pytest.fixture
def baseline_run(campaign):
    return campaign.directory / "runs" / "first"


def test_campaign_tutorial_passes_its_gates(campaign, baseline_run):
    summary = read_summary(baseline_run)
    control_scores, default_scores = summary["policies"]["none"], summary["policies"]["default"]
    assert (summary["verdict"], summary["scenarios"]) == ("pass", SCENARIO_COUNT)
    assert summary["tasks"]["submitted"] == summary["tasks"]["answered"] == 12 * SCENARIO_COUNT
    assert (
        default_scores["intervals"]["performance_lost"][1]
        < control_scores["intervals"]["performance_lost"][0]
    )
    assert default_scores["silent_errors"] < control_scores["silent_errors"] / 10
    assert all(incident["took_effect"] for incident in summary["incidents"])

    (baseline_run / "report.html").unlink()
    campaign.run_next_command("fogward report")
    headings = re.findall(r"<h2[^>]*>(.*)</h2>", (baseline_run / "report.html").read_text("utf-8"))
    tutorial_text = (CHECKOUT / "docs" / "tutorials" / "campaign.md").read_text("utf-8")
    assert [name for name in headings if f"| {name} |" not in tutorial_text] == ["Nodes"]
    assert campaign.pending_commands == []


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs chromium")
def test_report_in_offline_browser_renders_and_filters(baseline_run):
    page_errors, requested_urls = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True, viewport={"width": 400, "height": 800}).new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto((baseline_run / "report.html").as_uri())
        expect(page.locator("h1")).to_have_text("Resilience report: pass")
        assert {"Policies", "Main effects", "Interactions"} < set(
            page.locator("h2").all_inner_texts()
        )
        page.fill("#filter", "node_failure")
        rows = page.locator("details:not([hidden])")
        expect(rows).to_have_count(2)
        rows.last.evaluate("row => row.open = true")
        expect(rows.last.locator("svg.curve")).to_have_count(2)
        expect(rows.last).to_contain_text("quarantined node-")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert page_errors == []
    assert [url for url in requested_urls if not url.startswith(("file:", "data:"))] == []


def test_campaign_resumed_after_kill_runs_same_tasks(campaign, baseline_run, run_fogward):
    directory, config_text = campaign.directory, (campaign.directory / "campaign.yaml").read_text()
    (directory / "reseeded.yaml").write_text(config_text.replace("seed: 1", "seed: 2"))

    def run_campaign(config_name, *options):
        return run_fogward(
            "campaign", "run", config_name, "--out", "killed", *options, cwd=directory
        )

    def read_completed_scenarios():
        history_path = directory / "killed" / HISTORY_FILE_NAME
        with (
            contextlib.suppress(InputError),
            contextlib.closing(open_history(history_path)) as database,
        ):
            return read_scenarios(database)

    def read_schedule(run_directory):
        tasks = pd.read_csv(run_directory / "tasks.csv").sort_values(
            ["scenario", "policy", "submitted_s"]
        )
        return tasks[["scenario", "policy", "machine", "hazards", "input_digest"]].values.tolist()

    command = [*FOGWARD_COMMAND, "campaign", "run", "campaign.yaml", "--out", "killed"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        wait_until(read_completed_scenarios, timeout_s=200)
        process.kill()
    completed_before_kill = read_completed_scenarios()
    assert len(completed_before_kill) < SCENARIO_COUNT
    assert "--resume" in run_campaign("campaign.yaml").stderr
    assert "another seed" in run_campaign("reseeded.yaml", "--resume").stderr
    result = run_campaign("campaign.yaml", "--resume")
    assert result.returncode == 0, result.stdout + result.stderr
    assert completed_before_kill.items() <= read_completed_scenarios().items()
    assert str(read_schedule(directory / "killed")) == str(
        read_schedule(baseline_run)
    )  # Compared as text, so that NaN equals NaN.


def test_campaign_with_fragile_model_fails(
    campaign, baseline_run, first_tutorial, run_fogward, tmp_path
):
    """The model has one sensor per fault, and is trained next to a user's `pipelines/` package."""

    def run_command(*arguments):
        return run_fogward(*arguments, cwd=campaign.directory)

    config_text = (campaign.directory / "campaign.yaml").read_text()
    (campaign.directory / "fragile.yaml").write_text(config_text.replace("press-1", "narrow"))
    read_options = "--label", "state", "--window", 20, "--ignore", "flow,oil_temp,current"
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines" / "__init__.py").write_text("raise SystemExit('wrong package')")
    data_path, bundle_directory = (
        first_tutorial[0].directory / "press.csv",
        campaign.directory / "narrow",
    )
    train_result = run_fogward(
        "train",
        data_path,
        *read_options,
        "--out",
        bundle_directory,
        "--budget",
        1,
        "--json",
        cwd=tmp_path,
    )
    assert train_result.returncode == 0, train_result.stderr
    assert json.loads(train_result.stdout)["pipelines"] == list(
        Bundle.open(bundle_directory).pipelines
    )
    campaign_result = run_command("campaign", "run", "fragile.yaml", "--out", "fragile")
    assert campaign_result.returncode == 1, campaign_result.stdout + campaign_result.stderr
    failed_cases = ElementTree.parse(campaign.directory / "fragile" / "junit.xml").findall(
        "*[failure]"
    )
    assert "performance_lost is at most 0.05" in [case.get("name") for case in failed_cases]
    comparison = json.loads(
        run_command("report", "fragile", "--against", baseline_run, "--json").stdout
    )
    verdicts = {check["claim"]: check["verdict"] for check in comparison["checks"]}
    assert verdicts["performance_lost is no worse than in the earlier run"] == "fail"
    assert run_command("report", baseline_run, "--against", "fragile").returncode == 0


def test_diagnoser_retrained_on_run_has_no_false_alarms(campaign, baseline_run, run_fogward):
    train_result = run_fogward(
        "diagnoser", "train", baseline_run, "--out", "refined", "--json", cwd=campaign.directory
    )
    assert train_result.returncode == 0, train_result.stderr
    assert {"before", "after"} <= json.loads(train_result.stdout).keys()
    check_result = run_fogward(
        "check", "refined/machine-1", "holdout.csv", "--json", cwd=campaign.directory
    )
    assert not any(batch["hazards"] for batch in json.loads(check_result.stdout)["batches"])


def test_chaos_tutorial_passes_and_matches_workflow(open_tutorial):
    tutorial = open_tutorial("chaos-test", "press.csv", "holdout.csv")
    workflow = YAML(typ="safe").load(CHECKOUT / "examples" / "resilience.yml")
    _install, *steps = [step["run"] for step in workflow["jobs"]["chaos"]["steps"] if "run" in step]
    assert steps == tutorial.pending_commands

    tutorial.run_next_command("python")
    tutorial.run_next_command("pytest")
    suite = ElementTree.parse(tutorial.directory / "chaos.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("skipped")) == ("1", "0")


def test_plugin_tutorial_scores_custom_classes(open_tutorial):
    tutorial = open_tutorial("own-hazard-or-policy", "press-1", "holdout.csv")
    tutorial.run_next_command("fogward campaign run")
    run_directory = tutorial.directory / "runs" / "research"
    summary = read_summary(run_directory)

    f1_scores = {(row["diagnoser"], row["kind"]): row["f1"] for row in summary["diagnosis"]}
    assert f1_scores["gaps:Finder", "singular_pipeline"] == 0
    assert f1_scores["fogward", "singular_pipeline"] == 1
    assert f1_scores["gaps:Finder", "cable:Loose"] == 1
    tasks = pd.read_csv(run_directory / "tasks.csv")
    assert set(tasks[tasks.status == "substituted"].policy) == {"neighbour:Borrower"}
    performance_lost = {
        policy: scores["performance_lost"] for policy, scores in summary["policies"].items()
    }
    assert performance_lost["default"] < performance_lost["neighbour:Borrower"]
    assert tutorial.pending_commands == []
