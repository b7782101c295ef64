"""Enumerates the mappings from windows to model inputs that the declared input shapes allow."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper

from pipelines.arrays import Windows
from pipelines.data import name_matching
from pipelines.errors import InputError, Setting
from pipelines.training.onnx_import.graph_builder import GraphBuilder
from pipelines.training.onnx_import.onnx_model import OnnxModel

type InputLayout = Literal["channels-first", "steps-first"]
type Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class InputSpec:
    name: str
    element_type: int
    columns: tuple[int, ...]
    """The indices of the input's channels, in input order."""
    shape: tuple[int, ...]
    """The input's shape without the batch axis."""


@dataclass(frozen=True)
class InputAdapter:
    layout: InputLayout
    input_specs: tuple[InputSpec, ...]
    batch_size: int | None
    """The model's declared batch size, or None if it is dynamic."""

    def build_inputs(self, windows: Windows) -> dict[str, Any]:
        return {
            spec.name: windows[:, spec.columns]
            .transpose(self._axis_order)
            .reshape(-1, *spec.shape)
            .astype(helper.tensor_dtype_to_np_dtype(spec.element_type))
            for spec in self.input_specs
        }

    def add_nodes(self, builder: GraphBuilder, input_name: str) -> None:
        for spec in self.input_specs:
            gathered = builder.add_node("Gather", input_name, spec.columns, axis=1)
            transposed = builder.add_node("Transpose", gathered, perm=self._axis_order)
            reshaped = builder.add_node("Reshape", transposed, (-1, *spec.shape))
            builder.add_node("Cast", reshaped, output_name=spec.name, to=spec.element_type)

    @property
    def _axis_order(self) -> tuple[int, ...]:
        return (0, 2, 1) if self.layout == "steps-first" else (0, 1, 2)


def resolve_channel_indices(
    onnx_model: OnnxModel, channels: Sequence[str], provided_channels: Sequence[str]
) -> list[int]:
    """Return the indices in `channels` of the model's input channels, in input order."""
    input_names = [graph_input.name for graph_input in onnx_model.proto.graph.input]
    if provided_channels:
        if len(input_names) not in (1, len(provided_channels)):
            raise InputError(
                t"{Setting('channels')} needs one name for each of the inputs "
                t"{name_matching.format_list(input_names)}."
            )
        return [
            name_matching.require_name_index(name, channels, Setting("channels"))
            for name in provided_channels
        ]
    if len(input_names) == 1:
        return list(range(len(channels)))
    indices = [_match_input(name, input_names, channels) for name in input_names]
    unmatched = [
        name
        for name, index in zip(input_names, indices, strict=True)
        if index is None or indices.count(index) > 1
    ]
    if unmatched:
        raise InputError(
            t"the model has several inputs, and no single channel of the reference matches "
            t"{name_matching.format_list(unmatched)}. Name the channel for each input with "
            t"{Setting('channels')}, or export a model whose only input is the windows."
        )
    return [index for index in indices if index is not None]


def _match_input(name: str, input_names: Sequence[str], channels: Sequence[str]) -> int | None:
    """Return the index of the only channel that matches the input `name`, or None.

    An exact match wins. Otherwise case and punctuation are ignored, because exporters replace
    punctuation with underscores.
    """
    if name in channels:
        return channels.index(name)
    key, *channel_keys = (
        name_matching.normalize_name(re.sub(r"\W", "_", text)) for text in (name, *channels)
    )
    matches = [
        index
        for index, channel in enumerate(channels)
        if channel_keys[index] == key and channel not in input_names
    ]
    return matches[0] if len(matches) == 1 else None


def list_input_adapters(
    onnx_model: OnnxModel, columns: Sequence[int], step_count: int
) -> list[InputAdapter]:
    """Return every adapter that fits the input shapes, or raise `InputError` if none does."""
    inputs = onnx_model.proto.graph.input
    shapes = [_get_input_shape(graph_input) for graph_input in inputs]
    columns_by_input = [tuple(columns)] if len(inputs) == 1 else [(column,) for column in columns]
    layouts: dict[InputLayout, tuple[int, int]] = {
        "channels-first": (len(columns_by_input[0]), step_count),
        "steps-first": (step_count, len(columns_by_input[0])),
    }
    adapters = []
    for layout, sizes in layouts.items():
        matching_shapes = [list(_iter_matching_shapes(sizes, shape[1:])) for shape in shapes]
        for input_shapes in zip(*matching_shapes, strict=False):
            parts = zip(inputs, columns_by_input, input_shapes, strict=True)
            specs = (
                InputSpec(graph_input.name, graph_input.type.tensor_type.elem_type, *spec_fields)
                for graph_input, *spec_fields in parts
            )
            adapters.append(InputAdapter(layout, tuple(specs), shapes[0][0]))
    if not adapters:
        raise InputError(
            _format_shape_mismatch(inputs[0].name, shapes[0], len(columns_by_input[0]), step_count)
        )
    return adapters


def _get_input_shape(graph_input: onnx.ValueInfoProto) -> Shape:
    tensor = graph_input.type.tensor_type
    if not tensor.elem_type or helper.tensor_dtype_to_np_dtype(tensor.elem_type).kind not in "fiu":
        raise InputError(
            f"its input {graph_input.name!r} is not numeric, but sensor readings are. "
            "Export a model without that input."
        )
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    if not shape or (shape[0] not in (None, 1) and None in shape):
        raise InputError(
            f"its input {graph_input.name!r} has the shape {_format_shape(shape)}, whose first "
            "axis is not the batch. Export it with the batch first (in torch: batch_first=True)."
        )
    return shape


def _iter_matching_shapes(
    sizes: tuple[int, int], declared_shape: Shape
) -> Iterator[tuple[int, ...]]:
    """Yield each shape that fits `declared_shape`: `sizes` or their product, padded with 1s."""
    axis_size_options: list[tuple[int, ...]] = [sizes]
    if len(declared_shape) < 2 or None not in declared_shape:
        axis_size_options.append((math.prod(sizes),) if declared_shape or sizes != (1, 1) else ())
    for axis_sizes in axis_size_options:
        for axes in itertools.combinations(range(len(declared_shape)), len(axis_sizes)):
            shape = np.ones(len(declared_shape), int)
            shape[list(axes)] = axis_sizes
            if all(
                declared_size in (None, size)
                for declared_size, size in zip(declared_shape, shape, strict=True)
            ):
                yield tuple(shape.tolist())


def _format_shape_mismatch(
    name: str, shape: Shape, channel_count: int, step_count: int
) -> Template:
    value_count = math.prod(size or 1 for size in shape[1:])
    fix_hint = (
        t"Give the model's channels with {Setting('channels')}, and its steps with "
        t"{Setting('window')}."
    )
    if (
        None not in shape[1:]
        and value_count % channel_count == 0
        and value_count != channel_count * step_count
    ):
        fix_hint = (
            t"If it takes these channels, use {Setting('window', value_count // channel_count)}. "
            t"Otherwise list its channels with {Setting('channels')}."
        )
    return (
        t"its input {name!r} has the shape {_format_shape(shape)}, but a reference window is "
        t"{channel_count} channel(s) by {step_count} step(s). {fix_hint} If the model takes "
        t"features instead of readings, they must be computed inside the graph."
    )


def _format_shape(shape: Shape) -> str:
    return f"({', '.join(str(size or 'any') for size in shape)})"
