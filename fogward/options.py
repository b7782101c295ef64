"""Arguments and options that several commands share, and their parsing."""

import contextlib
import functools
import inspect
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fogward.durations import DURATION_EXAMPLES, parse_duration
from pipelines import DEFAULT_FALSE_ALARM_RATE, FALSE_ALARM_RATE_RANGE
from pipelines.errors import InputError

if TYPE_CHECKING:
    from pipelines.data.audit.record import AuditRecord
    from pipelines.data.dataset import Dataset, ReadOptions

DATA_HELP = (
    "A table (CSV or other text, XLSX, Parquet, TDMS; it may be compressed), an .npz, "
    "a directory with one subdirectory per class, or a public data set as NAME or NAME:PATH."
)
DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", description=DATA_HELP, show_default=False)
]
JsonOption = Annotated[bool, typer.Option("--json", description="Print one JSON document.")]
SeedOption = Annotated[
    int, typer.Option(metavar="N", ge=0, le=2**32 - 1, description="The random seed.")
]
OutputBundleOption = Annotated[
    Path,
    typer.Option("--out", metavar="BUNDLE", description="A new directory, or a bundle to replace."),
]
PlantFileArgument = Annotated[
    Path,
    typer.Argument(
        metavar="PLANT.yaml", exists=True, dir_okay=False, description="The plant file."
    ),
]
TetherOption = Annotated[
    bool, typer.Option("--tether", description="Exit when standard input closes.")
]
BundleArgument = Annotated[
    Path, typer.Argument(metavar="BUNDLE", description="A bundle directory.", show_default=False)
]
BatchSizeOption = Annotated[
    int,
    typer.Option(
        "--batch", metavar="N", ge=1, description="Windows that the guard checks together."
    ),
]
DEFAULT_BATCH_SIZE = 40
_TIME_FORMATS_HELP = (
    "a time such as 2031-05-17 or 2031-05-17T06:00, or an age such as 90s, 15m, 8h or 7d"
)
SinceOption = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        description=f"The start of the range: {_TIME_FORMATS_HELP}. "
        "A time without an offset is local.",
    ),
]
UntilOption = Annotated[
    str | None, typer.Option(metavar="TIME", description="The end of the range (exclusive).")
]
type ParsedReadOptions = ReadOptions
"""Annotates `read_options`. The alias is evaluated lazily, so `--help` imports no pydantic."""
type CommandFunction = Callable[..., None]


