"""Converts a model's outputs to class probabilities, both in NumPy and as ONNX nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import onnx
from scipy.special import softmax

from pipelines.arrays import Floats, Ints
from pipelines.data import name_matching
from pipelines.errors import InputError, Setting
from pipelines.training.onnx_import.graph_builder import GraphBuilder
from pipelines.training.onnx_import.onnx_model import OnnxModel

ML_DOMAIN = "ai.onnx.ml"
_PROBABILITY_TOLERANCE = 2e-3
_MIN_LABEL_AGREEMENT = 0.5
_LABEL_WEIGHT = np.float32(0.51)


@dataclass(frozen=True)
class OutputAdapter:
    """If the model has a label output, that label is the prediction.

    It can differ from the highest score: an SVM votes, and a classifier may have a tuned threshold.
    """

    score_output: str | None
    score_type: Literal["probabilities", "logits"]
    score_count: int
    """The number of scores per window. A single score belongs to the second class."""
    label_output: str | None
    label_values: tuple[str | int, ...]

    @classmethod
    def from_outputs(
        cls, onnx_model: OnnxModel, outputs: Mapping[str, Any], output_name: str | None
    ) -> Self:
        """Infer the adapter from sample `outputs`, each a matrix with one row per window."""
        score_names = [name for name, values in outputs.items() if values.dtype.kind == "f"]
        if output_name:
            score_names = [
                score_names[
                    name_matching.require_name_index(
                        output_name, score_names, Setting("output"), "output of scores"
                    )
                ]
            ]
        adapters = [cls._from_score_output(onnx_model, name, outputs[name]) for name in score_names]
        if onnx_model.label_output:
            label_adapter = cls(
                None,
                "probabilities",
                len(onnx_model.classes),
                onnx_model.label_output,
                onnx_model.classes,
            )
            predicted_classes = label_adapter.decode_outputs(outputs)[1]
            consistent_adapters = (
                adapter
                for adapter in adapters
                if adapter.class_count == label_adapter.class_count
                and np.mean(adapter.compute_probabilities(outputs).argmax(1) == predicted_classes)
                > _MIN_LABEL_AGREEMENT
            )
            return next(consistent_adapters, label_adapter)
        if not adapters:
            raise InputError(
                "no output has one row of scores per window. Export it with its logits or "
                "probabilities as an output, before any argmax."
            )
        probabilities = [adapter.compute_probabilities(outputs) for adapter in adapters]
        if any(
            candidate.shape != probabilities[0].shape
            or not np.allclose(candidate, probabilities[0], 0, _PROBABILITY_TOLERANCE)
            for candidate in probabilities
        ):
            raise InputError(
                t"it has several outputs: {name_matching.format_list(score_names)}. "
                t"Select the one with the class scores with {Setting('output')}."
            )
        return adapters[0]

    @classmethod
    def _from_score_output(cls, onnx_model: OnnxModel, name: str, values: Floats) -> Self:
        if np.isnan(values).any() or np.isposinf(values).any():
            raise InputError(
                f"its output {name!r} is NaN or infinite for some reference windows. "
                "Check that they are in the units that the model was trained on."
            )
        adapter = cls(name, "logits", values.shape[1], onnx_model.label_output, onnx_model.classes)
        if values.min() >= -_PROBABILITY_TOLERANCE and values.max() <= 1 + _PROBABILITY_TOLERANCE:
            return replace(adapter, score_type="probabilities")
        if not onnx_model.label_output and any(
            "Regressor" in node.op_type for node in onnx_model.proto.graph.node
        ):
            raise InputError("it is a regression model, and a bundle requires a classifier.")
        return adapter

    @property
    def class_count(self) -> int:
        return max(self.score_count, 2)

    def decode_outputs(self, outputs: Mapping[str, Any]) -> tuple[Floats, Ints]:
        """Return the probabilities, of shape (windows, classes), and the predicted class
        indices.
        """
        if self.label_output is None:
            return (probabilities := self.compute_probabilities(outputs)), probabilities.argmax(1)
        one_hot = outputs[self.label_output] == np.array(self.label_values)
        return (
            self.compute_probabilities(outputs) if self.score_output else one_hot.astype(float),
            one_hot.argmax(1),
        )

    def compute_probabilities(self, outputs: Mapping[str, Any]) -> Floats:
        scores = outputs[self.score_output or ""].astype(float)
        if self.score_count == 1:
            scores = np.hstack(
                [1 - scores if self.score_type == "probabilities" else 0 * scores, scores]
            )
        if self.score_type == "logits":
            return np.asarray(softmax(scores, 1))
        scores = scores.clip(0) + 1e-30
        return np.asarray(scores / scores.sum(1, keepdims=True))

    def add_nodes(self, builder: GraphBuilder) -> str:
        """Add the nodes that compute the probabilities, and return their output's name.

        Where the label differs from the highest score, the scores are blended with the one-hot
        label by `_LABEL_WEIGHT`, so that their argmax is the label.
        """
        if self.label_output is None:
            return self._add_score_nodes(builder)
        attribute_name = "cats_strings" if isinstance(self.label_values[0], str) else "cats_int64s"
        attributes: dict[str, Any] = {attribute_name: self.label_values, "domain": ML_DOMAIN}
        one_hot = builder.add_node("OneHotEncoder", self.label_output, **attributes)
        one_hot = builder.add_node("Reshape", one_hot, (-1, self.class_count))
        if self.score_output is None:
            return one_hot
        scores = self._add_score_nodes(builder)
        top_class = builder.add_node("ArgMax", scores, axis=1)
        agrees = builder.add_node("Equal", top_class, builder.add_node("ArgMax", one_hot, axis=1))
        differs = builder.add_node(
            "Cast", builder.add_node("Not", agrees), to=onnx.TensorProto.FLOAT
        )
        correction = builder.add_node(
            "Mul", builder.add_node("Sub", one_hot, scores), _LABEL_WEIGHT
        )
        return builder.add_node("Add", scores, builder.add_node("Mul", correction, differs))

    def _add_score_nodes(self, builder: GraphBuilder) -> str:
        scores = builder.add_node("Cast", self.score_output, to=onnx.TensorProto.FLOAT)
        scores = builder.add_node("Reshape", scores, (-1, self.score_count))
        if self.score_count == 1:
            if self.score_type == "logits":
                scores = builder.add_node("Sigmoid", scores)
            return builder.add_node(
                "Concat", builder.add_node("Sub", np.float32(1), scores), scores, axis=1
            )
        if self.score_type == "logits":
            return builder.add_node("Softmax", scores, axis=1)
        scores = builder.add_node("Add", builder.add_node("Relu", scores), np.float32(1e-30))
        total = builder.add_node("MatMul", scores, np.ones((self.score_count, 1), np.float32))
        return builder.add_node("Div", scores, total)

    def __str__(self) -> str:
        if self.score_output is None:
            return f"The output {self.label_output!r} gives the class, with no probabilities."
        if self.score_count > 1:
            label_sentence = (
                f"The output {self.label_output!r} gives the class. " if self.label_output else ""
            )
            return f"{label_sentence}The output {self.score_output!r} is read as {self.score_type}."
        score_name = "logit" if self.score_type == "logits" else "probability"
        return f"The output {self.score_output!r} is read as the {score_name} of the second class."
