"""Names with markup, quotes or a leading `=` are escaped in every output format."""

import csv
import http.client
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fognode.wire.task_client import TaskClient
from orchestrator.monitoring.prometheus_server import serve_metrics
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from tests.formats.names import CHANNELS, CLASSES, MACHINE, NODE, TASK_ID


def read_html_text(path):
    """Return the text of the HTML file at `path`, asserting that no name was parsed as markup."""
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(path.read_text())
    assert not any("marquee" in tag or '"' in tag for tag in tags)
    return "".join(texts)


def read_csv_cells(path):
    """Return the set of cells in the CSV file at `path`, asserting that none is a formula."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        values = {cell for row in csv.reader(file) for cell in row}
    assert not [cell for cell in values if cell.startswith(("=", "+", "@"))]
    return values


def list_missing_names(text, *names):
    return [name for name in names if name not in text]


def test_names_are_literal_in_model_card_and_predictions(samples, run_cli):
    assert not list_missing_names(
        read_html_text(samples / "bundle" / "card.html"), *CHANNELS, *CLASSES
    )
    bundle = Bundle.open(samples / "bundle")
    faulty_windows = bundle.reference.x[bundle.reference.y == bundle.classes.index(CLASSES[1])]
    rows = faulty_windows[:40].transpose(0, 2, 1).reshape(-1, len(CHANNELS))
    table = pd.DataFrame(rows, columns=CHANNELS).assign(**{CHANNELS[1]: 1500.0})
    table.to_csv(samples / "stuck.csv", index=False)
    assert CLASSES[1] in run_cli("predict", "bundle", "stuck.csv")
    assert CLASSES[1] in json.loads(run_cli("predict", "bundle", "stuck.csv", "--json"))["labels"]
    assert CHANNELS[1] in run_cli("check", "bundle", "stuck.csv")


def test_names_are_literal_in_status_explain_and_plant_report(samples, run_cli):
    names = MACHINE, NODE, CLASSES[1], CHANNELS[1]
    assert not list_missing_names(run_cli("status", "--state", "plant", exit_code=3), *names)
    assert not list_missing_names(
        run_cli("explain", TASK_ID, "--state", "plant"), TASK_ID, MACHINE, NODE
    )
    run_cli("report", "plant")
    assert not list_missing_names(
        read_html_text(samples / "plant" / "report.html"), MACHINE, CLASSES[1], CHANNELS[1]
    )


def test_names_are_literal_in_result_exports(samples, run_cli):
    export = "results", "--state", "plant", "--machine", MACHINE, "--out"
    run_cli(*export, "r.csv")
    assert {f"'{name}" for name in (MACHINE, NODE, TASK_ID, CLASSES[1])} <= read_csv_cells(
        samples / "r.csv"
    )
    run_cli(*export, "r.jsonl")
    first = json.loads((samples / "r.jsonl").read_text().splitlines()[0])
    assert (first["machine"], first["task_id"], first["node"]) == (MACHINE, TASK_ID, NODE)
    run_cli(*export, "r.npz", "--windows", "labelled")
    with np.load(samples / "r.npz") as arrays:
        assert (tuple(arrays["channels"]), arrays["y"][0]) == (CHANNELS, CLASSES[1])


def test_name_with_control_character_is_rejected(samples, run_cli):
    (samples / "odd.csv").write_text("a\x1b[2Jb,c\n" + "1,2\n3,5\n" * 9)
    manifest = samples / "bundle" / "bundle.json"
    manifest.write_text(manifest.read_text().replace("wear", "\\u001b"))
    for command in ("data", "show", "odd.csv"), ("predict", "bundle", "odd.csv"):
        with pytest.raises(InputError, match=r"\\x1b.*control character"):
            run_cli(*command)


def test_names_are_literal_in_prometheus_labels(samples):
    state_directory = samples / "plant"
    with (
        TaskClient(state_directory) as sender,
        serve_metrics(state_directory, "127.0.0.1:0", sender) as port,
    ):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    (alarm,) = next(family.samples for family in families if family.name == "fogward_alarm_open")
    assert (alarm.labels["machine"], alarm.labels["fault"]) == (MACHINE, CLASSES[1])


def test_names_are_literal_in_campaign_outputs(samples, run_cli):
    run_cli("report", "run")
    run_directory = samples / "run"
    assert len(list_missing_names(read_html_text(run_directory / "report.html"), *CHANNELS)) < len(
        CHANNELS
    )
    assert read_csv_cells(run_directory / "tasks.csv")
    assert len(
        list_missing_names(" ".join(read_csv_cells(run_directory / "incidents.csv")), *CHANNELS)
    ) < len(CHANNELS)
    assert {element.tag for element in ElementTree.parse(run_directory / "junit.xml").iter()} == {
        "testsuite",
        "testcase",
    }
