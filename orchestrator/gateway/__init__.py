"""The gateway: the gRPC server, and the I/O around the state machines in `core`."""
