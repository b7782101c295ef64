"""An agent's `SourceManager` across assignment changes, with the test acting as the gateway."""

import subprocess
import sys

import numpy as np

from fognode.bundle_cache import BundleCache, compute_archive_digest, pack_bundle
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.sources.config import MachineSources
from fognode.sources.source_manager import SourceManager
from fognode.sources.spool import Spool, get_spool_path
from fognode.telemetry.sampler import TelemetrySampler
from fognode.wire.result import Result
from fognode.wire.v1 import fogward_pb2 as pb
from tests.waiting import wait_until


def test_source_manager_follows_rollout_and_flushes_former_assignment(
    task_generators, batch, tmp_path
):
    bundles = [task_generator.bundle for task_generator in task_generators.values()]
    archives = {
        compute_archive_digest(archive): archive
        for archive in (pack_bundle(bundle.directory) for bundle in bundles)
    }
    cache = BundleCache(tmp_path / "bundles", archives.get)
    executor = InferenceExecutor(cache, TelemetrySampler(), ActiveHazards())
    (inbox := tmp_path / "inbox").mkdir()
    sources = MachineSources(source={"folder": inbox, "settle_s": 0.05}).model_dump_json()
    agent_results = {}

    def count_spooled_messages():
        spool = Spool(get_spool_path(tmp_path, "press"))
        spool.close()
        return spool.message_count

    assert count_spooled_messages() == 0
    with SourceManager(tmp_path, executor, AlarmFeed()) as manager:
        for count, digest in enumerate(archives, 1):
            assignment = pb.SourceAssignment(machine="press", bundle=digest, sources=sources)
            manager.set_assignment(pb.Assignment(source_assignments=[assignment]))
            np.save(inbox / f"{count}.npy", batch.windows)
            wait_until(lambda count=count: count_spooled_messages() == count)
        manager.set_assignment(pb.Assignment())
        wait_until(lambda: not (tmp_path / "duties.pb").read_bytes())

    with SourceManager(tmp_path, executor, AlarmFeed()) as manager:
        manager.handle_connect(
            lambda events: agent_results.update(
                {agent_result.result.task_id: agent_result for agent_result in events.agent_results}
            )
        )
        wait_until(lambda: len(agent_results) == 2)
        manager.handle_acks(agent_results)
        wait_until(lambda: not count_spooled_messages())
    for agent_result, bundle in zip(agent_results.values(), bundles, strict=True):
        probabilities = Result.from_proto(agent_result.result).probabilities
        np.testing.assert_allclose(probabilities, bundle.bare(batch.windows), atol=1e-5)


def test_base_install_reads_arrays_and_names_extra_for_tables(tmp_path):
    np.save(tmp_path / "lot.npy", np.ones((2, 1, 3)))
    (tmp_path / "lot.csv").write_text("a\n1\n2\n3\n")
    program = """
import sys
sys.modules |= dict.fromkeys(["pandas", "pyarrow", "scipy", "asyncua", "ray"])
import fognode.sources.worker_pool, fognode.sources.mqtt
from fognode.telemetry.sampler import TelemetrySampler
from pipelines.data.file_rows import FileReadRequest, read_file_rows
for path in ["lot.npy", "lot.csv"]:
    request = FileReadRequest(
        path=path, read_options={}, channels=["a"], machine="m",
        allow_other_machines=False, complete_lines_only=False,
    )
    print(read_file_rows(request).x.shape)
"""
    completed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.stdout == "(2, 1, 3)\n"
    assert "pip install '.[files]'" in completed.stderr
