"""`fogward rebaseline`: recalibrates a bundle to a new operating baseline."""

import json
import sys
from dataclasses import asdict

from fogward.options import (
    BundleArgument,
    DataArgument,
    FalseAlarmRateOption,
    JsonOption,
    OutputBundleOption,
    ParsedReadOptions,
    SeedOption,
    add_all_read_options,
    audit_dataset,
    load_dataset,
)


@add_all_read_options
def run_rebaseline(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    output_directory: OutputBundleOption,
    false_alarm_rate: FalseAlarmRateOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Make DATA the bundle's new baseline, for example after a recipe or sensor change.

    The pipelines are not retrained: each channel is offset to its new level. Labels are optional.
    """
    from pipelines.bundle import Bundle
    from pipelines.training.bundle_writer import check_destination
    from pipelines.training.guard.rebaseline import rebaseline_bundle

    check_destination(output_directory)
    bundle = Bundle.open(bundle_directory)
    dataset = load_dataset(
        data, read_options.merge_with_defaults(bundle.read_options), bundle.channels
    )
    dataset = audit_dataset(dataset, bundle.manifest.audit)
    print("Aligning the data and calibrating the guard", file=sys.stderr)
    result = rebaseline_bundle(
        bundle, dataset, output_directory, seed=seed, false_alarm_rate=false_alarm_rate
    )
    if as_json:
        print(
            json.dumps(
                {"bundle": str(output_directory), "audit": dataset.audit.model_dump()}
                | asdict(result)
            )
        )
        return
    class_summary = ", ".join(f"{count:,} {name}" for name, count in result.classes.items())
    print(f"Accepted {result.windows:,} windows of {dataset.source}: {class_summary}")
    for channel, offset in result.offsets.items():
        print(f"  {channel} shifted by {offset:+.4g}")
    print(*result.summary, f"Wrote {output_directory}", sep="\n")
