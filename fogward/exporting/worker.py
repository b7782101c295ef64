"""The subprocess of `fogward.export`, which imports Fogward's `pipelines` package.

It reads a JSON job from standard input. The step `sample` writes the windows on which to evaluate
the model. The step `bundle` reads the graphs and the model's outputs for those windows. Both write
`reply.json`.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from fogward.commands.import_model import build_imported_bundle
from pipelines import FALSE_ALARM_RATE_RANGE
from pipelines.arrays import Floats
from pipelines.data import name_matching
from pipelines.data.dataset import Dataset, ReadOptions
from pipelines.errors import InputError, Message, Setting
from pipelines.training.bundle_writer import check_destination
from pipelines.training.onnx_export import ExportMismatchError
from pipelines.training.onnx_import.graph_wrapper import check_predictions_match
from pipelines.training.onnx_import.importer import (
    ImportOptions,
    import_model,
    sample_check_windows,
)
from pipelines.training.onnx_import.layout_detection import LayoutCandidate
from pipelines.training.onnx_import.onnx_model import OnnxModel
from pipelines.training.replaced_bundle import load_training_dataset


def write_sample_windows(job: dict[str, Any], temp_directory: Path) -> dict[str, Any]:
    check_destination(Path(job["out"]))
    rate, (min_rate, max_rate) = job["false_alarm_rate"], FALSE_ALARM_RATE_RANGE
    if rate is not None and not (isinstance(rate, float) and min_rate <= rate <= max_rate):
        raise InputError(
            t"{Setting('false_alarm_rate')} must be from {min_rate:g} to {max_rate:g}, "
            t"not {rate!r}."
        )
    dataset = _load_reference(job)
    model_columns, channels = job["columns"], job["import_options"]["channels"] or dataset.channels
    has_default_names = dataset.channels == name_matching.build_channel_names(len(dataset.channels))
    if model_columns and not (
        job["import_options"]["channels"] or has_default_names or dataset.x.shape[2] > 1
    ):
        channels = model_columns
        if missing := name_matching.find_missing_names(model_columns, dataset.channels):
            raise InputError(
                t"the model was fitted to {name_matching.format_list(missing)}, which the "
                t"reference lacks. Add the columns or, if they were excluded as ids, list them in "
                t"{Setting('keep')}."
            )
    indices = [
        name_matching.require_name_index(name, dataset.channels, Setting("channels"))
        for name in channels
    ]
    np.save(temp_directory / "windows.npy", sample_check_windows(dataset)[0][:, indices])
    return {"channels": channels}


def build_bundle(job: dict[str, Any], temp_directory: Path) -> dict[str, Any]:
    import_options, dataset = ImportOptions(**job["import_options"]), _load_reference(job)
    try:
        models_by_layout = {
            layout: OnnxModel.from_file(temp_directory / f"{layout}.onnx")
            for layout in job["layouts"]
        }
        imported_model = import_model(
            job["name"],
            models_by_layout,
            dataset,
            import_options,
            partial(_verify_predictions, temp_directory),
        )
    except InputError as error:
        raise InputError(t"{job['name']}: {error}") from error
    return build_imported_bundle(
        imported_model, Path(job["out"]), job["budget_s"], job["seed"], job["false_alarm_rate"]
    )


def _verify_predictions(
    temp_directory: Path, candidate: LayoutCandidate, probabilities: Floats
) -> float:
    """Return the largest difference between `probabilities` and the source model's.

    For a classifier without `predict_proba`, only the predicted classes are compared.
    """
    source_outputs = dict(np.load(temp_directory / f"{candidate.input_adapter.layout}.npz"))
    scores = source_outputs.get("scores", candidate.probabilities)
    if "predicted_classes" not in source_outputs:
        scores = candidate.output_adapter.compute_probabilities(
            {candidate.output_adapter.score_output or "": scores}
        )
    try:
        return check_predictions_match(
            scores, source_outputs.get("predicted_classes", scores.argmax(1)), probabilities
        )
    except ExportMismatchError as error:
        raise InputError(
            f"its ONNX predictions differ from its Python predictions: {error}. Look for a step "
            "that is random, depends on the rest of the batch, or needs higher precision."
        ) from error


def _load_reference(job: dict[str, Any]) -> Dataset:
    provided = {name: value for name, value in job["read_options"].items() if value is not None}
    for name, value in provided.items():
        if name in ReadOptions.model_fields and ReadOptions.model_fields[name].default == ():
            provided[name] = list(map(str, value if isinstance(value, list) else [value]))
    if "healthy" in provided:
        provided["healthy"] = str(provided["healthy"])
    try:
        read_options = ReadOptions(**provided)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f"{first_error['loc'][0]}= is invalid: {first_error['msg']}. "
            f"The reading options are {', '.join(ReadOptions.model_fields)}."
        ) from error
    return load_training_dataset(job["data"], read_options, Path(job["out"]))


def _format_keyword(setting: Setting) -> str:
    """Return `setting` as a keyword argument of `fogward.export`."""
    value = setting.value
    if isinstance(value, str) and setting.name in ("classes", "channels"):
        return f"{setting.name}={value.split(',')!r}"
    return f"{setting.name}=" if value is None else f"{setting.name}={value!r}"


def main(step: str, temp_directory: Path) -> int:
    run_step = {"sample": write_sample_windows, "bundle": build_bundle}[step]
    try:
        exit_status, reply = 0, run_step(json.load(sys.stdin), temp_directory)
    except (InputError, OSError) as error:
        exit_status, reply = 2, {"error": Message(t"{error}").render(_format_keyword)}
    (temp_directory / "reply.json").write_text(json.dumps(reply), "utf-8")
    return exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
