"""Loads training data so that a new bundle keeps the settings of the bundle that it replaces.

The healthy class determines which predictions raise an alarm, so it never changes by inference.
"""

from dataclasses import replace
from pathlib import Path

from pipelines.bundle import BundleManifest, read_manifest
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.data.loader import load_dataset
from pipelines.data.name_matching import find_name_index, format_list
from pipelines.errors import InputError, Message, Setting

_ROW_SELECTION_OPTIONS = "machine", "group", "running", "period_s", "quality", "timezone"
"""The options whose loss changes which rows a live source predicts, but not the channels."""


def load_training_dataset(spec: str, read_options: ReadOptions, output_directory: Path) -> Dataset:
    """Load `spec` for a bundle in `output_directory`, which may hold one for the same channels.

    That bundle supplies the healthy class if `read_options` names none. It also supplies the other
    read options for an `.npz`, which says nothing about the machine's tables. Raises `InputError`
    if the new bundle would have no healthy class, or a former fault as that class.
    """
    dataset = load_dataset(spec, read_options)
    try:
        manifest = read_manifest(output_directory)
    except InputError:  # There is no bundle to replace, or it is damaged.
        return dataset
    if all(find_name_index(name, manifest.channels) is None for name in dataset.channels):
        return dataset
    inherited = _select_inherited_options(spec, dataset, manifest)
    inherited = {
        name: value
        for name, value in inherited.items()
        if name not in read_options.model_fields_set
        and value != getattr(dataset.read_options, name)
    }
    notes: list[str] = []
    if inherited:
        dataset = load_dataset(spec, read_options.model_copy(update=inherited))
        notes.append(f"Taken from the bundle in {output_directory}: {format_list([*inherited])}.")
    if read_options.healthy is None:
        _validate_healthy_class(dataset, manifest, output_directory)
    notes += [
        Message(
            t"The bundle in {output_directory} has {Setting(name, value)}, and the new one will "
            t"not. Add that option to keep it."
        )
        for name in _ROW_SELECTION_OPTIONS
        if (value := getattr(manifest.layout, name)) and not getattr(dataset.read_options, name)
    ]
    return replace(dataset, notes=(*dataset.notes, *notes))


def _select_inherited_options(
    spec: str, dataset: Dataset, manifest: BundleManifest
) -> dict[str, object]:
    options: dict[str, object] = {}
    if Path(spec).suffix.lower() == ".npz" and dataset.x.shape[2] == manifest.steps:
        options = {
            name: value
            for name, value in manifest.layout
            if name != "healthy" and not getattr(dataset.read_options, name)
        }
    healthy_class = manifest.healthy_class
    if healthy_class is not None and find_name_index(healthy_class, dataset.classes) is not None:
        options["healthy"] = healthy_class
    return options


def _validate_healthy_class(dataset: Dataset, manifest: BundleManifest, directory: Path) -> None:
    if manifest.healthy is None:
        return
    if dataset.healthy is None:
        raise InputError(
            t"the bundle in {directory} has the healthy class {manifest.healthy_class!r}, and "
            t"{dataset.source} has only {format_list(dataset.classes)}. Without a healthy class, "
            t"none of these would raise an alarm. Add healthy data, name the healthy class with "
            t"{Setting('healthy')}, or give a new directory for {Setting('out')}."
        )
    healthy_class = dataset.classes[dataset.healthy]
    if find_name_index(healthy_class, manifest.classes) not in (None, manifest.healthy):
        raise InputError(
            t"{healthy_class!r} is a fault in the bundle in {directory}, and would be the healthy "
            t"class of the new one. Add data of {manifest.healthy_class!r}, or confirm the change "
            t"with {Setting('healthy', healthy_class)}."
        )
