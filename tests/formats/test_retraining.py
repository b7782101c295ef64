"""Retraining from an export, or over a bundle, keeps the healthy class and the read options."""

import json
import shutil
import time

import numpy as np
import pytest

from fognode.window_store import WindowStore
from orchestrator.core.events import EventQueue
from orchestrator.core.injections import InjectionTracker
from orchestrator.diagnosis.incident_tracker import IncidentTracker
from orchestrator.gateway.bundle_registry import BundleRegistry
from orchestrator.gateway.result_processor import ResultProcessor
from orchestrator.gateway.router import Router
from orchestrator.gateway.task_manager import TaskManager
from orchestrator.history.database import open_directory_history
from orchestrator.history.writer import HistoryWriter
from orchestrator.serving.bundle_archive import BundleMetadata
from orchestrator.serving.bundle_comparison import compare_bundles
from orchestrator.serving.config_builder import build_plant_config
from orchestrator.serving.plant_schema import PlantSettings
from pipelines.bundle import Bundle
from pipelines.data.dataset import ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.errors import InputError
from pipelines.training.replaced_bundle import load_training_dataset
from tests.formats.names import CHANNELS, MACHINE

LAYOUT = {"healthy": "production", "running": "speed>100", "step_s": 0.5, "decimal": ","}


def edit_manifest(directory, **changes):
    path = directory / "bundle.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | changes))
    return manifest


@pytest.fixture
def bundle_directory(samples):
    """The sample bundle, as if trained with `LAYOUT` on the classes leak and production."""
    directory = samples / "bundle"
    layout = edit_manifest(directory)["layout"] | LAYOUT
    edit_manifest(directory, classes=["leak", "production"], healthy=1, layout=layout)
    return directory


def save_windows(path, labels, **arrays):
    x = np.random.default_rng(0).normal(size=(len(labels), len(CHANNELS), 8))
    np.savez(path, **{"x": x, "channels": CHANNELS, **arrays, "y": labels})
    return str(path)


def get_layout(dataset):
    assert dataset.classes[dataset.healthy] == dataset.read_options.healthy
    return dataset.read_options.model_dump(include=set(LAYOUT))


def test_export_carries_healthy_class_and_read_options(samples, bundle_directory, run_cli):
    digest = BundleMetadata.create_archive(Bundle.open(bundle_directory), samples / "plant").digest
    with open_directory_history(samples / "plant") as history, history:
        history.execute("UPDATE machines SET bundle = ?", (digest,))
    run_cli("results", "--state=plant", "--machine", MACHINE, "--windows=labelled", "--out=r.npz")
    with np.load("r.npz") as export:
        options = {"read_options": export["read_options"]}
    mixed = save_windows(samples / "mixed.npz", ["leak", "production"], **options)
    assert get_layout(load_dataset(mixed)) == LAYOUT
    assert load_dataset(mixed, ReadOptions(healthy="leak")).healthy == 0
    with pytest.raises(InputError, match="production"):
        load_dataset(save_windows(samples / "faults.npz", ["leak", "leak"], **options))


@pytest.mark.parametrize("fault", ["leak", "normal"])
def test_arrays_inherit_from_replaced_bundle(samples, bundle_directory, fault):
    data = save_windows(samples / "windows.npz", [fault, "production"])
    dataset = load_training_dataset(data, ReadOptions(), bundle_directory)
    assert get_layout(dataset) == LAYOUT
    assert not any("No class is known" in note for note in dataset.notes)
    requested = ReadOptions(healthy=fault, running="on")
    assert get_layout(load_training_dataset(data, requested, bundle_directory)) == LAYOUT | {
        "healthy": fault,
        "running": "on",
    }


def test_table_inherits_healthy_class_and_reports_omitted_options(samples, bundle_directory):
    rows = "".join(
        f"{np.sin(index):.3f},{('leak', 'production')[index // 8]}\n" for index in range(16)
    )
    (samples / "new.csv").write_text(f"{CHANNELS[0]},state\n{rows}")
    options = ReadOptions(label="state", window=8)
    dataset = load_training_dataset(str(samples / "new.csv"), options, bundle_directory)
    assert dataset.classes[dataset.healthy] == "production"
    assert "has --running 'speed>100', and the new one will not" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(["leak", "wear"], "none of these would raise an alarm"), (["leak"], "'leak' is a fault")],
)
def test_data_without_healthy_class_does_not_replace_bundle(
    samples, bundle_directory, labels, cause
):
    data = save_windows(samples / "windows.npz", labels)
    with pytest.raises(InputError, match=cause):
        load_training_dataset(data, ReadOptions(), bundle_directory)
    unrelated = save_windows(samples / "other.npz", labels, channels=["a", "b", "c"])
    assert load_training_dataset(unrelated, ReadOptions(), bundle_directory).classes == (*labels,)


@pytest.mark.parametrize(
    ("changes", "passed", "summary"),
    [
        ({"healthy": None}, False, "it has no healthy class"),
        ({"healthy": 0}, False, "'leak' is a fault in the active bundle"),
        ({"classes": ["production", "idle"]}, False, "'production' would raise an alarm"),
        ({"classes": ["leak", "running"]}, True, "not compared"),
    ],
)
def test_comparison_fails_if_alarming_classes_change(
    samples, bundle_directory, changes, passed, summary
):
    edit_manifest(candidate := shutil.copytree(bundle_directory, samples / "next"), **changes)
    comparison = compare_bundles(Bundle.open(bundle_directory), Bundle.open(candidate), None)
    assert (comparison.passed, summary in comparison.summary) == (passed, True)


def test_start_without_healthy_class_opens_incident_unless_accepted(samples, bundle_directory):
    edit_manifest(bundle_directory, healthy=None)
    machines = {
        "press": {"bundle": bundle_directory},
        "sorter": {"bundle": bundle_directory, "alarm": {"unknown_only": True}},
    }
    plant = build_plant_config(PlantSettings(state=samples / "plant", machines=machines), samples)
    history, events = HistoryWriter(plant.history_path), EventQueue()
    bundles, window_store = BundleRegistry(plant, history), WindowStore(plant.state_directory)
    results = ResultProcessor(
        plant.machines, history, window_store, InjectionTracker(), events, time.time
    )
    tasks = TaskManager(bundles, history, results, time.time)
    Router(bundles, tasks, results, events, history, set(), time.time)
    (incident,) = IncidentTracker({}).process_events(events, [])
    assert (incident.subject, incident.topic) == ("press", "alarms")
    assert "'leak', 'production' raise no alarm" in incident.findings[0].evidence