def reject_non_finite(value: float | None) -> float | None:
    """Option callback that rejects NaN and infinity. NaN passes every range check."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


FalseAlarmRateOption = Annotated[
    float | None,
    typer.Option(
        metavar="R",
        ge=FALSE_ALARM_RATE_RANGE[0],
        le=FALSE_ALARM_RATE_RANGE[1],
        callback=reject_non_finite,
        show_default=False,
        description="The share of healthy windows that may be flagged. By default "
        f"{DEFAULT_FALSE_ALARM_RATE}, or in `rebaseline` the bundle's.",
    ),
]


def build_state_option(description: str) -> Any:
    """Return a `--state` option whose default is the environment variable `FOGWARD_STATE`."""
    return typer.Option("--state", metavar="DIR", envvar="FOGWARD_STATE", description=description)


def build_duration_option(
    flag: str, description: str, min_s: float = 0, max_s: float = math.inf
) -> Any:
    """Return an option that parses a duration into seconds, from `min_s` to `max_s` inclusive."""

    def parse_option(value: str | float) -> float:
        try:
            return parse_duration(str(value), min_s, max_s)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    description += f" In seconds, or with a unit: {DURATION_EXAMPLES}."
    return typer.Option(flag, metavar="DURATION", parser=parse_option, description=description)


PlantStateOption = Annotated[Path, build_state_option("The plant's state directory.")]


def _build_optional_annotation(
    value_type: Any, flag: str, metavar: str, description: str, **limits: Any
) -> Any:
    return Annotated[
        value_type | None, typer.Option(flag, metavar=metavar, description=description, **limits)
    ]


_READ_OPTION_ANNOTATIONS = {
    "label": _build_optional_annotation(
        str, "--label", "COL", "The column of class labels, in DATA or in the events file."
    ),
    "window": _build_optional_annotation(int, "--window", "N", "Rows per window.", ge=1),
    "group": _build_optional_annotation(
        str, "--group", "COL", "The column that identifies each run or recording."
    ),
    "time": _build_optional_annotation(str, "--time", "COL", "The timestamp column."),
    "healthy": _build_optional_annotation(
        str, "--healthy", "LABEL", "The class that means no fault, or several as A,B."
    ),
    "ignore": _build_optional_annotation(
        list[str], "--ignore", "COL,...", "Columns that are not sensors."
    ),
    "keep": _build_optional_annotation(
        list[str],
        "--keep",
        "COL,...",
        "Ordinary sensors that resemble an id, a label, a counter, an angle or a dead sensor.",
    ),
    "machine": _build_optional_annotation(
        str, "--machine-column", "COL", "The column that identifies the machine."
    ),
    "events": _build_optional_annotation(
        str,
        "--events",
        "FILE",
        "Labels as a table of periods (machine, start, end, class), or as a status log.",
    ),
    "tag": _build_optional_annotation(
        str, "--tag", "COL", "Long format: the column of sensor names."
    ),
    "value": _build_optional_annotation(
        str, "--value", "COL", "Long format: the column of readings."
    ),
    "quality": _build_optional_annotation(
        str, "--quality-column", "COL", "The column of quality codes. Bad values become missing."
    ),
    "good_quality": _build_optional_annotation(
        list[str], "--good-quality", "CODE,...", "Non-standard quality codes that mean good."
    ),
    "period_s": Annotated[
        float | None, build_duration_option("--period", "Resample to this period.", 1e-6, 1e8)
    ],
    "running": _build_optional_annotation(
        str, "--running", "TEST", "Use only rows that meet a condition, such as 'speed>100'."
    ),
    "date_order": _build_optional_annotation(
        Literal["dmy", "mdy", "ymd"],
        "--date-order",
        "dmy|mdy|ymd",
        "The field order of dates such as 01/02/03.",
    ),
    "time_format": _build_optional_annotation(
        str, "--time-format", "FORMAT", "The strptime format of the times, such as '%Y-%j %H%M'."
    ),
    "timezone": _build_optional_annotation(
        str, "--timezone", "NAME", "The zone of times with no UTC offset, such as Europe/Berlin."
    ),
    "decimal": _build_optional_annotation(
        Literal[".", ","], "--decimal", ".|,", "The decimal separator."
    ),
    "sheet": _build_optional_annotation(str, "--sheet", "NAME", "The sheet of a workbook."),
    "encoding": _build_optional_annotation(
        str, "--encoding", "NAME", "The encoding of a text table, if not UTF-8: cp1252, utf-16."
    ),
    "missing_values": _build_optional_annotation(
        list[str],
        "--missing-value",
        "[COL=]V",
        "A number that means no reading, in every column or in COL. Repeatable.",
    ),
    "exclude_periods": _build_optional_annotation(
        list[str],
        "--exclude-period",
        "START/END",
        "A period to exclude, such as 2031-05-17/2031-05-19T06:00. Repeatable.",
    ),
    "counter_columns": _build_optional_annotation(
        list[str], "--counter-column", "COL,...", "Cumulative channels, which are not monitored."
    ),
    "angle_columns": _build_optional_annotation(
        list[str],
        "--angle-column",
        "COL,...",
        "Circular channels, in degrees or radians. COL=PERIOD sets another period.",
    ),
    "skip_audit": _build_optional_annotation(
        list[str],
        "--skip-audit",
        "CHECK,...",
        "Checks of the data audit to skip: counters, angles, sentinels, dead, frozen, stuck, "
        "outages.",
    ),
}
_COMMA_SEPARATED_OPTIONS = {
    "ignore",
    "keep",
    "good_quality",
    "counter_columns",
    "angle_columns",
    "skip_audit",
}


def replace_parameter(wrapper: CommandFunction, name: str, annotations: Mapping[str, Any]) -> None:
    """In the signature that Typer reads, replace the parameter `name` with optional keywords."""
    signature = inspect.signature(wrapper)
    parameters = [
        parameter for parameter in signature.parameters.values() if parameter.name != name
    ] + [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for key, annotation in annotations.items()
    ]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def add_read_options(*field_names: str) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that exposes the `ReadOptions` fields in `field_names` as options.

    They replace the command's `read_options` parameter in its signature. The command receives a
    `ReadOptions` in which only the provided options are set.
    """

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            from pipelines.data.dataset import ReadOptions

            provided = {name: value for name in field_names if (value := arguments.pop(name))}
            for name in _COMMA_SEPARATED_OPTIONS & provided.keys():
                provided[name] = [
                    part.strip() for part in ",".join(provided[name]).split(",") if part
                ]
            command(**arguments, read_options=ReadOptions(**provided))

        annotations = {name: _READ_OPTION_ANNOTATIONS[name] for name in field_names}
        replace_parameter(run_command, "read_options", annotations)
        return run_command

    return decorate


add_all_read_options = add_read_options(*_READ_OPTION_ANNOTATIONS)


def load_dataset(
    data: str, read_options: ReadOptions, channels: Sequence[str] | None = None
) -> Dataset:
    """Load `data`, and print its notes (assumptions and exclusions) to standard error."""
    from pipelines.data.loader import load_dataset

    return _print_notes(load_dataset(data, read_options, channels))


def load_training_dataset(data: str, read_options: ReadOptions, output_directory: Path) -> Dataset:
    """Like `load_dataset`, but keeps the settings of a bundle that is in `output_directory`."""
    from pipelines.training.replaced_bundle import load_training_dataset

    return _print_notes(load_training_dataset(data, read_options, output_directory))


def audit_dataset(dataset: Dataset, previous: AuditRecord | None = None) -> Dataset:
    """Run the data audit on `dataset`, and print its findings to standard error."""
    from pipelines.data.audit.auditor import audit_dataset

    audited = audit_dataset(dataset, previous)
    for line in audited.audit.format_lines():
        print(f"{dataset.source}: {line}", file=sys.stderr)
    return audited


def _print_notes(dataset: Dataset) -> Dataset:
    for note in dataset.notes:
        print(f"{dataset.source}: {note}", file=sys.stderr)
    return dataset


def parse_time_range(since: str | None, until: str | None) -> tuple[float, float]:
    """Return `--since` and `--until` as Unix times. A bound that is None becomes infinite."""
    now = time.time()
    start = -math.inf if since is None else _parse_time("--since", since.strip(), now)
    stop = math.inf if until is None else _parse_time("--until", until.strip(), now)
    if start >= stop:
        raise InputError(f"--since must be earlier than --until; got {since!r} and {until!r}")
    return start, stop


def _parse_time(flag: str, text: str, now: float) -> float:
    if text[-1:].isalpha():  # An age requires a unit, because 20310517 is a date.
        with contextlib.suppress(ValueError):
            return now - parse_duration(text)
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        raise InputError(f"{flag} takes {_TIME_FORMATS_HELP}, and {text!r} is neither") from None
