"""Runs a plant on this host with `fogward serve`, join tokens and `fogward agent`.

Campaigns, the demo, the pytest fixture, the soak, the benchmarks and the tests all use it. Every
process that it starts exits when the launching process does.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from fognode.wire import retry
from fognode.wire.errors import PlantError
from fognode.wire.state_directory import PeerRole, get_public_address_path
from fognode.wire.task_client import TaskClient
from fognode.wire.v1 import fogward_pb2 as pb
from orchestrator.serving.peer_registry import PeerRegistry

Process = subprocess.Popen[bytes]

# -P keeps a user's own `pipelines/` off the import path.
RUN_MODULE_COMMAND = (sys.executable, "-P", "-m")
FOGWARD_COMMAND = (*RUN_MODULE_COMMAND, "fogward")
WAIT_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = 20.0


def wait_until[T](condition: Callable[[], T | None], description: str) -> T:
    """Return the first truthy value of `condition`, with a timeout that only stops a hang."""
    return retry.wait_until(condition, description, WAIT_TIMEOUT_S, interval_s=0.02)


def start_process(
    command: Sequence[str],
    log_path: Path,
    stdout: int | None = None,
    environment: Mapping[str, str] | None = None,
) -> Process:
    """Start `serve` or an agent, tethered to this process. `environment` extends `os.environ`."""
    with log_path.open("ab") as log_file:
        return subprocess.Popen(
            [*command, "--tether"],
            stdin=subprocess.PIPE,
            stdout=stdout or log_file,
            stderr=log_file,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )


def stop_process(process: Process) -> None:
    process.send_signal(signal.SIGCONT)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_S)
    process.kill()
    with process:  # Closes its pipes, and reaps it.
        pass


class LocalDeployment:
    """A `fogward serve` process, started on entry, and the agents that are added to it."""

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, Any],
        *,
        log_directory: Path | None = None,
        serve_options: Sequence[str] = (),
        serve_environment: Mapping[str, str] | None = None,
    ) -> None:
        """Write `settings` as the plant file. That file and the state directories go in
        `directory`.

        The logs go there too, unless `log_directory` is set.
        """
        self.directory = directory.resolve()
        self._log_directory = log_directory or self.directory
        self._serve_options, self._serve_environment = serve_options, serve_environment
        self.plant_file = self.directory / "plant.yaml"
        self.state_directory = self.directory / "state"
        self.agent_processes: dict[str, Process] = {}
        self._stack = contextlib.ExitStack()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.plant_file.write_text(json.dumps({"listen": "127.0.0.1:0", **settings}, default=str))

    def __enter__(self) -> Self:
        with self._stack:
            self._stack.callback(self._stop_agents)
            self.start_serve()
            self._stack.callback(lambda: stop_process(self.serve_process))
            self.client = self._stack.enter_context(TaskClient(self.state_directory))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def address(self) -> str:
        return get_public_address_path(self.state_directory).read_text()

    def start_serve(self) -> None:
        """Start `fogward serve`, and wait for its `ready` line."""
        command = [*FOGWARD_COMMAND, "serve", str(self.plant_file), *self._serve_options]
        self.serve_process = start_process(
            command, self._get_log_path("serve"), subprocess.PIPE, self._serve_environment
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(stop_process, self.serve_process)
            if not (
                self.serve_process.stdout
                and self.serve_process.stdout.readline().startswith(b"ready")
            ):
                raise ChildProcessError(f"serve did not start: {self.read_log('serve')[-2000:]}")
            on_failure.pop_all()

    def create_token(
        self, name: str, role: PeerRole = PeerRole.AGENT, address: str | None = None
    ) -> str:
        with PeerRegistry(self.state_directory) as registry:
            return registry.create_join_token(role, name, address or self.address, WAIT_TIMEOUT_S)

    def start_agent(
        self,
        name: str,
        *options: str,
        address: str | None = None,
        command_prefix: Sequence[str] = (),
    ) -> Process:
        """Start or restart the agent `name`. On its first start it joins the plant at `address`.

        `command_prefix` is a wrapper command, such as `ip netns exec NAME`.
        """
        state_directory = self.directory / name
        if not state_directory.exists():
            options = "--join", self.create_token(name, address=address), *options
        command = [
            *command_prefix,
            *FOGWARD_COMMAND,
            "agent",
            "--state",
            str(state_directory),
            *options,
        ]
        if name in self.agent_processes:
            stop_process(self.agent_processes[name])
        self.agent_processes[name] = start_process(command, self._get_log_path(name))
        return self.agent_processes[name]

    def get_status(self) -> pb.PlantStatus:
        return self.client.get_plant_state(WAIT_TIMEOUT_S, wait_for_ready=True)

    def wait_until_ready(self, *nodes: str) -> None:
        """Wait until `nodes` and the cloud node are ready and not quarantined.

        `nodes` defaults to every running agent.
        """
        running_agents = [
            name for name, agent in self.agent_processes.items() if agent.poll() is None
        ]

        def are_nodes_ready() -> bool:
            with contextlib.suppress(PlantError):  # The gateway may be killed during the call.
                return {"cloud", *(nodes or running_agents)} <= {
                    node.name
                    for node in self.get_status().nodes
                    if node.state == "ready" and not node.quarantined
                }
            return False

        wait_until(are_nodes_ready, f"the readiness of {', '.join(nodes or running_agents)}")

    def find_actor_process(self, class_name: str) -> psutil.Process | None:
        """Return the process of the Ray actor of `class_name`, such as `GatewayActor`, or None."""
        for child in psutil.Process(self.serve_process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(child.cmdline()).startswith(f"ray::{class_name}"):
                    return child
        return None

    def read_log(self, name: str) -> str:
        return self._get_log_path(name).read_text()

    def _stop_agents(self) -> None:
        for agent in self.agent_processes.values():
            stop_process(agent)

    def _get_log_path(self, process_name: str) -> Path:
        return self._log_directory / f"{process_name}.log"
