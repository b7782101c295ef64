from pathlib import Path
from typing import Annotated

import typer

from fogward.options import PlantStateOption, build_state_option


def run_backup(
    state_directory: PlantStateOption,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", description="A new file.")],
) -> None:
    """Back up a plant's state directory to one file. The plant may be running."""
    from orchestrator.serving.backup import create_backup

    create_backup(state_directory, output_path)
    print(f"Wrote {output_path}. It contains the plant's private keys: store it securely.")


def run_restore(
    backup_path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            description="A file written by `fogward backup`.",
        ),
    ],
    state_directory: Annotated[Path, build_state_option("A new or empty directory.")],
) -> None:
    """Create a state directory from a backup."""
    from orchestrator.serving import backup

    backup.restore_backup(backup_path, state_directory)
    print(f"Restored {state_directory}. Repeat any revocation made after the backup.")
