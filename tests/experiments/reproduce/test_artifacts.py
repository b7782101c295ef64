import io
import json

import numpy as np
import pytest
from rich.console import Console

from experiments.reproduce import artifacts
from experiments.reproduce.experiment_report import ExperimentReport, Measurement
from pipelines.errors import InputError
from pipelines.reporting.console import print_document
from pipelines.reporting.document import Section, Table
from pipelines.reporting.plots import render_plot

MARKUP = "<script>[/b]$\\x$"


@pytest.fixture
def findings():
    table = Table(
        MARKUP, [MARKUP, "Ours"], [[MARKUP, np.float32(0.987)], ["b", np.nan]], headline=True
    )
    curve = render_plot(MARKUP, lambda figure: figure.subplots().set_title(MARKUP))
    rows = [Measurement("a", np.float32(0.5), 0.9), Measurement("b", np.nan)]
    return ExperimentReport(
        MARKUP, [MARKUP], rows, [Section(MARKUP, [MARKUP, table, curve])], [MARKUP]
    )


def test_write_results_nan_value_writes_null_with_public_keys(tmp_path, findings):
    artifacts.write_results(tmp_path, findings.measurements)
    assert json.loads((tmp_path / "results.json").read_text())["rows"] == [
        {"name": "a", "ours": 0.5, "reference": 0.9, "unit": "fraction"},
        {"name": "b", "ours": None, "reference": None, "unit": "fraction"},
    ]


def test_report_markup_in_text_is_escaped_in_html_and_console(tmp_path, findings):
    artifacts.write_html_report(tmp_path, findings, "fogward", 1)
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "<svg" in page
    assert '"number">0.99' in page
    output = io.StringIO()
    print_document(findings.to_document(), Console(file=output))
    assert output.getvalue().count(MARKUP) == 4


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_prepare_output_directory_foreign_file_raises_input_error(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="to a new directory"):
        artifacts.prepare_output_directory(tmp_path)
    artifacts.write_results(tmp_path, [])
    artifacts.prepare_output_directory(tmp_path)


def test_reproduce_unknown_paper_lists_valid_names(run_fogward, tmp_path):
    process = run_fogward("reproduce", "rotation", "--out", tmp_path / "out")
    assert process.returncode == 2
    assert "rotating" in process.stderr
    assert not (tmp_path / "out").exists()
