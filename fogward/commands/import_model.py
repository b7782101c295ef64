"""`fogward import`: builds a bundle from a user's ONNX model."""

import csv
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fogward.options import (
    DATA_HELP,
    FalseAlarmRateOption,
    JsonOption,
    OutputBundleOption,
    ParsedReadOptions,
    SeedOption,
    add_all_read_options,
    audit_dataset,
    build_duration_option,
    load_training_dataset,
)
from pipelines import DEFAULT_FALSE_ALARM_RATE
from pipelines.training import DEFAULT_BUDGET_S

if TYPE_CHECKING:
    from pipelines.training.onnx_import.importer import ImportedModel


@add_all_read_options
def run_import(
    model_path: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL.onnx",
            description="The model. Its input must be unscaled sensor readings.",
        ),
    ],
    reference: Annotated[
        str,
        typer.Option("--reference", metavar="DATA", description=f"Known-good data. {DATA_HELP}"),
    ],
    output_directory: OutputBundleOption,
    read_options: ParsedReadOptions,
    classes: Annotated[
        str,
        typer.Option(
            metavar="NAME,...", description="The class names, in the model's output order."
        ),
    ] = "",
    channels: Annotated[
        str,
        typer.Option(
            metavar="COL,...",
            description="The model's input channels, in order. By default, the reference's.",
        ),
    ] = "",
    input_layout: Annotated[
        Literal["channels-first", "steps-first"] | None,
        typer.Option(
            metavar="channels-first|steps-first",
            description="The input's axis order, if its shape fits both.",
        ),
    ] = None,
    output_name: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="NAME",
            description="The output with the class scores, if there are several.",
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--anyway", description="Import a model that fails the check against the labels."
        ),
    ] = False,
    budget_s: Annotated[
        float, build_duration_option("--budget", "Time limit of the fallback search.", min_s=1)
    ] = DEFAULT_BUDGET_S,
    false_alarm_rate: FalseAlarmRateOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Build a bundle from your own ONNX model.

    The fallback, the novelty check and the guard are fitted to the reference data.
    """
    from pipelines.training.bundle_writer import check_destination
    from pipelines.training.onnx_import.importer import ImportOptions, import_onnx_file

    check_destination(output_directory)
    import_options = ImportOptions(
        _parse_name_list(classes), _parse_name_list(channels), input_layout, output_name, force
    )
    imported_model = import_onnx_file(
        model_path, load_training_dataset(reference, read_options, output_directory), import_options
    )
    print(
        *imported_model.summary_lines,
        sep="\n",
        file=sys.stderr if as_json else sys.stdout,
        flush=True,
    )
    document = build_imported_bundle(
        imported_model, output_directory, budget_s, seed, false_alarm_rate
    )
    if as_json:
        print(json.dumps(document))
    else:
        print(*document["summary"], sep="\n")
        print(
            f"Wrote {output_directory}, with the fallback {document['fallback']}. "
            f"Its model card is {document['card']}"
        )


def build_imported_bundle(
    imported_model: ImportedModel,
    output_directory: Path,
    budget_s: float | None,
    seed: int,
    false_alarm_rate: float | None = None,
) -> dict[str, Any]:
    """Audit the reference, train the fallback and the guard, and return the `--json` document.

    Training runs in this process, because the workload is too small to offset Ray's start-up time.
    """
    from dataclasses import asdict

    from pipelines.training.model_card import MODEL_CARD_FILE_NAME
    from pipelines.training.train import train_bundles

    dataset = audit_dataset(imported_model.data)
    print("Training the fallback and calibrating the guard", file=sys.stderr)
    (training_result,) = train_bundles(
        [dataset],
        [output_directory],
        budget_s=budget_s or DEFAULT_BUDGET_S,
        seed=seed,
        false_alarm_rate=false_alarm_rate or DEFAULT_FALSE_ALARM_RATE,
        imported_pipeline=imported_model.pipeline,
    )
    return asdict(training_result) | {
        "bundle": str(output_directory),
        "card": str(output_directory / MODEL_CARD_FILE_NAME),
        "classes": imported_model.data.classes,
        "channels": imported_model.data.channels,
        "input_layout": imported_model.input_layout,
        "difference": imported_model.pipeline.max_export_error,
        "notes": imported_model.data.notes,
        "audit": dataset.audit.model_dump(),
    }


def _parse_name_list(text: str) -> list[str]:
    """Split `text` at commas. A name that contains a comma must be in double quotes."""

    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
