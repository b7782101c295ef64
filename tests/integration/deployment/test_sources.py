"""Sources in a real plant: `fogward serve`, an agent, mosquitto and an OPC UA server."""

import contextlib
import itertools
import json
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from fognode.sources.spool import Spool, get_spool_path
from fognode.wire.result import Result
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.monitoring.agent_status import build_agent_status
from orchestrator.monitoring.prometheus_metrics import collect_snapshot_metrics
from orchestrator.monitoring.snapshot import PlantSnapshot
from orchestrator.monitoring.status_json import serialize_status
from orchestrator.monitoring.status_view import render_sources
from pipelines.guard.guard import Guard
from tests.fognode.sources.servers import Mosquitto, OpcUaServer
from tests.orchestrator.notifications.receivers import FakeWebhookServer, Subscriber
from tests.waiting import wait_until

WINDOW_COUNT = 4
ALARM_MACHINES = "leak-before", "leak-during", "leak-undelivered"
FULL_BATCH_OPTIONS = {"batch": WINDOW_COUNT, "wait_s": 600, "silence_s": 600}


@pytest.fixture(scope="module")
def source_deployment(create_deployment, task_generator, tmp_path_factory):
    site_directory = tmp_path_factory.mktemp("site")

    def create_directory_source(name, **options):
        (site_directory / name).mkdir()
        return {"folder": site_directory / name, "settle_s": 0.05, **options}

    def create_paired_sources(name, **options):
        source = create_directory_source(name, silence_s=3, wait_s=10, **options)
        return {"source": source, "standby": create_directory_source(f"{name}-standby")}

    values = dict.fromkeys(task_generator.bundle.channels, 0.0) | {"count": 0}
    with (
        Mosquitto(site_directory / "broker") as broker,
        Subscriber(broker) as subscriber,
        FakeWebhookServer() as plant_webhook,
        FakeWebhookServer() as agent_webhook,
        OpcUaServer(values) as plc,
        OpcUaServer(values) as edge_plc,
    ):
        for server in (plc, edge_plc):
            server.write("BadWaitingForInitialData", count=0)
        opcua = {"url": plc.url, "nodes": plc.nodes, "trigger": plc.nodes["count"]}
        edge_opcua = opcua | {"url": edge_plc.url}
        mqtt = {"url": broker.url, "topic": "line/mqtt"}
        machines = {
            "folder": {"source": create_directory_source("folder", batch=WINDOW_COUNT)},
            "edge": {"source": create_directory_source("edge", batch=WINDOW_COUNT, agent="pi")},
            "mqtt": {"source": {"mqtt": mqtt, "agent": "pi", **FULL_BATCH_OPTIONS}},
            "opcua": {"source": {"opcua": opcua, "period_s": 0.005, **FULL_BATCH_OPTIONS}},
            "edge-opcua": {
                "source": {
                    "opcua": edge_opcua,
                    "period_s": 0.005,
                    "agent": "pi",
                    **FULL_BATCH_OPTIONS,
                }
            },
            "paired": create_paired_sources("paired"),
            "edge-paired": create_paired_sources("edge-paired", agent="pi"),
        }
        machines |= {
            name: {
                "source": create_directory_source(name, agent="pi", **FULL_BATCH_OPTIONS),
                "policy": "none",
                "node": "pi",
                "alarm": {"faulty": 6, "of": 6, "clear_after": WINDOW_COUNT},
            }
            for name in ALARM_MACHINES
        }

        def build_receivers(webhook):
            """The two servers stand for one pager, and show which side has sent to it."""
            return {"webhook": {"url": webhook.url, "name": "pager"}, "mqtt": {"url": broker.url}}

        agent_file = site_directory / "agent.yaml"
        agent_file.write_text(json.dumps({"notify": build_receivers(agent_webhook)}))
        notify = build_receivers(plant_webhook) | {"resolve_after_s": 0}
        with create_deployment(machines, notify=notify) as deployment:
            start_agent = partial(deployment.start_agent, "pi", "--config", str(agent_file))
            start_agent()
            broker.await_subscriber("line/mqtt")
            yield SimpleNamespace(
                start_agent=start_agent,
                subscriber=subscriber,
                plant_webhook=plant_webhook,
                agent_webhook=agent_webhook,
                directory=site_directory,
                broker=broker,
                plcs=(plc, edge_plc),
                deployment=deployment,
            )


