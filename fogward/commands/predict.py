"""`fogward predict` and `fogward check`: run a bundle and its guard on DATA, as an agent would."""

import json
from typing import Annotated

import typer

from fogward.options import (
    DEFAULT_BATCH_SIZE,
    BatchSizeOption,
    BundleArgument,
    DataArgument,
    JsonOption,
    ParsedReadOptions,
    add_all_read_options,
)

DisabledChannelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--disable-channel",
        metavar="NAME",
        description="Treat this sensor as out of service; DATA need not have it. Repeatable.",
    ),
]


@add_all_read_options
def run_predict(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    disabled_channels: DisabledChannelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict a class, or unknown, a status and an anomaly score for each window of DATA.

    The status is ok, repaired (the guard compensated for a hazard) or untrusted (a best guess).
    A score over 1 means that the window is unlike healthy data.
    """
    from fogward.offline_inference import OfflinePredictions

    predictions = OfflinePredictions.from_data(
        bundle_directory, data, read_options, batch_size, disabled_channels or ()
    )
    results = predictions.serialize_windows()
    if as_json:
        context = {
            "classes": predictions.bundle.classes,
            "batches": predictions.serialize_batches(),
        }
        print(
            json.dumps(
                results | predictions.serialize_scores() | predictions.window_metadata | context
            )
        )
    else:
        predictions.print_predictions(results["labels"], results["status"])


@add_all_read_options
def run_check(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    disabled_channels: DisabledChannelsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Detect hazards in DATA: sensor failures, noise, shifts, attacks and tampering."""
    from fogward.offline_inference import OfflinePredictions

    predictions = OfflinePredictions.from_data(
        bundle_directory, data, read_options, batch_size, disabled_channels or ()
    )
    if as_json:
        print(
            json.dumps(
                {"batches": predictions.serialize_batches()} | predictions.serialize_scores()
            )
        )
    else:
        predictions.print_hazards()
