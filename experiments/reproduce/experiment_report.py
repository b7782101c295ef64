"""The options and results that all reproductions and benchmarks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipelines.reporting.document import BulletList, Document, Section, Table


@dataclass(frozen=True)
class RunOptions:
    output_directory: Path
    """An existing, absolute path. An experiment may write further files to a subdirectory."""
    quick: bool
    seed: int
    report_progress: Callable[[str], None]
    case_prefixes: tuple[str, ...] = ()
    """Name prefixes of the `bench features` cases to run. Empty selects all cases."""


@dataclass(frozen=True)
class Measurement:
    """One entry of `rows` in `results.json`."""

    name: str
    ours: float
    reference: float | None = None
    """The value that the paper reports, if any."""
    unit: str = "fraction"


@dataclass(frozen=True)
class ExperimentReport:
    title: str
    summary: Sequence[str]
    """The opening paragraphs. They must name any simulated or substitute data."""
    measurements: Sequence[Measurement]
    sections: Sequence[Section]
    deviations: Sequence[str]
    """The differences from the paper's experiment."""
    failed: bool = False
    """Whether a measurement failed. `summary` then names it, and the exit status is 1."""

    def to_document(self) -> Document:
        sections = list(self.sections)
        if self.deviations:
            sections.append(Section("Departures from the paper", [BulletList(self.deviations)]))
        return Document(self.title, self.summary, sections)


def build_results_table(caption: str, measurements: Sequence[Measurement]) -> Table:
    cells = [(row.name, row.ours, row.unit) for row in measurements]
    return Table(caption, ("Figure", "Value", "Unit"), cells, headline=True)
