"""A real plant whose bundles exceed the agents' memory budget."""

import math
from pathlib import Path

from experiments.bench.placement import copy_with_new_digest
from experiments.testbed.launcher import LocalDeployment, wait_until
from orchestrator.serving.bundle_archive import BundleMetadata
from pipelines.bundle import Bundle

BUNDLES_PER_AGENT = 3


def test_agents_share_the_bundles_and_a_kill_loses_no_task(tmp_path):
    bundle = Bundle.open(Path(__file__).parents[2] / "formats/samples/1/bundle")
    windows = bundle.reference.x[:4]
    machines = {
        name: {"bundle": copy_with_new_digest(bundle.directory, tmp_path / "bundles" / name)}
        for name in (f"machine-{index}" for index in range(2 * BUNDLES_PER_AGENT))
    }
    memory_bytes = BundleMetadata.create_archive(bundle, tmp_path).memory_bytes
    budget_megabytes = math.ceil((BUNDLES_PER_AGENT + 0.5) * memory_bytes) / 1e6
    settings = {"machines": machines, "bundle_megabytes": budget_megabytes}

    def list_cached_digests(agent):
        return {path.name for path in (tmp_path / agent / "bundles").glob("?" * 64)}

    def submit_tasks():
        return [deployment.client.submit_task(name, windows, timeout_s=120) for name in machines]

    def have_disjoint_shares():
        shares = [list_cached_digests(agent) for agent in ("pi-1", "pi-2")]
        return all(len(s) == BUNDLES_PER_AGENT for s in shares) and shares[0].isdisjoint(shares[1])

    with LocalDeployment(tmp_path, settings) as deployment:
        for agent in ("pi-1", "pi-2"):
            deployment.start_agent(agent)
        deployment.wait_until_ready()
        wait_until(have_disjoint_shares, "the distribution of the bundles")
        futures = submit_tasks()
        deployment.agent_processes["pi-1"].kill()
        futures += submit_tasks()
        assert len({tuple(future.result().labels) for future in futures}) == 1
