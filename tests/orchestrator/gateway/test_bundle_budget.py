"""Bundles beyond the memory budget, with real executors and the router, on a manual clock."""

from dataclasses import replace

import pytest

from experiments.bench.placement import copy_with_new_digest
from fognode.bundle_cache import BundleCache
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.gateway.node_connection import NodeConnection
from orchestrator.serving import bundle_validation, machine_similarity
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard.guard import Guard
from tests.orchestrator.gateway.test_probes import BUNDLE, EXPECTED_CLASSES, WINDOWS, SteppedPlant


def get_cache(plant, node):
    return BundleCache(plant.directory / node, plant._read_archive)


def run_maintenance(plant, step_count=6):
    for _ in range(step_count):
        plant.router.run_maintenance(set(plant.executors))
        plant.step()


@pytest.fixture
def plant(tmp_path):
    """Three agents with memory for one bundle each, after a rollout gave `press` its own."""
    plant = SteppedPlant(tmp_path, "abc")
    plant.bundles.set_plant(replace(plant.config, bundle_megabytes=1))
    directory = copy_with_new_digest(BUNDLE.directory, tmp_path / "new")
    plant.new_digest = BundleMetadata.create_archive(Bundle.open(directory), tmp_path).digest
    request = pb.DeployRequest(machine="press", bundle=plant.new_digest)
    plant.run_with_nodes(plant.rollouts.deploy_bundle(request))
    run_maintenance(plant)
    return plant


def test_nodes_return_to_their_budget_after_a_rollout(plant):
    cached = {node: get_cache(plant, node).list_digests() for node in "abc"}
    assert [len(digests) for digests in cached.values()] == [1, 1, 1]
    for machine, digest in (("press", plant.new_digest), ("lathe", plant.digest)):
        result = plant.predict(machine)
        assert (cached[result.node], result.classes.tolist()) == ([digest], EXPECTED_CLASSES)


def test_reconnecting_agents_load_only_what_they_have_cached(plant):
    for node in "abc":
        plant.router.detach_node(plant.router.connections[node])
    for node in "cba":
        cache = get_cache(plant, node)
        prefixes = cache.format_digest_prefixes().split(",")
        plant.router.attach_node(NodeConnection(node, True, cached_digest_prefixes=prefixes))
        assert plant.bundles.table.nodes[node].pending_digests == set(cache.list_digests())


def test_load_error_is_reported_and_leaves_the_agent_connected(plant):
    error = pb.BundleLoadError(bundle=plant.digest, reason="the disk is full")
    plant.router.handle_node_message(
        plant.router.connections["b"], pb.NodeEvents(load_errors=[error])
    )
    status = next(node for node in plant.router.list_node_statuses() if node.name == "b")
    assert (status.state, status.error) == ("ready", "the disk is full")


def test_guards_share_one_diagnoser_and_predict_as_before():
    first, second = Guard(BUNDLE), Guard(BUNDLE)
    expected = Guard(BUNDLE)
    assert first.diagnoser is second.diagnoser
    assert vars(first).keys() == vars(expected).keys()
    assert first.answer([WINDOWS * 9])[0].findings == expected.answer([WINDOWS * 9])[0].findings


def test_parallel_validation_archives_each_bundle_and_names_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_validation, "MIN_BUNDLES_PER_PROCESS", 1)
    directories = [copy_with_new_digest(BUNDLE.directory, tmp_path / name) for name in "xyz"]
    (tmp_path / "z" / "pipeline-1.onnx").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"z is damaged .*pipeline-1\.onnx"):
        bundle_validation.archive_bundles(directories, tmp_path)
    assert len(list((tmp_path / "bundles").glob("*.zip"))) == 2


def test_large_plant_ranks_by_agreement_only_for_machines_that_use_donors(tmp_path, monkeypatch):
    digests = {}
    for name in "xyz":
        bundle = Bundle.open(copy_with_new_digest(BUNDLE.directory, tmp_path / name))
        digests[name] = BundleMetadata.create_archive(bundle, tmp_path).digest
    predict = Bundle.bare

    def predict_other_classes_for_y(bundle, windows):
        return predict(bundle, windows) * (-1 if bundle.manifest.source == "y" else 1)

    monkeypatch.setattr(Bundle, "bare", predict_other_classes_for_y)
    monkeypatch.setattr(machine_similarity, "_extract_last_layers", lambda _: {})
    assert machine_similarity.rank_similar_machines(tmp_path, digests, ())["x"] == ("z", "y")
    monkeypatch.setattr(machine_similarity, "MAX_COMPARED_BUNDLES", 2)
    assert machine_similarity.rank_similar_machines(tmp_path, digests, {"x"})["x"] == ("z", "y")
    assert machine_similarity.rank_similar_machines(tmp_path, digests, ())["x"] == ("y", "z")
