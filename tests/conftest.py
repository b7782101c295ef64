import contextlib
import fcntl
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The workers share the cores, and library threads busy-wait for each other.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# With torch and Ray loaded, each full collection scans all of their objects.
gc.set_threshold(100_000)

CHECKOUT = Path(__file__).parents[1]
SLOWEST_FIRST = (
    "integration/deployment",
    "docs",
    "integration/testbed",
    "pipelines/guard",
    "experiments/reproduce",
    "pipelines/training/onnx_import",
    "pipelines/training",
    "fognode/sources",
    "pipelines/adversarial",
)
"""Directories that start first, so that no worker is left running a slow one at the end."""


@pytest.fixture(scope="session")
def public_data():
    """The directory of public datasets, which commands find through FOGWARD_DATA."""
    directory = Path(os.environ.get("FOGWARD_DATA", CHECKOUT.parent / "shared" / "data")).resolve()
    if not directory.is_dir():
        pytest.skip("the public data sets are absent: set FOGWARD_DATA to their directory")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOGWARD_DATA", str(directory))
        yield directory


@pytest.fixture(scope="session")
def run_fogward():
    """Runs the installed command, as a user does."""

    def run(*arguments, cwd=None):
        command = [Path(sys.executable).with_name("fogward"), *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)

    return run


@pytest.fixture(scope="session")
def task_generators(tmp_path_factory):
    """Two simulated machines, trained on the default candidates by the first worker to ask."""
    from experiments.testbed.datasets import MachineDatasets
    from orchestrator.serving.ray_runtime import start_local_ray
    from pipelines.data.dataset import ReadOptions

    temp_directory = tmp_path_factory.getbasetemp()
    bundle_directory = (
        temp_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else temp_directory
    ) / "bundles"
    with bundle_directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.nullcontext() if bundle_directory.exists() else start_local_ray():
            return MachineDatasets.from_source(
                "ajp", ReadOptions(), 0, machine_count=2
            ).build_task_generators(bundle_directory, 1, 0)


@pytest.fixture(scope="session")
def task_generator(task_generators):
    """One machine's `TaskGenerator`, which samples batches of 40 labelled holdout windows."""
    return task_generators["machine-1"]


@pytest.fixture
def batch(task_generator):
    return task_generator.sample_batch(np.random.default_rng(0))


@pytest.fixture(scope="session")
def create_deployment(task_generator, tmp_path_factory):
    """Returns an unstarted `LocalDeployment` in which each machine has a copy of the bundle."""

    from experiments.testbed.launcher import LocalDeployment

    def create(machines, **settings):
        directory = tmp_path_factory.mktemp("plant")
        entries = {}
        for index, (name, entry) in enumerate(machines.items(), 1):
            shutil.copytree(task_generator.bundle.directory, directory / f"bundle-{index}")
            entries[name] = {"bundle": f"bundle-{index}", **entry}
        return LocalDeployment(directory, {"machines": entries, **settings})

    return create


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests by directory, since they share trained bundles and running plants."""
    rank = {CHECKOUT / "tests" / name: index for index, name in enumerate(SLOWEST_FIRST)}
    # The shared plant runs from its first use until its directory ends, so its tests run last.
    shared_plant_paths = {item.path for item in items if "shared_deployment" in item.fixturenames}
    items.sort(
        key=lambda item: (rank.get(item.path.parent, len(rank)), item.path in shared_plant_paths)
    )
    for item in items:
        item.add_marker(pytest.mark.xdist_group("-".join(item.path.parent.parts[-2:])))
