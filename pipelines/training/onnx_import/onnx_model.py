"""Loads and normalizes a user's ONNX file, and reads the class labels that it declares."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from string.templatelib import Template
from typing import Any, Self

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper, version_converter

from pipelines.errors import InputError
from pipelines.onnx_runtime import open_session

MAX_MODEL_BYTES = 256 << 20
_MIN_OPSET = 9
"""The first opset whose Scan operator has no batch axis."""
_MIN_IR_VERSION = 4
"""The first IR version in which an initializer need not be a graph input."""
_RESHAPING_OPERATORS = ("Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class OnnxModel:
    proto: onnx.ModelProto
    """With external weights inlined, initializers removed from the inputs, and ZipMaps removed."""
    session: Any
    label_output: str | None
    """The name of the output that holds class labels, like scikit-learn's `predict`."""
    classes: tuple[str | int, ...]
    """The class labels in score order, or empty if the file declares none."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        proto = _load_proto(path)
        graph = proto.graph
        initializer_names = {tensor.name for tensor in graph.initializer}
        for weight in [
            graph_input for graph_input in graph.input if graph_input.name in initializer_names
        ]:
            graph.input.remove(weight)
        proto.ir_version = max(proto.ir_version, _MIN_IR_VERSION)
        classes = _remove_zipmaps(graph)
        label_output = None
        for output in graph.output:
            if names := _find_label_classes(graph, output.name):
                label_output, classes = output.name, names
        fix_hint = "Export it again with standard operators, at an opset from 13 to 21."
        with wrap_onnx_errors("ONNX Runtime cannot load the model", fix_hint):
            opsets = {entry.domain: entry.version for entry in proto.opset_import}
            if opsets.get("", _MIN_OPSET) < _MIN_OPSET:
                proto = version_converter.convert_version(proto, _MIN_OPSET)
            return cls(proto, open_session(proto.SerializeToString()), label_output, classes)

    @property
    def handles_missing_values(self) -> bool:
        """Whether the graph handles NaN itself, with an imputer or with tree routing."""
        return any(
            node.op_type == "Imputer"
            or any(_get_attribute(node, "nodes_missing_value_tracks_true"))
            for node in self.proto.graph.node
        )


@contextlib.contextmanager
def wrap_onnx_errors(description: str, fix_hint: str | Template) -> Generator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # ONNX and ONNX Runtime errors have no narrower base class.
        cause = " ".join(str(error).rpartition(" : ")[2].split())[:400]
        raise InputError(t"{description} ({cause}). {fix_hint}") from error


def _load_proto(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError("no such file. Give the path of the model's .onnx file.")
    _check_size(path.stat().st_size)
    proto = onnx.ModelProto()
    with contextlib.suppress(DecodeError):
        proto = onnx.load(path, "protobuf", load_external_data=False)
    if not (proto.graph.input and proto.graph.output):
        raise InputError(
            "it is not an ONNX model, or is truncated. For a torch or scikit-learn model, "
            "load it in Python and call fogward.export(model, reference, out)."
        )
    external_entries = (
        entry for tensor in proto.graph.initializer for entry in tensor.external_data
    )
    _check_size(
        sum(
            int(entry.value)
            for entry in external_entries
            if entry.key == "length" and entry.value.isdecimal()
        )
    )
    fix_hint = "Put the weights file next to the model, under its original name."
    with wrap_onnx_errors("its external weights cannot be read", fix_hint):
        onnx.load_external_data_for_model(proto, str(path.parent))
    return proto


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise InputError(
            f"its size is {size_bytes >> 20:,} MiB, and the limit is {MAX_MODEL_BYTES >> 20} MiB, "
            "because every agent holds it in memory. Use a smaller model."
        )


def _remove_zipmaps(graph: onnx.GraphProto) -> tuple[str | int, ...]:
    """Replace each ZipMap output with its probability matrix, and return its class labels."""
    classes: tuple[str | int, ...] = ()
    for output in graph.output:
        node = _find_producer_node(graph, output.name)
        if node and node.op_type == "ZipMap":
            classes = _get_class_labels(node)
            node.CopyFrom(helper.make_node("Identity", node.input, [output.name]))
            output.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return classes


def _find_label_classes(graph: onnx.GraphProto, output_name: str) -> tuple[str | int, ...]:
    """Return the class labels of `output_name` if it is a classifier's label output, else ()."""
    for _ in graph.node:
        node = _find_producer_node(graph, output_name)
        if node is None:
            break
        if node.op_type.endswith("Classifier") and node.output[0] == output_name:
            return _get_class_labels(node)
        if node.op_type == "ArrayFeatureExtractor":
            label_arrays = (
                numpy_helper.to_array(tensor)
                for tensor in graph.initializer
                if tensor.name == node.input[0]
            )
            return next(
                (
                    tuple(labels.ravel().tolist())
                    for labels in label_arrays
                    if labels.dtype.kind != "f"
                ),
                (),
            )
        if node.op_type not in _RESHAPING_OPERATORS:
            break
        output_name = node.input[0]
    return ()


def _find_producer_node(graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    return next((node for node in graph.node if name in node.output), None)


def _get_class_labels(node: onnx.NodeProto) -> tuple[str | int, ...]:
    integer_labels = _get_attribute(node, "classlabels_ints") or _get_attribute(
        node, "classlabels_int64s"
    )
    return tuple(integer_labels or map(bytes.decode, _get_attribute(node, "classlabels_strings")))


def _get_attribute(node: onnx.NodeProto, name: str) -> Any:
    return next(
        (
            helper.get_attribute_value(attribute)
            for attribute in node.attribute
            if attribute.name == name
        ),
        [],
    )