def query_history(source_deployment, statement, *values):
    with contextlib.closing(
        open_history(source_deployment.deployment.state_directory / HISTORY_FILE_NAME)
    ) as history:
        return history.execute(statement, values).fetchall()


def read_results(source_deployment, machine):
    statement = "SELECT result FROM tasks JOIN outcomes ON task = tasks.number WHERE machine = ?"
    rows = query_history(source_deployment, statement + " ORDER BY tasks.number", machine)
    return [Result.from_proto(pb.Result.FromString(result)) for (result,) in rows]


def get_open_topics(source_deployment, machine):
    rows = query_history(source_deployment, "SELECT id FROM incidents WHERE closed_at IS NULL")
    return {name.split("/")[1] for (name,) in rows if name.startswith(f"{machine}/")}


def to_rows(windows, task_generator):
    rows = windows.transpose(0, 2, 1).reshape(-1, windows.shape[1]).astype(float)
    return pd.DataFrame(rows, columns=task_generator.bundle.channels)


def publish_rows(source_deployment, rows):
    source_deployment.broker.publish(
        ("line/mqtt", json.dumps(row)) for row in rows.to_dict("records")
    )


def assert_rows_are_reported(source_deployment, machine, row_count):
    """Assert that status, as JSON and as text, and Prometheus show `row_count` predicted rows."""
    deployment = source_deployment.deployment

    def take_complete_snapshot():
        snapshot = PlantSnapshot(0, deployment.get_status(), "", None)
        (status,) = (item for item in snapshot.gateway_status.machines if item.name == machine)
        return status.sources and status.sources[0].rows.predicted == row_count and snapshot

    snapshot = wait_until(take_complete_snapshot)
    (entry,) = (item for item in serialize_status(snapshot)["machines"] if item["name"] == machine)
    expected = {"received": row_count, "predicted": row_count, "waiting": 0, "dropped": {}}
    assert entry["sources"][0]["rows"] == expected
    _, table = render_sources([entry])
    cells = [str(next(iter(column.cells))) for column in table.columns]
    assert cells == [f"{machine}'s source", f"{row_count:,}", f"{row_count:,}", "0", "0"]
    values = {
        sample.name.removeprefix("fogward_source_rows_"): sample.value
        for metric in collect_snapshot_metrics(snapshot)
        for sample in metric.samples
        if "_rows_" in sample.name and sample.labels["machine"] == machine
    }
    assert values == {
        "received_total": row_count,
        "predicted_total": row_count,
        "waiting": 0,
        "dropped_total": 0,
    }


def test_every_source_type_matches_predict_command(
    source_deployment, task_generator, batch, run_fogward
):
    rows = to_rows(batch.windows[:WINDOW_COUNT], task_generator)
    for plc in source_deployment.plcs:
        plc.replay_rows(rows.to_dict("records"))
    publish_rows(source_deployment, rows)
    for name in ("folder", "edge"):
        rows.to_csv(file := source_deployment.directory / name / "lot.csv", index=False)
    predicted = json.loads(
        run_fogward("predict", task_generator.bundle.directory, file, "--json").stdout
    )
    for machine in ("folder", "edge", "mqtt", "opcua", "edge-opcua"):
        (result,) = wait_until(lambda machine=machine: read_results(source_deployment, machine))
        assert (result.labels, result.window_status) == (predicted["labels"], predicted["status"])
        expected = task_generator.bundle.bare(batch.windows[:WINDOW_COUNT])
        np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)
    for machine in ("folder", "edge", "mqtt"):
        assert_rows_are_reported(source_deployment, machine, len(rows))
    mapped_paths = " ".join(
        memory_map.path
        for memory_map in psutil.Process(
            source_deployment.deployment.agent_processes["pi"].pid
        ).memory_maps()
    )
    assert "numpy" in mapped_paths
    assert "pandas" not in mapped_paths
    wait_until(lambda: (source_deployment.deployment.directory / "pi" / "windows.sqlite").exists())


