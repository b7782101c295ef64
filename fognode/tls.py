"""The TLS client context for the servers that a user configures: MQTT brokers and webhooks."""

import ssl
from pathlib import Path

from pipelines.errors import InputError


def create_client_context(
    ca_file: Path | None, certificate: Path | None = None, key: Path | None = None
) -> ssl.SSLContext:
    """Return a context that verifies the server's certificate chain and host name.

    The trust anchors are those in `ca_file`, or the system's. `certificate` and `key` authenticate
    the client. Raises `InputError` if a file cannot be loaded.
    """
    paths = ca_file, certificate, key
    ca_file, certificate, key = (path and path.expanduser() for path in paths)
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        file_names = ", ".join(str(path) for path in paths if path)
        raise InputError(f"cannot load {file_names} as PEM with no passphrase: {error}") from error
    # Strict mode requires the key usage and key identifier extensions of RFC 5280, which a private
    # CA made with plain `openssl req -new -x509`, as in mosquitto's manual, does not have.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
