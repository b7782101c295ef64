import contextlib
import shutil

import numpy as np
import pytest

from experiments.testbed.ground_truth import RunParameters
from experiments.testbed.local_testbed import start_local_testbed
from experiments.testbed.washout import run_all_washouts
from orchestrator.history.database import HISTORY_FILE_NAME, open_history
from orchestrator.mitigation.policy_registry import resolve_policy


@pytest.fixture(scope="module")
def user_directory(tmp_path_factory, task_generators):
    """A user's directory, with a bundle, held-out data and packages named like Fogward's."""
    directory, task_generator = (
        tmp_path_factory.mktemp("user_directory"),
        task_generators["machine-1"],
    )
    (directory / "home").mkdir()
    for package in ("pipelines", "experiments"):
        (directory / package).mkdir()
        (directory / package / "__init__.py").write_text("IS_USER_PACKAGE = True")
    shutil.copytree(task_generator.bundle.directory, directory / "bundle")
    batches = [task_generator.sample_batch(rng) for rng in np.random.default_rng(0).spawn(8)]
    np.savez(
        directory / "holdout.npz",
        x=np.concatenate([batch.windows for batch in batches]),
        y=np.array(task_generator.bundle.classes)[
            np.concatenate([batch.true_classes for batch in batches])
        ],
        channels=task_generator.bundle.channels,
    )
    return directory


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def shared_testbed(task_generators, tmp_path_factory):
    policies = list(map(resolve_policy, ("none", "fair", "default")))
    # With a planned scenario, results include the diagnoser's inputs, as in a campaign.
    parameters = RunParameters("ajp (simulated)", has_standby=True, planned_scenario_count=1)
    with start_local_testbed(
        task_generators, policies, parameters, tmp_path_factory.mktemp("run")
    ) as testbed:
        yield testbed


@pytest.fixture
def testbed(shared_testbed, rng):
    run_all_washouts(shared_testbed, rng, 1)
    return shared_testbed


@pytest.fixture
def history(testbed):
    with contextlib.closing(open_history(testbed.run_directory / HISTORY_FILE_NAME)) as database:
        yield database
