import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fogward.options import JsonOption, ParsedReadOptions, add_read_options, build_duration_option
from pipelines.errors import InputError


@add_read_options("date_order", "decimal", "sheet", "encoding")
def run_metrics(
    curve_path: Annotated[
        Path,
        typer.Argument(
            metavar="CURVE.csv",
            exists=True,
            dir_okay=False,
            description="A table of times and performance.",
        ),
    ],
    read_options: ParsedReadOptions,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="P", description="The minimum acceptable performance, P_S [0.75]."),
    ] = None,
    delta_s: Annotated[
        float,
        build_duration_option(
            "--delta", "The interval before and after an incident over which RR is computed."
        ),
    ] = 5.0,
    mitigated_at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="T", description="The start of mitigation, for RE. Repeat for each incident."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compute the resilience metrics FD, RE, PR and RR of a time,performance curve."""
    from orchestrator.monitoring.curve_reader import read_curve
    from orchestrator.monitoring.resilience import DEFAULT_THRESHOLD, compute_all_resilience_metrics

    if delta_s == 0 or not math.isfinite(threshold or 0):
        raise InputError(
            f"--delta must be above 0 and --threshold finite; got {delta_s:g} and {threshold}"
        )
    curve, mitigation_times = read_curve(curve_path, read_options, mitigated_at or ())
    if threshold is None and curve.values.max() > 1:
        raise InputError(
            f"performance in {curve_path} reaches {curve.values.max():g}, but the default "
            f"threshold of {DEFAULT_THRESHOLD} assumes a scale of 0 to 1: give --threshold on the "
            "curve's scale"
        )
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    incidents = [
        asdict(metrics)
        for metrics in compute_all_resilience_metrics(curve, threshold, delta_s, mitigation_times)
    ]
    if as_json:
        print(json.dumps({"incidents": incidents}))
    elif incidents:
        import pandas as pd

        table = pd.DataFrame(incidents, dtype=float)
        table.columns = [name if name.startswith("t") else name.upper() for name in table.columns]
        print(table.to_string(index=False, na_rep="-", float_format="{:.3f}".format))
        if not mitigation_times:
            print("Give --mitigated-at to get t2 and RE.")
    else:
        print(f"No incident: performance never falls below {threshold:g}.")
