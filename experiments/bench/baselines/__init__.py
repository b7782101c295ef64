"""The baseline systems that Fogward is compared with. `make bench` installs them."""

import socket

INSTALL_HINT = "In Fogward's checkout, `make bench` installs the peers and runs the benchmarks."


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
