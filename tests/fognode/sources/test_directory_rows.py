"""Which rows of a changed file are new, and how each row of a watched directory is counted."""

import contextlib
import gzip
import math
import sqlite3
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from xxhash import xxh3_64_intdigest

from fognode.sources import directory, file_tracker, spool
from pipelines.data import log_excerpts
from pipelines.data.file_rows import read_file_rows
from pipelines.guard.answer import CONTEXT_WINDOWS
from tests.fognode.sources.conftest import CHANNELS, MEANS, SDS, STEPS
from tests.waiting import wait_until

START = pd.Timestamp("2024-10-27 02:00")


def simulate_rows(row_count, seed=0, start_s=0):
    """Return simulated rows, one per second from `start_s` after `START`."""
    values = np.random.default_rng(seed).normal(MEANS, SDS, (row_count, 3)).round(2)
    times = START + pd.to_timedelta(start_s + np.arange(row_count), "s")
    return pd.DataFrame(values, columns=CHANNELS).assign(timestamp=times.astype(str))


@pytest.fixture
def read_counts(harness):
    """Read files in this process, and return the list of each read's row count."""
    counts = []

    def read_file(request):
        counts.append(len((rows := read_file_rows(request)).x))
        return rows

    harness.reader = SimpleNamespace(read_file=read_file)
    return counts


@pytest.fixture
def deliver(harness, read_counts, monkeypatch):
    """Return a function that replaces or appends to a file, and waits until that is recorded."""
    recorded_reads, add_read = [], file_tracker.FileTracker.add_read

    def record_read(tracker, read):
        if outcome := add_read(tracker, read):
            recorded_reads.append((read.name, *read.stat[:2]))
        return outcome

    monkeypatch.setattr(file_tracker.FileTracker, "add_read", record_read)

    def deliver_rows(frame, name="latest.csv", mode="w"):
        text = frame.to_csv(index=False, header=mode == "w")
        with (harness.inbox / name).open(mode) as file:
            file.write(text)
        stat = (harness.inbox / name).stat()
        wait_until(lambda: (name, stat.st_size, stat.st_mtime_ns) in recorded_reads)

    return deliver_rows


def assert_windows_match(harness, *frames):
    expected = np.concatenate([harness.load_file_windows(frame) for frame in frames])
    assert_array_equal(harness.wait_for_windows(len(expected)), expected)


@pytest.mark.parametrize("advance", [10, 15, 30])
def test_rolling_export_that_advances_by_any_amount_loses_no_row(harness, deliver, advance):
    harness.manifest_fields["steps"] = 20
    frame = simulate_rows(600 + 4 * advance)
    harness.start()
    for end in range(600, len(frame) + 1, advance):
        deliver(frame[end - 600 : end])
    assert_windows_match(harness, frame)
    harness.wait_for_row_counts(len(frame), len(frame))


def test_same_readings_under_later_dates_are_new_rows(harness, deliver):
    frames = [simulate_rows(40, start_s=day * 86_400) for day in range(3)]
    harness.start()
    for frame in frames:
        deliver(frame)
    assert_windows_match(harness, *frames)


@pytest.mark.parametrize("step_s", [300, 3600])
def test_log_whose_clock_steps_back_is_not_replayed(harness, deliver, step_s):
    before, after = simulate_rows(403), simulate_rows(41, seed=1, start_s=403 - step_s)
    harness.start()
    deliver(before)
    for start, end in [(0, 1), (1, 2), (2, 20), (20, 41)]:
        deliver(after[start:end], mode="a")
    assert_windows_match(harness, before, after)
    harness.wait_for_row_counts(444, 440, incomplete_window=3)


def test_export_whose_last_row_is_revised_each_time_loses_no_row(harness, deliver):
    frame = simulate_rows(30)
    harness.start()
    for end in (12, 14, 18, 23):
        deliver(frame[end - 12 : end].assign(flow=[*frame.flow[end - 12 : end - 1], 99]))
    deliver(frame[18:])
    assert_windows_match(harness, frame)
    harness.wait_for_row_counts(30, 30)


