"""`fogward harden`: adversarially retrains a bundle, and compares it with the original."""

from pathlib import Path
from typing import Annotated

import typer

from fogward.commands.attack import (
    DEFAULT_STRENGTH_SD,
    ReportPathOption,
    StrengthOption,
    WindowCountOption,
)
from fogward.options import (
    DEFAULT_BATCH_SIZE,
    BatchSizeOption,
    BundleArgument,
    DataArgument,
    JsonOption,
    ParsedReadOptions,
    SeedOption,
    add_all_read_options,
    load_dataset,
    reject_non_finite,
)
from pipelines.errors import InputError


@add_all_read_options
def run_harden(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    output_directory: Annotated[
        Path,
        typer.Option(
            "--out", metavar="BUNDLE", description="A new directory, or another bundle to replace."
        ),
    ],
    strength_sd: StrengthOption = DEFAULT_STRENGTH_SD,
    max_loss_points: Annotated[
        float,
        typer.Option(
            "--most-cost",
            metavar="POINTS",
            ge=0,
            le=100,
            callback=reject_non_finite,
            description="The maximum increase in the error rate and in the missed-fault rate on "
            "clean data, in percentage points.",
        ),
    ] = 2,
    force: Annotated[
        bool,
        typer.Option(
            "--anyway", description="Keep the hardened pipelines even if they do not help."
        ),
    ] = False,
    window_count: WindowCountOption = None,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    report_path: ReportPathOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Train networks that resist single-sensor attacks, and evaluate them on held-out DATA.

    If they do not help, the command reports that, and the new bundle is a copy of the original.
    """
    from pipelines.bundle import Bundle
    from pipelines.training.bundle_writer import check_destination, stage_directories

    bundle = Bundle.open(bundle_directory)
    source_path, output_path = bundle_directory.resolve(), output_directory.resolve()
    if source_path.is_relative_to(output_path) or output_path.is_relative_to(source_path):
        raise InputError(
            f"--out {output_directory} overlaps the original bundle {bundle_directory}, whose "
            "pipelines would be lost. Choose another directory."
        )
    check_destination(output_directory)

    from pipelines.adversarial.audit import report
    from pipelines.adversarial.audit.attack_runner import AuditSettings
    from pipelines.adversarial.audit.results import serialize_result
    from pipelines.adversarial.bundle_hardening import harden_bundle
    from pipelines.adversarial.retraining import measure_directory_bytes
    from pipelines.reporting.progress import show_progress_bar
    from pipelines.training.model_card import MODEL_CARD_FILE_NAME

    report_path = report_path or report.get_default_report_path(output_directory, "hardening")
    report.validate_report_path(report_path, bundle_directory, output_directory)
    dataset = load_dataset(
        data, read_options.merge_with_defaults(bundle.read_options), bundle.channels
    )
    settings = AuditSettings(strength_sd, batch_size, window_count, seed)
    with (
        stage_directories([output_directory]) as (staging_directory,),
        show_progress_bar() as progress,
    ):
        result = harden_bundle(
            bundle, dataset, staging_directory, settings, max_loss_points / 100, force, progress
        )
        hardening_report = report.build_hardening_report(
            str(bundle_directory), str(output_directory), result
        )
        if result.adopted:
            report.write_report(staging_directory / MODEL_CARD_FILE_NAME, hardening_report)
    paths = {
        "bundle": str(output_directory),
        "from": str(bundle_directory),
        "data": dataset.source,
    }
    document = (
        paths | serialize_result(result) | {"size_bytes": measure_directory_bytes(output_directory)}
    )
    report.write_and_print_report(hardening_report, report_path, document if as_json else None)
