"""Static checks of the deployment files. `make check-images` and its siblings execute them."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from itertools import chain
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ruamel.yaml import YAML

from fognode.yaml_loader import read_settings_file
from fogward.cli import app
from orchestrator.serving.plant_schema import PlantSettings

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
UNITS = sorted((DEPLOY / "systemd").glob("*.service"))
DOCKERFILE = (CHECKOUT / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]

IMPORT_WITHOUT_MODULES_SCRIPT = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import orchestrator, fogward.cli, orchestrator.monitoring.plant_report.rendering
for module in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
    importlib.import_module(module.name)
"""


def read_service_section(unit):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read(unit)
    return parser["Service"]


def iter_installed_names(requirement):
    """Yield the name of `requirement` and of its transitive dependencies, for its extras only."""
    parsed = Requirement(requirement)
    yield canonicalize_name(parsed.name)
    for dependency in map(Requirement, requires(parsed.name) or ()):
        if not dependency.marker or any(
            dependency.marker.evaluate({"extra": extra}) for extra in {"", *parsed.extras}
        ):
            yield from iter_installed_names(f"{dependency.name}[{','.join(dependency.extras)}]")


def test_deployment_files_commands_parse_with_cli():
    compose = YAML(typ="safe").load(CHECKOUT / "compose.yaml")
    unit_commands = [shlex.split(read_service_section(unit)["ExecStart"]) for unit in UNITS]
    commands = [
        *map(json.loads, re.findall(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)),
        *(words[1:] for words in unit_commands if words[0].endswith("/fogward")),
        compose["services"]["orchestrator"]["healthcheck"]["test"][2:],
    ]
    assert len(commands) == 5
    for name, *words in commands:
        command = typer.main.get_command(app).commands[name]
        parser = command.make_parser(command.make_context(name, [], resilient_parsing=True))
        parser.ctx.resilient_parsing = False
        _, unparsed, _ = parser.parse_args([word for word in words if not word.startswith("$")])
        assert unparsed == []
        assert "--join" not in words


def test_constraints_pin_every_declared_requirement_to_an_allowed_version():
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []
    pins = dict(line.split("==") for line in lines)
    assert len(pins) == len(lines)
    declared = chain(
        PYPROJECT["build-system"]["requires"],
        PYPROJECT["project"]["dependencies"],
        *EXTRAS.values(),
        *PYPROJECT["dependency-groups"].values(),
    )
    for requirement in map(Requirement, declared):
        name = canonicalize_name(requirement.name)
        if name != "fogward" and (not requirement.marker or requirement.marker.evaluate()):
            assert name in pins, f"{name} has no pin: run make constraints"
            assert pins[name] in requirement.specifier, f"{requirement}: run make constraints"


def test_python_version_is_equal_in_every_file():
    version = (CHECKOUT / ".python-version").read_text().strip()
    workflow = (CHECKOUT / "examples" / "resilience.yml").read_text()
    assert PYPROJECT["project"]["requires-python"] == f">={version}"
    assert PYPROJECT["tool"]["mypy"]["python_version"] == version
    assert PYPROJECT["tool"]["ruff"]["target-version"] == f"py{version.replace('.', '')}"
    assert f"ARG BASE=python:{version}-" in DOCKERFILE
    assert f'python-version: "{version}"' in workflow


def test_example_plant_file_matches_compose_file():
    plant = read_settings_file(DEPLOY / "plant.yaml", PlantSettings)
    services = YAML(typ="safe").load(CHECKOUT / "compose.yaml")["services"]
    host, port = plant.advertise.split(":")
    assert plant.listen.endswith(f":{port}")
    assert services[host]["ports"] == [f"${{FOGWARD_PUBLISH:-127.0.0.1}}:{port}:{port}"]
    assert f"{host}:{plant.state}" in services[host]["volumes"]
    for entry in services.values():
        assert f"FROM runtime AS {entry['build']['target']}\n" in DOCKERFILE


def test_dockerignore_includes_only_packages_and_metadata():
    rules = re.findall(r"^[^#\n].*", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE)
    packages = {
        pattern.rstrip("*")
        for pattern in PYPROJECT["tool"]["setuptools"]["packages"]["find"]["include"]
    }
    assert rules[0] == "*"
    included = {rule[1:] for rule in rules if rule[0] == "!"}
    assert included == {*packages, "pyproject.toml", "constraints.txt", "README.md", "LICENSE"}


def test_serve_extra_imports_orchestrator_without_torch():
    requirements = [*PYPROJECT["project"]["dependencies"], *EXTRAS["serve"], *EXTRAS["files"]]
    requirements += EXTRAS["notify"]
    installed = {
        name
        for requirement in requirements
        if not requirement.startswith("fogward")
        for name in iter_installed_names(requirement)
    }
    installed.add("fogward")
    absent_modules = [
        module
        for module, names in packages_distributions().items()
        if not installed & set(map(canonicalize_name, names))
        and module.isidentifier()
        and module not in sys.stdlib_module_names
        and module != "colorama"  # Ray carries its own copy, which is seen once Ray is imported.
    ]
    assert {"torch", "sklearn", "matplotlib"} <= set(absent_modules)
    subprocess.run(
        [sys.executable, "-c", IMPORT_WITHOUT_MODULES_SCRIPT, *absent_modules], check=True
    )


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_units_pass_verify_and_security_checks(tmp_path):
    for unit in UNITS:
        unit_text = re.sub(r"(?m)^ExecStart=\S+", f"ExecStart={sys.executable}", unit.read_text())
        (tmp_path / unit.name).write_text(unit_text)
    unit_paths = sorted(tmp_path.iterdir())
    verification = subprocess.run(
        ["systemd-analyze", "verify", *unit_paths], capture_output=True, text=True
    )
    assert (verification.returncode, "fogward" in verification.stderr) == (0, False), (
        verification.stderr
    )
    security = ["systemd-analyze", "security", "--offline=true", "--threshold=25"]
    for unit_path in unit_paths:
        subprocess.run([*security, unit_path], check=True, capture_output=True)
        assert (
            read_service_section(unit_path)["Restart"],
            read_service_section(unit_path)["User"],
        ) == ("always", "fogward")
