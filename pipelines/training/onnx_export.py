"""Appends probability calibration to ONNX graphs, and verifies graphs against their sources."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipelines.arrays import Floats, Ints

OPSET = 17
_IR_VERSION = 8
_PROBABILITY_FLOOR = 1e-4
_ABSENT_CLASS_LOGIT = -100.0


class ExportMismatchError(Exception):
    """An exported model's output differs from its source's."""


@dataclass(frozen=True)
class CalibrationHead:
    """Maps a classifier's probabilities to a pipeline's.

    It applies an inverse temperature and a log prior, and gives probability 0 to each class that
    was absent from training.
    """

    weights: Floats
    """Shape (classifier classes, bundle classes)."""
    bias: Floats

    @classmethod
    def from_prior(
        cls, present_classes: Ints, log_prior: Floats, inverse_temperature: float = 1.0
    ) -> CalibrationHead:
        weights = np.eye(len(log_prior), dtype=np.float32)[present_classes]
        bias = np.where(weights.any(0), log_prior, _ABSENT_CLASS_LOGIT)
        return cls(weights * np.float32(inverse_temperature), bias.astype(np.float32))

    def __call__(self, probabilities: Floats) -> Floats:
        logits = np.log(probabilities + _PROBABILITY_FLOOR) @ self.weights + self.bias
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(odds / odds.sum(1, keepdims=True))

    def append_to_model(self, model: onnx.ModelProto) -> bytes:
        """Append this head to `model`'s last output, and return the serialized one-output graph."""
        graph = model.graph
        constants = {
            "floor": np.float32(_PROBABILITY_FLOOR),
            "weights": self.weights,
            "bias": self.bias,
        }
        graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value), f"tail_{name}")
            for name, value in constants.items()
        )
        graph.node.extend(
            [
                helper.make_node("Add", [graph.output[-1].name, "tail_floor"], ["tail_1"]),
                helper.make_node("Log", ["tail_1"], ["tail_2"]),
                helper.make_node("Gemm", ["tail_2", "tail_weights", "tail_bias"], ["tail_3"]),
                helper.make_node("Softmax", ["tail_3"], ["answer"], axis=1),
            ]
        )
        del graph.output[:]
        graph.output.append(build_float_value_info("answer", None, len(self.bias)))
        opsets = {entry.domain: entry.version for entry in model.opset_import} | {"": OPSET}
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
        model.ir_version = _IR_VERSION
        return bytes(model.SerializeToString())


def build_constant_graph() -> onnx.ModelProto:
    """Return the graph of a one-class classifier."""
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["any"], axes=[1]),
        helper.make_node("Softmax", ["any"], ["one"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "certain",
        [build_float_value_info("x", None, None)],
        [build_float_value_info("one", None, 1)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def check_export(name: str, source: Floats, exported: Floats) -> float:
    """Return the largest difference between the `source` and `exported` probabilities.

    Raise `ExportMismatchError` if it is over 0.05, or if a tenth of the windows differ by over
    0.001. A few windows may differ more, because rounding can move a value across a tree's
    threshold.
    """
    if source.shape != exported.shape:
        raise ExportMismatchError(
            f"{name} has an output of shape {exported.shape}, not {source.shape}"
        )
    differences = np.abs(source - exported).max(1)
    if not (np.quantile(differences, 0.9) <= 1e-3 and differences.max() <= 0.05):
        raise ExportMismatchError(
            f"the export of {name} differs from its source by {differences.max():.3g}"
        )
    return float(differences.max())


def build_float_value_info(name: str, *shape: int | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
