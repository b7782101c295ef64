"""Tests both container images, and the agents tutorial's systemd commands on a Debian host.

Each image runs under buildah with its own user and command. Run by `make check-images`, which first
builds the images into $FOGWARD_CHECKS/images.
"""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fogward import Client
from tests.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
EXAMPLE_PLANT_FILE = CHECKOUT / "deploy" / "plant.yaml"
IMAGES_DIRECTORY = Path(os.environ["FOGWARD_CHECKS"], "images").resolve()
USER_ID = 10001
STATE_DIRECTORY = "/var/lib/fogward"

# With no systemd running, systemctl can only enable a unit. `boot` does what `--now` would.
HOST_SCRIPT = """
systemctl() {{ command systemctl "${{@/--now/--no-reload}}"; }}
boot() (
  unit=/etc/systemd/system/multi-user.target.wants/$1.service
  install -d -o fogward -m 700 "/var/lib/$(sed -n 's/^StateDirectory=//p' "$unit")"
  settings=$(sed -n 's/^EnvironmentFile=-//p' "$unit")
  if [ -e "$settings" ]; then set -a; . "$settings"; fi
  cd / && runuser -u fogward -- sh -c "$(sed -n 's/^ExecStart=//p' "$unit")" >"/tmp/$1.out" &
)
# An environment of the system's older Python, as release 0.1.0 left it.
python3 -m venv --without-pip /opt/fogward
cp -r /source /root/fogward && cp -r /bundle /root/fogward/press-1 && cd /root/fogward
{every_host}
realpath /opt/fogward/bin/python | grep '^/opt/fogward-python/.*3\\.14'
{orchestrator}
boot fogward-serve
until grep -sq ready /tmp/fogward-serve.out; do sleep 1; done
{token} | {{
{pi}
}}
boot fogward-agent
until runuser -u fogward -- /opt/fogward/bin/fogward status --state /var/lib/fogward |
  grep -E 'pi-1 +ready'; do sleep 1; done
"""


