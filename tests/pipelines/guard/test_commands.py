import json

import numpy as np
import pytest


@pytest.fixture
def two_pumps(pump, tmp_path):
    """Interleaved windows of two machines. The second machine's `casing` sensor is stuck."""
    x, y = pump.sample_task(size=160)
    x[1::2, 6] = 0.25
    time = np.datetime64("2026-03-01T06:00:00") + np.arange(160) // 2 * np.timedelta64(60, "s")
    machine = np.tile(["[red]east", "west"], 80)
    channels = pump.bundle.channels[::-1]
    np.savez(tmp_path / "two.npz", x=x[:, ::-1], channels=channels, time=time, machine=machine)
    return tmp_path / "two.npz", y


def run_json(run_fogward, *arguments):
    result = run_fogward(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_predict_interleaved_machines_keeps_file_order(run_fogward, pump, two_pumps):
    path, y = two_pumps
    result = run_json(run_fogward, "predict", pump.bundle.directory, path)
    assert np.mean(np.array(pump.bundle.classes)[y] == result["labels"]) > 0.95
    assert result["status"] == ["ok", "repaired"] * 80
    assert (result["machine"][3], result["time"][3]) == ("west", "2026-03-01T06:01:00")


def test_check_stuck_sensor_reports_kind_and_channel(run_fogward, pump, two_pumps):
    batches = run_json(run_fogward, "check", pump.bundle.directory, two_pumps[0], "--batch", 50)[
        "batches"
    ]
    assert [(batch["start"], batch["windows"]) for batch in batches] == [
        (0, 50),
        (1, 50),
        (100, 30),
        (101, 30),
    ]
    for batch in batches:
        hazards = [hazard for hazard in batch["hazards"] if hazard["kind"] != "imbalance"]
        reported = [
            (hazard["kind"], hazard["layer"], hazard["level"], hazard["channels"])
            for hazard in hazards
        ]
        assert reported == [("sensor_failure", "data", 1, ["casing"])] * (
            batch["machine"] == "west"
        )


def test_table_output_prints_markup_literally(run_fogward, pump, two_pumps):
    predicted = run_fogward("predict", pump.bundle.directory, two_pumps[0]).stdout
    assert "[red]east" in predicted
    assert "80 ok, 80 repaired" in predicted
    checked = run_fogward("check", pump.bundle.directory, two_pumps[0]).stdout
    assert "casing has been constant at 0.25" in checked
    assert "a hazard in 2 of 4 batches" in checked


def test_predict_invalid_input_exits_2_without_traceback(run_fogward, pump, tmp_path):
    np.savez(tmp_path / "narrow.npz", x=pump.data.x[:, :3])
    for bundle, expected_message in [
        (pump.bundle.directory, "needs 8"),
        (tmp_path, "is not a bundle"),
    ]:
        result = run_fogward("predict", bundle, tmp_path / "narrow.npz")
        assert (result.returncode, result.stdout) == (2, "")
        assert expected_message in result.stderr
        assert "Traceback" not in result.stderr


def test_rebaseline_clears_shift_and_keeps_accuracy(run_fogward, printer, tmp_path):
    """The new baseline data has no labels and no faults."""
    offset = (printer.channel_statistics[0] * [-1.7, 2, 0, 1, -1, 0, 1, -1, 0, 1])[:, None].astype(
        "f4"
    )
    x, y = printer.data.x + offset, printer.data.y
    np.savez(tmp_path / "normal.npz", x=x[:200][y[:200] == 0])
    np.savez(tmp_path / "later.npz", x=x[200:])
    old_bundle, new_bundle = printer.bundle.directory, tmp_path / "new"
    assert set(run_json(run_fogward, "predict", old_bundle, tmp_path / "later.npz")["status"]) == {
        "untrusted"
    }

    result = run_json(
        run_fogward, "rebaseline", old_bundle, tmp_path / "normal.npz", "--out", new_bundle
    )
    assert result["offsets"]["atomizer_flow"] == pytest.approx(offset[0, 0], rel=0.1)
    prediction = run_json(run_fogward, "predict", new_bundle, tmp_path / "later.npz")
    assert set(prediction["status"]) == {"ok"}
    assert np.mean(np.array(printer.bundle.classes)[y[200:]] == prediction["labels"]) > 0.93


def test_rebaseline_misclassified_data_is_rejected(run_fogward, pump, tmp_path):
    x = pump.data.x[pump.data.y == 0].copy()
    x[:, 0] *= 5
    np.savez(tmp_path / "louder.npz", x=x)
    output_directory = tmp_path / "new"
    result = run_fogward(
        "rebaseline", pump.bundle.directory, tmp_path / "louder.npz", "--out", output_directory
    )
    assert result.returncode == 2
    assert "fogward train" in result.stderr
    assert not output_directory.exists()
