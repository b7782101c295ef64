"""HTTP and SMTP servers and an MQTT subscriber on loopback, which record what they receive."""

import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion


class FakeWebhookServer:
    """Responds with `status`. If that is None, it never responds."""

    def __init__(self, status=200, location="", tls=None):
        self.status, self.requests, self.notifications = status, [], []
        self._closing = threading.Event()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = server.status
                server.requests.append((self.path, self.headers, body))
                if status is None:
                    server._closing.wait()
                    return
                if status == 200:
                    server.notifications.append(body)
                self.send_response(status)
                self.send_header("Location", location)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            def do_GET(self):
                server.requests.append((self.path, self.headers, None))

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class FakeMailServer(socketserver.ThreadingTCPServer):
    """Refuses recipients whose address has `nobody`, and keeps the others' `messages`."""

    daemon_threads = True

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 continue\r\n")
                    content = b"".join(iter(self.rfile.readline, b".\r\n"))
                    message = email.message_from_bytes(content, policy=email.policy.default)
                    self.server.messages.append(message)
                self.wfile.write(b"550 no such user\r\n" if b"nobody" in line else b"250 ok\r\n")

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.messages = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Subscriber:
    """Subscribes to every topic with a persistent session, so that a reconnection loses nothing."""

    def __init__(self, broker, login=None):
        self.messages = []
        self._subscribed = threading.Event()
        client = self._client = Client(CallbackAPIVersion.VERSION2, f"t{id(self)}", False)
        client.username_pw_set(*login or (None,))
        client.reconnect_delay_set(0.1, 0.1)
        client.on_message = lambda _client, _data, message: self.messages.append(message)
        client.on_subscribe = lambda *_: self._subscribed.set()
        client.connect("127.0.0.1", broker.port)
        client.subscribe("#", 1)

    def __enter__(self):
        self._client.loop_start()
        assert self._subscribed.wait(10)
        return self

    def __exit__(self, *_):
        self._client.disconnect()

    def get_messages(self, prefix):
        """Return the (topic, JSON body) of each message whose topic starts with `prefix`."""
        matches = [message for message in self.messages if message.topic.startswith(prefix)]
        return [(message.topic, json.loads(message.payload)) for message in matches]

    def get_statuses(self):
        return [
            message.payload.decode()
            for message in self.messages
            if message.topic == "fogward/status"
        ]