def run_buildah(*arguments):
    process = subprocess.run(["buildah", *arguments], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def write_python_catalog(path):
    """Write a list of uv's interpreter downloads that holds only the archive of `build-images`."""
    major, minor, patch = sys.version_info[:3]
    entry = {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        "os": "linux",
        "libc": "gnu",
        "major": major,
        "minor": minor,
        "patch": patch,
        "prerelease": "",
        "url": "file:///downloads/python.tar",
        "sha256": None,
        "variant": None,
    }
    key = f"cpython-{platform.python_version()}-linux-{platform.machine()}-gnu"
    path.write_text(json.dumps({key: entry}))


class Container:
    """Runs commands in one image, with a state volume that persists between them."""

    def __init__(self, target, directory, stack):
        self._image = image = f"fogward-{target}"
        self._stack = stack
        self._config = json.loads(run_buildah("inspect", "--type", "image", image))["OCIv1"][
            "config"
        ]
        state_directory = directory / target
        state_directory.mkdir(0o700)
        os.chown(state_directory, USER_ID, USER_ID)
        volumes = (
            f"--volume={state_directory}:{STATE_DIRECTORY}",
            f"--volume={directory}/plant:/etc/fogward:ro",
        )
        self._run_arguments = ["run", "--isolation=chroot", "--cap-drop=ALL", *volumes]

    def _create_container(self):
        """Return a new container and its entry point, as arguments of `buildah run`.

        Runs cannot share a container, because the end of one unmounts the volumes of the others.
        """
        name = run_buildah("from", "--pull-never", self._image)
        self._stack.callback(run_buildah, "rm", name)
        # Otherwise buildah mounts the image's own empty volume too, and either may end up on top.
        run_buildah("config", f"--volume={STATE_DIRECTORY}-", name)
        return name, "--", *self._config["Entrypoint"]

    def run_fogward(self, *arguments):
        return run_buildah(*self._run_arguments, *self._create_container(), *arguments)

    def start(self, *options):
        command = [
            "buildah",
            *self._run_arguments,
            *options,
            *self._create_container(),
            *self._config["Cmd"],
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        self._stack.enter_context(self.process)
        self._stack.callback(self.stop)

    def stop(self):
        """Send SIGTERM, and return the exit status and the processes that are still running."""
        if self.process.poll() is not None:
            return self.process.returncode, []
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        main_process = next(process for process in descendants if process.name() == "fogward")
        assert main_process.uids().effective == USER_ID
        main_process.terminate()
        status, remaining = self.process.wait(60), psutil.wait_procs(descendants, 10)[1]
        return status, [process for process in remaining if process.status() != "zombie"]


@pytest.fixture(autouse=True)
def set_buildah_storage(monkeypatch):
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(IMAGES_DIRECTORY / "storage.conf"))


@pytest.fixture
def containers(task_generator, tmp_path):
    shutil.copytree(task_generator.bundle.directory, tmp_path / "plant/bundles/press-1")
    # These containers share the host's network, and have no DNS names.
    plant = EXAMPLE_PLANT_FILE.read_text().replace("orchestrator:", "127.0.0.1:")
    (tmp_path / "plant/plant.yaml").write_text(plant.replace("0.0.0.0:", "127.0.0.1:"))
    with contextlib.ExitStack() as stack:
        yield [Container(target, tmp_path, stack) for target in ("orchestrator", "agent")]


def test_images_agent_joins_predicts_and_both_stop_cleanly(containers, batch, tmp_path):
    orchestrator, agent = containers

    def create_token(name, role):
        return orchestrator.run_fogward(
            "token", "--state", STATE_DIRECTORY, "--name", name, "--role", role
        )

    def predict_on_agent():
        assert agent.process.poll() is None
        result = client.predict("press-1", batch.windows)
        return result.node == "pi-1" and result

    orchestrator.start()
    assert orchestrator.process.stdout.readline() == b"ready on 127.0.0.1:7443\n"
    with Client.join(create_token("office", "client"), tmp_path / "client") as client:
        cloud_result = client.predict("press-1", batch.windows)
        assert cloud_result.node == "cloud"
        agent.start(f"--env=FOGWARD_JOIN={create_token('pi-1', 'agent')}")
        assert wait_until(predict_on_agent).labels == cloud_result.labels
        assert "pi-1" in orchestrator.run_fogward("status", "--state", STATE_DIRECTORY)
        assert agent.stop() == (0, [])
        assert orchestrator.stop() == (0, [])

        orchestrator.start()
        agent.start()  # The identity in its volume replaces the token.
        assert orchestrator.process.stdout.readline().startswith(b"ready")
        wait_until(predict_on_agent)
    assert cloud_result.task_id in orchestrator.run_fogward("results", "--state", STATE_DIRECTORY)
    orchestrator.run_fogward("report", STATE_DIRECTORY)
    assert [agent.stop(), orchestrator.stop()] == [(0, []), (0, [])]


def test_tutorial_systemd_commands_start_plant_with_agent(task_generator, tmp_path):
    page = (CHECKOUT / "docs" / "tutorials" / "agents.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)\n```", page.split("\n## ")[2], re.DOTALL)
    names = "every_host", "orchestrator", "token", "pi"
    script = HOST_SCRIPT.format_map(dict(zip(names, blocks, strict=True)))
    write_python_catalog(tmp_path / "python.json")
    mounts = {
        "source": IMAGES_DIRECTORY / "source",
        "downloads": IMAGES_DIRECTORY / "downloads",
        "catalog": tmp_path,
        "bundle": task_generator.bundle.directory,
    }
    options = [f"--volume={directory}:/{name}:ro" for name, directory in mounts.items()]
    options += ["--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/downloads"]
    options += [
        "--env=UV_PYTHON_DOWNLOADS_JSON_URL=/catalog/python.json",
        "--env=SYSTEMD_OFFLINE=1",
    ]
    host = run_buildah("from", "--pull-never", "fogward-host")
    # The PID namespace kills every process that the script leaves running.
    unshare_command = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    run_command = ["buildah", "run", "--isolation=chroot", "--hostname=localhost", *options, host]
    try:
        subprocess.run([*unshare_command, *run_command, "--", "bash", "-ec", script], check=True)
    finally:
        run_buildah("rm", host)
