import contextlib
import json
import math
import pickle
import time

import numpy as np
import pandas as pd
import pytest

from fognode.sources import directory, ingest_worker
from fognode.sources.config import MachineSources
from fognode.sources.file_reader import SubprocessFileReader
from fognode.sources.ingest_worker import IngestWorker, stop_workers
from fognode.sources.spool import SpooledMessage
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.bundle import BundleManifest
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from tests.fognode.sources.servers import Mosquitto
from tests.waiting import wait_until

CHANNELS = ("temp", "pressure", "flow")
MEANS, SDS = (60, 1500, 0), (3, 400, 1)
STEPS = 5


class IngestHarness:
    """Runs a real `IngestWorker`, and acts as its `Sink` by recording the batches."""

    max_spooled_messages = math.inf

    def __init__(self, directory, reader):
        self.directory, self.inbox = directory, directory / "inbox"
        self.inbox.mkdir()
        self.manifest_fields = {"channels": CHANNELS, "steps": STEPS}
        self.layout = {"time": "timestamp", "step_s": 1.0}
        self.batches, self.states = {}, []
        self.online, self.task_error = True, ""
        self.uncommitted_offsets = {}
        self.reader, self._worker = reader, None

    def start(self, source=None, standby=None, **options):
        def add_defaults(config):
            return {"wait_s": 0.05} | ({"settle_s": 0.02} if "folder" in config else {}) | config

        self._sources = MachineSources(
            source=add_defaults((source or {"folder": self.inbox}) | options),
            standby=standby and add_defaults(standby),
        )
        self.restart()

    def restart(self):
        self.states = []
        self._worker = IngestWorker(
            self.directory / "spool.sqlite", "press-1", self._sources, self, self.reader
        )
        self._worker.thread.start()

    def stop(self):
        if self._worker:
            stop_workers([self._worker])

    def wait_for_windows(self, count):
        """Wait for at least `count` windows, then 0.1 s for any surplus, and return them all."""
        wait_until(
            lambda: sum(len(batch.windows) for batch in list(self.batches.values())) >= count
        )
        time.sleep(0.1)
        return np.concatenate([batch.windows for batch in self.batches.values()])

    def get_error(self, standby=False):
        return self.states[standby].error if self.states else ""

    def wait_for_rejections(self, count=1):
        wait_until(lambda: self.states and len(self.states[0].rejected) >= count)
        return "\n".join(self.states[0].rejected)

    def load_file_windows(self, frame):
        """Return the windows that `fogward predict` would read from `frame` saved as CSV."""
        frame.to_csv(path := self.directory / "expected.csv", index=False)
        return load_dataset(
            str(path), self.get_manifest().layout, self.manifest_fields["channels"]
        ).x

    def wait_for_row_counts(self, received, predicted, standby=False, **dropped):
        """Wait until the source reports these counts, with all other received rows waiting."""
        expected = pb.RowCounts(
            received=received,
            predicted=predicted,
            waiting=received - predicted - sum(dropped.values()),
            dropped=dropped,
        )
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.states and self.states[standby].rows == expected)
        assert self.states[standby].rows == expected

    def restore_state(self, spool):
        pass

    def handle_commit(self):
        pass

    def get_manifest(self):
        layout = ReadOptions(window=self.manifest_fields["steps"], **self.layout)
        return BundleManifest.model_construct(layout=layout, **self.manifest_fields)

    def read_reference_windows(self):
        """Return windows of a running machine, with the distribution of the `frame` fixture."""
        rows = np.random.default_rng(1).normal(MEANS, SDS, (200, STEPS, len(CHANNELS)))
        return rows.transpose(0, 2, 1).astype(np.float32)

    def encode_batches(self, batches, first_sequence_number):
        return [
            SpooledMessage(
                sequence_number,
                batch.build_task_id("press-1", sequence_number, batch.compute_digest()),
                pickle.dumps(batch),
            )
            for sequence_number, batch in enumerate(batches, first_sequence_number)
        ]

    def send_messages(self, messages):
        if online := self.online:
            self.batches |= {message.task_id: pickle.loads(message.content) for message in messages}
            self._worker.spool_sender.enqueue_acks(
                [message.task_id for message in messages], self.task_error
            )
            self._worker.wake()
        return online

    def report_states(self, states):
        self.states = states


@pytest.fixture(scope="session")
def reader():
    with contextlib.closing(SubprocessFileReader()) as shared_reader:
        yield shared_reader


@pytest.fixture
def harness(tmp_path, reader, monkeypatch):
    for module, name in [
        (directory, "_POLL_INTERVAL_S"),
        (ingest_worker, "_POLL_INTERVAL_S"),
        (ingest_worker, "_REPORT_INTERVAL_S"),
    ]:
        monkeypatch.setattr(module, name, 0.02)
    monkeypatch.setattr(directory, "_THROTTLE_FACTOR", 0)
    ingest_harness = IngestHarness(tmp_path, reader)
    yield ingest_harness
    ingest_harness.stop()


@pytest.fixture
def frame():
    """Return 100 simulated rows, one per second."""
    values = np.random.default_rng(0).normal(MEANS, SDS, (100, 3)).round(2)
    times = pd.date_range("2024-03-20 08:00", periods=100, freq="1s").astype(str)
    return pd.DataFrame(values, columns=CHANNELS).assign(timestamp=times)


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path / "broker") as mosquitto:
        yield mosquitto


@pytest.fixture
def to_messages():
    return lambda rows, topic="plant/press-1": [
        (topic, json.dumps(row)) for row in rows.to_dict("records")
    ]