def test_standby_replaces_silent_or_corrupt_source(source_deployment, task_generator):
    rng, counter = np.random.default_rng(1), itertools.count()
    machines = "paired", "edge-paired"

    def deliver_batch(primary_state):
        """Write a batch, and return (used the standby, is accurate) for each machine."""
        batch, name = task_generator.sample_batch(rng), f"{next(counter)}.npy"
        corrupt = batch.windows.copy()
        corrupt[:, :2] = 0
        for machine in machines:
            if primary_state != "silent":
                np.save(
                    source_deployment.directory / machine / name,
                    corrupt if primary_state == "corrupt" else batch.windows,
                )
            np.save(
                source_deployment.directory / f"{machine}-standby" / name, batch.standby_windows
            )

        def get_batch_results(machine):
            return [
                result
                for result in read_results(source_deployment, machine)
                if f":{name}:" in result.task_id
            ]

        latest_results = [
            wait_until(partial(get_batch_results, machine))[-1] for machine in machines
        ]
        return [
            ("standby" in result.note, np.mean(result.classes == batch.baseline_classes) > 0.9)
            for result in latest_results
        ]

    wait_until(
        lambda: all(
            "silence" in get_open_topics(source_deployment, machine) for machine in machines
        )
    )
    assert deliver_batch("silent") == [(True, True)] * 2
    wait_until(lambda: deliver_batch("healthy") == [(False, True)] * 2)
    wait_until(
        lambda: all(
            "silence" not in get_open_topics(source_deployment, machine) for machine in machines
        )
    )
    wait_until(lambda: deliver_batch("corrupt") == [(True, True)] * 2)
    assert all("source" in get_open_topics(source_deployment, machine) for machine in machines)
    wait_until(lambda: deliver_batch("healthy") == [(False, True)] * 2)


def list_alarm_events(notifications):
    return [
        (notification["subject"], notification["event"])
        for notification in notifications
        if notification["type"] == "alarm" and notification["subject"] in ALARM_MACHINES
    ]


