"""How `Batcher` pairs a primary source with its standby, and fails over between them."""

import contextlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fognode.sources.batching import Batcher, SourceQueue
from fognode.sources.spool import ROLES, Spool
from fognode.sources.window_buffer import BufferSegment, WindowBuffer
from fognode.sources.window_context import WindowContext
from pipelines.bundle import BundleManifest
from tests.waiting import wait_until


class BatcherHarness:
    """Window n spans seconds 10n to 10n + 9. Its value is n, or -n for the standby."""

    def __init__(self, timed=True):
        manifest = BundleManifest.model_construct(channels=("temp",), steps=1)
        with contextlib.closing(Spool(Path(":memory:"))) as spool:
            self.primary, self.standby = (
                SourceQueue(WindowBuffer(WindowContext(spool, role, manifest)), 4, 2.0, 30.0)
                for role in ROLES
            )
        self.batcher, self.timed = Batcher(self.primary, self.standby), timed

    def add_windows(self, source_queue, indices, arrived_at, clock_offset_s=0.0):
        indices = np.array(indices, float)
        first_s = 10 * indices + (clock_offset_s if self.timed else np.nan)
        x = indices[:, None, None] * (1 if source_queue is self.primary else -1)
        source_queue.buffer.append_segment(
            BufferSegment(x, first_s, first_s + 9, arrived_at, lambda _: {}, lambda _: Counter())
        )

    def take_batches(self, now, silent=False):
        return [
            (
                batch.windows.ravel().tolist(),
                batch.standby is not None and (-batch.standby.ravel()).tolist(),
            )
            for batch in iter(lambda: self.batcher.take_batch(now, silent, False), None)
        ]


@pytest.mark.parametrize("timed", [True, False])
def test_batcher_fails_over_at_watermark_and_fails_back(timed):
    batching = BatcherHarness(timed)
    batching.add_windows(batching.primary, [1, 2, 3, 4], arrived_at=0)
    assert batching.take_batches(now=1) == []
    batching.add_windows(batching.standby, [1, 2, 3, 4, 5], arrived_at=1)
    assert batching.take_batches(now=1) == [([1, 2, 3, 4], [1, 2, 3, 4])]
    batching.add_windows(batching.standby, [6], arrived_at=20)
    assert batching.take_batches(now=29) == []
    assert batching.take_batches(now=31, silent=True) == [([-5, -6], False)]
    batching.add_windows(batching.standby, [7], arrived_at=40)
    batching.add_windows(batching.primary, [7], arrived_at=40)
    assert batching.take_batches(now=41) == []
    assert batching.take_batches(now=42) == [([7], [7])]


def test_batcher_primary_recovering_after_standby_stays_aligned():
    batching = BatcherHarness(timed=False)
    batching.add_windows(batching.standby, [1, 2, 3, 4], arrived_at=40)
    assert batching.take_batches(now=40, silent=True) == [([-1, -2, -3, -4], False)]
    batching.add_windows(batching.primary, [1, 2, 3, 4], arrived_at=40.1)
    batching.add_windows(batching.standby, [5, 6, 7, 8], arrived_at=41)
    batching.add_windows(batching.primary, [5, 6, 7, 8], arrived_at=41.1)
    assert batching.take_batches(now=41.1) == [([1, 2, 3, 4], False), ([5, 6, 7, 8], [5, 6, 7, 8])]


def test_batcher_late_standby_causes_no_delay_or_duplicate():
    batching = BatcherHarness()
    batching.add_windows(batching.primary, [1, 2, 3, 4], arrived_at=0)
    assert batching.take_batches(now=2) == [([1, 2, 3, 4], False)]
    assert batching.take_batches(now=40, silent=True) == []
    batching.add_windows(batching.standby, [1, 2, 3, 4, 5, 6], arrived_at=50)
    assert batching.take_batches(now=52, silent=True) == [([-5, -6], False)]


@pytest.mark.parametrize("clock_offset_s", [-3600, 3600])
def test_batcher_standby_with_clock_offset_is_unpaired_but_fails_over(clock_offset_s):
    batching = BatcherHarness()
    for index in range(400):
        batching.add_windows(batching.primary, [index], arrived_at=10 * index)
        batching.add_windows(
            batching.standby, [index], arrived_at=10 * index, clock_offset_s=clock_offset_s
        )
        assert batching.take_batches(now=10 * index + 2) == [([index], False)]
    assert len(batching.standby.buffer.peek_windows(400) or ()) <= 4
    batching.take_batches(now=4030, silent=True)
    batching.add_windows(batching.standby, [404], arrived_at=4040, clock_offset_s=clock_offset_s)
    assert batching.take_batches(now=4042, silent=True) == [([-404], False)]


def test_directory_standby_covers_silent_mqtt_source(harness, broker, frame, to_messages):
    mqtt = {"url": broker.url, "topic": "plant/press-1"}
    frame[:60].to_csv(harness.inbox / "a.csv", index=False)
    harness.start(
        {"mqtt": mqtt, "silence_s": 1.5, "wait_s": 1, "batch": 8}, {"folder": harness.inbox}
    )
    broker.await_subscriber("plant/press-1")
    broker.publish(to_messages(frame[:40]))
    harness.wait_for_windows(12)
    assert "nothing usable from plant/press-1" in harness.get_error()
    broker.publish(to_messages(frame[60:]))
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    wait_until(lambda: not harness.get_error())
    assert [batch.from_standby for batch in harness.batches.values()] == [False, True, False]
