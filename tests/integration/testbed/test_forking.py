"""Ray starts its programs with a `preexec_fn`, which makes `subprocess` fork."""

import os
import subprocess
import sys

FORK_DURING_GRPC_SCRIPT = """
import contextlib, os, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
import grpc
import orchestrator.serving.ray_runtime

server = grpc.server(ThreadPoolExecutor(2))
port = server.add_insecure_port("127.0.0.1:0")
server.start()

def call_forever():
    while True:
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        with channel, contextlib.suppress(grpc.RpcError):
            channel.unary_unary("/no/method")(b"", timeout=1)

for _ in range(2):
    threading.Thread(target=call_forever, daemon=True).start()
print({subprocess.call(["true"], preexec_fn=os.getpid) for _ in range(150)}, flush=True)
os._exit(0)
"""


def test_subprocess_forked_during_grpc_calls_exits_cleanly():
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("GRPC_")
    }
    command = [sys.executable, "-c", FORK_DURING_GRPC_SCRIPT]
    assert subprocess.check_output(command, env=environment, text=True) == "{0}\n"
