"""Implements `fogward.export`: converts the model here, and builds the bundle in a worker."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fogward.exporting.conversion import (
    Array,
    ConvertedModel,
    ExportError,
    InputShapeError,
)
from fogward.module_runner import run_module

_INPUT_ERROR_EXIT_STATUS = 2


def export(
    model: Any,
    reference: Any,
    out: str | os.PathLike[str],
    *,
    classes: Sequence[object] | None = None,
    channels: Sequence[str] | None = None,
    input_layout: Literal["channels-first", "steps-first"] | None = None,
    output: int | str | None = None,
    anyway: bool = False,
    budget_s: float | None = None,
    false_alarm_rate: float | None = None,
    seed: int = 0,
    **read_options: Any,
) -> dict[str, Any]:
    """Write a bundle whose pipeline is `model`, and return the `fogward import --json` document.

    Args:
        model: A torch module, or a fitted scikit-learn classifier or pipeline. Its input is
            unscaled readings, so any preprocessing must be part of it.
        reference: Known-good data. Any DATA; a DataFrame; or `(x, y)` or `(x, y, group)`, where
            `x` has the shape (rows, features) or (windows, channels, steps).
        out: A new directory, or a bundle to replace.
        classes: The names of the classes, in the order of the model's outputs.
        channels: The reference's channels that the model takes, in input order.
        input_layout: The input's axis order, if the model accepts both.
        output: The index or key of the scores, if a module returns several outputs.
        anyway: Export a model that fails the check against the reference's labels.
        budget_s: Time limit of the fallback search. By default, as for `fogward train`.
        false_alarm_rate: The share of healthy windows that may be flagged. By default 0.01.
        read_options: The command line's reading options, such as `label`, `window` and `healthy`.

    Raises:
        ExportError: with the cause and the fix. Nothing is written.
    """
    if not find_spec("skl2onnx"):
        raise ExportError(
            "export requires the cloud extra. In Fogward's checkout, run: pip install '.[cloud]'"
        )
    converters, columns = _select_converters(model, output)
    if classes is None and hasattr(model, "classes_") and model.classes_.dtype.kind in "bf":
        # ONNX class labels cannot be booleans or floats.
        classes = [str(name).removesuffix(".0") for name in model.classes_]
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_name:
        temp_directory = Path(temp_name)
        job: dict[str, Any] = {
            "name": type(model).__name__,
            "data": _write_reference(reference, temp_directory),
            "read_options": read_options,
            "out": os.fspath(out),
            "budget_s": budget_s,
            "seed": seed,
            "false_alarm_rate": false_alarm_rate,
            "columns": columns,
            "import_options": {
                "classes": [] if classes is None else list(map(str, classes)),
                "channels": [] if channels is None else list(map(str, channels)),
                "anyway": anyway,
            },
        }
        job["import_options"]["channels"] = _run_worker("sample", job, temp_directory)["channels"]
        windows = np.load(temp_directory / "windows.npy")
        layouts = [input_layout] if input_layout else ["channels-first", "steps-first"]
        errors = []
        for convert in converters:
            try:
                job["layouts"] = list(_convert_layouts(convert, windows, layouts, temp_directory))
                return _run_worker("bundle", job, temp_directory)
            except ExportError as error:
                errors.append(error)
        raise errors[0]


def _select_converters(
    model: Any, output: int | str | None
) -> tuple[list[Callable[[Array], ConvertedModel]], list[str]]:
    """Return the converters to try in order, and the column names that `model` was fitted to."""
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from fogward.exporting import torch_converter

        return [
            partial(torch_converter.convert_module, model, output=output, sample_size=sample_size)
            for sample_size in (2, 1)
        ], []
    if hasattr(model, "__sklearn_tags__") and not isinstance(model, type):
        from fogward.exporting import sklearn_converter

        sklearn_converter.validate_classifier(model)
        return [
            partial(sklearn_converter.convert_estimator, model, precision=precision)
            for precision in sklearn_converter.list_precisions(model)
        ], sklearn_converter.get_column_names(model)
    raise ExportError(
        f"the model is a {type(model).__name__}, not a torch module or a scikit-learn "
        "classifier. Save it as ONNX with its own library, and run `fogward import`."
    )


def _convert_layouts(
    convert: Callable[[Array], ConvertedModel],
    windows: Array,
    layouts: Sequence[str],
    temp_directory: Path,
) -> Iterator[str]:
    """Yield each of `layouts` that the model accepts, or raise if it accepts none.

    For each, writes the graph to `LAYOUT.onnx` and the model's outputs to `LAYOUT.npz` in
    `temp_directory`. With one channel or one step, the layouts are equivalent, so only one is
    yielded.
    """
    failures = []
    for layout in layouts:
        inputs = windows.swapaxes(1, 2) if layout == "steps-first" else windows
        try:
            conversion = convert(np.ascontiguousarray(inputs))
        except InputShapeError as error:
            failures.append(error)
            continue
        (temp_directory / f"{layout}.onnx").write_bytes(conversion.onnx)
        outputs = {"scores": conversion.scores, "predicted_classes": conversion.predicted_classes}
        present = {key: array for key, array in outputs.items() if array is not None}
        np.savez(temp_directory / f"{layout}.npz", allow_pickle=False, **present)
        yield layout
        if 1 in windows.shape[1:]:
            return
    if len(failures) == len(layouts):
        raise failures[0]


def _write_reference(reference: Any, temp_directory: Path) -> str:
    """Return a DATA argument for `reference`, saved in `temp_directory` if it is in memory."""
    if isinstance(reference, str | os.PathLike):
        return str(os.fspath(reference))
    if hasattr(reference, "to_parquet"):
        table = reference.rename(columns=str)
        table = table.reset_index(drop=not (table.index.name or table.index.dtype.kind == "M"))
        table.to_parquet(temp_directory / "reference.parquet")
        return str(temp_directory / "reference.parquet")
    parts = reference if isinstance(reference, tuple | list) else (reference,)
    try:
        arrays = dict(zip(("x", "y", "group")[: len(parts)], map(np.asarray, parts), strict=True))
        arrays["x"] = arrays["x"].astype(np.float32)
    except (ValueError, TypeError, KeyError) as error:
        raise ExportError(
            f"the reference is not DATA, a DataFrame, or (x, y) with a numeric x ({error})."
        ) from error
    if hasattr(parts[0], "columns"):
        arrays["channels"] = np.array(parts[0].columns, str)
    storable_arrays = {
        name: array.astype(str) if array.dtype == object else array
        for name, array in arrays.items()
    }
    np.savez(temp_directory / "reference.npz", allow_pickle=False, **storable_arrays)
    return str(temp_directory / "reference.npz")


def _run_worker(step: str, job: dict[str, Any], temp_directory: Path) -> dict[str, Any]:
    """Run `step` of `job`, and return the worker's reply."""
    arguments = [step, str(temp_directory)]
    process = run_module("fogward.exporting.worker", arguments, json.dumps(job, default=os.fspath))
    if (
        process.returncode not in (0, _INPUT_ERROR_EXIT_STATUS)
        or not (temp_directory / "reply.json").exists()
    ):
        raise RuntimeError(f"Fogward's worker failed:\n{process.stderr}")
    reply: dict[str, Any] = json.loads((temp_directory / "reply.json").read_text("utf-8"))
    if process.returncode:
        raise ExportError(reply["error"].replace(f"{temp_directory}{os.sep}", ""))
    return reply
