"""`fogward attack`: ranks sensors by the smallest perturbation that changes a prediction."""

from pathlib import Path
from typing import Annotated

import typer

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

DEFAULT_STRENGTH_SD = 0.5
StrengthOption = Annotated[
    float,
    typer.Option(
        "--strength",
        metavar="SD",
        ge=0.001,
        le=100,
        callback=reject_non_finite,
        description="The maximum perturbation of a reading, in standard deviations of its sensor.",
    ),
]
WindowCountOption = Annotated[
    int | None,
    typer.Option(
        "--windows",
        metavar="N",
        ge=1,
        le=5000,
        description="Windows to attack. By default 40 to 200, depending on window size.",
    ),
]
ReportPathOption = Annotated[
    Path | None,
    typer.Option(
        "--report",
        metavar="FILE",
        description="The HTML report. By default it is named after the bundle.",
    ),
]


@add_all_read_options
def run_attack(
    bundle_directory: BundleArgument,
    data: DataArgument,
    read_options: ParsedReadOptions,
    strength_sd: StrengthOption = DEFAULT_STRENGTH_SD,
    window_count: WindowCountOption = None,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    report_path: ReportPathOption = None,
    max_success_rate: Annotated[
        float | None,
        typer.Option(
            "--fail-above",
            metavar="SHARE",
            ge=0,
            le=1,
            callback=reject_non_finite,
            description="Exit with status 1 if single-sensor attacks succeed on more than this "
            "fraction of the windows.",
        ),
    ] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Search for small perturbations of DATA that cause an undetected misclassification.

    It perturbs copies of the windows in memory, and does not contact a plant.
    """

    from pipelines.adversarial.audit import report
    from pipelines.adversarial.audit.attack_runner import AuditSettings
    from pipelines.adversarial.audit.bundle_audit import audit_bundle
    from pipelines.adversarial.audit.results import serialize_result
    from pipelines.bundle import Bundle
    from pipelines.reporting.progress import show_progress_bar

    bundle = Bundle.open(bundle_directory)
    report_path = report_path or report.get_default_report_path(bundle_directory, "attack")
    report.validate_report_path(report_path, bundle_directory)
    dataset = load_dataset(
        data, read_options.merge_with_defaults(bundle.read_options), bundle.channels
    )
    with show_progress_bar() as progress:
        audit = audit_bundle(
            bundle, dataset, AuditSettings(strength_sd, batch_size, window_count, seed), progress
        )
    document = {"bundle": str(bundle_directory), "data": dataset.source} | serialize_result(audit)
    report.write_and_print_report(
        report.build_attack_report(str(bundle_directory), dataset.source, audit),
        report_path,
        document if as_json else None,
    )
    success_rate = max(audit.success.count, audit.batch_wide_success.count) / audit.success.total
    if max_success_rate is not None and success_rate > max_success_rate:
        typer.echo(
            f"fogward: the attack success rate of {success_rate:.3g} exceeds "
            f"--fail-above {max_success_rate:g}",
            err=True,
        )
        raise typer.Exit(1)