def test_interpolated_export_continues_by_time_and_counts_its_overlap(harness, deliver):
    first, second = simulate_rows(32), simulate_rows(32, seed=1, start_s=8)
    harness.start()
    deliver(first)
    deliver(second)
    assert_windows_match(harness, pd.concat([first[:30], second[22:]]))
    harness.wait_for_row_counts(64, 40, duplicate=24)


def test_late_and_stopped_rows_are_counted(harness, deliver):
    harness.layout["running"] = "pressure>100"
    frame = simulate_rows(61)
    frame.loc[33:36, "pressure"] = 0
    harness.start()
    deliver(frame[:21].drop(3))
    deliver(frame.loc[[3, *range(21, 61)]], mode="a")
    harness.wait_for_row_counts(61, 50, late=1, stopped=4, incomplete_window=2)


def test_long_form_rows_that_fill_a_gap_are_predicted_if_recent_or_else_counted(harness, deliver):
    harness.layout |= {"tag": "tag", "value": "value", "period_s": 1.0}
    samples = simulate_rows(401).melt("timestamp", var_name="tag", ignore_index=False)
    samples = samples.sort_index(kind="stable")
    old_gap, recent_gap = range(20, 30), range(380, 390)
    harness.start()
    deliver(samples.drop([*old_gap, *recent_gap]))
    deliver(samples.loc[[*old_gap, *recent_gap]], mode="a")
    harness.wait_for_row_counts(401, 390, late=10)


def test_window_waits_for_a_missing_row_until_the_timeout(harness, deliver, monkeypatch):
    monkeypatch.setattr(directory, "_REORDER_TIMEOUT_S", 0.1)
    frame = simulate_rows(11).drop(9)
    harness.start()
    deliver(frame)
    assert_windows_match(harness, frame)


