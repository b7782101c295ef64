"""`DirectoryConnector` with files that are added, appended to, rotated, renamed or invalid."""

import os
import sqlite3
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fognode.sources import directory
from tests.waiting import wait_until


def to_csv_text(rows, **options):
    return rows.to_csv(index=False, **options)


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def test_directory_across_restart_yields_predict_windows_once(harness, frame):
    (harness.inbox / "march").mkdir()
    (harness.inbox / "march/lot 1.csv").write_text(to_csv_text(frame[:50]))
    (harness.inbox / "lot 2.csv.part").write_text(to_csv_text(frame[:20]))
    (harness.inbox / "~$lot 2.xlsx").write_text("a lock")
    (harness.inbox / "latest.csv").symlink_to("march/lot 1.csv")
    harness.start(batch=4)
    harness.wait_for_windows(10)
    harness.stop()
    crlf_text = "\ufeff" + to_csv_text(frame[50:], sep=";", decimal=",", lineterminator="\r\n")
    (harness.inbox / "LOT 2.CSV").write_bytes(crlf_text.rstrip().encode())
    harness.restart()
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    assert [name.rpartition(":")[0] for name in harness.batches][2:4] == [
        "press-1:march/lot 1.csv:8",
        "press-1:LOT 2.CSV:0",
    ]
    last_batch = list(harness.batches.values())[-1]
    assert last_batch.observed_at == pd.Timestamp(frame.timestamp.iloc[-1]).timestamp()
    assert not harness.states[0].rejected


@pytest.mark.parametrize("timed", [True, False])
def test_log_with_partial_lines_and_rotation_yields_each_window_once(harness, frame, timed):
    frame = frame[["timestamp", "temp", "pressure", "flow"]]
    if not timed:
        frame = frame.drop(columns="timestamp")
    log, lines = harness.inbox / "log.csv", to_csv_text(frame).splitlines(keepends=True)
    harness.start()
    log.write_text("".join(lines[:13]))
    harness.wait_for_windows(2)
    append_text(log, "".join(lines[13:21])[:-2])  # The last value of a window lacks a digit.
    assert len(harness.wait_for_windows(3)) == 3
    harness.stop()
    append_text(log, lines[20][-2:] + "".join(lines[21:41]))
    harness.restart()
    harness.wait_for_windows(8)
    append_text(log, "".join(lines[41:61]))
    log.rename(harness.inbox / "log-1.csv")
    log.write_text("".join([lines[0], *lines[61:]]))
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_file_is_reprocessed_if_copied_or_rewritten_but_not_if_moved(harness):
    original, replacement = np.random.default_rng(0).normal(size=(2, 3, 3, 5)).astype("f4")
    np.savez(harness.inbox / "a.npz", x=original)
    harness.start(silence_s=0.2)
    harness.wait_for_windows(3)
    renamed_path = (harness.inbox / "a.npz").rename(harness.inbox / "b.npz")
    time.sleep(0.15)
    os.utime(renamed_path)
    moved_directory = harness.inbox.rename(harness.directory / "away")
    wait_until(lambda: "No such file" in harness.get_error())
    moved_directory.rename(harness.inbox)
    np.savez(harness.inbox / "c.npz", x=original)
    harness.wait_for_windows(6)
    np.savez(renamed_path, x=replacement)
    assert_array_equal(
        harness.wait_for_windows(9), np.concatenate([original, original, replacement])
    )


def test_invalid_file_is_reported_left_unchanged_and_read_once_fixed(harness, frame):
    invalid_files = {
        "cut.npz": b"PK\3\4",
        "latin.csv": to_csv_text(frame).replace("temp", "t°").encode("cp1252"),
        "other.csv": to_csv_text(frame.drop(columns="flow")).encode(),
        "short.csv": to_csv_text(frame[:3]).replace("03-20", "03-19").encode(),
        os.fsdecode(b"\xff.csv"): to_csv_text(frame).encode(),
    }
    for name, content in invalid_files.items():
        (harness.inbox / name).write_bytes(content)
    (harness.inbox / "z.csv").write_text(to_csv_text(frame[:50]))
    harness.start(silence_s=1)
    harness.wait_for_windows(10)
    rejections = harness.wait_for_rejections(5)
    for cause in ["damaged", "encoding: cp1252", "needs 'flow'", "needs 5 rows", "not UTF-8"]:
        assert cause in rejections
    assert all(
        (harness.inbox / name).read_bytes() == content for name, content in invalid_files.items()
    )
    (harness.inbox / "other.csv").write_text(to_csv_text(frame[50:]))
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))
    wait_until(lambda: "other.csv" not in harness.wait_for_rejections())


def test_multi_machine_file_yields_only_configured_machine(harness, frame):
    two_machines = pd.concat(
        [frame.assign(machine="Press-2", temp=0.0), frame.assign(machine="Press-1")]
    )
    (harness.inbox / "plant.csv").write_text(to_csv_text(two_machines))
    (harness.inbox / "next door.csv").write_text(to_csv_text(frame.assign(machine="Press-2")))
    harness.start()
    assert "its rows are of 'Press-2', not of 'press-1'" in harness.wait_for_rejections()
    assert_array_equal(harness.wait_for_windows(20), harness.load_file_windows(frame))


def test_full_spool_applies_backpressure_without_loss(harness):
    x = np.random.default_rng(0).normal(size=(600, 3, 5)).astype("f4")
    np.save(harness.inbox / "all.npy", x)
    harness.online = False
    harness.start(spool_megabytes=0.2, batch=2)
    wait_until(lambda: "the spool is full" in harness.get_error())
    assert 0 < harness.states[0].spooled_count < 300
    harness.stop()
    assert (harness.directory / "spool.sqlite").stat().st_size < 0.3e6
    harness.online = True
    harness.restart()
    assert_array_equal(harness.wait_for_windows(600), x)


def test_newer_or_corrupt_spool_is_rejected_and_left_unchanged(harness):
    path = harness.directory / "spool.sqlite"
    sqlite3.connect(path).execute("PRAGMA user_version=99").connection.close()
    original_bytes = path.read_bytes()
    harness.start()
    assert "has spool format 99" in wait_until(harness.get_error)
    harness.stop()
    assert path.read_bytes() == original_bytes
    path.write_bytes(b"bad" * 1000)
    harness.restart()
    assert "is damaged" in wait_until(harness.get_error)


def test_directory_over_file_limit_reports_error(harness, monkeypatch):
    monkeypatch.setattr(directory, "MAX_FILES", 2)
    for name in "abc":
        (harness.inbox / f"{name}.csv").touch()
    harness.start(silence_s=0.1)
    wait_until(lambda: "over 2 files" in harness.get_error())


def test_reader_errors_name_source_keys_and_not_flags(harness):
    header = "timestamp;temp;pressure;flow\n"
    rows = [f"2024-03-20 08:00:0{second};1,234;2;3\n" for second in range(5)]
    (harness.inbox / "decimal.csv").write_text((header + "".join(rows)).replace(";", "\t"))
    rows = [f"01/02/2024 08:00:0{second};1;2;3\n" for second in range(5)]
    (harness.inbox / "dates.csv").write_text(header + "".join(rows))
    harness.start(silence_s=0.1)
    rejections = harness.wait_for_rejections(2)
    assert "with decimal: ',' or decimal: '.'" in rejections
    assert "Add date_order: dmy or date_order: mdy." in rejections
    assert "--" not in rejections
