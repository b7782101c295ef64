"""Runs Fogward's code in a subprocess, since the caller may have its own `pipelines` package."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def run_module(
    module: str, arguments: Sequence[str], stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run `module` with Fogward's packages first on its import path, and capture its output."""
    import_path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, "-P", "-m", module, *arguments],
        input=stdin,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path)},
        capture_output=True,
        text=True,
        check=False,
    )