def test_rows_of_interleaved_groups_are_windowed_by_group(harness, deliver):
    harness.layout["group"] = "lot"
    frame = simulate_rows(60).assign(lot=["b", "a"] * 30)
    frame["timestamp"] = frame.timestamp.to_numpy()[np.arange(60) // 2]
    harness.start()
    deliver(frame[:13])
    deliver(frame[13:27], mode="a")
    deliver(frame[27:], mode="a")
    assert_windows_match(harness, frame)


def test_value_of_an_unfinished_last_line_is_corrected(harness, read_counts):
    frame = simulate_rows(10)[["temp", "flow", "pressure"]]
    text = frame.to_csv(index=False)
    split_index = len("".join(text.splitlines(keepends=True)[:8])) - 5
    (path := harness.inbox / "log.csv").write_text(text[:split_index])
    harness.start()
    harness.wait_for_row_counts(7, 5)
    path.write_text(text)
    assert_windows_match(harness, frame)


def test_separate_recordings_share_no_window(harness, deliver, monkeypatch):
    monkeypatch.setattr(file_tracker, "MAX_ACTIVE_FILES", 2)
    lots = [simulate_rows(12, seed=index, start_s=12 * index) for index in range(3)]
    harness.start()
    for index, lot in enumerate(lots):
        deliver(lot, f"lot-{index}.csv")
    assert_windows_match(harness, *lots)
    harness.wait_for_row_counts(36, 30, incomplete_window=2)


def test_remainder_of_a_signal_is_counted(harness):
    np.save(harness.inbox / "signal.npy", simulate_rows(23)[list(CHANNELS)].to_numpy())
    harness.start()
    harness.wait_for_row_counts(23, 20, incomplete_window=3)


def test_source_keys_replace_the_options_of_the_bundle(harness, deliver):
    harness.layout["good_quality"] = ("7",)
    frame = simulate_rows(10)
    times = pd.to_datetime(frame.timestamp) + pd.Timedelta(hours=9)
    harness.start(time_format="%Hh%Mm%Ss %Y/%j", timezone="Asia/Tokyo", quality="check")
    deliver(frame.assign(timestamp=times.dt.strftime("%Hh%Mm%Ss %Y/%j"), check=7))
    assert_windows_match(harness, frame)
    (batch,) = harness.batches.values()
    assert batch.observed_at == START.timestamp() + 9


def test_context_survives_a_restart_but_not_a_change_of_window(harness, deliver):
    frame = simulate_rows(100)
    harness.start()
    deliver(frame[:80])
    windows = harness.wait_for_windows(16)
    for steps, end in [(STEPS, 90), (2, 100)]:
        harness.stop()
        harness.manifest_fields["steps"] = steps
        harness.restart()
        deliver(frame[end - 10 : end], mode="a")
        harness.wait_for_row_counts(end, end)
    first, second, third = (batch.context for batch in harness.batches.values())
    assert (first.shape, third.shape) == ((0, 3, STEPS), (0, 3, 2))
    assert_array_equal(second, windows[-CONTEXT_WINDOWS:])


def test_standby_has_its_own_context_and_counts(harness):
    (standby_directory := harness.directory / "standby").mkdir()
    frame, standby_frame = simulate_rows(20), simulate_rows(40, seed=1)
    standby_frame[:20].to_csv(standby_path := standby_directory / "log.csv", index=False)
    frame[10:].to_csv(harness.inbox / "log.csv", index=False)
    harness.start(standby={"folder": standby_directory}, wait_s=30)
    harness.wait_for_row_counts(20, 10, standby=True, covered_by_primary=10)
    harness.stop()
    harness.start(standby={"folder": standby_directory}, silence_s=0.1)
    standby_frame[20:].to_csv(standby_path, index=False, header=False, mode="a")
    harness.wait_for_row_counts(40, 30, standby=True, covered_by_primary=10)
    harness.wait_for_row_counts(10, 10)
    paired, failed_over = harness.batches.values()
    standby_windows = harness.load_file_windows(standby_frame)
    assert len(paired.context) == 0
    assert_array_equal(paired.standby_context, standby_windows[:2])
    assert_array_equal(failed_over.context, standby_windows[:4])


def test_log_that_is_copied_truncated_and_compressed_is_read_once(harness, deliver, read_counts):
    frame = simulate_rows(50)
    harness.start()
    deliver(frame[:12])
    deliver(frame[12:18], mode="a")
    deliver(frame[:23], "latest-1.csv")
    deliver(frame[23:37])
    read_count = len(read_counts)
    (harness.inbox / "old.csv.gz").write_bytes(gzip.compress(frame[:23].to_csv().encode()))
    wait_until(lambda: len(read_counts) > read_count)
    deliver(frame[37:], mode="a")
    assert_windows_match(harness, frame)
    harness.wait_for_row_counts(50, 50)


@pytest.mark.parametrize("new_names", [False, True])
def test_directory_that_only_repeats_old_rows_is_silent(harness, deliver, new_names):
    frame, names = simulate_rows(40), (f"export-{index * new_names}.csv" for index in range(999))
    harness.start(silence_s=0.3)
    deliver(frame[:30], next(names))
    deliver(frame[10:], next(names))
    wait_until(
        lambda: "no rows that were not read before" in harness.get_error(),
        on_poll=lambda: deliver(frame[10:], next(names)),
    )
    harness.wait_for_row_counts(40, 40)


def test_flag_that_contradicts_the_sensors_is_named(harness, deliver):
    harness.layout["running"] = "running==1"
    harness.start(silence_s=0.1)
    deliver(simulate_rows(400).assign(running=0))
    wait_until(lambda: "running" in harness.get_error())
    harness.wait_for_row_counts(400, 0, stopped=400)


def test_log_that_changes_its_rate_counts_and_reports_those_rows(harness, deliver):
    frame = simulate_rows(70)
    harness.start()
    deliver(frame[:20])
    deliver(frame[20:60:2], mode="a")
    assert "the sampling interval is 2 s" in harness.wait_for_rejections()
    deliver(frame[60:], mode="a")
    harness.wait_for_row_counts(50, 30, wrong_rate=20)


def test_failed_task_is_counted_and_reported_until_one_succeeds(harness, deliver):
    frame = simulate_rows(30)
    harness.task_error = "no node has the bundle"
    harness.start()
    deliver(frame[:20])
    harness.wait_for_row_counts(20, 0, task_failed=20)
    assert "no node has the bundle" in harness.get_error()
    harness.task_error = ""
    deliver(frame[20:], mode="a")
    harness.wait_for_row_counts(30, 10, task_failed=20)
    assert not harness.get_error()


@pytest.fixture
def small_excerpts(monkeypatch):
    monkeypatch.setattr(log_excerpts, "CONTEXT_BYTES", 1000)
    monkeypatch.setattr(log_excerpts, "CHUNK_BYTES", 8000)


@pytest.mark.usefixtures("small_excerpts")
@pytest.mark.parametrize(("encoding", "note"), [("utf-8-sig", "two\nlines"), ("utf-16", "checked")])
def test_large_log_is_never_read_whole(harness, read_counts, encoding, note):
    frame = simulate_rows(1000, start_s=-20 * 86_400).assign(note="")
    frame.loc[::7, "note"] = note
    # The first rows' dates, 07.10.2024, are ambiguous.
    times = pd.to_datetime(frame.timestamp) + pd.to_timedelta((frame.index >= 500) * 9, "D")
    export = frame.assign(timestamp=times.dt.strftime("%d.%m.%Y %H:%M:%S"))
    text = "Press log\r\n" + export.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    content, path = text.encode(encoding), harness.inbox / "log.csv"
    path.write_bytes(content[:-500])
    harness.start(encoding=encoding)
    harness.wait_for_windows(190)
    harness.stop()
    with path.open("ab") as file:
        file.write(content[-500:])
    harness.restart()
    assert_windows_match(harness, frame)
    assert max(read_counts) < 400


@pytest.mark.usefixtures("small_excerpts")
def test_error_in_an_excerpt_gives_the_row_number_in_the_log(harness, deliver):
    harness.start()
    deliver(simulate_rows(1000))
    harness.wait_for_windows(200)
    with (harness.inbox / "latest.csv").open("a") as file:
        file.write("1,2\n")
    assert "row 1,002 has 2 cells" in harness.wait_for_rejections()


@pytest.mark.usefixtures("small_excerpts")
def test_malformed_rows_are_counted_once_and_block_no_later_row(harness, deliver):
    frame, path = simulate_rows(600), harness.inbox / "latest.csv"
    malformed_lines = [
        "1,2",
        "1,2",
        "ERROR: logger restarted",
        "1,2,3,2024-10-27 02:00:0x",
        "1,2,3,",
        "1,2.2.2,3,2024-10-27 02:05:00",
        '1,"2,3,2024-10-27 02:05:00',
        "1,2,3,2024-10-27 02:05:001,2,3,2024-10-27 02:05:01",
    ]
    harness.start()
    deliver(frame[:200])
    for index, line in enumerate(malformed_lines):
        with path.open("a") as file:
            file.write(f"{line}\n")
        deliver(frame[200 + 50 * index : 250 + 50 * index], mode="a")
    assert_windows_match(harness, frame)
    harness.wait_for_row_counts(600 + len(malformed_lines), 600, invalid=len(malformed_lines))
    assert "skipped 1 malformed row; row " in harness.wait_for_rejections()


def test_malformed_row_of_a_rewritten_export_is_counted_once(harness, read_counts):
    frame = simulate_rows(150)
    harness.start()
    for row_count in (100, 150):
        lines = frame[:row_count].to_csv(index=False).splitlines()
        del lines[1 : row_count - 99]
        lines.insert(len(lines) - row_count + 70, "1,2")
        (harness.inbox / "latest.csv").write_text("\n".join([*lines, ""]))
        harness.wait_for_row_counts(row_count + 1, row_count, invalid=1)
    assert_windows_match(harness, frame)


def test_file_with_many_malformed_rows_is_rejected_whole(harness):
    frame = simulate_rows(100)
    frame.loc[70:, "timestamp"] = "27 Oct"
    frame.to_csv(harness.inbox / "latest.csv", index=False)
    harness.start()
    assert "latest.csv: row 72 of column 'timestamp'" in harness.wait_for_rejections()


@pytest.mark.usefixtures("small_excerpts")
@pytest.mark.parametrize("sort_column", ["timestamp", "tag"])
def test_large_long_form_log_holds_a_tag_that_reports_on_change(harness, read_counts, sort_column):
    harness.layout |= {"tag": "tag", "value": "value", "period_s": 1.0}
    samples = simulate_rows(602).melt("timestamp", var_name="tag")
    samples = samples[(samples.tag != "flow") | samples.index.isin(1204 + np.array([0, 3, 400]))]
    samples = samples.sort_values(sort_column, kind="stable")
    samples.to_csv(harness.inbox / "log.csv", index=False)
    harness.start()
    assert_windows_match(harness, samples)
    assert (max(read_counts) < 602) == (sort_column == "timestamp")


@pytest.mark.usefixtures("small_excerpts")
def test_large_recording_is_processed_again_if_edited_but_not_if_touched(
    harness, deliver, read_counts
):
    frame = simulate_rows(200).assign(flow=1)
    edited_frame = frame.assign(flow=1 + (frame.index == 50))
    harness.start()
    for version in (frame, frame, edited_frame):
        deliver(version)
    assert_windows_match(harness, frame, edited_frame)


def write_format_1_spool(path, file_path, windows, end_time_s, finished):
    """Write the spool that Fogward 0.1 has after it has processed `windows` of `file_path`."""
    checksums, stat = [0], file_path.stat()
    for window in windows:
        checksums.append(xxh3_64_intdigest(window.tobytes(), checksums[-1]))
    header = stat.st_size, stat.st_mtime_ns, stat.st_ino, finished
    value = struct.pack("<QqQ?QQQd", *header, len(windows), *checksums[:-3:-1], end_time_s)
    key = f"source/file/{file_path.name}"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"{spool.SCHEMA.migrations[0]} PRAGMA user_version=1;")
        checksum = zlib.crc32(f"{key}\0".encode() + value)
        database.execute("INSERT INTO marks VALUES (?, ?, ?)", (key, value, checksum))