def test_sources_with_kills_and_gateway_outage_deliver_results_and_alarms_exactly_once(
    source_deployment, task_generator, run_fogward
):
    deployment, rng, expected_probabilities = (
        source_deployment.deployment,
        np.random.default_rng(2),
        [],
    )
    initial_counts = {
        machine: len(read_results(source_deployment, machine))
        for machine in ("folder", "edge", "mqtt")
    }

    guard = Guard(task_generator.bundle)

    def produce_batches(count):
        for _ in range(count):
            windows = task_generator.sample_batch(rng).windows[:WINDOW_COUNT]
            for name in ("folder", "edge"):
                np.save(
                    source_deployment.directory / name / f"{len(expected_probabilities)}.npy",
                    windows,
                )
            publish_rows(source_deployment, to_rows(windows, task_generator))
            expected_probabilities.append(guard.answer([windows])[0].probabilities)

    def count_spooled_messages(machine):
        with contextlib.closing(
            Spool(get_spool_path(deployment.directory / "pi", machine))
        ) as spool:
            return spool.message_count

    reference, file_numbers = task_generator.bundle.reference.x, itertools.count()
    predicted_classes = task_generator.bundle.bare(reference).argmax(1)
    agent_directory, agent_webhook = deployment.directory / "pi", source_deployment.agent_webhook

    def produce_alarm_batch(machine, is_faulty):
        """Write one batch and wait for its result. Two faulty ones open an alarm."""

        def count_results():
            with contextlib.closing(Spool(get_spool_path(agent_directory, machine))) as spool:
                return int(spool.get_offset("number") or 0)

        previous_count = count_results()
        windows = reference[(predicted_classes != task_generator.bundle.healthy) == is_faulty]
        path = source_deployment.directory / machine / f"{next(file_numbers)}.npy"
        np.save(path, rng.choice(windows, WINDOW_COUNT, replace=False))
        wait_until(lambda: count_results() > previous_count)

    def wait_for_agent_deliveries(count):
        wait_until(lambda: len(list_alarm_events(agent_webhook.notifications)) == count)
        wait_until(
            lambda: build_agent_status(agent_directory)["undelivered_notices"].keys() <= {"gateway"}
        )

    before, during, undelivered = ALARM_MACHINES
    produce_batches(6)
    for machine in before, before, during, undelivered:
        produce_alarm_batch(machine, is_faulty=True)
    wait_for_agent_deliveries(1)
    assert build_agent_status(agent_directory)["gateway"] == "up"
    deployment.serve_process.kill()
    produce_alarm_batch(during, is_faulty=True)
    wait_for_agent_deliveries(2)
    assert f'"subject": "{during}"' in deployment.read_log("pi")
    wait_until(lambda: build_agent_status(agent_directory)["gateway"] == "down")
    status = run_fogward("status", "--state", agent_directory)
    assert (status.returncode, "no link to the gateway" in status.stdout) == (3, True)
    assert f"id {during}/alarm/" in status.stdout
    for _ in range(3):
        produce_batches(4)
        time.sleep(rng.uniform(0, 0.3))
        deployment.agent_processes["pi"].kill()
        produce_batches(1)
        spooled_count = count_spooled_messages("edge")
        source_deployment.start_agent()
        wait_until(
            lambda spooled_count=spooled_count: count_spooled_messages("edge") > spooled_count
        )
    produce_alarm_batch(before, is_faulty=False)
    wait_for_agent_deliveries(3)
    agent_webhook.status = 503
    produce_alarm_batch(undelivered, is_faulty=True)
    wait_until(lambda: "webhook" in build_agent_status(agent_directory)["undelivered_notices"])
    deployment.start_serve()
    produce_batches(2)
    wait_until(
        lambda: all(
            len(read_results(source_deployment, machine))
            >= initial_count + len(expected_probabilities)
            for machine, initial_count in initial_counts.items()
        )
    )
    wait_until(lambda: not count_spooled_messages("edge") and not count_spooled_messages("mqtt"))
    for machine, initial_count in initial_counts.items():
        probabilities = [
            result.probabilities
            for result in read_results(source_deployment, machine)[initial_count:]
        ]
        np.testing.assert_allclose(
            probabilities, expected_probabilities, atol=1e-5, err_msg=machine
        )
    plant_notifications = source_deployment.plant_webhook.notifications
    wait_until(lambda: list_alarm_events(plant_notifications))
    produce_alarm_batch(during, is_faulty=False)
    wait_until(lambda: (during, "resolved") in list_alarm_events(plant_notifications))
    sent_by_agent = [(before, "opened"), (during, "opened"), (before, "resolved")]
    sent_by_plant = [(undelivered, "opened"), (during, "resolved")]
    assert list_alarm_events(agent_webhook.notifications) == sent_by_agent
    assert list_alarm_events(plant_notifications) == sent_by_plant

    def list_mqtt_events():
        messages = source_deployment.subscriber.get_messages("fogward/alarms/")
        return list_alarm_events(body for _, body in messages)

    wait_until(lambda: (during, "resolved") in list_mqtt_events())
    assert list_mqtt_events() == sent_by_agent + sent_by_plant
    query = "SELECT id, closed_at IS NULL FROM alarms WHERE id LIKE 'leak-%' ORDER BY id"
    episodes = {each["episode"] for each in agent_webhook.notifications + plant_notifications}
    alarm_ids = sorted(each for each in episodes if each.startswith("leak-") and "/alarm/" in each)
    expected_rows = list(zip(alarm_ids, (False, False, True), strict=True))
    wait_until(lambda: query_history(source_deployment, query) == expected_rows)
