"""Implements `fogward.run_campaign`: runs the command, and returns its tables as DataFrames."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fognode.wire.errors import PlantError
from fogward.module_runner import run_module

_POLICY_SCORES = ("performance_lost", "silent_errors", "coverage")
_SWEEP_COLUMNS = ("strengths", "performance", *_POLICY_SCORES)


@dataclass(frozen=True)
class CampaignResult:
    directory: Path
    verdict: str
    """`pass`, `fail` or `inconclusive`."""
    summary: dict[str, Any]
    """The content of `summary.json`."""
    checks: pd.DataFrame
    policies: pd.DataFrame
    """The three scores, indexed by policy."""
    resilience: pd.DataFrame
    """FD, RE, PR, RR and the share recovered, indexed by policy and layer."""
    sweeps: pd.DataFrame
    """One row for each policy, swept hazard and strength."""
    incidents: pd.DataFrame
    tasks: pd.DataFrame


def run_campaign(
    config: str | os.PathLike[str] | Mapping[str, Any],
    output_directory: str | os.PathLike[str],
    *,
    resume: bool = False,
) -> CampaignResult:
    """Run a campaign into `output_directory`, and return its results whatever the verdict.

    `config` is a campaign file, or its keys, with paths relative to the working directory. Raises
    `PlantError` with the code `bad_input` if the campaign cannot run.
    """
    directory = Path(output_directory).resolve()
    arguments = ["campaign", "run", "--json", "--out", str(directory), *["--resume"] * resume]
    with tempfile.TemporaryDirectory(prefix="fogward-") as temp_directory:
        if isinstance(config, Mapping):
            path = Path(temp_directory, "campaign.yaml")
            text = json.dumps(dict(config), default=_to_plain_value, ensure_ascii=False)
            path.write_text(text, "utf-8")  # JSON is YAML.
            arguments += ["--base-directory", str(Path.cwd())]
        else:
            path = Path(config).resolve()
        process = run_module("fogward", [*arguments, str(path)])
    if not process.stdout:
        raise PlantError("bad_input", process.stderr.rpartition("fogward: ")[2].strip())
    return _build_result(directory, json.loads(process.stdout))


def _to_plain_value(value: Any) -> object:
    """Convert a NumPy array or number, or a path."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _build_result(directory: Path, summary: dict[str, Any]) -> CampaignResult:
    policies = summary["policies"]
    resilience = {
        (policy, layer): metrics | _flatten_intervals(metrics)
        for policy, scores in policies.items()
        for layer, metrics in scores["resilience"].items()
    }
    sweep_rows = [
        (policy, name, sweep["critical_strength"], *values)
        for policy, scores in policies.items()
        for name, sweep in scores["sweeps"].items()
        for values in zip(*(sweep[column] for column in _SWEEP_COLUMNS), strict=True)
    ]
    sweep_columns = ["policy", "hazard", "critical_strength", "strength", *_SWEEP_COLUMNS[1:]]
    return CampaignResult(
        directory,
        summary["verdict"],
        summary,
        pd.DataFrame(summary["checks"]),
        pd.DataFrame(
            [
                {name: scores[name] for name in _POLICY_SCORES} | _flatten_intervals(scores)
                for scores in policies.values()
            ],
            pd.Index(list(policies), name="policy"),
        ),
        pd.DataFrame(
            list(resilience.values()),
            pd.MultiIndex.from_tuples(resilience, names=["policy", "layer"]),
        ).drop(columns="intervals", errors="ignore"),
        pd.DataFrame(sweep_rows, columns=sweep_columns),
        pd.DataFrame([row for scores in policies.values() for row in scores["incidents"]]),
        pd.read_csv(directory / "tasks.csv"),
    )


def _flatten_intervals(scores: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        f"{name}_{suffix}": bound
        for name, bounds in scores["intervals"].items()
        for suffix, bound in zip(("low", "high"), bounds, strict=True)
    }