@pytest.mark.parametrize("change", ["none", "unfinished", "grown", "untimed", "rolled", "stepped"])
def test_format_1_offset_continues_without_loss_or_repeat(harness, read_counts, change):
    frame = simulate_rows(80)
    if change == "stepped":
        frame = pd.concat([frame[:30], simulate_rows(50, seed=1, start_s=10)], ignore_index=True)
    elif change == "untimed":
        frame = frame.drop(columns="timestamp")
    frame[:43].to_csv(path := harness.inbox / "log.csv", index=False)
    window_count = 3 if change == "unfinished" else 8
    windows, end_time_s = harness.load_file_windows(frame)[:window_count], math.nan
    if change != "untimed":
        times = pd.to_datetime(frame.timestamp[: window_count * STEPS]).to_numpy()
        order = np.argsort(times[::STEPS], kind="stable")
        windows, end_time_s = windows[order], pd.Timestamp(times[order[-1] * STEPS + 4]).timestamp()
    spool_path = harness.directory / "spool.sqlite"
    write_format_1_spool(spool_path, path, windows, end_time_s, change != "unfinished")
    if change in ("none", "unfinished"):
        harness.start()
        harness.wait_for_row_counts(*((28, 25) if change == "unfinished" else (0, 0)))
        harness.stop()
    frame[17 * (change == "rolled") :].to_csv(path, index=False)
    harness.start()
    assert_windows_match(harness, frame[window_count * STEPS :])
    harness.wait_for_row_counts(80 - window_count * STEPS, 80 - window_count * STEPS)
