"""The scores and the disabled channels of `fogward predict` and `fogward check`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from fogward.cli import app
from pipelines.bundle import Bundle
from pipelines.errors import InputError

BUNDLE = Bundle.open(Path(__file__).parents[1] / "formats/samples/1/bundle")
CHANNEL = BUNDLE.channels[1]
HEALTHY = BUNDLE.reference.x[BUNDLE.reference.y == BUNDLE.healthy][:40]


@pytest.fixture(scope="module")
def table():
    """Forty healthy windows, of which the last ten have an offset of 20 SD in `CHANNEL`."""
    windows = HEALTHY.copy()
    windows[30:, 1] += 20 * BUNDLE.reference.compute_channel_statistics()[0][1]
    return pd.DataFrame(np.concatenate(windows.swapaxes(1, 2)), columns=BUNDLE.channels)


@pytest.fixture
def run_command(tmp_path):
    def run(command, table, *options):
        table.to_csv(path := tmp_path / "data.csv", index=False)
        arguments = [command, str(BUNDLE.directory), str(path), *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


@pytest.mark.parametrize("command", ["predict", "check"])
def test_every_window_has_a_score_and_top_channels(run_command, table, command):
    document = json.loads(run_command(command, table, "--json").stdout)
    is_anomalous = np.array(document["anomaly_score"]) > 1
    assert (is_anomalous[:30].sum() <= 2, is_anomalous[30:].tolist()) == (True, [True] * 10)
    assert [names[0] for names in document["top_channels"][30:]] == [CHANNEL] * 10
    assert f"the most deviant channel is {CHANNEL} in 1" in run_command(command, table).stdout


@pytest.mark.parametrize("command", ["predict", "check"])
def test_disabled_channel_is_unreported_whatever_its_column_holds(run_command, table, command):
    option = "--disable-channel", CHANNEL.upper()
    document = json.loads(run_command(command, table, "--json", *option).stdout)
    assert CHANNEL not in {name for names in document["top_channels"] for name in names}
    assert not any(CHANNEL in each["channels"] for each in document["batches"][0]["hazards"])
    assert np.mean(np.array(document["anomaly_score"]) > 1) < 0.1
    error_codes = [f"ERR {index % 7}" for index in range(len(table))]
    for variant in (table.drop(columns=CHANNEL), table.assign(**{CHANNEL: error_codes})):
        assert json.loads(run_command(command, variant, "--json", *option).stdout) == document
    assert json.loads(run_command(command, table, "--json", "--ignore", CHANNEL).stdout) == document


def test_ignoring_a_column_that_is_no_channel_is_reported(run_command, table):
    assert "'remarks' disables nothing" in run_command("check", table, "--ignore", "remarks").stderr


@pytest.mark.parametrize(
    ("names", "cause"), [([CHANNEL[:-1]], "Did you mean"), (BUNDLE.channels, "every channel")]
)
def test_invalid_disabled_channels_are_rejected(run_command, table, names, cause):
    with pytest.raises(InputError, match=cause):
        run_command("predict", table, *(f"--disable-channel={name}" for name in names))
