"""Builds a verified bundle pipeline from a user's ONNX model and reference data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from pipelines.arrays import Floats, Ints, Windows
from pipelines.data import name_matching
from pipelines.data.dataset import Dataset
from pipelines.errors import InputError, Setting
from pipelines.features import FeatureExtractor
from pipelines.inference import FeatureScaler, StoredModel
from pipelines.training.augmentation import sample_balanced_rows
from pipelines.training.onnx_import import class_mapping
from pipelines.training.onnx_import.graph_wrapper import wrap_graph
from pipelines.training.onnx_import.input_adapters import (
    InputAdapter,
    InputLayout,
    list_input_adapters,
    resolve_channel_indices,
)
from pipelines.training.onnx_import.layout_detection import (
    LayoutCandidate,
    compute_confusion_matrix,
    evaluate_layouts,
    select_layout,
)
from pipelines.training.onnx_import.onnx_model import OnnxModel
from pipelines.training.training_data import select_trainable_windows
from pipelines.training.trials import ExportedPipeline

_MAX_CHECK_WINDOWS = 600
_MAX_CHECK_VALUES = 2_000_000


@dataclass(frozen=True)
class ImportOptions:
    """The user's description of the model. An omitted field is inferred, or an error
    requests it.
    """

    classes: Sequence[str] = ()
    channels: Sequence[str] = ()
    input_layout: InputLayout | None = None
    output: str | None = None
    anyway: bool = False


@dataclass(frozen=True)
class ImportedModel:
    data: Dataset
    """The reference, with the model's classes and channels, and `summary_lines` in its notes."""
    pipeline: ExportedPipeline
    input_layout: InputLayout
    summary_lines: tuple[str, ...]


def sample_check_windows(dataset: Dataset) -> tuple[Windows, Ints]:
    """Return a class-balanced sample of windows, with NaNs imputed, and their labels."""
    trainable = select_trainable_windows(dataset)
    assert trainable.y is not None
    rng = np.random.default_rng(0)
    max_windows = int(
        np.clip(
            _MAX_CHECK_VALUES // trainable.x[0].size,
            20 * len(trainable.classes),
            _MAX_CHECK_WINDOWS,
        )
    )
    rows = sample_balanced_rows(trainable.y, max_windows, rng)
    features = FeatureExtractor.fit(trainable.x[rows], rng)
    windows = features("raw", trainable.x[rows])
    return np.where(np.isnan(windows), np.nan_to_num(features.centre), windows), trainable.y[rows]


def import_onnx_file(path: Path, dataset: Dataset, import_options: ImportOptions) -> ImportedModel:
    select_trainable_windows(dataset)
    try:
        onnx_model = OnnxModel.from_file(path)
        return import_model(
            path.name,
            dict.fromkeys(get_args(InputLayout.__value__), onnx_model),
            dataset,
            import_options,
        )
    except InputError as error:
        raise InputError(t"{path}: {error}") from error


