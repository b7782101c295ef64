"""Wraps a user's graph so that it maps any batch of windows to class probabilities."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from pipelines.arrays import Floats, Ints, Windows
from pipelines.errors import InputError
from pipelines.onnx_runtime import open_session
from pipelines.training.onnx_export import ExportMismatchError, build_float_value_info, check_export
from pipelines.training.onnx_import.graph_builder import GraphBuilder
from pipelines.training.onnx_import.layout_detection import LayoutCandidate
from pipelines.training.onnx_import.onnx_model import wrap_onnx_errors
from pipelines.training.onnx_import.output_adapters import ML_DOMAIN

_TIE_TOLERANCE = 0.05
_SMALL_BATCH_SIZE = 3


@dataclass(frozen=True)
class WrappedGraph:
    onnx: bytes
    probabilities: Floats
    max_difference: float


def wrap_graph(candidate: LayoutCandidate, windows: Windows) -> WrappedGraph:
    """Return the wrapped graph, verified to reproduce `candidate`'s outputs for `windows`.

    Most models accept any batch size, even if they declare one. A model that does not, or whose
    outputs depend on the batch, is run one window at a time.
    """

    def build_verified_graph(per_window: bool) -> WrappedGraph:
        graph = _assemble_graph(candidate, windows.shape[1:], per_window)
        fix_hint = "Export it in evaluation mode, with no dropout or other randomness."
        with wrap_onnx_errors("its predictions are not reproducible", fix_hint):
            session = open_session(graph)
            name = session.get_inputs()[0].name
            batches = np.array_split(windows, [1, _SMALL_BATCH_SIZE, *range(64, len(windows), 64)])
            probabilities = np.concatenate(
                [session.run(None, {name: x})[0] for x in batches if len(x)]
            )
            difference = check_predictions_match(
                candidate.probabilities, candidate.predicted_classes, probabilities
            )
        return WrappedGraph(graph, probabilities, difference)

    try:
        return build_verified_graph(per_window=False)
    except InputError:
        return build_verified_graph(per_window=True)


def check_predictions_match(
    expected_probabilities: Floats, expected_classes: Ints, actual_probabilities: Floats
) -> float:
    """Return the largest probability difference, or raise `ExportMismatchError`.

    Predicted classes may differ only where the probabilities are within `_TIE_TOLERANCE`.
    """
    if expected_probabilities.shape != actual_probabilities.shape:
        raise ExportMismatchError(
            f"the output has the shape {actual_probabilities.shape}, "
            f"expected {expected_probabilities.shape}"
        )
    expected_class_scores = actual_probabilities[np.arange(len(expected_classes)), expected_classes]
    if mismatch_count := np.sum(
        ~(expected_class_scores > actual_probabilities.max(1) - _TIE_TOLERANCE)
    ):
        raise ExportMismatchError(
            f"{mismatch_count} of {len(expected_classes)} windows change class"
        )
    is_comparable = (expected_probabilities.argmax(1) == expected_classes) & (
        actual_probabilities.argmax(1) == expected_classes
    )
    top_two = np.sort(expected_probabilities)[:, -2:]
    is_comparable &= top_two[:, 1] - top_two[:, 0] > 1e-4
    return (
        check_export(
            "the model", expected_probabilities[is_comparable], actual_probabilities[is_comparable]
        )
        if is_comparable.any()
        else 0.0
    )


def _assemble_graph(candidate: LayoutCandidate, shape: tuple[int, ...], per_window: bool) -> bytes:
    model = onnx.ModelProto()
    model.CopyFrom(candidate.onnx_model.proto)
    graph = model.graph
    # The node count makes the prefix unique if a wrapped model is imported again.
    builder = GraphBuilder(f"fogward{len(graph.node)}_")
    if per_window:
        _add_per_window_model(candidate, builder, shape)
    else:
        _add_model(candidate, builder, f"{builder.prefix}windows")
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(builder.nodes)
    graph.input.append(build_float_value_info(f"{builder.prefix}windows", None, *shape))
    graph.output.append(
        build_float_value_info(
            builder.nodes[-1].output[0], None, candidate.output_adapter.class_count
        )
    )
    domains = {entry.domain for entry in model.opset_import}
    for domain, version in (("", 13), (ML_DOMAIN, 1)):
        if domain not in domains:
            model.opset_import.append(helper.make_opsetid(domain, version))
    return bytes(model.SerializeToString())


def _add_per_window_model(
    candidate: LayoutCandidate, builder: GraphBuilder, shape: tuple[int, ...]
) -> None:
    body = GraphBuilder(f"{builder.prefix}one_")
    window = build_float_value_info(f"{body.prefix}window", *shape)
    batch = body.add_node("Reshape", window.name, (1, *shape))
    batch = body.add_node("Tile", batch, (candidate.input_adapter.batch_size or 1, 1, 1))
    output_name = body.add_node("Gather", _add_model(candidate, body, batch), 0, axis=0)
    graph = helper.make_graph(
        body.nodes,
        "one",
        [window],
        [build_float_value_info(output_name, candidate.output_adapter.class_count)],
    )
    builder.add_node("Scan", f"{builder.prefix}windows", body=graph, num_scan_inputs=1)


def _add_model(candidate: LayoutCandidate, builder: GraphBuilder, input_name: str) -> str:
    candidate.input_adapter.add_nodes(builder, input_name)
    builder.nodes.extend(candidate.onnx_model.proto.graph.node)
    return candidate.output_adapter.add_nodes(builder)
