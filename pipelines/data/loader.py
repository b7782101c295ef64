"""Loads any DATA argument. Readers with optional dependencies import them on first use."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipelines.data import ajp_simulator
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.dataset_builder import RawRecords, build_dataset
from pipelines.data.directory_reader import list_recordings, read_directory, read_file
from pipelines.data.limits import check_names
from pipelines.data.public.catalogue import PUBLIC_DATASETS
from pipelines.data.splitting import assign_stratified_group_folds
from pipelines.errors import InputError, Setting

_DEFAULT_READ_OPTIONS = ReadOptions()
MIN_BLOCKS_PER_CLASS = 3
"""The blocks of each class that a machine needs so that its data can be split again."""


def load_dataset(
    spec: str,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
    channels: Sequence[str] | None = None,
) -> Dataset:
    """Load `spec`, a path or a public data set, for training or, with `channels`, for prediction.

    `channels` are a bundle's. The result's `read_options` holds the requested and the inferred
    options, for a bundle to store.
    """
    try:
        records, source = read_records(spec, read_options, channels)
        dataset = build_dataset(records, source, channels)
        check_names((*dataset.channels, *dataset.classes))
        return dataset
    except InputError as error:
        raise InputError(t"{spec}: {error}") from error


def load_machine_datasets(
    spec: str,
    read_options: ReadOptions,
    machine_count: int = 5,
    seed: int = 0,
    channels: Sequence[str] | None = None,
) -> list[Dataset]:
    """Return one data set per machine: simulated for `ajp`, otherwise disjoint blocks of `spec`."""
    if spec == ajp_simulator.DATASET_NAME:
        return [
            build_dataset(
                ajp_simulator.simulate_machine(read_options, machine_index, seed),
                ajp_simulator.format_source_name(machine_index),
                channels,
            )
            for machine_index in range(machine_count)
        ]
    dataset = load_dataset(spec, read_options, channels)
    folds = assign_stratified_group_folds(
        dataset,
        [1 / machine_count] * machine_count,
        np.random.default_rng(seed),
        MIN_BLOCKS_PER_CLASS,
    )
    return [
        replace(
            dataset.take(folds == machine_index),
            source=f"{dataset.source}, part {machine_index + 1} of {machine_count}",
        )
        for machine_index in range(machine_count)
    ]


def read_records(
    spec: str, read_options: ReadOptions, channels: Sequence[str] | None
) -> tuple[RawRecords, str]:
    """Return the rows or windows of `spec` before windowing, and its display name."""
    name, _, search_path = spec.partition(":")
    if spec == ajp_simulator.DATASET_NAME:
        return ajp_simulator.simulate_machine(read_options), ajp_simulator.format_source_name(0)
    if dataset_info := PUBLIC_DATASETS.get(name):
        if (
            spec == name
            and list_recordings(Path(name))
            and not dataset_info.find_directory(Path(name))
        ):
            raise InputError(
                f"the name matches both a local directory and a public data set. "
                f"Use ./{name} for the directory, or {name}: for the data set."
            )
        if channels is None and read_options.label not in (None, *dataset_info.labels):
            alternatives = (
                f", or choose from {', '.join(dataset_info.labels)}" if dataset_info.labels else ""
            )
            raise InputError(
                t"this data set has built-in labels. Omit {Setting('label')}{alternatives}."
            )
        source = f"{name} (simulated)" if "simulated" in dataset_info.description else name
        return dataset_info.read_records(
            Path(search_path).expanduser() if search_path else None, read_options
        ), source
    path = Path(spec).expanduser()
    if not spec or not path.exists():
        raise InputError(
            "no such file or directory. The public data sets are "
            f"{', '.join([ajp_simulator.DATASET_NAME, *PUBLIC_DATASETS])}."
        )
    reader = read_directory if path.is_dir() else read_file
    records = reader(path, read_options, channels)
    if read_options.events:
        from pipelines.data.tables.event_labels import label_from_events

        records = label_from_events(records, is_training=channels is None)
    return records, path.resolve().name
