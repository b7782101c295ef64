import json

import typer
from typer.testing import CliRunner

from fogward.options import add_all_read_options
from pipelines.data.dataset import ReadOptions


def test_cli_options_override_stored_options():
    app, merged_options = typer.Typer(), []

    @app.command()
    @add_all_read_options
    def record_options(read_options: ReadOptions):
        merged_options.append(
            read_options.merge_with_defaults(ReadOptions(label="fault", window=3))
        )

    CliRunner().invoke(
        app, ["--window", "5", "--ignore", "a, b", "--ignore", "c", "--decimal", ","]
    )
    assert merged_options == [
        ReadOptions(label="fault", window=5, ignore=("a", "b", "c"), decimal=",")
    ]


def test_data_show_reports_channels_classes_and_notes(frame, tmp_path, run_fogward):
    frame.to_csv(tmp_path / "a.csv")
    result = run_fogward(
        "data", "show", "a.csv", "--label", "fault", "--window", 8, "--json", cwd=tmp_path
    )
    summary = json.loads(result.stdout)
    assert summary["channels"] == ["temp", "pressure"]
    assert summary["classes"] == {"normal": 2, "worn": 2}
    assert "8 of 40 rows" in result.stderr
    rejected = run_fogward("data", "show", "a.csv", cwd=tmp_path)
    assert rejected.returncode == 2
    assert rejected.stderr.startswith("fogward: a.csv: column 'fault' may hold labels")
