"""Imports, starts and connects to Ray. Every other module imports `ray` from here.

By default, a Ray head queries cloud metadata addresses, posts usage reports and listens on the
host's external address. Some of the settings that prevent this are read when Ray is imported.
"""

import contextlib
import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
    # Ray forks to start its programs, and gRPC's fork handlers can crash the child before its exec.
    GRPC_ENABLE_FORK_SUPPORT="0",
)

import psutil
import ray

from orchestrator.serving.addresses import normalize_address
from pipelines.errors import InputError, Setting

__all__ = [
    "connect_to_ray",
    "get_local_ray_credentials",
    "list_live_nodes",
    "parallel_map",
    "ray",
    "start_local_ray",
    "wait_for_ray_node_failure",
]

_OBJECT_STORE_BYTES = 1 << 30
_CONNECT_TIMEOUT_S = 3
_NODE_POLL_INTERVAL_S = 1.0
# At Ray's default niceness of 15, any busy process would starve the gateway.
_WORKER_PRIORITY_ENVIRONMENT = {"RAY_worker_niceness": "0"}
# Ray caches its token for the life of the process, so every local cluster uses the same one.
_AUTH_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def start_local_ray() -> Iterator[None]:
    """Run a private Ray on loopback for the block, unless this process already has one.

    Its processes get a temporary HOME, whose `ray_bootstrap_config.yaml` prevents the metadata
    requests. That is also their working directory, because Ray adds it to their import path and a
    user's directory may hold a `pipelines/` package. Pass absolute paths to actors and tasks.
    """
    if ray.is_initialized():
        yield
        return
    # Ray's socket paths must fit in 107 bytes, which a user's TMPDIR may not allow.
    home_directory = os.path.realpath(tempfile.mkdtemp(prefix="fogward-", dir="/tmp"))
    cleanup_command = [
        sys.executable,
        "-P",
        "-m",
        "orchestrator.serving.ray_cleanup",
        home_directory,
    ]
    with subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True):
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home_directory,
            "PYTHONUSERBASE": site.getuserbase(),
            # Ray's memory monitor would kill the gateway when any process exhausts memory.
            "RAY_memory_monitor_refresh_ms": "0",
            **_AUTH_ENVIRONMENT,
            **_WORKER_PRIORITY_ENVIRONMENT,
        }
        try:
            with _override_environment(environment), contextlib.chdir(home_directory):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=home_directory,
                )
            yield
        finally:
            ray.shutdown()


def get_local_ray_credentials() -> tuple[str | None, dict[str, str]]:
    """Return the address and the environment with which a child process joins this process's Ray.

    The address is None, and the environment empty, if no Ray is running.
    """
    if not ray.is_initialized():
        return None, {}
    return ray.get_runtime_context().gcs_address, dict(_AUTH_ENVIRONMENT)


@contextlib.contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the block, then restore their previous values.

    `ray.init` has no parameter for its token or for the environment of the processes it starts.
    """
    with contextlib.ExitStack() as stack:
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to the cluster at `address` for the block. This host must be one of its nodes.

    Ray reads the token from its own environment variables.
    """
    try:
        address = normalize_address(address)
    except ValueError:
        raise InputError(
            t"{Setting('ray_address')}: expected HOST:PORT, such as 10.0.0.1:6379"
        ) from None
    try:
        _check_cluster(address)
        with contextlib.chdir(sys.prefix):  # Ray adds the working directory to the import path.
            ray.init(
                address=address,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": _WORKER_PRIORITY_ENVIRONMENT},
            )
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"cannot use the Ray cluster at {address}: it rejected this host's token. "
            "Set RAY_AUTH_TOKEN_PATH to a copy of the cluster's token file."
        ) from None
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot use the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_cluster(address: str) -> None:
    """Raise `ConnectionError` unless `address` is open and a local raylet uses its port.

    `ray.init` retries for minutes in both cases. Only the port is compared, because the raylet
    may know the head by another host name.
    """
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError:
        raise ConnectionError(
            "no Ray head is listening there. Use the address that `ray start --head` printed."
        ) from None
    if not any(
        argument.startswith("--gcs-address=") and argument.endswith(f":{port}")
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "raylet"
        for argument in process.info["cmdline"] or ()
    ):
        raise ConnectionError("this host is not one of its nodes. Start a Ray node here first.")


def list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def wait_for_ray_node_failure() -> None:
    """Block until this host's Ray node is dead. Nothing restarts it, so `serve` must then exit.

    If the head dies, Ray exits this process itself.
    """
    local_node_id = ray.get_runtime_context().get_node_id()
    while any(node["NodeID"] == local_node_id for node in list_live_nodes()):
        time.sleep(_NODE_POLL_INTERVAL_S)


def parallel_map[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item]
) -> Iterator[Output]:
    """Like `map`, with each call in a Ray task that takes one CPU. All are submitted at once.

    Ray rounds a CPU quota below 1 down to 0, and would never schedule such a task. On a cluster
    with no CPU, the tasks therefore reserve none and run one at a time.
    """
    has_cpu = any(node["Resources"].get("CPU", 0) >= 1 for node in list_live_nodes())
    task: Any = ray.remote(num_cpus=int(has_cpu))(_call_function)
    function_ref = ray.put(function)
    output_refs = (task.remote(function_ref, item) for item in items)
    return (ray.get(ref) for ref in (list(output_refs) if has_cpu else output_refs))


def _call_function[Item, Output](function: Callable[[Item], Output], item: Item) -> Output:
    return function(item)
