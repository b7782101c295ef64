"""Converts a torch module to ONNX. Errors name the user's unsupported source line."""

import contextlib
import copy
import io
import logging
import traceback
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fogward.exporting.conversion import (
    Array,
    ConvertedModel,
    ExportError,
    InputShapeError,
    format_root_cause,
)

_OPSET = 18
_BATCH_SIZE = 32
_LIBRARY_DIRECTORIES = (
    Path(torch.__file__).parents[1],
    Path(traceback.__file__).parent,
    Path(__file__).parent,
)
"""Installed packages, the standard library and this package: none holds the user's code."""


class _OutputSelector(nn.Module):
    """Wraps `module` with a fixed signature, and selects its result `output` unless it is None."""

    def __init__(self, module: nn.Module, output: int | str | None) -> None:
        super().__init__()
        self.module, self.output = module, output

    def forward(self, x: Tensor) -> Any:
        result = self.module(x)
        return result if self.output is None else result[self.output]


def convert_module(
    module: nn.Module, windows: Array, output: int | str | None, sample_size: int = 2
) -> ConvertedModel:
    """Export `module`, traced on `sample_size` windows: whole, flattened or as an image.

    Tracing 2 windows keeps the batch axis dynamic in more modules. Where code such as `len(x)`
    fixes the batch size, only a graph traced on 1 window is usable, and runs window by window.
    """
    weight = next(
        (parameter for parameter in module.parameters() if parameter.is_floating_point()),
        torch.zeros(0),
    )
    x = torch.tensor(windows).to(weight)
    candidate_inputs = [x, x.flatten(1), x.unsqueeze(1), x.unsqueeze(2)]
    if 1 in x.shape[1:]:
        candidate_inputs.insert(0, x.flatten(1))
    scorer, failures = _OutputSelector(module, output), []
    with _preserve_training_modes(module):
        scorer.eval()
        for inputs in candidate_inputs:
            try:
                with torch.no_grad():
                    results = [scorer(batch) for batch in torch.split(inputs, _BATCH_SIZE)]
            except Exception as error:
                failures.append(f"as {tuple(inputs.shape[1:])}, {format_root_cause(error)}")
                continue
            if not isinstance(results[0], Tensor):
                raise ExportError(
                    f"the module returns a {type(results[0]).__name__}. Give the index or key of "
                    "its class scores as output=."
                )
            if sum(result.shape[:1].numel() for result in results) == len(x):
                scores = torch.cat(
                    [result.reshape(len(result), -1) for result in map(torch.atleast_1d, results)]
                )
                return ConvertedModel(
                    _export_graph(scorer, inputs[:sample_size]), scores.cpu().double().numpy()
                )
            failures.append(f"as {tuple(inputs.shape[1:])}, it does not return one row per window")
    causes = "; ".join(list(dict.fromkeys(failures))[:2])
    raise InputShapeError(
        f"the module fails on the reference ({causes}). Check window= and channels=."
    )


@contextlib.contextmanager
def _preserve_training_modes(module: nn.Module) -> Generator[None]:
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        yield
    finally:
        for submodule, training in modes:
            submodule.training = training


def _export_graph(scorer: nn.Module, sample: Tensor) -> bytes:
    """Return `scorer` as a serialized ONNX model, with a dynamic batch axis where it allows one.

    The graph is in single precision, since ONNX Runtime has few operators in any other.
    """
    if sample.dtype != torch.float32:
        scorer, sample = copy.deepcopy(scorer).float(), sample.float()
    try:
        with _suppress_output():
            program = torch.onnx.export(
                scorer,
                (sample,),
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
                opset_version=_OPSET,
                output_names=["scores"],
                verbose=False,
            )
    except Exception as error:
        raise ExportError(
            f"the module cannot be exported to ONNX{_format_error_location(error)} "
            f"({format_root_cause(error)}). Rewrite that code with torch operators, and use "
            "torch.where instead of a data-dependent `if`."
        ) from error
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


@contextlib.contextmanager
def _suppress_output() -> Generator[None]:
    """Silence logging, warnings and stderr, where the exporter dumps whole graphs on failure."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _format_error_location(error: BaseException) -> str:
    """Describe the innermost line of the user's code in `error` and its causes, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    while error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
            return f" because of `{frame.line}` at {path}:{frame.lineno}"
    return ""
