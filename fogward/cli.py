"""The `fogward` entry point: registers the commands and maps input errors to exit status 2."""

import io
import sqlite3
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, override

import typer
from typer.core import TyperGroup

from fognode.wire.errors import PlantError
from fognode.wire.version import VERSION
from fogward.commands import (
    agent,
    api_key,
    attack,
    backtest,
    backup,
    campaign,
    data,
    demo,
    deploy,
    diagnoser,
    explain,
    harden,
    import_model,
    inject,
    metrics,
    notify,
    operator_actions,
    peers,
    predict,
    rebaseline,
    report,
    reproduce,
    results,
    serve,
    status,
    train,
)
from pipelines.errors import InputError

_PLANT_SECTION = "Run a plant"
_COMMANDS_BY_SECTION: dict[str, dict[str, Callable[..., None]]] = {
    "Get started": {"demo": demo.run_demo_command, "data": data.app},
    "Build and test a bundle": {
        "train": train.run_train,
        "import": import_model.run_import,
        "predict": predict.run_predict,
        "check": predict.run_check,
        "backtest": backtest.run_backtest,
        "rebaseline": rebaseline.run_rebaseline,
        "attack": attack.run_attack,
        "harden": harden.run_harden,
    },
    _PLANT_SECTION: {
        "serve": serve.run_serve,
        "reload": operator_actions.run_reload,
        "deploy": deploy.run_deploy,
        "rollback": operator_actions.run_rollback,
        "token": peers.create_token,
        "revoke": peers.revoke_peer,
        "api-key": api_key.app,
        "drain": peers.drain_node,
        "agent": agent.run_agent,
        "join": agent.run_join,
        "status": status.run_status,
        "explain": explain.run_explain,
        "alarm": operator_actions.alarm_app,
        "channel": operator_actions.channel_app,
        "label": operator_actions.run_label,
        "results": results.run_results,
        "inject": inject.run_inject,
        "notify": notify.send_test_notification,
        "backup": backup.run_backup,
        "restore": backup.run_restore,
    },
    "Measure resilience and performance": {
        "campaign": campaign.app,
        "report": report.run_report,
        "metrics": metrics.run_metrics,
        "diagnoser": diagnoser.app,
        "reproduce": reproduce.run_reproduce,
        "bench": reproduce.run_bench,
    },
}
"""Each command's function, or its group of subcommands, in the order of `fogward --help`."""


class SectionedHelpGroup(TyperGroup):
    """Lists commands under section headings, with descriptions wrapped and not truncated."""

    @override
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {"Commands": self.commands} if ctx.parent else _COMMANDS_BY_SECTION
        for heading, names in sections.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name, (self.commands[name].help or "").partition("\n\n")[0])
                        for name in names
                    ]
                )


app = typer.Typer(
    cls=SectionedHelpGroup,
    description="Keep a plant's fault-diagnosis models accurate when sensors, models, nodes or "
    "links fail.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in _COMMANDS_BY_SECTION.values():
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, cls=SectionedHelpGroup, no_args_is_help=True)
        else:
            app.command(name)(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fogward {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            description="Show the version and exit.",
        ),
    ] = False,
) -> None:
    pass


_DISK_FULL_ERROR_NAMES = "SQLITE_FULL", "SQLITE_IOERR_SHMOPEN", "SQLITE_IOERR_SHMSIZE"
"""SQLite reports the last two as "disk I/O error", which would suggest a corrupt file."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fogward")
    except (InputError, OSError, sqlite3.OperationalError) as error:
        sqlite_error_name = getattr(error.__cause__ or error, "sqlite_errorname", None)
        _exit_with_error(
            "the disk is full: free some disk space and retry"
            if sqlite_error_name in _DISK_FULL_ERROR_NAMES
            else str(error)
        )
    except PlantError as error:
        _exit_with_error(error.message)
    except ModuleNotFoundError as error:
        extra = _get_required_extra(sys.argv[1:])
        _exit_with_error(
            f"this command requires {error.name}, which is in the {extra} extra. "
            f"In Fogward's checkout, run: pip install '.[{extra}]'"
        )


def _get_required_extra(arguments: list[str]) -> str:
    """Return the smallest extra that covers every dependency of the command in `arguments`."""
    if arguments[0] in ("predict", "check", "metrics") or arguments[:2] == ["data", "show"]:
        return "files"
    return "serve" if arguments[0] in _COMMANDS_BY_SECTION[_PLANT_SECTION] else "cloud"


def _exit_with_error(message: str) -> NoReturn:
    print(f"fogward: {message}", file=sys.stderr)
    sys.exit(2)
