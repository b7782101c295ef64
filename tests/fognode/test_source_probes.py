"""A source on an agent whose gateway is unreachable, while the node starts to compute wrongly."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fognode.bundle_cache import BundleCache, compute_archive_digest, pack_bundle
from fognode.executor import InferenceExecutor
from fognode.hazards.active_hazards import ActiveHazards
from fognode.probes.monitor import MAX_PROBE_AGE_S
from fognode.sources.alarm_tracker import AlarmFeed
from fognode.sources.config import MachineSources
from fognode.sources.source_manager import SourceManager
from fognode.sources.spool import Spool, get_spool_path
from fognode.telemetry.sampler import TelemetrySampler
from fognode.window_store import FLAGGED, RECENT, NoStoredWindowsError, load_windows
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.hazards.corrupt_output import CorruptOutputPipeline
from tests.waiting import wait_until

ARCHIVE = pack_bundle(Path(__file__).parents[1] / "formats/samples/1/bundle")


def test_revocation_is_spooled_and_later_results_are_untrusted(tmp_path):
    now, digest = [0.0], compute_archive_digest(ARCHIVE)
    cache = BundleCache(tmp_path / "bundles", lambda _: ARCHIVE)
    executor = InferenceExecutor(cache, TelemetrySampler(), ActiveHazards(), lambda: now[0])
    bundle = executor.load_bundle(digest)
    windows = bundle.reference.x[bundle.reference.y == bundle.healthy]
    (inbox := tmp_path / "inbox").mkdir()
    sources = MachineSources(source={"folder": inbox, "settle_s": 0.05}).model_dump_json()
    assignment = pb.SourceAssignment(
        machine="press", bundle=digest, sources=sources, window_megabytes=3
    )

    def read_spooled_results():
        with closing(Spool(get_spool_path(tmp_path, "press"))) as spool:
            messages = spool.read_messages_after(0, 10, 1 << 20)
        return [pb.AgentResult.FromString(message.content) for message in messages]

    assert not read_spooled_results()
    with SourceManager(tmp_path, executor, AlarmFeed()) as manager:
        manager.set_assignment(pb.Assignment(source_assignments=[assignment]))
        np.save(inbox / "1.npy", windows[:2])
        wait_until(read_spooled_results)
        bundle.fallback = CorruptOutputPipeline(bundle.fallback, 0.1)
        now[0] += MAX_PROBE_AGE_S
        np.save(inbox / "2.npy", windows[2:4])
        wait_until(lambda: len(read_spooled_results()) == 2)
    first, second = read_spooled_results()
    assert set(first.result.prediction.status) == {pb.OK}
    assert set(second.result.prediction.status) == {pb.UNTRUSTED}
    assert [each.probe_id for each in second.probe_revocations] == [
        first.result.prediction.probe_id
    ]
    assert load_windows(tmp_path, "press", [FLAGGED]).status.tolist() == [pb.UNTRUSTED] * 4
    with pytest.raises(NoStoredWindowsError):
        load_windows(tmp_path, "press", [RECENT])
