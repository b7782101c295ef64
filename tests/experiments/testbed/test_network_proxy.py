"""Tests each proxy fault by its effect on bytes sent over real sockets."""

import socket
import time

import pytest

from experiments.testbed.network_proxy import RATE_BYTES_PER_S, run_shaping_proxies
from tests.waiting import wait_until


@pytest.fixture
def connection():
    """Yield a proxy, the agent's socket and the gateway's socket."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        run_shaping_proxies(f"127.0.0.1:{server.getsockname()[1]}", ["pi"]) as proxies,
        socket.create_connection(proxies["pi"].address.split(":"), 30) as agent,
        server.accept()[0] as gateway,
    ):
        gateway.settimeout(30)
        yield proxies["pi"], agent, gateway


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
def test_blackhole_one_direction_queues_bytes_and_forwards_the_other(connection, direction):
    proxy, *sockets = connection
    blocked, unblocked = sockets if direction == "uplink" else reversed(sockets)
    getattr(proxy, direction).blackholed_until = float("inf")
    blocked.send(b"held")
    unblocked.send(b"through")
    assert blocked.recv(9) == b"through"
    wait_until(lambda: getattr(proxy, direction).stalled_s > 0.1)
    assert proxy.queued_bytes == 4
    proxy.blackhole_traffic(0)
    assert unblocked.recv(9) == b"held"


def test_throttled_direction_delays_bytes_until_rate_is_restored(connection):
    proxy, agent, gateway = connection
    proxy.uplink.bytes_per_s, start = 1000, time.monotonic()
    agent.send(bytes(200))
    assert len(gateway.recv(999)) == 200
    assert time.monotonic() - start > 0.15
    proxy.uplink.bytes_per_s = 1e-3
    agent.send(b"late")
    wait_until(lambda: proxy.uplink.queued_bytes)
    proxy.uplink.bytes_per_s = RATE_BYTES_PER_S
    assert gateway.recv(9) == b"late"


def test_reset_connections_drops_queued_bytes(connection):
    proxy, agent, gateway = connection
    proxy.blackhole_traffic(60)
    agent.send(b"lost")
    wait_until(lambda: proxy.queued_bytes)
    proxy.reset_connections()
    assert gateway.recv(9) == agent.recv(9) == b""
    wait_until(lambda: not proxy.connections and not proxy.queued_bytes)
