"""Tests bundle rollouts, certificate renewal, restarts and backups on one running plant."""

import contextlib
import datetime as dt
import json
import os
import shutil
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
from cryptography import x509

from experiments.testbed.launcher import LocalDeployment, stop_process
from fognode.bundle_cache import compute_archive_digest, pack_bundle
from fognode.wire.identity import PeerIdentity
from fognode.wire.state_directory import PeerRole, create_state_directory, get_address_path
from fogward import Client
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.monitoring.snapshot import take_snapshot
from orchestrator.monitoring.status_json import serialize_status
from orchestrator.serving.bundle_deployment import deploy_bundle
from orchestrator.serving.certificate_authority import CERTIFICATE_LIFETIME
from tests.integration.deployment.legacy_certificates import (
    create_legacy_state,
    issue_legacy_identity,
)
from tests.pipelines.training.tampering import rewrite_bundle_file
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def plant(create_deployment):
    """A plant whose CA and operator certificate are as version 0.1.0 made them."""
    deployment = create_deployment({"press": {}})
    create_legacy_state(deployment.state_directory)
    with deployment:
        deployment.start_agent("pi")
        deployment.wait_until_ready()
        yield deployment


@pytest.fixture
def background_load(plant, task_generator):
    """Submit tasks throughout the test, and assert afterwards that none failed."""
    stop_event, futures, rng = threading.Event(), [], np.random.default_rng(1)
    with Client.from_state(plant.state_directory) as client:
        client.predict("press", task_generator.sample_batch(rng).windows)

        def submit_tasks():
            while not stop_event.wait(0.02):
                futures.append(
                    client.submit(
                        "press", task_generator.sample_batch(rng).windows[:8], timeout_s=120
                    )
                )

        sender = threading.Thread(target=submit_tasks)
        sender.start()
        yield futures
        stop_event.set()
        sender.join()
    assert [future.exception() for future in futures if future.exception()] == []


@pytest.fixture
def replace_bundle(plant, task_generator, tmp_path):
    """Return a function that installs a modified bundle and returns (digest, state, detail)."""

    def replace(modify):
        directory, temp_directory = plant.directory / "bundle-1", tmp_path / "modified"
        shutil.copytree(task_generator.bundle.directory, temp_directory)
        modify(temp_directory)
        digest = compute_archive_digest(pack_bundle(temp_directory))
        shutil.rmtree(directory)
        shutil.move(temp_directory, directory)
        with contextlib.closing(open_history(plant.state_directory / HISTORY_FILE_NAME)) as history:
            query = "SELECT state, detail FROM rollouts WHERE bundle = ?"
            return digest, *wait_until(lambda: history.execute(query, (digest,)).fetchone())

    return replace


def get_active_digest(plant):
    return plant.get_status().machines[0].bundle


def test_legacy_certificate_is_accepted_and_renewed_under_legacy_ca(plant, batch, tmp_path):
    legacy = issue_legacy_identity(
        plant.state_directory, PeerRole.CLIENT, age=CERTIFICATE_LIFETIME - dt.timedelta(hours=1)
    )
    create_state_directory(tmp_path, PeerRole.CLIENT)
    get_address_path(tmp_path).write_text(plant.address)
    legacy.save(tmp_path)
    for _ in range(2):  # The second connection presents the renewed certificate.
        with Client.from_state(tmp_path) as client:
            assert client.predict("press", batch.windows).node == "pi"
    renewed = PeerIdentity.load(tmp_path)
    assert (renewed.key, renewed.ca_certificate) == (legacy.key, legacy.ca_certificate)
    assert len(x509.load_pem_x509_certificate(renewed.ca_certificate).extensions) == 1
    extensions = x509.load_pem_x509_certificate(renewed.certificate).extensions
    assert extensions.get_extension_for_class(x509.AuthorityKeyIdentifier)


