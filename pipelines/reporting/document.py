"""The content of a report, independent of its rendering as HTML or in a terminal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MISSING_VALUE = "\N{EN DASH}"


@dataclass(frozen=True)
class Quantity:
    """A value in a sensor's own unit, which is shown with significant digits and not decimals."""

    value: float
    significant_digits: int = 3
    signed: bool = False
    """Whether a positive value has a plus sign."""

    @classmethod
    def from_range(cls, low: float, high: float) -> tuple[Quantity, Quantity]:
        """Return both limits, with enough digits to give their difference two."""
        digits = 3
        if math.isfinite(width := high - low) and width > 0:
            digits = min(max(digits, 2 + round(math.log10(max(-low, high) / width))), 8)
            # A limit of 0 may come out of a computation as 1e-7.
            low, high = (round(limit, 4 - round(math.log10(width))) for limit in (low, high))
        return cls(low, digits), cls(high, digits)

    def __str__(self) -> str:
        if not math.isfinite(self.value):
            return MISSING_VALUE
        rounded = float(f"{self.value:.{self.significant_digits}g}")
        return f"{rounded:{'+' if self.signed else ''}z,.12g}"


type Cell = str | int | float | Quantity | None
"""None and NaN are rendered as `MISSING_VALUE`."""


def format_number(value: float | None, digits: int = 2, unit: str = "") -> str:
    """Return `value` with `digits` decimals and `unit`, or `MISSING_VALUE` for None and NaN."""
    return MISSING_VALUE if value is None or math.isnan(value) else f"{value:z.{digits}f}{unit}"


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    digits: int = 2
    """The number of decimals of each float cell."""
    headline: bool = False
    """Whether the console output includes the table, as the HTML page always does."""
    visible_row_count: int | None = None
    """The console omits later rows, and the page hides them until the table is expanded."""

    @property
    def formatted_rows(self) -> list[list[str]]:
        return [[self._format_cell(cell) for cell in row] for row in self.rows]

    @property
    def numeric_columns(self) -> list[bool]:
        """For each column, whether none of its cells is a string."""
        indices = range(len(self.header))
        return [not any(isinstance(row[index], str) for row in self.rows) for index in indices]

    def _format_cell(self, cell: Cell) -> str:
        if isinstance(cell, str | Quantity):
            return str(cell)
        if cell is None or math.isnan(cell):
            return MISSING_VALUE
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.{self.digits}f}"


@dataclass(frozen=True)
class Plot:
    caption: str
    svg: str
    """Markup from `pipelines.reporting.plots`. It is not escaped, nor is `narrow_svg`."""
    narrow_svg: str = ""
    """Replaces `svg` on a phone, where `svg` would otherwise scroll."""


@dataclass(frozen=True)
class BulletList:
    items: Sequence[str]


@dataclass(frozen=True)
class KeyFigure:
    """A headline result, which the page shows large."""

    value: str
    name: str
    basis: str
    """What the value rests on, such as the number of windows."""

    def __str__(self) -> str:
        return f"{self.name[0].upper()}{self.name[1:]}: {self.value} ({self.basis})"


type SectionPart = str | Table | Plot | BulletList


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[SectionPart]
    """A string is a paragraph of plain text."""


@dataclass(frozen=True)
class Document:
    title: str
    summary: Sequence[str]
    """The opening paragraphs, with the main result first."""
    sections: Sequence[Section]
    key_figures: Sequence[KeyFigure] = ()
    warnings: Sequence[str] = ()
    """The reasons for which the results may mislead. The page shows them first."""
