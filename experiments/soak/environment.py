"""The plant under test: `serve`, three agents and a client, with their proxies and disks."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from experiments.soak import run_files
from experiments.soak.disks import TmpfsDisk, mount_tmpfs
from experiments.soak.schedule import AGENTS, CLIENT, PREFERRED_NODES, SERVE
from experiments.testbed.launcher import RUN_MODULE_COMMAND, LocalDeployment, stop_process
from experiments.testbed.network_proxy import ShapingProxy, run_shaping_proxies
from fognode.wire.enrolment import join_plant
from fognode.wire.errors import PlantError
from fognode.wire.state_directory import PeerRole
from fognode.wire.v1 import fogward_pb2 as pb

_DISK_MEGABYTES, _TASKS_PER_MEGABYTE = 64, 1000
_WINDOW_STORE_MEGABYTES = 6


@dataclass(frozen=True)
class SoakEnvironment:
    deployment: LocalDeployment
    client_process: subprocess.Popen[bytes]
    proxies: dict[str, ShapingProxy]
    disks: dict[str, TmpfsDisk]

    def request_tasks(self, total_count: int, node: str = "") -> tuple[int, int]:
        """Tell the client to send tasks until it has sent `total_count`, the new ones to `node`.

        Returns the number of tasks sent so far and the number of pending submissions.
        """
        assert self.client_process.stdin
        assert self.client_process.stdout
        self.client_process.stdin.write(f"{total_count} {node}\n".encode())
        self.client_process.stdin.flush()
        if not (reply := self.client_process.stdout.readline()):
            raise ChildProcessError("the load client has exited")
        sent_count, pending_count = map(int, reply.split())
        return sent_count, pending_count

    def find_process(self, name: str) -> psutil.Process | None:
        process = self._get_child_processes().get(name)
        return psutil.Process(process.pid) if process else self.deployment.find_actor_process(name)

    def sample_processes(self, log: run_files.JsonLinesLog, sent_count: int) -> None:
        """Log the heap size, thread count and open file count of every process, Ray's included."""
        names = {process.pid: name for name, process in self._get_child_processes().items()}
        descendants = psutil.Process(self.deployment.serve_process.pid).children(recursive=True)
        for pid in (*names, *(descendant.pid for descendant in descendants)):
            with contextlib.suppress(psutil.Error, IndexError):
                process = psutil.Process(pid)
                memory = process.memory_info()
                log.write_entry(
                    name=names.get(pid) or _get_process_name(process.cmdline()),
                    pid=pid,
                    tasks=sent_count,
                    # Shared pages are mapped files, which the kernel may evict at any time.
                    bytes=memory.rss - memory.shared,
                    threads=process.num_threads(),
                    files=process.num_fds(),
                )

    def get_status(self) -> pb.PlantStatus:
        """Return the plant's status, or an empty status while the gateway is down."""
        with contextlib.suppress(PlantError):
            return self.deployment.client.get_plant_state(timeout_s=5)
        return pb.PlantStatus()

    def get_node_state(self, node: str) -> str | None:
        return next(
            (status.state for status in self.get_status().nodes if status.name == node), None
        )

    def _get_child_processes(self) -> dict[str, subprocess.Popen[bytes]]:
        return {
            SERVE: self.deployment.serve_process,
            CLIENT: self.client_process,
            **self.deployment.agent_processes,
        }


@contextlib.contextmanager
def start_environment(run_directory: Path, task_count: int) -> Iterator[SoakEnvironment]:
    """Start the plant, and on exit copy its history and logs to `run_directory`.

    The calling process must be in a private mount namespace.
    """
    machines = {
        name: {"bundle": run_directory / run_files.BUNDLES_DIRECTORY / name, "node": node}
        for name, node in PREFERRED_NODES.items()
    }
    settings = {"machines": machines, "retention": {"window_megabytes": _WINDOW_STORE_MEGABYTES}}
    deployment = LocalDeployment(run_directory / "plant", settings)
    with contextlib.ExitStack() as stack:
        state_megabytes = _DISK_MEGABYTES + task_count // _TASKS_PER_MEGABYTE
        disks = {
            SERVE: stack.enter_context(mount_tmpfs(deployment.state_directory, state_megabytes))
        }
        for name in AGENTS:
            disks[name] = stack.enter_context(
                mount_tmpfs(deployment.directory / name, _DISK_MEGABYTES)
            )
        stack.callback(_save_history_and_logs, deployment, run_directory)
        stack.enter_context(deployment)
        proxies = stack.enter_context(run_shaping_proxies(deployment.address, [*AGENTS, CLIENT]))
        for name, proxy in proxies.items():
            role = PeerRole.CLIENT if name == CLIENT else PeerRole.AGENT
            join_plant(
                deployment.create_token(name, role, proxy.address),
                deployment.directory / name,
                role,
            )
        for name in AGENTS:
            deployment.start_agent(name)
        arguments = run_directory, deployment.directory / CLIENT
        command = [*RUN_MODULE_COMMAND, "experiments.soak.load_client", *map(str, arguments)]
        client_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.callback(stop_process, client_process)
        deployment.wait_until_ready()
        yield SoakEnvironment(deployment, client_process, proxies, disks)


def _save_history_and_logs(deployment: LocalDeployment, run_directory: Path) -> None:
    for pattern, target_directory in (
        (f"{run_files.HISTORY_FILE}*", run_directory),
        ("*.log*", deployment.directory),
    ):
        for path in deployment.state_directory.glob(pattern):
            shutil.copy(path, target_directory)


def _get_process_name(command: list[str]) -> str:
    """Return an actor's class name, or the program or script name of another Ray process."""
    if command[0].startswith("ray::"):
        return command[0].removeprefix("ray::").partition(".")[0]
    is_python = Path(command[0]).name.startswith("python")
    arguments = command[1:] if is_python else command
    return Path(next(argument for argument in arguments if not argument.startswith("-"))).name
