"""`fogward data`: lists and fetches the public data sets, and summarizes any DATA."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fogward.options import (
    DataArgument,
    JsonOption,
    ParsedReadOptions,
    add_all_read_options,
    load_dataset,
)
from pipelines.errors import InputError

app = typer.Typer(description="List and fetch public data sets, or preview your own.")


@app.command("list")
def list_datasets(as_json: JsonOption = False) -> None:
    """List the public data sets, with their credit and local directory."""
    from pipelines.data import ajp_simulator
    from pipelines.data.public.catalogue import PUBLIC_DATASETS

    built_in = {
        "name": ajp_simulator.DATASET_NAME,
        "about": "Print quality of five aerosol jet printers (simulated)",
        "credit": "Fogward, after the case study of FAIR",
        "licence": "as Fogward",
        "address": None,
        "available": True,
        "folder": None,
    }
    datasets = [built_in, *(_serialize_public_dataset(name) for name in PUBLIC_DATASETS)]
    if as_json:
        print(json.dumps({"sets": datasets}))
        return
    for metadata in datasets:
        fetch_hint = f"not fetched; run: fogward data fetch {metadata['name']}"
        location = (metadata["folder"] or "built in") if metadata["available"] else fetch_hint
        print(
            f"{metadata['name']:15}{metadata['about']}\n{'':15}{_format_credit(metadata)}\n{'':15}{location}\n"
        )


@app.command("fetch")
def fetch_dataset(
    name: Annotated[
        str, typer.Argument(metavar="NAME", description="A name from `fogward data list`.")
    ],
    parent_directory: Annotated[
        Path | None,
        typer.Option(
            "--to", metavar="DIR", description="Store it in DIR/NAME instead of the user's cache."
        ),
    ] = None,
    mirror_url: Annotated[
        str | None,
        typer.Option(
            "--mirror",
            metavar="URL",
            description="Download from a web server that has a copy of the cache.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Download a public data set from its publisher, and verify its checksums."""
    from pipelines.data import ajp_simulator, name_matching
    from pipelines.data.public.catalogue import PUBLIC_DATASETS
    from pipelines.data.public.download import fetch_dataset

    dataset_names = [ajp_simulator.DATASET_NAME, *PUBLIC_DATASETS]
    name = dataset_names[name_matching.require_name_index(name, dataset_names, "NAME", "data set")]
    if name == ajp_simulator.DATASET_NAME:
        raise InputError(f"{name} is simulated and built in: use it without fetching.")
    directory = fetch_dataset(
        PUBLIC_DATASETS[name],
        parent_directory,
        mirror_url,
        lambda file: print(f"Fetching {file}", file=sys.stderr),
    )
    metadata = _serialize_public_dataset(name) | {"available": True, "folder": str(directory)}
    print(
        json.dumps(metadata) if as_json else f"{name} is in {directory}\n{_format_credit(metadata)}"
    )


@app.command("show")
@add_all_read_options
def show_dataset(
    data: DataArgument, read_options: ParsedReadOptions, as_json: JsonOption = False
) -> None:
    """Show what training would read from DATA: windows, channels, classes and the data audit."""
    from collections import Counter

    from pipelines.data import name_matching
    from pipelines.data.audit.auditor import audit_dataset

    dataset = load_dataset(data, read_options)
    audit = audit_dataset(dataset).audit
    class_counts = Counter(
        () if dataset.y is None else (dataset.classes[code] for code in dataset.y)
    )
    summary: dict[str, Any] = {
        "windows": len(dataset),
        "steps": dataset.x.shape[2],
        "channels": dataset.channels,
        "classes": {name: class_counts[name] for name in dataset.classes},
        "healthy": dataset.read_options.healthy,
        "groups": None if dataset.group is None else len(set(dataset.group.tolist())),
        "machines": None if dataset.machine is None else sorted(set(dataset.machine.tolist())),
        "from": None if dataset.time is None else f"{dataset.time.min()!s:.19}",
        "to": None if dataset.time is None else f"{dataset.time.max()!s:.19}",
    }
    if as_json:
        print(json.dumps(summary | {"notes": dataset.notes, "audit": audit.model_dump()}))
        return
    summary["classes"] = ", ".join(f"{name!r} ({class_counts[name]:,})" for name in dataset.classes)
    for key, value in summary.items():
        if value is not None:
            text = name_matching.format_list(value) if isinstance(value, list | tuple) else value
            print(f"{key:10}{text}")
    audit_lines = audit.format_lines() or ["No findings."]
    print(f"{'audit':10}" + f"\n{'':10}".join(audit_lines))


def _serialize_public_dataset(name: str) -> dict[str, Any]:
    from pipelines.data.public.catalogue import PUBLIC_DATASETS

    public_dataset = PUBLIC_DATASETS[name]
    directory = public_dataset.find_directory()
    return {
        "name": public_dataset.name,
        "about": public_dataset.description,
        "credit": public_dataset.credit,
        "licence": public_dataset.licence,
        "address": public_dataset.url,
        "available": directory is not None,
        "folder": directory and str(directory),
    }


def _format_credit(metadata: dict[str, Any]) -> str:
    return f"By {metadata['credit']}. Licence: {metadata['licence']}."
