"""Enrols an agent's pod, by exchanging its service-account token for a join token.

The pod enrols at every start, so it also recovers from a lost key, a new plant and a readmission.
"""

import logging
import time
from pathlib import Path

from fognode.wire.enrolment import PENDING_KEY_FILE_NAME, join_plant
from fognode.wire.errors import PlantError
from fognode.wire.identity import CA_FILE_NAME, CERTIFICATE_FILE_NAME, PeerIdentity
from fognode.wire.proxy import read_proxy_url
from fognode.wire.state_directory import PeerRole
from fognode.wire.transport import create_channel, translate_rpc_errors
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1.fogward_pb2_grpc import KubernetesEnrolmentStub

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 2.0
_TIMEOUT_S = 15.0


def enrol_pod(address: str, credentials_directory: Path, state_directory: Path) -> None:
    """Enrol `state_directory` through the enrolment service at `address`.

    If that fails, an enrolled agent keeps its key, so that its sources run during an outage. A new
    agent retries, unless its token is refused. Raises `PlantError` then, and for a revoked node.
    """
    logged_message = ""
    while True:
        try:
            token = _exchange_token(address, credentials_directory)
            (state_directory / PENDING_KEY_FILE_NAME).unlink(missing_ok=True)
            join_plant(token, state_directory, PeerRole.AGENT)
        except PlantError as error:
            has_key = (state_directory / CERTIFICATE_FILE_NAME).exists()
            if error.code == "revoked" or not (has_key or error.code == "unreachable"):
                raise
            if error.message != logged_message:
                log.warning("cannot enrol now: %s", logged_message := error.message)
            if has_key:
                return
        else:
            return
        time.sleep(RETRY_INTERVAL_S)


def _exchange_token(address: str, credentials_directory: Path) -> str:
    try:
        request = pb.EncodedToken(text=(credentials_directory / "token").read_text().strip())
    except (OSError, UnicodeError) as error:
        raise PlantError("bad_token", f"cannot read the service-account token: {error}") from None
    try:
        identity = PeerIdentity((credentials_directory / CA_FILE_NAME).read_bytes(), b"", b"")
    except FileNotFoundError:
        message = f"the orchestrator has not published {credentials_directory / CA_FILE_NAME}"
        raise PlantError("unreachable", message) from None
    with (
        create_channel(address, identity, read_proxy_url()) as channel,
        translate_rpc_errors(address),
    ):
        return KubernetesEnrolmentStub(channel).ExchangeToken(request, timeout=_TIMEOUT_S).text
