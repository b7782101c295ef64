"""An HTTP proxy on loopback, which tunnels only to loopback ports."""

import contextlib
import http.client
import select
import socket
import socketserver
import threading
from dataclasses import dataclass


@dataclass
class Tunnel:
    target: str
    authorization: str | None
    first_bytes: bytes = b""
    """The client's first segment. In TLS it holds the SNI, unencrypted."""


class FakeProxy(socketserver.ThreadingTCPServer):
    """Connects each `HOST:PORT` in `routes` to its port on 127.0.0.1, and refuses any other."""

    daemon_threads = True

    class Handler(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            target = self.rfile.readline().split()[1].decode()
            tunnel = Tunnel(target, http.client.parse_headers(self.rfile)["Proxy-Authorization"])
            self.server.tunnels.append(tunnel)
            if target not in self.server.routes:
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            client, address = self.connection, ("127.0.0.1", self.server.routes[target])
            with contextlib.suppress(OSError), socket.create_connection(address) as upstream:
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while data := (source := select.select([client, upstream], [], [])[0][0]).recv(
                    1 << 16
                ):
                    tunnel.first_bytes = tunnel.first_bytes or data
                    (upstream if source is client else client).sendall(data)

    def __init__(self, routes):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.routes, self.tunnels = routes, []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
