"""Tests Fogward as installed outside the checkout.

`make check-installs` builds the environments in $FOGWARD_CHECKS/installs, and then runs this file.
"""

import functools
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from experiments.testbed.launcher import start_process, stop_process
from tests.waiting import wait_until

INSTALLS_DIRECTORY = Path(os.environ["FOGWARD_CHECKS"], "installs").resolve()
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

LOWEST_VERSION_TESTS = [
    "tests/experiments/campaign/test_campaign_file.py",
    "tests/pipelines/data/test_arrays_and_directories.py",
    "tests/pipelines/data/test_dialects.py",
    "tests/pipelines/data/test_options.py",
    "tests/docs/test_tutorials.py::test_campaign_tutorial_passes_its_gates",
    "tests/docs/test_tutorials.py::test_agents_tutorial_on_one_host_raises_alarm",
    "tests/pipelines/training/onnx_import/test_converters.py::test_module_with_fft_is_exported",
    "tests/fognode/sources/test_mqtt.py::test_mqtt_tls_login_connects_or_reports_cause_without_password",
    "tests/pipelines/training/test_search.py::test_export_pipeline_every_classifier_is_accurate",
]

PRINT_NODE_SCRIPT = """
import sys, numpy
from fogward import Client
with Client.join(sys.argv[1], sys.argv[2]) as client:
    print(client.predict("press", numpy.load("run/bundles/machine-1/reference.npz")["x"][:40]).node)
"""


def run_installed(install, program, *arguments, cwd, expected_status=0):
    """Run `program` from `install`. Return stdout, or stderr if `expected_status` is nonzero."""
    command = [INSTALLS_DIRECTORY / install / "bin" / program, *arguments]
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result.stderr if expected_status else result.stdout.strip()


@pytest.fixture(scope="module")
def run_demo(tmp_path_factory):
    """Return a function that runs an install's demo once, next to same-named user packages."""

    @functools.cache
    def run_in_new_directory(install):
        directory = tmp_path_factory.mktemp(install)
        for package in ("pipelines", "experiments"):
            (directory / package).mkdir()
            (directory / package / "__init__.py").write_text("raise ImportError('wrong package')")
        run_installed(install, "fogward", "demo", "--out", "run", "--budget", "1", cwd=directory)
        return directory

    return run_in_new_directory


@pytest.fixture(scope="module")
def demo_directory(run_demo):
    return run_demo("wheel-cloud")


@pytest.fixture(scope="module")
def running_plant(demo_directory):
    plant_path = demo_directory / "plant.yaml"
    plant_path.write_text("listen: 127.0.0.1:0\nmachines: {press: {bundle: run/bundles/machine-1}}")
    process = start_process(
        [INSTALLS_DIRECTORY / "wheel-cloud/bin/fogward", "serve", plant_path],
        demo_directory / "log",
        subprocess.PIPE,
    )
    assert process.stdout.readline().startswith(b"ready")
    yield
    stop_process(process)


@pytest.mark.parametrize("install", ["wheel", "git", "wheel-cloud", "git-cloud", "lowest"])
def test_packages_are_imported_from_the_install(install, tmp_path):
    packages = "fogward, fognode, orchestrator, pipelines, experiments"
    code = f"import {packages}; print(*(p.__file__ for p in ({packages})), sep='\\n')"
    for path in run_installed(install, "python", "-c", code, cwd=tmp_path).splitlines():
        assert Path(path).is_relative_to(INSTALLS_DIRECTORY / install)


@pytest.mark.parametrize("install", ["wheel-cloud", "git-cloud"])
def test_demo_passes_outside_the_checkout(install, run_demo):
    run_directory = run_demo(install) / "run"
    assert json.loads((run_directory / "summary.json").read_text())["verdict"] == "pass"
    assert (run_directory / "report.html").is_file()


def test_wheel_contains_every_tracked_package_file():
    (wheel,) = (INSTALLS_DIRECTORY / "dist").glob("*.whl")
    command = ["git", "ls-files", "fogward", "experiments", "orchestrator", "fognode", "pipelines"]
    tracked_files = subprocess.check_output(
        command, cwd=INSTALLS_DIRECTORY / "source", text=True
    ).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert set(tracked_files) - set(archive.namelist()) == set()


@pytest.mark.parametrize("install", ["wheel", "git"])
def test_base_install_runs_agent_and_client(install, demo_directory, running_plant):
    def create_token(name, role):
        arguments = "token", "--state", "state", "--name", name, "--role", role
        return run_installed("wheel-cloud", "fogward", *arguments, cwd=demo_directory)

    def is_agent_ready():
        status = json.loads(
            run_installed(
                install, "fogward", "status", "--state", client_name, "--json", cwd=demo_directory
            )
        )
        return (install, "ready") in [(node["name"], node["state"]) for node in status["nodes"]]

    find_extras_script = (
        "from importlib.util import find_spec; print(find_spec('ray'), find_spec('torch'))"
    )
    assert (
        run_installed(install, "python", "-c", find_extras_script, cwd=demo_directory)
        == "None None"
    )
    client_name = f"client-{install}"
    client_token = create_token(client_name, "client")
    run_installed(
        install, "fogward", "join", client_token, "--state", client_name, cwd=demo_directory
    )
    command = [
        INSTALLS_DIRECTORY / install / "bin/fogward",
        "agent",
        "--state",
        demo_directory / install,
    ]
    agent = start_process(
        [*command, "--join", create_token(install, "agent")], demo_directory / "log"
    )
    try:
        wait_until(is_agent_ready)
        assert (
            run_installed(
                install,
                "python",
                "-c",
                PRINT_NODE_SCRIPT,
                client_token,
                client_name,
                cwd=demo_directory,
            )
            == install
        )
    finally:
        stop_process(agent)


@pytest.mark.parametrize(
    ("command_line", "extra"),
    [
        ("data show table.csv", "files"),
        ("serve table.csv", "serve"),
        ("train table.csv --out bundle", "cloud"),
    ],
)
def test_command_with_missing_extra_names_the_extra(command_line, extra, tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    error_output = run_installed(
        "wheel", "fogward", *command_line.split(), cwd=tmp_path, expected_status=2
    )
    assert f"pip install '.[{extra}]'" in error_output


def test_selected_tests_pass_with_lowest_dependency_versions():
    print(
        run_installed(
            "lowest",
            "python",
            "-m",
            "pytest",
            "-q",
            *LOWEST_VERSION_TESTS,
            cwd=INSTALLS_DIRECTORY / "source",
        )
    )
