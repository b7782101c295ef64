"""Detects growth in the memory, threads and open files of processes that were not restarted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from experiments.soak.run_files import LogEntry

MIN_TASKS = 30_000
"""Over fewer tasks, a leak is indistinguishable from cache warm-up."""
MAX_BYTES_PER_TASK = 100
"""Less than retaining one id per task would take."""
MAX_THREAD_GROWTH = MAX_FILE_GROWTH = 4
_EARLY_SAMPLE_RANGE, _LATE_SAMPLE_RANGE = (0.3, 0.45), (0.85, 1.0)
"""The two ranges that are compared, as fractions of a process's samples."""


@dataclass(frozen=True)
class ProcessGrowth:
    name: str
    tasks: int
    """The number of tasks sent between its first and last samples."""
    early_megabytes: float
    late_megabytes: float
    bytes_a_task: float
    more_threads: float
    more_files: float

    @property
    def is_within_limits(self) -> bool:
        return (
            self.bytes_a_task <= MAX_BYTES_PER_TASK
            and self.more_threads <= MAX_THREAD_GROWTH
            and self.more_files <= MAX_FILE_GROWTH
        )


def measure_long_lived_processes(samples: Iterable[LogEntry]) -> list[ProcessGrowth]:
    by_process = defaultdict(list)
    for sample in samples:
        by_process[sample["name"], sample["pid"]].append(sample)
    return [
        _measure_growth(name, process_samples)
        for (name, _), process_samples in by_process.items()
        if process_samples[-1]["tasks"] - process_samples[0]["tasks"] >= MIN_TASKS
    ]


def _measure_growth(name: str, samples: list[LogEntry]) -> ProcessGrowth:
    early, late = (
        {
            field: median(
                sample[field]
                for sample in samples[int(start * len(samples)) : int(end * len(samples))]
            )
            for field in ("tasks", "bytes", "threads", "files")
        }
        for start, end in (_EARLY_SAMPLE_RANGE, _LATE_SAMPLE_RANGE)
    )
    return ProcessGrowth(
        name,
        samples[-1]["tasks"] - samples[0]["tasks"],
        round(early["bytes"] / 1e6, 1),
        round(late["bytes"] / 1e6, 1),
        round((late["bytes"] - early["bytes"]) / (late["tasks"] - early["tasks"]), 1),
        late["threads"] - early["threads"],
        late["files"] - early["files"],
    )
