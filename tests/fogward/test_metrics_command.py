import json
from subprocess import CompletedProcess

import pytest

from fogward.cli import main

EXPECTED_INCIDENT = {"t1": 10, "t2": 12, "t3": 16, "fd": 6, "re": 2 / 3, "pr": 0.5, "rr": 17 / 18}


@pytest.fixture
def run_metrics(tmp_path, monkeypatch, capsys):
    """Return a function that runs `fogward metrics` in this process, to avoid start-up time."""

    def run_command(text, *options):
        (tmp_path / "curve.csv").write_text(text, "utf-8")
        arguments = [
            "fogward",
            "metrics",
            str(tmp_path / "curve.csv"),
            "--json",
            *map(str, options),
        ]
        monkeypatch.setattr("sys.argv", arguments)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CompletedProcess(arguments, exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    "text",
    [
        "time,performance\n0,0.9\n10,0.4\n13,0.6\n16,0.85\n",
        "\ufeffPress 1\n\nPerformance;Time (s)\r\n0,85;16\r\n0,6;13\r\n\r\n0,4;10\r\n0,9;0\r\n",
        "0,0.9\n10,0.9\n10,0.4\n13,0.4\n13,0.6\n16,0.6\n16,0.85\n",
    ],
)
def test_metrics_any_csv_dialect_gives_expected_incident(run_metrics, text):
    result = run_metrics(text, "--mitigated-at", 12, "--delta", 5)
    assert json.loads(result.stdout) == {"incidents": [pytest.approx(EXPECTED_INCIDENT)]}


def test_metrics_timestamp_column_gives_durations_in_seconds(run_metrics):
    performance_by_second = {0: 0.9, 10: 0.4, 13: 0.6, 16: 0.85}
    rows = "".join(
        f"2026-03-01 08:00:{second:02},{performance}\n"
        for second, performance in performance_by_second.items()
    )
    result = run_metrics(f"timestamp,performance\n{rows}", "--mitigated-at", "2026-03-01 08:00:12")
    (incident,) = json.loads(result.stdout)["incidents"]
    assert (incident["fd"], incident["re"]) == pytest.approx((6, 2 / 3))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("time,performance\n0,90\n10,40\n", (), "give --threshold"),
        ("time,performance\n0,0.9\n10,\n12,0.9\n", (), "row 3"),
        ("time,load\n0,0.9\n1,0.9\n", (), "'performance'"),
        ("time,performance\n", (), "curve.csv"),
        ("time,performance\n0,0.9\n", ("--delta", 0), "--delta"),
        ("time,performance\n0,0.9\n", ("--mitigated-at", "soon"), "--mitigated-at"),
    ],
)
def test_metrics_invalid_input_reports_cause(run_metrics, text, options, cause):
    result = run_metrics(text, *options)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
