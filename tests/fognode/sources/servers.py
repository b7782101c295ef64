"""Real servers for tests, on free loopback ports."""

import asyncio
import getpass
import os
import shutil
import socket
import subprocess
import threading

import pytest
from asyncua import Server, ua
from paho.mqtt.publish import multiple

from tests.waiting import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Mosquitto:
    """Keeps its sessions and its port from `stop()` to `start()`. `login` is (user, password)."""

    def __init__(self, directory, login=None, settings=""):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            pytest.skip("mosquitto is not installed")
        directory.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._log, self._settings = directory / "mosquitto.log", directory / "mosquitto.conf"
        access = "allow_anonymous true"
        if login:
            subprocess.run(
                ["mosquitto_passwd", "-c", "-b", directory / "logins", *login], check=True
            )
            access = f"password_file {directory / 'logins'}"
        self._settings.write_text(
            f"user {getpass.getuser()}\npersistence true\npersistence_location {directory}/\n"
            f"max_queued_messages 0\nlog_type subscribe\nlog_type error\nset_tcp_nodelay true\n"
            f"listener {self.port} 127.0.0.1\n{access}\n{settings}\n"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen([self._program, "-c", self._settings], stderr=log)
        wait_until(self._is_listening)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def await_subscriber(self, topic):
        wait_until(lambda: f" {topic}\n" in self._log.read_text())

    def publish(self, messages, *, retain=False, qos=1, **options):
        """Publish `messages`, which are pairs of topic and payload."""
        if mqtt_messages := [(topic, payload, qos, retain) for topic, payload in messages]:
            multiple(mqtt_messages, "127.0.0.1", self.port, **options)

    def _is_listening(self):
        assert self._process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class OpcUaServer:
    """An OPC UA server with a node `ns=2;s=NAME` per key of `values`. Both survive a restart."""

    def __init__(self, values, prepare=None, **options):
        self.url = f"opc.tcp://127.0.0.1:{find_free_port()}"
        self.nodes = {name: f"ns=2;s={name}" for name in values}
        self._values, self._prepare, self._options = values, prepare, options
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._run_coroutine(self._create_server())
        self.start()
        return self

    def __exit__(self, *_):
        self._run_coroutine(self._server.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def start(self):
        self._run_coroutine(self._start_listening())

    def stop(self):
        self._run_coroutine(self._server.bserver.stop())

    def write(self, status="Good", flags=0, source_time=None, **values):
        self._run_coroutine(self._write_values(values, status, flags, source_time))

    def replay_rows(self, rows):
        """Advance to the next of `rows` on each read of the trigger node `count`."""
        self._run_coroutine(self._replay_rows(rows))

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _create_server(self):
        self._server = Server(**self._options)
        await self._server.init()
        self._server.set_endpoint(self.url)
        self._server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        namespace_index = await self._server.register_namespace("urn:test:plc")
        for name, value in self._values.items():
            await self._server.nodes.objects.add_variable_with_id(
                ua.NodeId(name, namespace_index),
                ua.QualifiedName(name, namespace_index),
                ua.Variant.from_python(value),
            )
        if self._prepare:
            await self._prepare(self._server)

    async def _start_listening(self):
        await (self._server.bserver or self._server).start()

    async def _write_values(self, values, status, flags, source_time):
        for name, value in values.items():
            code = ua.StatusCode(getattr(ua.StatusCodes, status) | flags)
            data_value = ua.DataValue(ua.Variant.from_python(value), code, source_time)
            await self._server.write_attribute_value(ua.NodeId(name, 2), data_value)

    async def _replay_rows(self, rows):
        row_index = 0

        def read_value(node, _attribute):
            nonlocal row_index
            value = row_index if node.Identifier == "count" else rows[row_index][node.Identifier]
            row_index = min(row_index + (node.Identifier == "count"), len(rows) - 1)
            return ua.DataValue.from_python(value)

        for name in self._values:
            self._server.set_attribute_value_callback(ua.NodeId(name, 2), read_value)


def create_plain_ca(directory, common_name="localhost"):
    """Return a CA file, a server certificate and its key, made as mosquitto's manual says.

    The CA has no key usage extension, and the server certificate requests no extensions.
    """
    directory.mkdir()
    key_options = "-newkey rsa:2048 -nodes"
    for arguments in (
        f"req -new -x509 -days 1 -extensions v3_ca {key_options} -subj /CN=plant-ca"
        " -keyout ca.key -out ca.crt",
        f"req -new {key_options} -subj /CN={common_name} -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -days 1 -out server.crt",
    ):
        command = ["openssl", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory / "ca.crt", directory / "server.crt", directory / "server.key"


def create_certificate(directory, name):
    """Return a self-signed certificate for 127.0.0.1 with no key usages, and its key."""
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    names = f"subjectAltName=URI:urn:fogward:{name},IP:127.0.0.1"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext {names}"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return certificate, key
