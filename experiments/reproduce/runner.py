"""The trial runner that all paper reproductions share.

A trial is one independent unit of work, usually training and scoring one model. It derives its
random state from its own seed, so its result does not depend on the worker or on execution order.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.serving.ray_runtime import parallel_map, start_local_ray
from pipelines.training.search import MapFunction

_MAX_PROGRESS_UPDATES = 10


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials through `map_function` and reports their progress."""

    report_progress: Callable[[str], None]
    map_function: MapFunction
    """`parallel_map` for Ray workers, or the built-in `map` for the current process."""

    def submit_trials[Spec, Result](
        self, description: str, function: Callable[[Spec], Result], specs: Sequence[Spec]
    ) -> Iterator[tuple[Spec, Result]]:
        """Return an iterator of `(spec, function(spec))`, in the order of `specs`.

        With `parallel_map`, the trials are queued before this returns, so several batches can be
        submitted before any is consumed. `description` prefixes each progress message.
        """
        self.report_progress(f"{description}: 0 of {len(specs)} trials finished")
        results = self.map_function(function, specs)
        interval = -(-len(specs) // _MAX_PROGRESS_UPDATES)

        def iter_results() -> Iterator[tuple[Spec, Result]]:
            for count, pair in enumerate(zip(specs, results, strict=True), 1):
                if count % interval == 0 or count == len(specs):
                    self.report_progress(f"{description}: {count} of {len(specs)} trials finished")
                yield pair

        return iter_results()


@contextmanager
def start_trial_runner(report_progress: Callable[[str], None]) -> Generator[TrialRunner]:
    """Yield a runner that gives each trial one core of a private Ray instance."""
    with start_local_ray():
        yield TrialRunner(report_progress, parallel_map)