def import_model(
    name: str,
    models_by_layout: Mapping[InputLayout, OnnxModel],
    dataset: Dataset,
    import_options: ImportOptions,
    verify: Callable[[LayoutCandidate, Floats], float] | None = None,
) -> ImportedModel:
    """Detect the model's input layout and classes, and wrap it as a pipeline.

    `models_by_layout` has the graph for each possible layout. `verify` compares the pipeline's
    probabilities for the `sample_check_windows` with the source model's, and returns the largest
    difference.
    """
    windows, y = sample_check_windows(dataset)
    channel_indices = resolve_channel_indices(
        next(iter(models_by_layout.values())), dataset.channels, import_options.channels
    )
    used_indices, columns = np.unique(channel_indices, return_inverse=True)
    input_channels = [dataset.channels[index] for index in channel_indices]
    if len(used_indices) < len(dataset.channels):
        channels = tuple(dataset.channels[index] for index in used_indices)
        dataset = replace(dataset, x=dataset.x[:, used_indices], channels=channels)
        windows = windows[:, used_indices]

    input_candidates = _list_input_candidates(
        models_by_layout, columns.tolist(), windows.shape[2], import_options.input_layout
    )
    candidate, layout_reason = select_layout(
        evaluate_layouts(input_candidates, windows, import_options.output), y
    )
    _check_integer_inputs(candidate.input_adapter, dataset)
    wrapped = wrap_graph(candidate, windows)
    difference = max(
        wrapped.max_difference, verify(candidate, wrapped.probabilities) if verify else 0
    )

    confusion_matrix = compute_confusion_matrix(candidate, y, len(dataset.classes))
    class_names, class_source = class_mapping.resolve_class_names(
        dataset, confusion_matrix, candidate.onnx_model.classes, import_options.classes
    )
    relabelled, class_indices = class_mapping.relabel_dataset(dataset, class_names)
    square_matrix = np.zeros((len(class_names), len(class_names)), int)
    square_matrix[class_indices] = confusion_matrix
    if not import_options.anyway:
        class_mapping.check_better_than_chance(relabelled.classes, square_matrix)

    summary_lines = [
        f"The model takes {name_matching.format_list(input_channels)}"
        f"{_format_layout(candidate.input_adapter, windows)}. {layout_reason}".strip(),
        f"{candidate.output_adapter} Its classes are "
        f"{name_matching.format_list(relabelled.classes, 30)}, {class_source}.",
        f"On {len(y)} sample windows, the bundle reproduces the model's probabilities to within "
        f"{difference:.0e}, and {square_matrix.trace() / len(y):.1%} of the predictions match the "
        "reference. If the model was trained on the reference, all such scores are optimistic.",
    ]
    if missing_classes := [
        name for index, name in enumerate(relabelled.classes) if index not in class_indices
    ]:
        summary_lines.append(
            f"The reference has no window of {name_matching.format_list(missing_classes)}. The "
            "model can still predict those classes, but the novelty check and the fallback do not "
            "cover them."
        )
    model = StoredModel("raw", _build_imputer(candidate, windows), wrapped.onnx)
    relabelled = replace(relabelled, notes=(*relabelled.notes, *summary_lines))
    return ImportedModel(
        relabelled,
        ExportedPipeline(name, model, difference),
        candidate.input_adapter.layout,
        tuple(summary_lines),
    )


def _list_input_candidates(
    models_by_layout: Mapping[InputLayout, OnnxModel],
    columns: list[int],
    step_count: int,
    required_layout: InputLayout | None,
) -> list[tuple[OnnxModel, InputAdapter]]:
    candidates = [
        (onnx_model, input_adapter)
        for layout, onnx_model in models_by_layout.items()
        for input_adapter in list_input_adapters(onnx_model, columns, step_count)
        if input_adapter.layout == layout and required_layout in (None, layout)
    ]
    if not candidates:
        raise InputError(
            t"its input does not fit {Setting('input_layout', required_layout)}. Omit it."
        )
    return candidates


def _format_layout(input_adapter: InputAdapter, windows: Windows) -> str:
    _, channel_count, step_count = windows.shape
    if step_count == 1:
        return ", one row at a time"
    return f" in windows of {step_count} steps" + (
        f", {input_adapter.layout}" if channel_count > 1 else ""
    )


def _check_integer_inputs(input_adapter: InputAdapter, dataset: Dataset) -> None:
    inputs = input_adapter.build_inputs(dataset.x[:0])
    for input_spec in input_adapter.input_specs:
        if inputs[input_spec.name].dtype.kind != "f" and np.any(
            dataset.x[:, input_spec.columns] % 1 > 0
        ):
            raise InputError(
                f"its input {input_spec.name!r} takes integers, but the reference has fractions. "
                "Export it with a floating-point input."
            )


def _build_imputer(candidate: LayoutCandidate, windows: Windows) -> FeatureScaler:
    """Return a scaler that replaces NaN with the channel's median, unless the model handles it."""
    fill_values: Floats = np.median(windows, (0, 2))[:, None]
    if candidate.onnx_model.handles_missing_values:
        for channel in range(len(fill_values)):
            batch = np.repeat(windows[:1], candidate.input_adapter.batch_size or 1, 0)
            batch[:, channel] = np.nan
            with np.errstate(invalid="ignore"):
                inputs = candidate.input_adapter.build_inputs(batch)
            if any(np.isnan(array).any() for array in inputs.values()):
                outputs = candidate.onnx_model.session.run(None, inputs)
                if all(np.isfinite(array).all() for array in outputs if array.dtype.kind == "f"):
                    fill_values[channel] = np.nan
    return FeatureScaler(fill_values, np.zeros_like(fill_values), np.ones_like(fill_values))
