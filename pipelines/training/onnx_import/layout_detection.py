"""Runs a model with each input adapter, and selects the layout that it was trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from pipelines.arrays import Bools, Floats, Ints, Windows
from pipelines.errors import InputError, Setting
from pipelines.training.onnx_import.input_adapters import InputAdapter
from pipelines.training.onnx_import.onnx_model import OnnxModel, wrap_onnx_errors
from pipelines.training.onnx_import.output_adapters import OutputAdapter

_LAYOUT_Z_SCORE = 3
"""The z-score by which the best layout's accuracy must exceed the second best's."""


@dataclass(frozen=True)
class LayoutCandidate:
    """A model with its input and output adapters, and its unwrapped predictions."""

    onnx_model: OnnxModel
    input_adapter: InputAdapter
    output_adapter: OutputAdapter
    probabilities: Floats
    predicted_classes: Ints

    @classmethod
    def from_model(
        cls,
        onnx_model: OnnxModel,
        input_adapter: InputAdapter,
        windows: Windows,
        output_name: str | None,
    ) -> Self:
        """Run `windows` one at a time if the model allows, so that they cannot interact."""
        batch_size = input_adapter.batch_size or 1
        batches = np.resize(
            windows, (-(-len(windows) // batch_size), batch_size, *windows.shape[1:])
        )
        fix_hint = t"Check {Setting('window')} and {Setting('channels')} against its training data."
        with wrap_onnx_errors("it fails on the reference windows", fix_hint):
            runs = [
                onnx_model.session.run(None, input_adapter.build_inputs(batch)) for batch in batches
            ]
        outputs: dict[str, Any] = {
            output_info.name: np.reshape(parts, (len(batches) * batch_size, -1))[: len(windows)]
            for output_info, *parts in zip(onnx_model.session.get_outputs(), *runs, strict=True)
            if _has_one_row_per_window(parts[0], batch_size)
        }
        output_adapter = OutputAdapter.from_outputs(onnx_model, outputs, output_name)
        return cls(
            onnx_model, input_adapter, output_adapter, *output_adapter.decode_outputs(outputs)
        )


def _has_one_row_per_window(output: Any, window_count: int) -> bool:
    if not isinstance(output, np.ndarray):
        return False
    row_shape = output.shape[1:] if output.shape[:1] == (window_count,) else output.shape
    return (row_shape != output.shape or window_count == 1) and sum(
        size != 1 for size in row_shape
    ) <= 1


def evaluate_layouts(
    input_candidates: Sequence[tuple[OnnxModel, InputAdapter]],
    windows: Windows,
    output_name: str | None,
) -> list[LayoutCandidate]:
    """Return the candidates that run and have distinct outputs, or raise the first failure."""
    candidates: list[LayoutCandidate] = []
    failures, seen_inputs = [], []
    for onnx_model, input_adapter in input_candidates:
        inputs = input_adapter.build_inputs(
            np.arange(windows[0].size, dtype=np.float32).reshape(windows[:1].shape)
        )
        if (key := [(array.shape, array.tobytes()) for array in inputs.values()]) in seen_inputs:
            continue
        seen_inputs.append(key)
        try:
            candidate = LayoutCandidate.from_model(onnx_model, input_adapter, windows, output_name)
        except InputError as error:
            failures.append(error)
            continue
        if not any(
            np.array_equal(candidate.probabilities, other.probabilities) for other in candidates
        ):
            candidates.append(candidate)
    if not candidates:
        raise failures[0]
    return candidates


def select_layout(candidates: Sequence[LayoutCandidate], y: Ints) -> tuple[LayoutCandidate, str]:
    """Return the candidate that is significantly the most accurate on `y`, and the reason."""
    if len(candidates) == 1:
        return candidates[0], ""
    ranked = sorted(
        ((_compute_correct_mask(candidate, y), candidate) for candidate in candidates),
        key=lambda pair: -pair[0].sum(),
    )
    (best_mask, best_candidate), (second_mask, _) = ranked[:2]
    if np.ptp(y) and best_mask.sum() - second_mask.sum() > _LAYOUT_Z_SCORE * np.sqrt(
        (best_mask != second_mask).sum()
    ):
        return best_candidate, (
            f"The labels determine the layout: accuracy is {best_mask.mean():.0%} with it, and "
            f"{second_mask.mean():.0%} with the alternative."
        )
    raise InputError(
        t"its input shape fits both layouts, and the reference's labels do not distinguish them. "
        t"Add {Setting('input_layout', 'channels-first')} if each channel's steps are contiguous, "
        t"or {Setting('input_layout', 'steps-first')} if each step's channels are."
    )


def compute_confusion_matrix(candidate: LayoutCandidate, y: Ints, class_count: int) -> Ints:
    """Return window counts of shape (`class_count` reference classes, model classes)."""
    matrix = np.zeros((class_count, candidate.output_adapter.class_count), int)
    np.add.at(matrix, (y, candidate.predicted_classes), 1)
    return matrix


def _compute_correct_mask(candidate: LayoutCandidate, y: Ints) -> Bools:
    """Return which windows are correct under the class assignment that maximizes accuracy."""
    rows, columns = linear_sum_assignment(
        compute_confusion_matrix(candidate, y, y.max() + 1), maximize=True
    )
    assignment = np.full(y.max() + 1, -1)
    assignment[rows] = columns
    return np.asarray(assignment[y] == candidate.predicted_classes)
