"""Tests every monitoring interface on one running plant. The tests depend on their order."""

import contextlib
import html
import http.client
import json
import re
import shutil
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

from experiments.testbed.launcher import stop_process
from orchestrator.monitoring.prometheus_server import serve_metrics
from orchestrator.serving.operator_actions import shelve_alarm
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError
from tests.fognode.sources.servers import find_free_port
from tests.orchestrator.history.history_builder import SPECIAL_CHARACTER_NAME
from tests.orchestrator.notifications.receivers import FakeWebhookServer
from tests.waiting import wait_until

PROMETHEUS_DIRECTORY = Path(__file__).parents[3] / "deploy" / "prometheus"

needs_prometheus = pytest.mark.skipif(
    not shutil.which("promtool"), reason="prometheus is not installed"
)


def fetch_path(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()


@pytest.fixture(scope="module")
def webhook_server():
    with FakeWebhookServer() as webhook_server:
        yield webhook_server


@pytest.fixture(scope="module")
def metrics_port():
    return find_free_port()


@pytest.fixture(scope="module")
def plant(create_deployment, webhook_server, metrics_port):
    notify = {"webhook": f"{webhook_server.url}/s3cr3t", "incident_after_s": 0}
    with create_deployment(
        {SPECIAL_CHARACTER_NAME: {}}, notify=notify, metrics=f"127.0.0.1:{metrics_port}"
    ) as deployment:
        deployment.start_agent("pi-1")
        deployment.wait_until_ready()
        yield deployment


@pytest.fixture(scope="module")
def submitted_tasks(plant, task_generator):
    """Submit four batches that contain faults, label the first two, and return (batch, result)s."""
    rng, tasks = np.random.default_rng(0), []
    for task_index in range(4):
        batch = task_generator.sample_batch(rng)
        result = plant.client.submit_task(
            SPECIAL_CHARACTER_NAME, batch.windows, task_id=f"task-{task_index}"
        ).result()
        tasks.append((batch, result))
    for batch, result in tasks[:2]:
        true_labels = [task_generator.bundle.classes[index] for index in batch.true_classes]
        plant.client.label_task(result.task_id, true_labels)
    return tasks


@pytest.fixture(scope="module")
def pager():
    """Yield a mock of PagerDuty, at the path /pagerduty, and of Slack, at /slack."""
    with FakeWebhookServer() as server:
        yield server


@pytest.fixture(scope="module")
def alertmanager_port(pager, tmp_path_factory):
    """Yield the port of an Alertmanager with the shipped file, short delays and `pager`'s URLs."""
    directory, port = tmp_path_factory.mktemp("alertmanager"), find_free_port()
    (directory / "pagerduty-routing-key").write_text("routing-key\n")
    (directory / "slack-url").write_text(f"{pager.url}/slack\n")
    settings = (PROMETHEUS_DIRECTORY / "alertmanager.yml").read_text()
    settings, url_count = re.subn(r"https://\S+", f"{pager.url}/pagerduty", settings)
    assert url_count == 1
    settings = re.sub(r"(group_wait|group_interval): .*", r"\1: 200ms", settings)
    settings = settings.replace("/etc/prometheus/secrets", str(directory))
    (directory / "alertmanager.yml").write_text(settings)
    flags = "--config.file=alertmanager.yml", "--storage.path=data", "--cluster.listen-address="
    server = subprocess.Popen(
        ["prometheus-alertmanager", *flags, f"--web.listen-address=127.0.0.1:{port}"], cwd=directory
    )
    yield port
    stop_process(server)


@pytest.fixture(scope="module")
def query_prometheus(plant, metrics_port, alertmanager_port, tmp_path_factory):
    """Yield a function that queries a Prometheus with the shipped files and 200 ms intervals."""
    directory, port = tmp_path_factory.mktemp("prometheus"), find_free_port()
    shutil.copytree(PROMETHEUS_DIRECTORY, directory, dirs_exist_ok=True)
    settings = (directory / "prometheus.yml").read_text().replace("15s", "200ms")
    ports = {"9464": metrics_port, "9093": alertmanager_port}
    settings = re.sub("9464|9093", lambda match: str(ports[match[0]]), settings)
    (directory / "prometheus.yml").write_text(settings)

    def run_query(expression):
        with contextlib.suppress(OSError, ValueError):  # It is still starting.
            response = json.loads(
                fetch_path(port, f"/api/v1/query?{urlencode({'query': expression})}")
            )
            return [(row["metric"], float(row["value"][1])) for row in response["data"]["result"]]

    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"
    flags += ("--rules.alert.resend-delay=1s",)
    server = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], cwd=directory
    )
    yield run_query
    stop_process(server)


