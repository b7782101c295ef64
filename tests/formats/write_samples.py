"""Runs Fogward on simulated data to write a sample of each stored format.

Run it as `python -m tests.formats.write_samples GENERATION`. It needs mosquitto.
"""

import contextlib
import json
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.testbed.launcher import FOGWARD_COMMAND, LocalDeployment, stop_process, wait_until
from fognode.notifications.outbox import read_backlogs
from fognode.sources.spool import Spool, get_spool_path
from fognode.wire.state_directory import MARKER_FILE_NAME
from fogward import Client
from tests.fognode.sources.servers import Mosquitto
from tests.formats.names import CHANNELS, CLASSES, MACHINE, NODE, TASK_ID
from tests.orchestrator.notifications.receivers import FakeWebhookServer

STEPS = 8


def simulate_rows(rng, label, window_count):
    x = rng.normal([60, 1500, 3], [2, 40, 0.5], (window_count * STEPS, 3)) + label * np.array(
        [9, 0, 2]
    )
    return pd.DataFrame(x.round(3), columns=CHANNELS)


def train_bundle(work_directory, rng):
    for name in ("simulated.csv", "later.csv"):
        parts = (simulate_rows(rng, k, 80).assign(state=label) for k, label in enumerate(CLASSES))
        pd.concat(parts).to_csv(work_directory / name, index=False)
    options = f"--label state --window {STEPS} --healthy healthy --budget 1 --out bundle"
    subprocess.run(
        [*FOGWARD_COMMAND, "train", "simulated.csv", *options.split()],
        cwd=work_directory,
        check=True,
    )


def run_campaign(work_directory):
    settings = {"data": "later.csv", "bundle": "bundle", "factors": {"sensor_failure": [0, 1]}}
    (work_directory / "campaign.yaml").write_text(json.dumps(settings))
    command = [*FOGWARD_COMMAND, "campaign", "run", "campaign.yaml", "--out", "run"]
    subprocess.run(command, cwd=work_directory, check=False)  # A failed gate is acceptable.


def run_plant(work_directory, rng):
    """Leave an open alarm and incident, their undelivered notifications, and spooled results."""

    def publish_rows(row_count):
        broker.publish([("press", simulate_rows(rng, 0, 3)[:row_count].to_json(orient="records"))])

    with Mosquitto(work_directory / "broker") as broker, FakeWebhookServer(503) as webhook:
        source = {"mqtt": {"url": broker.url, "topic": "press"}, "agent": NODE, "wait_s": 0}
        settings = {
            "machines": {MACHINE: {"bundle": "bundle", "source": source}},
            "notify": {"webhook": webhook.url, "incident_after_s": 0},
        }
        with (
            LocalDeployment(work_directory, settings) as deployment,
            Client.from_state(deployment.state_directory) as client,
        ):
            deployment.start_agent(NODE)
            deployment.wait_until_ready()
            broker.await_subscriber("press")
            client.predict(MACHINE, simulate_rows(rng, 0, 40), task_id=TASK_ID)
            client.label(TASK_ID, CLASSES[1])
            for _ in range(3):
                client.predict(MACHINE, simulate_rows(rng, 1, 40))
            for _ in range(4):
                client.predict(MACHINE, simulate_rows(rng, 1, 40).assign(**{CHANNELS[1]: 1500.0}))
            wait_until(
                lambda: any(
                    backlog.pending_count > 1
                    for backlog in read_backlogs(deployment.state_directory).values()
                ),
                "two notifications",
            )
            stop_process(deployment.serve_process)
            publish_rows(2 * STEPS + 3)
            wait_until(
                lambda: count_spooled_messages(get_spool_path(work_directory / NODE, MACHINE)),
                "a spooled result",
            )


def count_spooled_messages(path):
    with contextlib.closing(Spool(path)) as spool:
        return spool.message_count


def copy_samples(source, target, *patterns):
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".sqlite":
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.execute("VACUUM INTO ?", (str(copy),))
        else:
            shutil.copyfile(path, copy)
        private_strings = "PRIVATE KEY", source.parent.name, str(Path.cwd()), socket.gethostname()
        if leaks := [
            text for text in private_strings if len(text) > 5 and text.encode() in copy.read_bytes()
        ]:
            raise SystemExit(f"{copy} holds {leaks[0]!r}")


def main(output_directory):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        work_directory = Path(scratch)
        train_bundle(work_directory, rng)
        run_campaign(work_directory)
        run_plant(work_directory, rng)
        shutil.rmtree(output_directory, ignore_errors=True)
        copy_samples(work_directory / "bundle", output_directory / "bundle", "*")
        copy_samples(work_directory / "run", output_directory / "run", "history.sqlite")
        copy_samples(
            work_directory / "state", output_directory / "plant", MARKER_FILE_NAME, "*.sqlite"
        )
        copy_samples(
            work_directory / NODE, output_directory / "agent", MARKER_FILE_NAME, "sources/*.sqlite"
        )


if __name__ == "__main__":
    main(Path(__file__).with_name("samples") / str(int(sys.argv[1])))
