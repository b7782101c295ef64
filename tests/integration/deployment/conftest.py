import contextlib

import pytest

from orchestrator.history.database import HISTORY_FILE_NAME, open_history


@pytest.fixture(scope="package")
def shared_deployment(create_deployment):
    with create_deployment({"press": {"node": "pi-1"}, "lathe": {}}) as deployment:
        for node in ("pi-1", "pi-2"):
            deployment.start_agent(node, "--allow-chaos")
        yield deployment


@pytest.fixture
def deployment(shared_deployment):
    """A shared `fogward serve` with two ready agents. A test must undo its changes to it."""
    shared_deployment.wait_until_ready("pi-1", "pi-2")
    return shared_deployment


@pytest.fixture
def history(deployment):
    with contextlib.closing(
        open_history(deployment.state_directory / HISTORY_FILE_NAME)
    ) as database:
        yield database