def get_status(run_fogward, plant):
    process = run_fogward("status", "--state", plant.state_directory, "--json")
    return process.returncode, json.loads(process.stdout)


def test_alarm_appears_in_webhook_status_and_explain(
    plant, submitted_tasks, webhook_server, run_fogward
):
    notification = wait_until(lambda: webhook_server.notifications)[0]
    assert (notification["type"], notification["subject"]) == ("alarm", SPECIAL_CHARACTER_NAME)
    exit_status, status = get_status(run_fogward, plant)
    assert (exit_status, [node["state"] for node in status["nodes"]]) == (0, ["ready", "ready"])
    assert (status["machines"][0]["answered"], status["alarms"][0]["machine"]) == (
        4,
        SPECIAL_CHARACTER_NAME,
    )
    assert SPECIAL_CHARACTER_NAME in run_fogward("status", "--state", plant.state_directory).stdout
    timeline = run_fogward(
        "explain", notification["episode"], "--state", plant.state_directory
    ).stdout
    assert f"Task {notification['alarm']['task_id']} raised it" in timeline
    assert "for the webhook was delivered" in timeline


def test_results_windows_export_loads_and_uses_predictions_only_on_request(
    plant, submitted_tasks, task_generator, run_fogward, tmp_path
):
    def export_windows(name, *options):
        output_path = tmp_path / f"{name}.npz"
        command = (
            "results",
            "--state",
            plant.state_directory,
            "--machine",
            SPECIAL_CHARACTER_NAME,
            "--out",
            output_path,
        )
        return run_fogward(*command, "--windows", *options).returncode == 0 and str(output_path)

    labelled = load_dataset(
        wait_until(lambda: export_windows("labelled", "labelled")), ReadOptions()
    )
    true_labels = [
        task_generator.bundle.classes[index]
        for batch, _ in submitted_tasks[:2]
        for index in batch.true_classes
    ]
    assert [labelled.classes[index] for index in labelled.y] == true_labels
    assert labelled.channels == task_generator.bundle.channels

    unlabelled = load_dataset(
        export_windows("all", "all"),
        task_generator.bundle.read_options,
        task_generator.bundle.channels,
    )
    assert unlabelled.y is None
    np.testing.assert_array_equal(
        unlabelled.x, np.concatenate([batch.windows for batch, _ in submitted_tasks])
    )

    predictions = [
        pair
        for _, result in submitted_tasks[2:]
        for pair in zip(result.labels, result.window_status, strict=True)
    ]
    trusted = [label for label, status in predictions if status == "ok" and label != "unknown"]
    assert (
        np.load(export_windows("filled", "all", "--answers-as-labels"))["y"].tolist()
        == true_labels + trusted
    )


@needs_prometheus
def test_alert_rules_fire_exactly_expected_alerts():
    subprocess.run(
        ["promtool", "check", "config", PROMETHEUS_DIRECTORY / "prometheus.yml"], check=True
    )
    subprocess.run(
        ["promtool", "test", "rules", Path(__file__).with_name("alert_rules.yml")], check=True
    )


