"""Loads bundles, and runs inference requests and probes, on an agent or the cloud node."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from fognode.bundle_cache import BundleCache
from fognode.disabled_channels import (
    list_maskable_channels,
)
from fognode.hazards.active_hazards import ActiveHazards
from fognode.inference_jobs import (
    InferenceJob,
    build_job,
    build_own_job,
    group_batchable_jobs,
    predict_jobs,
)
from fognode.probes.bundle_probe import BundleProbe
from fognode.probes.monitor import LoadedBundle, ProbeMonitor
from fognode.probes.probed_prediction import ProbedBatch, ProbedPredictions
from fognode.serde import annotate_mitigations, fill_estimates, fill_prediction
from fognode.telemetry.sampler import TelemetrySampler
from fognode.wire.framing import NodeCommandFrame
from fognode.wire.tensors import from_blob, to_tensor
from fognode.wire.v1 import fogward_pb2 as pb
from pipelines.bundle import Bundle
from pipelines.errors import InputError
from pipelines.guard.guard import Guard

log = logging.getLogger(__name__)


class InferenceExecutor:
    """Thread-safe. Loading a bundle does not block inference."""

    def __init__(
        self,
        cache: BundleCache,
        telemetry: TelemetrySampler,
        active_hazards: ActiveHazards,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cache = cache
        self._telemetry = telemetry
        self._active_hazards = active_hazards
        self._bundles_by_digest: dict[str, LoadedBundle] = {}
        """Replaced, never modified, so that inference reads it without the load lock."""
        self.probe_monitor = ProbeMonitor(lambda: self._bundles_by_digest, active_hazards, clock)
        self._load_lock, self._inference_lock = telemetry.load_lock, telemetry.inference_lock

    def load_bundle(self, digest: str, *, force_reload: bool = False) -> Bundle:
        """Return the bundle `digest`. Raises `InputError` if it fails the known-answer probe.

        A failed reload raises nothing: the loaded copy stays, and its probes decide what is used.
        """
        with self._load_lock:
            if (loaded := self._bundles_by_digest.get(digest)) is None:
                loaded = self._open_bundle(digest)
            elif force_reload:
                reload_count = loaded.reload_count + 1
                try:
                    loaded = self._open_bundle(digest)
                except Exception as error:
                    log.error("cannot reload a bundle: %s", error, extra={"bundle": digest})
                loaded = loaded._replace(reload_count=reload_count)
            else:
                return loaded.guard.bundle
            self._bundles_by_digest = self._bundles_by_digest | {digest: loaded}
            return loaded.guard.bundle

    def sync_bundles(self, commands: pb.NodeCommands) -> Iterator[pb.NodeEvents]:
        """Evict, load and reload bundles as `commands` specify. Yield each load's result."""
        if commands.assignments:
            self.probe_monitor.set_targets(commands.assignments[-1].probe_targets)
            # A `load` in the same message may have been issued after the assignment.
            self._evict_bundles_except({*commands.assignments[-1].bundles, *commands.load})
        for digest in (*commands.load, *commands.reload):
            try:
                self.load_bundle(digest, force_reload=digest in commands.reload)
                yield pb.NodeEvents(loaded=[digest])
            except Exception as error:
                log.error("cannot load a bundle: %s", error, extra={"bundle": digest})
                yield pb.NodeEvents(
                    load_errors=[pb.BundleLoadError(bundle=digest, reason=str(error))]
                )

    def run_commands(self, frame: NodeCommandFrame) -> Iterator[pb.NodeEvents]:
        """Run the requests and probes in `frame`, yielding each reply when it is ready."""
        jobs = [
            build_job(request, from_blob(blob, request.shape[:]))
            for request, blob in zip(frame.message.inference_requests, frame.blobs, strict=True)
        ]
        for job_group in group_batchable_jobs(jobs):
            yield self._add_probe_events(self._run_batch_isolating_errors(job_group))
        for probe in frame.message.probes:
            with self._inference_lock:
                attempt_result = self.probe_monitor.run_requested_probe(probe)
            yield self._add_probe_events(pb.NodeEvents(attempt_results=[attempt_result]))

    def run_due_probes(self) -> pb.NodeEvents:
        """Run the scheduled probes if they are due, and return all pending probe events."""
        if self.probe_monitor.get_seconds_until_due() <= 0:
            with self._inference_lock:
                self.probe_monitor.run_scheduled_probes()
        return self.probe_monitor.take_events()

    def run_jobs(self, jobs: Sequence[InferenceJob]) -> list[pb.AttemptResult]:
        """Return one result per job, in unspecified order."""
        return [
            attempt_result
            for job_group in group_batchable_jobs(jobs)
            for attempt_result in self._run_batch_isolating_errors(job_group).attempt_results
        ]

    def _evict_bundles_except(self, digests: Collection[str]) -> None:
        with self._load_lock:
            self._bundles_by_digest = {
                digest: loaded
                for digest, loaded in self._bundles_by_digest.items()
                if digest in digests
            }
            self._cache.evict_bundles_except(digests)

    def _open_bundle(self, digest: str) -> LoadedBundle:
        bundle = self._cache.open_bundle(digest)
        if failed_pipelines := bundle.probe(bundle.pipelines):
            raise InputError(f"{', '.join(failed_pipelines)} failed the known-answer probe")
        loaded = LoadedBundle(Guard(bundle), BundleProbe(bundle))
        log.info("loaded a bundle", extra={"bundle": digest})
        return loaded

    def _add_probe_events(self, reply: pb.NodeEvents) -> pb.NodeEvents:
        if self.probe_monitor.has_events.is_set():
            reply.MergeFrom(self.probe_monitor.take_events())
        return reply

    def _run_batch_isolating_errors(self, jobs: Sequence[InferenceJob]) -> pb.NodeEvents:
        """Run `jobs` as one batch or, if that raises, singly, so that only a bad job fails."""
        try:
            with self._inference_lock:
                return self._run_batch(jobs)
        except Exception as error:
            if len(jobs) > 1:
                return pb.NodeEvents(
                    attempt_results=[
                        self._run_batch_isolating_errors([job]).attempt_results[0] for job in jobs
                    ]
                )
            log.exception("a task failed", extra={"machine": jobs[0].request.machine})
            return pb.NodeEvents(
                attempt_results=[
                    pb.AttemptResult(attempt=jobs[0].request.attempt, error=repr(error))
                ]
            )

    def _run_batch(self, jobs: Sequence[InferenceJob]) -> pb.NodeEvents:
        first_request = jobs[0].request
        guard = self._bundles_by_digest[first_request.bundle].guard
        hazards = self._active_hazards.get_active_hazards(first_request.machine)
        inputs = jobs
        if hazards and not first_request.standby:
            inputs = [self._corrupt_job(job, hazards, guard.bundle) for job in jobs]
        probed = self._predict_with_probes(
            self._active_hazards.wrap_guard(hazards, guard),
            inputs,
            first_request.machine,
            hazards,
            first_request.disabled_pipelines[:],
            () if first_request.standby else first_request.disabled_channels[:],
        )
        runtime_tensor, reply = to_tensor(self._telemetry.get_fair_metrics()), pb.NodeEvents()
        for job, prediction in zip(inputs, probed.predictions, strict=True):
            attempt_result = reply.attempt_results.add(
                attempt=job.request.attempt, drill=bool(hazards), needs_retry=probed.needs_retry
            )
            fill_prediction(
                attempt_result.prediction, prediction, guard.bundle.channels, runtime_tensor
            )
            probed.annotate_prediction(attempt_result.prediction)
            if out_of_service := first_request.out_of_service_channels:
                attempt_result.prediction.out_of_service_channels.extend(out_of_service)
            if prediction.findings:
                attempt_result.prediction.maskable_channels.extend(
                    list_maskable_channels(guard.bundle, job.windows, prediction)
                )
        fill_estimates([each.prediction for each in reply.attempt_results], probed.predictions)
        if first_request.HasField("own_request"):
            jobs = [build_own_job(job.request) for job in jobs]
            hazards = hazards or self._active_hazards.get_active_hazards(jobs[0].request.machine)
        if (hazards or first_request.in_drill) and not first_request.drill_only:
            self._add_real_predictions(reply, jobs, hazards)
        return reply

    def _predict_with_probes(
        self,
        guard: Guard,
        jobs: Sequence[InferenceJob],
        machine: str | None,
        hazards: list[pb.Hazard],
        disabled_pipelines: Collection[str],
        disabled_channels: Collection[str] = (),
    ) -> ProbedPredictions:
        windows = [job.windows for job in jobs]
        return ProbedBatch(
            jobs[0].request, guard.bundle, windows, disabled_pipelines, machine, hazards
        ).run_prediction(
            self.probe_monitor,
            lambda enabled: predict_jobs(guard, jobs, enabled, disabled_channels),
        )

    def _corrupt_job(
        self, job: InferenceJob, hazards: list[pb.Hazard], bundle: Bundle
    ) -> InferenceJob:
        corrupt = partial(self._active_hazards.corrupt_windows, hazards, bundle)
        context = None if job.context is None else corrupt(job.context)
        return InferenceJob(job.request, corrupt(job.windows), context)

    def _add_real_predictions(
        self,
        reply: pb.NodeEvents,
        jobs: Sequence[InferenceJob],
        hazards: Sequence[pb.Hazard],
    ) -> None:
        """Predict `jobs` again without `hazards`, so that a drill cannot hide a real fault.

        A pipeline that was disabled while it is under one of `hazards` is used again.
        """
        request = jobs[0].request
        guard = self._bundles_by_digest[request.bundle].guard
        injected_names = {name for hazard in hazards for name in hazard.pipelines}
        disabled_names = [name for name in request.disabled_pipelines if name not in injected_names]
        probed = self._predict_with_probes(guard, jobs, None, [], disabled_names)
        runtime_tensor = to_tensor(self._telemetry.get_fair_metrics())
        for attempt_result, prediction in zip(
            reply.attempt_results, probed.predictions, strict=True
        ):
            attempt_result.drill, message = True, attempt_result.real_prediction
            fill_prediction(message, prediction, guard.bundle.channels, runtime_tensor)
            probed.annotate_prediction(message)
            message.out_of_service_channels.extend(request.out_of_service_channels)
            annotate_mitigations(message, request.standby, disabled_names, request.guard_mode)
        fill_estimates([each.real_prediction for each in reply.attempt_results], probed.predictions)
