"""Conventions that hold for every command: help, version, completion, state and durations."""

import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fognode.wire.version import VERSION
from fogward.cli import app
from fogward.durations import parse_duration
from fogward.options import parse_time_range
from pipelines.errors import InputError

ROOT_COMMAND = typer.main.get_command(app)


def walk_commands(command=ROOT_COMMAND, command_path=()):
    yield command_path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from walk_commands(subcommand, (*command_path, name))


COMMANDS = dict(walk_commands())
OPTIONS = [
    (command_path, parameter)
    for command_path, command in COMMANDS.items()
    for parameter in command.params
    if parameter.param_type_name == "option"
]


def parse_option(command_path, flag, *values):
    """Return the value that the command's function would receive for `flag`."""
    command = COMMANDS[command_path]
    (option,) = (parameter for parameter in command.params if flag in parameter.opts)
    context = typer.Context(command)
    provided = {option.name: values[0]} if values else {}
    return option.handle_parse_result(context, provided, [])[0]


@pytest.mark.parametrize("command_path", COMMANDS, ids=" ".join)
def test_short_help_shows_complete_descriptions(command_path):
    result = CliRunner().invoke(app, [*command_path, "-h"])
    assert result.exit_code == 0
    text = "".join(result.stdout.split())
    assert "".join(COMMANDS[command_path].help.split()) in text
    for name, subcommand in getattr(COMMANDS[command_path], "commands", {}).items():
        assert name + "".join(subcommand.help.partition("\n\n")[0].split()) in text


def test_root_help_lists_commands_in_sections():
    sections = CliRunner().invoke(app, ["--help"]).stdout.split("\n\n")
    (plant_section,) = (section for section in sections if section.startswith("Run a plant:"))
    assert "\n  serve " in plant_section
    assert "\n  train " not in plant_section


def test_version_prints_package_version(run_fogward):
    result = run_fogward("--version")
    assert (result.returncode, result.stdout) == (0, f"fogward {VERSION}\n")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fogward", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "typer" in packages
    heavy = {"grpc", "numpy", "onnxruntime", "pandas", "pydantic", "ray", "rich", "scipy", "torch"}
    assert packages & heavy == set()


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("predict bundle data.csv", "files"),
        ("results --state state", "serve"),
        ("train data.csv --out bundle", "cloud"),
    ],
)
def test_missing_library_names_the_extra_of_the_command(arguments, extra, tmp_path):
    script = "import sys; sys.modules['numpy'] = None; from fogward.cli import main; main()"
    command = [sys.executable, "-c", script, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"pip install '.[{extra}]'" in result.stderr


def test_bash_completes_commands_subcommands_and_options(tmp_path):
    script = """
    eval "$(fogward --show-completion)"
    function=$(complete -p fogward | sed 's/.*-F \\([^ ]*\\).*/\\1/')
    for line in "fogward reb" "fogward data f" "fogward train --bu"; do
        COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $function fogward; echo "${COMPREPLY[@]}"
    done
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path)}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["rebaseline", "fetch", "--budget"], result.stderr


def test_every_state_option_defaults_to_environment(monkeypatch):
    monkeypatch.setenv("FOGWARD_STATE", "from-environment")
    commands = [command_path for command_path, option in OPTIONS if "--state" in option.opts]
    assert {("agent",), ("join",), ("status",), ("restore",)} <= set(commands)
    for command_path in commands:
        assert parse_option(command_path, "--state") == Path("from-environment"), command_path
        assert parse_option(command_path, "--state", "explicit") == Path("explicit"), command_path


def test_every_duration_option_takes_units_and_rejects_invalid_values():
    assert [
        command_path for command_path, option in OPTIONS if option.metavar in ("S", "SECONDS")
    ] == []
    flags = [
        (command_path, option.opts[0])
        for command_path, option in OPTIONS
        if option.metavar == "DURATION"
    ]
    assert {flag for _, flag in flags} >= {"--budget", "--delta", "--for", "--period", "--valid"}
    for command_path, flag in flags:
        assert (
            parse_option(command_path, flag, "2m") == parse_option(command_path, flag, "120") == 120
        )
        for value, message in (("nan", "not a duration"), ("-1s", "below the minimum")):
            with pytest.raises(typer.BadParameter, match=message):
                parse_option(command_path, flag, value)


@pytest.mark.parametrize(
    ("command_path", "flag", "value", "message"),
    [
        (("train",), "--budget", "500ms", "below the minimum of 1 s"),
        (("predict",), "--period", "0", "below the minimum of 1e-06 s"),
        (("token",), "--valid", "32d", "above the maximum of 2,678,400 s"),
    ],
)
def test_duration_outside_option_limits_is_rejected(command_path, flag, value, message):
    with pytest.raises(typer.BadParameter, match=message):
        parse_option(command_path, flag, value)


@pytest.mark.parametrize(
    ("text", "expected_s"),
    [
        ("90", 90),
        ("1e-3", 0.001),
        ("0", 0),
        ("9ms", 0.009),
        ("90s", 90),
        ("15 min", 900),
        ("1.5h", 5400),
        ("7d", 604_800),
        ("2w", 1_209_600),
    ],
)
def test_parse_duration_returns_seconds(text, expected_s):
    assert parse_duration(text) == expected_s


@pytest.mark.parametrize("text", ["", "m", "inf", "Inf", "NaN", "sNaN", "1e999", "2y", "1h30m"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


def test_since_takes_an_age_and_reads_a_bare_number_as_a_date():
    before = time.time()
    assert before - 5400 <= parse_time_range("1.5h", None)[0] <= time.time() - 5400
    assert parse_time_range("20310517", None)[0] == datetime(2031, 5, 17).timestamp()
    for text in ("90", "-5m", "inf"):
        with pytest.raises(InputError, match="--since"):
            parse_time_range(text, None)
