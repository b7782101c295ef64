"""Runs a bundle's guard on a data set in this process, and formats the results."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fogward.options import load_dataset
from pipelines.alarms import describe_sensors, list_window_sensors
from pipelines.arrays import Floats
from pipelines.bundle import Bundle
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.name_matching import find_name_index, format_list, require_name_index
from pipelines.errors import InputError
from pipelines.formatting import format_count
from pipelines.guard.answer import TOP_CHANNEL_COUNT, Answer, Deviations, Status, estimate_answers
from pipelines.guard.batches import Batch, merge_batches, predict_batches
from pipelines.guard.guard import Guard
from pipelines.kinds import Kind

MAX_TABLE_ROWS = 40


@dataclass(frozen=True)
class OfflinePredictions:
    bundle: Bundle
    dataset: Dataset
    batches: list[Batch]
    answer: Answer
    """The per-window fields of all `batches`, in data set order."""
    window_metadata: dict[str, list[Any]]
    """One value per window for each of `machine`, `file`, `time` and `row` that `dataset` has."""

    @classmethod
    def from_data(
        cls,
        bundle_directory: Path,
        data: str,
        read_options: ReadOptions,
        batch_size: int,
        disabled_channels: Sequence[str] = (),
    ) -> Self:
        """Predict every window of `data`. `read_options` override those stored in the bundle."""
        bundle = Bundle.open(bundle_directory)
        guard = Guard(bundle)
        read_options, disabled_channels = resolve_options(bundle, read_options, disabled_channels)
        dataset = load_dataset(data, read_options, bundle.channels)
        time = None
        if dataset.time is not None:
            has_whole_seconds = (dataset.time == dataset.time.astype("M8[s]")).all()
            time = np.datetime_as_string(dataset.time, "s" if has_whole_seconds else "us")
        arrays = {
            "machine": dataset.machine,
            "file": dataset.file,
            "time": time,
            "row": dataset.row,
        }
        metadata = {name: array.tolist() for name, array in arrays.items() if array is not None}
        batches = predict_batches(guard, dataset, batch_size, disabled_channels)
        return cls(bundle, dataset, batches, merge_batches(batches), metadata)

    def serialize_windows(self) -> dict[str, list[Any]]:
        """Return `labels`, `status` and `probabilities`: one item per window, in data set order."""
        classes, statuses = self.answer.classes, self.answer.status
        return {
            "labels": np.array([*self.bundle.classes, "unknown"], object)[classes].tolist(),
            "status": np.array([str(status) for status in Status], object)[statuses].tolist(),
            "probabilities": self.answer.probabilities.astype(float).round(4).tolist(),
        }

    def serialize_scores(self) -> dict[str, list[Any]]:
        """Return `anomaly_score` and `top_channels`: one item per window, in data set order."""
        scores, deviations = self._get_scores()
        return {
            "anomaly_score": scores.astype(float).round(4).tolist(),
            "top_channels": [
                [self.bundle.channels[index] for index in indices if index >= 0]
                for indices in deviations.channels.tolist()
            ],
        }

    def serialize_batches(self) -> list[dict[str, Any]]:
        estimates = estimate_answers([batch.answer for batch in self.batches])
        return [
            {
                "start": int(batch.window_indices[0]),
                "windows": len(batch.window_indices),
                **self._get_window_metadata(batch.window_indices[0]),
                "hazards": [
                    vars(finding) | {"layer": finding.kind.layer}
                    for finding in batch.answer.findings
                ],
                "note": batch.answer.note,
                "estimated_f1": estimate[0],
                "estimated_f1_interval": estimate[1:],
            }
            for batch, estimate in zip(self.batches, estimates.round(4).tolist(), strict=True)
        ]

    def print_predictions(self, labels: list[str], statuses: list[str]) -> None:
        """Print one row per run of windows with equal source, label and status, then totals."""

        def get_source(window_index: int) -> list[str]:
            return [
                self.window_metadata[name][window_index]
                for name in ("machine", "file")
                if name in self.window_metadata
            ]

        runs = groupby(
            sorted(range(len(labels)), key=get_source),
            lambda index: (get_source(index), labels[index], statuses[index]),
        )
        rows = [
            [
                start,
                *self._get_window_metadata(start).values(),
                1 + len(following),
                label,
                status,
                *self._describe_peak([start, *following]),
            ]
            for (_, label, status), (start, *following) in runs
        ]
        header = ["from window", *self.window_metadata, "windows", "class", "status"]
        print_table([*header, "max anomaly score", "most deviant channel"], rows)

        print(f"\n{format_count(len(labels), 'window')} of {self.dataset.source}")
        for counts in (Counter(labels), Counter(statuses)):
            print("  " + ", ".join(f"{count:,} {name}" for name, count in counts.most_common()))
        print(f"  {self._summarize_scores()}")
        note_counts = Counter(
            note for batch in self.batches for note in batch.answer.note.split("; ") if note
        )
        for note, count in note_counts.most_common(8):
            print(f"  In {count:,} of {len(self.batches):,} batches: {note}")
        findings = (finding for batch in self.batches for finding in batch.answer.findings)
        if any(finding.kind is not Kind.IMBALANCE for finding in findings):
            print("Run `fogward check` to list the hazards.")

    def print_hazards(self) -> None:
        """Print a row per run of batches with equal machine, file and hazard, then totals."""
        records, records_by_source = self.serialize_batches(), defaultdict(list)
        for record in records:
            records_by_source[record.get("machine"), record.get("file")].append(record)
        rows = [
            row
            for source_records in records_by_source.values()
            for kind in set(Kind) - {Kind.IMBALANCE}
            for row in self._build_hazard_rows(source_records, kind)
        ]
        if rows:
            header = ["from window", *self.window_metadata, "windows", "hazard", "level"]
            print_table([*header, "confidence", "evidence in its first batch"], sorted(rows))
            print()

        kinds_by_batch = [{hazard["kind"] for hazard in record["hazards"]} for record in records]
        hazard_count = sum(bool(kinds - {Kind.IMBALANCE}) for kinds in kinds_by_batch)
        print(f"{self.dataset.source}: a hazard in {hazard_count:,} of {len(records):,} batches.")
        print(f"{self._summarize_scores()}.")
        if imbalanced_count := sum(Kind.IMBALANCE in kinds for kinds in kinds_by_batch):
            print(
                f"Class imbalance (few faults) in {imbalanced_count:,}; it does not affect status."
            )
        if any(Kind.SHIFT in kinds for kinds in kinds_by_batch):
            print("If a shift is permanent and expected, run `fogward rebaseline` to accept it.")

    def _get_scores(self) -> tuple[Floats, Deviations]:
        scores, deviations = self.answer.anomaly_score, self.answer.deviations
        assert scores is not None
        assert deviations is not None
        return scores, deviations

    def _describe_peak(self, window_indices: list[int]) -> tuple[str, str]:
        """Return the windows' highest score and, if it is over 1, that window's top sensor."""
        scores, deviations = self._get_scores()
        peak_index = window_indices[int(scores[window_indices].argmax())]
        sensors = list_window_sensors(deviations, self.bundle.channels, peak_index)
        is_anomalous = scores[peak_index] > 1
        return f"{scores[peak_index]:,.2f}", describe_sensors(sensors[:1]) if is_anomalous else ""

    def _summarize_scores(self) -> str:
        scores, deviations = self._get_scores()
        is_anomalous = scores > 1
        window_count = format_count(len(scores), "window")
        summary = f"Anomaly score over 1 in {is_anomalous.sum():,} of {window_count}"
        first_channels = deviations.channels[is_anomalous, 0]
        counts = Counter(first_channels[first_channels >= 0].tolist()).most_common(
            TOP_CHANNEL_COUNT
        )
        channels = ", ".join(
            f"{self.bundle.channels[index]} in {count:,}" for index, count in counts
        )
        return f"{summary}; the most deviant channel is {channels}" if counts else summary

    def _build_hazard_rows(self, records: list[dict[str, Any]], kind: Kind) -> list[list[Any]]:
        """Return a row per run of `records` that have a hazard of `kind` on the same channels."""
        pairs = [
            (record, next((hazard for hazard in record["hazards"] if hazard["kind"] is kind), None))
            for record in records
        ]
        return [
            [
                first_record["start"],
                *self._get_window_metadata(first_record["start"]).values(),
                first_record["windows"] + sum(record["windows"] for record, _ in following),
                kind,
                hazard["level"],
                f"{hazard['confidence']:.2f}",
                hazard["evidence"],
            ]
            for _, ((first_record, hazard), *following) in groupby(
                pairs, lambda pair: pair[1] and pair[1]["channels"]
            )
            if hazard
        ]

    def _get_window_metadata(self, window_index: int) -> dict[str, Any]:
        return {name: values[window_index] for name, values in self.window_metadata.items()}


def resolve_options(
    bundle: Bundle, read_options: ReadOptions, disabled_names: Sequence[str]
) -> tuple[ReadOptions, list[str]]:
    """Return `read_options` merged with those stored in `bundle`, and the disabled channels."""
    disabled_channels = _resolve_disabled_channels(bundle, disabled_names, read_options.ignore)
    stored_options = bundle.read_options
    ignored_columns = [
        name for name in read_options.ignore if find_name_index(name, disabled_channels) is None
    ]
    merged_options = read_options.merge_with_defaults(stored_options).model_copy(
        update={
            "ignore": (*stored_options.ignore, *ignored_columns),
            "optional_channels": (*stored_options.optional_channels, *disabled_channels),
        }
    )
    return merged_options, disabled_channels


def _resolve_disabled_channels(
    bundle: Bundle, disabled_names: Sequence[str], ignored_names: Sequence[str]
) -> list[str]:
    """Return the bundle's spelling of each disabled channel, and print what `--ignore` does.

    An ignored column that is a channel of the bundle is disabled too.
    """
    channels = bundle.channels
    indices = {
        require_name_index(name, channels, "--disable-channel", "channel")
        for name in disabled_names
    }
    for name in ignored_names:
        if (index := find_name_index(name, channels)) is not None:
            indices.add(index)
        elif find_name_index(name, bundle.read_options.ignore) is None:
            print(
                f"--ignore {name!r} disables nothing: the bundle's channels are "
                f"{format_list(channels)}.",
                file=sys.stderr,
            )
    names = [channels[index] for index in sorted(indices)]
    if len(names) == len(channels):
        raise InputError(
            f"every channel of the bundle is disabled: {format_list(names)}. Keep one."
        )
    if names:
        print(f"Disabled as out of service: {format_list(names)}.", file=sys.stderr)
    return names


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print the first `MAX_TABLE_ROWS` of `rows`, without columns that are empty in all of them."""
    columns = [
        column
        for column in zip(header, *rows[:MAX_TABLE_ROWS], strict=True)
        if any(map(str, column[1:]))
    ]
    table = Table(box=None, pad_edge=False)
    for name, *_ in columns:
        table.add_column(name, overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if Console().is_terminal else 160).print(table)
    if len(rows) > MAX_TABLE_ROWS:
        print(f"... and {len(rows) - MAX_TABLE_ROWS:,} more rows; use --json for all of them.")
