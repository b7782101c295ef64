"""One simulated series, delivered to a watched directory in random ways.

Each time, the windows must be those that `fogward predict` reads from the series as one file, and
every row must be counted once. `FOGWARD_SEED_COUNT` sets the number of seeds.
"""

import os
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fognode.sources import directory
from pipelines.data import log_excerpts
from pipelines.data.file_rows import read_file_rows
from pipelines.data.loader import load_dataset
from pipelines.guard.answer import CONTEXT_WINDOWS
from tests.fognode.sources.conftest import CHANNELS
from tests.waiting import wait_until

FORMS = ("wide", "wide", "wide", "long", "untimed")
ORDERED_ROW_COUNT = 20
"""The series ends with this many regular rows, so that no window waits for a late row."""


def simulate_series(rng, form, period_s):
    """Return rows in order of arrival, with gaps, stops, clock steps and rows out of order."""
    row_count = int(rng.integers(300, 900))
    irregular_count = row_count - ORDERED_ROW_COUNT
    frame = pd.DataFrame(rng.normal([60, 1500, 0], [3, 400, 1], (row_count, 3)), columns=CHANNELS)
    frame = frame.round(2).assign(running=1)
    intervals_s = np.full(row_count, float(period_s))
    # Events are apart, since no rule can tell a late row next to a clock step.
    for start in range(40, irregular_count - 40, 70):
        index, has_gap = start + rng.integers(30), intervals_s.max() > period_s
        match rng.choice(["gap", "missing row", "clock step", "stop", "none"]):
            case "gap":
                intervals_s[index] += period_s * rng.integers(5, 100)
            case "missing row" if form == "wide":
                intervals_s[index] += period_s
            # In long form, rows that step back into an old gap would be late.
            case "clock step" if intervals_s.min() > 0 and (form != "long" or not has_gap):
                intervals_s[index] -= rng.choice([300, 3600])
            case "stop":
                frame.loc[index : index + rng.integers(10), ["running", "pressure"]] = 0
    if form == "untimed":
        return frame
    jitter_s = rng.uniform(0, 0.1, row_count).round(3) * (form == "wide" and rng.random() < 0.3)
    times = pd.Timestamp("2024-10-27") + pd.to_timedelta(intervals_s.cumsum() + jitter_s, "s")
    frame.insert(0, "timestamp", times.round("ms").strftime("%Y-%m-%d %H:%M:%S.%f"))
    order = np.arange(row_count)
    for index in range(10, irregular_count - 10, 12):
        nearby = slice(index - 10, index + 10)
        is_regular = (intervals_s[nearby] == period_s).all() and frame.running[nearby].all()
        if form == "wide" and is_regular and rng.random() < 0.3:
            span = slice(index, index + rng.integers(2, 5))
            order[span] = np.roll(order[span], rng.choice([-1, 1]))
    return frame.iloc[order]


def format_rows(frame, form):
    """Return the header, and the text of each row of `frame`."""
    header, *lines = frame.to_csv(index=False).splitlines(keepends=True)
    if form != "long":
        return header, lines
    tags = frame.columns[1:]
    return "timestamp,tag,value\n", [
        "".join(f"{cells[0]},{tag},{cell}\n" for tag, cell in zip(tags, cells[1:], strict=True))
        for cells in (line.rstrip().split(",") for line in lines)
    ]


class Exporter:
    """Writes the rows to the directory in one of several ways."""

    def __init__(self, rng, inbox, header, lines, form, clock_step_indices):
        self._rng, self._inbox, self._header, self._lines = rng, inbox, header, lines
        self._form, self._clock_step_indices = form, clock_step_indices
        modes = ["log", "log", "rolling", "rewritten"]
        if form != "untimed":
            modes += ["rolling with new names", "consecutive"]
        self.mode = rng.choice([*modes, "newest first"] if form == "wide" else modes)
        self._export_length = int(rng.choice([150, 600]))
        self._path, self._file_count = inbox / "log.csv", 0
        self._exports = []
        self.end = self.duplicate_count = 0

    def deliver_rows(self, row_count):
        start, self.end = self.end, min(len(self._lines), self.end + row_count)
        if self.mode == "log":
            self._append_to_log(start)
            return
        if self.mode == "consecutive" and start in self._clock_step_indices:
            start -= 1  # Otherwise the file looks like an export with revised values.
        first = {"rewritten": 0, "consecutive": start}.get(
            self.mode, max(0, self.end - self._export_length)
        )
        lines = self._lines[first : self.end]
        self._exports.append(lines[::-1] if self.mode == "newest first" else lines)
        self._write_export(self._exports[-1])

    def repeat_export(self):
        if (
            len(self._exports) > 2
            and self.mode not in ("log", "rewritten")
            and self._form != "untimed"
        ):
            self._write_export(self._exports[-self._rng.integers(1, 3)])

    def _write_export(self, lines):
        self._file_count += 1
        if self.mode == "rolling with new names":
            self._path = self._inbox / f"export-{self._file_count}.csv"
        (temporary_path := self._inbox / ".export").write_text(self._header + "".join(lines))
        os.utime(temporary_path, ns=(time.time_ns(),) * 2)
        temporary_path.rename(self._path)

    def _append_to_log(self, start):
        can_rotate = self._form != "untimed" and len(self._exports) > 1
        is_near_step = any(abs(start - index) < 10 for index in self._clock_step_indices)
        if can_rotate and not is_near_step and self._rng.random() < 0.2:
            self._file_count += 1
            match self._rng.choice(["rename", "new name", "truncate"]):
                case "rename":
                    self._path.rename(self._inbox / f"old-{self._file_count}.csv")
                case "new name":
                    self._path = self._inbox / f"log-{self._file_count}.csv"
                case "truncate":
                    self._path.write_text("")
        lines = self._lines[start : self.end]
        self._exports.append(lines)
        if self._form == "wide" and len(lines) > 10 and self._rng.random() < 0.15:
            lines = lines + lines[-(repeat_count := int(self._rng.integers(1, 10))) :]
            self.duplicate_count += repeat_count
        text = "".join(lines)
        split_index = self._rng.integers(len(text)) if start else len(text)
        with self._path.open("a") as file:
            file.write(self._header * (file.tell() == 0) + text[:split_index])
            file.flush()
            time.sleep(0.05 * (self._rng.random() < 0.3))
            file.write(text[split_index:])


