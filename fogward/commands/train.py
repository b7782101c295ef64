"""`fogward train`: ranks pipelines on the user's data and writes a bundle."""

import json
import time
from typing import TYPE_CHECKING, Annotated

from fogward.options import (
    DataArgument,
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
    from pipelines.training.train import TrainingResult


@add_all_read_options
def run_train(
    data: DataArgument,
    read_options: ParsedReadOptions,
    output_directory: OutputBundleOption,
    budget_s: Annotated[
        float,
        build_duration_option(
            "--budget",
            "Target wall time. The default candidates are tried regardless.",
            min_s=1,
        ),
    ] = DEFAULT_BUDGET_S,
    false_alarm_rate: FalseAlarmRateOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Rank pipelines on DATA, and write a bundle with its model card.

    Data with no labels, or with one class, gives a bundle that predicts healthy or unknown.
    """
    start_time = time.monotonic()
    from dataclasses import asdict

    from pipelines.training.bundle_writer import check_destination
    from pipelines.training.model_card import MODEL_CARD_FILE_NAME
    from pipelines.training.train import train_bundles
    from pipelines.training.training_data import select_trainable_windows

    check_destination(output_directory)
    dataset = audit_dataset(load_training_dataset(data, read_options, output_directory))
    select_trainable_windows(dataset)  # Reject invalid data before Ray's slow start-up.

    from orchestrator.serving.ray_runtime import parallel_map, start_local_ray
    from pipelines.reporting.progress import show_progress_bar

    with (
        show_progress_bar() as progress,
        start_local_ray(),
    ):
        (training_result,) = train_bundles(
            [dataset],
            [output_directory],
            budget_s=budget_s - (time.monotonic() - start_time),
            seed=seed,
            false_alarm_rate=false_alarm_rate or DEFAULT_FALSE_ALARM_RATE,
            map=parallel_map,
            progress=progress,
        )
    duration_s = time.monotonic() - start_time
    if as_json:
        bundle_summary = {
            "bundle": str(output_directory),
            "card": str(output_directory / MODEL_CARD_FILE_NAME),
            "classes": dataset.classes,
            "audit": dataset.audit.model_dump(),
        }
        print(json.dumps(bundle_summary | asdict(training_result) | {"seconds": duration_s}))
    else:
        _print_training_summary(training_result, dataset.classes)
        print(
            f"Wrote {output_directory} in {duration_s:.0f} s. "
            f"Its model card is {output_directory / MODEL_CARD_FILE_NAME}"
        )


def _print_training_summary(training_result: TrainingResult, classes: tuple[str, ...]) -> None:
    if len(classes) == 1:
        print(f"The data has one class, so the bundle predicts {classes[0]!r} or 'unknown'.")
    else:
        print(f"Tried {training_result.configurations_tried} configurations, and selected:")
        for role, name in [
            *enumerate(training_result.pipelines, 1),
            ("fallback", training_result.fallback),
        ]:
            print(f"  {role:>8}  {name}")
    print(*training_result.summary, sep="\n")
