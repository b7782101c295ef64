"""Runs the code blocks of a page in docs/tutorials/, so that no tutorial can become outdated."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS_DIRECTORY = Path(__file__).parents[2] / "docs" / "tutorials"


class Tutorial:
    """The code blocks of the page `name`, up to `stop_heading`, prepared in `directory`.

    A block whose first line is `# NAME` is written to the file NAME. The `sh` blocks are queued in
    `pending_commands`, in page order.
    """

    def __init__(self, name, directory, stop_heading=None):
        text = (TUTORIALS_DIRECTORY / f"{name}.md").read_text("utf-8")
        if stop_heading:
            text = text[: text.index(stop_heading)]
        self.directory, self.pending_commands = directory, []
        search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": search_path}
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if language == "sh":
                self.pending_commands.append(block.strip())
            elif language != "text":
                file_name = re.match(r"# (\S+)\n", block)[1]
                (directory / file_name).write_text(block.replace(":7443", ":0"))  # Any free port.

    def pop_command(self, expected_prefix):
        """Remove and return the next pending command, which must start with `expected_prefix`."""
        assert self.pending_commands[0].startswith(expected_prefix)
        return self.pending_commands.pop(0)

    def run_next_command(self, expected_prefix):
        return self.run_script(self.pop_command(expected_prefix))

    def run_script(self, script):
        """Run `script` with bash, assert that it succeeds, and return its standard output."""
        command = ["bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(
            command, cwd=self.directory, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture(scope="session")
def first_tutorial(tmp_path_factory):
    """Run the first tutorial through `fogward train`, and return it with each command's output."""
    tutorial = Tutorial("csv-to-bundle", tmp_path_factory.mktemp("first"))
    prefixes = "python", "fogward data show", "fogward train"
    return tutorial, [tutorial.run_next_command(prefix) for prefix in prefixes]


@pytest.fixture(scope="session")
def open_tutorial(first_tutorial, tmp_path_factory):
    """Return a function that prepares a tutorial, with `input_names` copied from the first one.

    Its directory also has user packages that share a name with Fogward's, to detect shadowing.
    """

    def prepare_tutorial(name, *input_names, stop_heading=None):
        directory = tmp_path_factory.mktemp(name)
        for package in ("pipelines", "experiments"):
            (directory / package).mkdir()
            (directory / package / "__init__.py").touch()
        for input_name in input_names:
            path = first_tutorial[0].directory / input_name
            (shutil.copytree if path.is_dir() else shutil.copy)(path, directory / input_name)
        return Tutorial(name, directory, stop_heading)

    return prepare_tutorial