@needs_prometheus
def test_prometheus_scrape_matches_submitted_tasks(submitted_tasks, query_prometheus, metrics_port):
    page = fetch_path(metrics_port, "/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=page, check=True)
    rules = (PROMETHEUS_DIRECTORY / "fogward.rules.yml").read_text()
    for name in set(re.findall(r"fogward_\w+", rules)):
        assert f"# TYPE {name} ".encode() in page
    ((labels, answered),) = wait_until(lambda: query_prometheus("fogward_tasks_answered_total"))
    assert (labels["machine"], answered) == (SPECIAL_CHARACTER_NAME, 4)
    assert query_prometheus("sum(fogward_windows_total)") == [
        ({}, sum(len(result.labels) for _, result in submitted_tasks))
    ]
    assert query_prometheus('sum(fogward_task_duration_seconds_bucket{le="+Inf"})') == [({}, 4)]
    assert wait_until(
        lambda: query_prometheus('ALERTS{alertname="FogwardMachineAlarm",alertstate="firing"}')
    )


@needs_prometheus
def test_alarm_pages_through_alertmanager(submitted_tasks, query_prometheus, pager):
    def find_body(expected_path):
        bodies = [body for path, _, body in pager.requests if path == expected_path]
        return next((body for body in bodies if "shows the fault" in json.dumps(body)), None)

    event = wait_until(lambda: find_body("/pagerduty"))
    assert (event["routing_key"], event["event_action"]) == ("routing-key", "trigger")
    assert event["payload"]["summary"].startswith(f"{SPECIAL_CHARACTER_NAME} shows the fault ")
    (attachment,) = wait_until(lambda: find_body("/slack"))["attachments"]
    assert html.escape(SPECIAL_CHARACTER_NAME, quote=False) in attachment["text"]
    assert "<" not in attachment["text"] + attachment["title"] + attachment["fallback"]


@needs_prometheus
def test_dashboard_queries_return_classes_scores_and_estimate(
    submitted_tasks, query_prometheus, metrics_port
):
    results = [result for _, result in submitted_tasks]
    wait_until(lambda: query_prometheus("fogward_tasks_answered_total == 4"))
    assert {
        labels["class"]: count
        for labels, count in query_prometheus("fogward_class_windows_total > 0")
    } == Counter(label for result in results for label in result.labels)
    assert query_prometheus("max(fogward_anomaly_score)") == [
        ({}, pytest.approx(max(results[-1].anomaly_score)))
    ]
    assert query_prometheus("sum(fogward_anomalous_windows_total)") == [
        ({}, sum(score > 1 for result in results for score in result.anomaly_score))
    ]
    dashboard = json.loads((PROMETHEUS_DIRECTORY.parent / "grafana" / "fogward.json").read_text())
    page = fetch_path(metrics_port, "/metrics").decode()
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        expression = target["expr"].replace("$machine", ".+").replace("$__rate_interval", "1m")
        for name in re.findall(r"fogward_\w+", expression):
            assert f"# TYPE {name.removesuffix('_bucket')} " in page
        # This plant has no source, and may have no incident.
        if re.search("source_rows|incident_open", expression):
            expression += " or vector(0)"
        wait_until(partial(query_prometheus, expression))


def test_shelved_alarm_is_exported(plant, submitted_tasks, webhook_server, metrics_port):
    alarm_id = wait_until(lambda: webhook_server.notifications)[0]["alarm"]["id"]
    for duration_s in (3600, 0):
        shelve_alarm(plant.client, "tester", alarm_id, duration_s)
        page = fetch_path(metrics_port, "/metrics")
        assert (b"\nfogward_alarm_shelved{" in page) is bool(duration_s)


def test_serve_metrics_port_in_use_raises(plant, metrics_port):
    with (
        pytest.raises(InputError, match="cannot serve metrics"),
        serve_metrics(plant.state_directory, f"127.0.0.1:{metrics_port}", plant.client),
    ):
        pass


def test_killed_agent_is_notified_and_shown_with_mitigation(plant, webhook_server, run_fogward):
    plant.agent_processes["pi-1"].kill()
    assert wait_until(
        lambda: [
            notification
            for notification in webhook_server.notifications
            if notification["subject"] == "pi-1"
        ]
    )
    (incident,) = [
        incident
        for incident in get_status(run_fogward, plant)[1]["incidents"]
        if incident["subject"] == "pi-1"
    ]
    assert [mitigation["action"] for mitigation in incident["mitigations"]] == ["quarantine_node"]


@needs_prometheus
def test_prometheus_stopped_serve_fires_alert(plant, query_prometheus):
    wait_until(lambda: query_prometheus("up == 1"))
    stop_process(plant.serve_process)
    assert wait_until(
        lambda: query_prometheus('ALERTS{alertname="FogwardOrchestratorDown",instance!=""}')
    )


def test_status_gateway_down_falls_back_to_history(plant, submitted_tasks, run_fogward):
    stop_process(plant.serve_process)
    exit_status, status = get_status(run_fogward, plant)
    assert (exit_status, status["gateway"], status["alarms"][0]["machine"]) == (
        3,
        "down",
        SPECIAL_CHARACTER_NAME,
    )
    assert {node["state"] for node in status["nodes"]} == {"unknown"}
    assert run_fogward("status", "--state", plant.state_directory).stdout.startswith(
        "The gateway is down"
    )
    assert (
        json.loads(run_fogward("report", plant.state_directory, "--json").stdout)["tasks"][
            "answered"
        ]
        == 4
    )
    assert '"alarm open"' in plant.read_log("serve")
    assert "s3cr3t" not in plant.read_log("serve")