@pytest.mark.parametrize("seed", range(int(os.environ.get("FOGWARD_SEED_COUNT", "5"))))
def test_random_delivery_yields_predict_windows_and_counts_every_row(harness, monkeypatch, seed):
    rng, form = np.random.default_rng(seed), FORMS[seed % len(FORMS)]
    steps, period_s = int(rng.choice([5, 20])), int(rng.choice([1, 10]))
    frame = simulate_series(rng, form, period_s)
    header, lines = format_rows(frame, form)
    monkeypatch.setattr(directory, "_REORDER_TIMEOUT_S", 1e9)
    monkeypatch.setattr(log_excerpts, "CONTEXT_BYTES", 25 * len(lines[0]))
    monkeypatch.setattr(log_excerpts, "CHUNK_BYTES", 60 * len(lines[0]))
    harness.reader = SimpleNamespace(read_file=read_file_rows)
    harness.manifest_fields["steps"] = steps
    harness.layout |= {"step_s": period_s, "running": "running==1"}
    if form == "long":
        harness.layout |= {"tag": "tag", "value": "value", "period_s": period_s}
    times = pd.to_datetime(frame.get("timestamp", pd.Series([], dtype=str)))
    clock_step_indices = np.flatnonzero(times.diff().dt.total_seconds() < -100)
    exporter = Exporter(rng, harness.inbox, header, lines, form, clock_step_indices)

    def has_received_all_rows():
        row_count = exporter.end + exporter.duplicate_count
        return harness.states and harness.states[0].rows.received >= row_count

    harness.max_spooled_messages = 2
    harness.start(batch=int(rng.choice([2, 40])), settle_s=0.01, wait_s=0)
    while exporter.end < len(lines):
        # A stalled gateway leaves a read partly committed when the source restarts.
        harness.online = is_online = rng.random() < 0.8
        long_length = 400 if exporter.mode == "log" else 120
        exporter.deliver_rows(int(rng.choice([3, 10, 15, 30, 47, 80, long_length])))
        wait_until(has_received_all_rows)
        if not is_online:
            harness.stop()
            harness.online = True
            harness.restart()
            wait_until(has_received_all_rows)
        wait_until(lambda: not harness.states[0].spooled_count)
        if rng.random() < 0.15:
            exporter.repeat_export()
            time.sleep(0.1)

    (path := harness.directory / "series.csv").write_text(header + "".join(lines))
    expected = load_dataset(str(path), harness.get_manifest().layout, CHANNELS)
    if form == "long" and expected.last_time[-1] == times.iloc[-1]:
        expected = expected.take(np.arange(len(expected) - 1))  # It waits for further samples.
    assert_array_equal(harness.wait_for_windows(len(expected)), expected.x)
    window_index = 0
    for batch in harness.batches.values():
        assert_array_equal(batch.context, expected.x[:window_index][-CONTEXT_WINDOWS:])
        window_index += len(batch.windows)
    if form != "untimed":
        observed_at = np.concatenate([b.window_observed_at for b in harness.batches.values()])
        assert_array_equal(observed_at, expected.last_time.astype("M8[us]").astype(int) / 1e6)
    wait_until(lambda: harness.states[0].rows.predicted == len(expected) * steps)
    counts = harness.states[0].rows
    assert counts.received == len(lines) + exporter.duplicate_count
    assert counts.dropped["duplicate"] == exporter.duplicate_count
    assert counts.dropped["stopped"] == (frame.running == 0).sum()
    assert counts.dropped["late"] == 0
    assert 0 <= counts.waiting <= steps
    assert counts.received == counts.predicted + counts.waiting + sum(counts.dropped.values())
    assert not harness.states[0].rejected
