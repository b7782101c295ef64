"""Generates commands.md, in this directory, from the CLI's definitions."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from fogward.cli import app

_ROOT = typer.main.get_command(app)
PAGE = Path(__file__).with_name("commands.md")
HEAD = """\
# Commands

<!-- Written by docs/write_commands.py. Change the help texts in fogward/, and run it again. -->

`fogward COMMAND -h` prints the same text. With `--json`, standard output holds one JSON document,
and progress goes to standard error. [Installing](install.md) says which extra a command needs.

| Exit status | Means |
|---|---|
| 0 | Done |
| 1 | A gate failed, or a bundle was rejected |
| 2 | Bad input or usage. One message names the cause and the fix |
| 3 | Inconclusive: a run proved nothing, or `status` found the gateway down |

## Conventions

| Convention | Meaning |
|---|---|
| `-h`, `--help` | Every command and group takes them |
| `fogward --version` | Prints the installed version |
| `fogward --install-completion` | Adds tab completion to your bash, zsh or fish configuration |
| `fogward --show-completion` | Prints the completion script and changes no file |
| `FOGWARD_STATE` | The default of every `--state` |
| `DURATION` | A number and a unit: `ms`, `s`, `m` or `min`, `h`, `d`, `w`. The default is `s` |

`--since` and `--until` take a duration as an age, with the unit required.

## Index
"""


def iter_commands(group: Any = _ROOT, path: str = "fogward") -> Iterator[tuple[str, Any]]:
    """Yield each leaf command under `group` with its full command line."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def render_page() -> str:
    commands_by_path = dict(iter_commands())
    read_options = [
        parameter
        for parameter in commands_by_path["fogward data show"].params
        if parameter.name not in ("data", "as_json")
    ]
    links = (f"[{path.partition(' ')[2]}](#{path.replace(' ', '-')})" for path in commands_by_path)
    parts = [HEAD, " · ".join(links) + "\n"]
    for path, command in commands_by_path.items():
        parameters, usage = (
            [parameter for parameter in command.params if not parameter.hidden],
            path,
        )
        if has_read_options := set(_format_rows(read_options)) <= set(_format_rows(parameters)):
            parameters = [
                parameter
                for parameter in parameters
                if parameter.name not in {option.name for option in read_options}
            ]
        usage += "".join(
            f" {_format_usage(parameter)}" for parameter in parameters if parameter.required
        )
        parts += [
            f"## {path}\n",
            f"```text\n{usage}\n```\n",
            f"{command.help}\n",
            _format_table(parameters),
        ]
        if has_read_options:
            parts.append("It also takes the [reading options](#reading-options).\n")
    parts += [
        "## Reading options\n",
        "[Data](data.md#options) gives the default behaviour of each.\n",
    ]
    return "\n".join([*parts, _format_table(read_options)])


def _format_table(parameters: Iterable[Any]) -> str:
    return "\n".join(
        ["| Parameter | Default | Meaning |", "|---|---|---|", *_format_rows(parameters), ""]
    )


def _format_rows(parameters: Iterable[Any]) -> Iterator[str]:
    for parameter in parameters:
        has_no_default = parameter.default in (None, "") or parameter.default is False
        default = (
            "required" if parameter.required else "" if has_no_default else f"`{parameter.default}`"
        )
        meaning = parameter.help + (
            f" Also read from `{parameter.envvar}`." if parameter.envvar else ""
        )
        cells = (f"`{_format_usage(parameter)}`", default, meaning)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _format_usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    return str(parameter.get_help_record(typer.Context(_ROOT))[0])


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