def test_sighup_to_process_group_stops_neither_serve_nor_ray(plant, batch):
    serve = psutil.Process(plant.serve_process.pid)
    ray_processes = [
        process for process in serve.children() if process.name() in ("gcs_server", "raylet")
    ]
    assert len(ray_processes) == 2
    started_at = plant.get_status().started_at
    os.killpg(serve.pid, signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        plant.serve_process.wait(2)
    with Client.from_state(plant.state_directory) as client:
        assert client.predict("press", batch.windows).status == "ok"
    assert plant.get_status().started_at == started_at
    assert all(process.status() != psutil.STATUS_ZOMBIE for process in ray_processes)
    assert "stopping" not in plant.read_log("serve")


def test_rollout_without_healthy_class_is_held_back_and_is_an_incident_if_forced(
    plant, replace_bundle
):
    def remove_healthy_class(directory):
        manifest = json.loads((directory / "bundle.json").read_text())
        (directory / "bundle.json").write_text(json.dumps(manifest | {"healthy": None}))

    def list_incident_summaries():
        status = serialize_status(take_snapshot(plant.state_directory, plant.client))
        return [each["summary"] for each in status["incidents"] if each["topic"] == "alarms"]

    _, state, detail = replace_bundle(remove_healthy_class)
    assert (state, "it has no healthy class" in detail) == ("held_back", True)
    assert not list_incident_summaries()
    directory = plant.directory / "bundle-1"
    deploy_bundle(plant.client, plant.state_directory, "press", directory, force=True)
    (summary,) = wait_until(list_incident_summaries)
    assert summary.startswith("alarms are off: the bundle has no healthy class")
    digest, *_ = replace_bundle(lambda directory: (directory / "card.html").write_text("healthy"))
    wait_until(lambda: get_active_digest(plant) == digest and not list_incident_summaries())
    plant.wait_until_ready()


def test_rollout_changed_bundle_goes_in_service_under_load(plant, background_load, replace_bundle):
    previous_digest = get_active_digest(plant)
    digest, state, detail = replace_bundle(
        lambda directory: (directory / "card.html").write_text("retrained")
    )
    assert (state, get_active_digest(plant)) == ("in_service", digest)
    assert "100% the same class" in detail
    cache_directory = plant.directory / "pi" / "bundles"
    wait_until(lambda: [path.name for path in cache_directory.iterdir()] == [digest])
    assert digest != previous_digest
    assert {future.result().node for future in background_load[:]} == {"pi"}


def test_rollout_failed_probe_is_rolled_back(plant, background_load, replace_bundle):
    def invert_probe_outputs(directory):
        probe = dict(np.load(directory / "probe.npz"))
        rewrite_bundle_file(directory, "probe.npz", x=probe["x"], answers=1 - probe["answers"])

    previous_digest = get_active_digest(plant)
    _, state, detail = replace_bundle(invert_probe_outputs)
    assert (state, get_active_digest(plant)) == ("rolled_back", previous_digest)
    assert "failed the known-answer probe" in detail


def test_rollout_corrupt_bundle_is_held_back(plant, background_load, replace_bundle):
    _, state, detail = replace_bundle(
        lambda directory: (directory / "pipeline-1.onnx").write_bytes(b"corrupt")
    )
    assert (state, "pipeline-1.onnx does not match" in detail) == ("held_back", True)


def test_rollout_disagreeing_bundle_is_held_back_until_forced(
    plant, task_generator, replace_bundle, run_fogward
):
    def swap_class_names(directory):
        first, second = (f'"{name}"' for name in task_generator.bundle.classes[:2])
        parts = (directory / "bundle.json").read_text().split(first)
        (directory / "bundle.json").write_text(
            second.join(part.replace(second, first) for part in parts)
        )

    digest, state, _ = replace_bundle(swap_class_names)
    assert state == "held_back"
    process = run_fogward("deploy", plant.plant_file, "press")
    assert (process.returncode, "--force" in process.stdout) == (1, True)
    assert run_fogward("deploy", plant.plant_file, "press", "--force").returncode == 0
    assert get_active_digest(plant) == digest


def test_serve_locked_state_or_port_in_use_is_rejected(plant, run_fogward, tmp_path):
    assert "another serve is running" in run_fogward("serve", plant.plant_file).stderr
    other_deployment = LocalDeployment(
        tmp_path, {"listen": plant.address, "machines": {"m": {"bundle": "none"}}}
    )
    process = run_fogward("serve", other_deployment.plant_file)
    assert (process.returncode, "the port is in use" in process.stderr) == (2, True)


def test_restore_backup_keeps_agents_bundle_and_results(
    plant, batch, run_fogward, tmp_path, monkeypatch
):
    # For the next test, in which Ray would take 15 s to notice the dead node.
    monkeypatch.setenv("RAY_health_check_period_ms", "200")
    with Client.from_state(plant.state_directory) as client:
        first = client.predict("press", batch.windows, task_id="before")
    digest, backup = get_active_digest(plant), tmp_path / "plant.zip"
    assert run_fogward("backup", "--state", plant.state_directory, "--out", backup).returncode == 0
    assert backup.stat().st_mode & 0o077 == 0
    assert "not empty" in run_fogward("restore", backup, "--state", plant.state_directory).stderr
    stop_process(plant.serve_process)
    assert plant.serve_process.returncode == 0
    shutil.rmtree(plant.state_directory)
    shutil.rmtree(plant.directory / "bundle-1")  # The plant starts from the archived bundle.
    assert run_fogward("restore", backup, "--state", plant.state_directory).returncode == 0
    plant.start_serve()
    plant.wait_until_ready("pi")
    assert get_active_digest(plant) == digest
    with Client.from_state(plant.state_directory) as client:
        assert client.predict("press", batch.windows, task_id="before").labels == first.labels
        assert client.submit("press", batch.windows[:1], task_id="before").exception()
        assert client.predict("press", batch.windows).node == "pi"


def test_serve_exits_when_its_ray_node_dies(plant):
    """This must be the module's last test, since it ends `plant`."""
    serve = psutil.Process(plant.serve_process.pid)
    (raylet,) = (child for child in serve.children() if child.name() == "raylet")
    raylet.kill()
    assert plant.serve_process.wait(120) == 1
    assert "Ray node has died" in plant.read_log("serve")
