"""Exchanges a pod's service-account token for a join token of its node's agent.

A pod has no certificate yet, so this service has a port of its own, on which only the server is
authenticated by TLS. Pods verify it with the CA certificate that is published in a ConfigMap.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import tenacity

from fognode.wire.errors import PlantError
from fognode.wire.identity import CA_FILE_NAME
from fognode.wire.retry import run_until_stopped
from fognode.wire.transport import ERROR_CODE_HEADER, SERVER_OPTIONS
from fognode.wire.v1 import fogward_pb2 as pb
from fognode.wire.v1 import fogward_pb2_grpc
from orchestrator.kubernetes.api_client import KubernetesClient
from orchestrator.kubernetes.settings import KubernetesSettings
from orchestrator.serving.peer_registry import PeerRegistry, validate_name
from pipelines.errors import InputError

log = logging.getLogger(__name__)

_TOKEN_VALIDITY_S = 60.0
_MAX_REQUEST_BYTES = 16 << 10
_THREAD_COUNT, _MAX_PENDING_CALLS = 4, 64
_PUBLISH_INTERVAL_S = 60.0
"""The certificate is published repeatedly, since a deployment tool may reset the ConfigMap."""


class _EnrolmentService(fogward_pb2_grpc.KubernetesEnrolmentServicer):
    def __init__(self, state_directory: Path, client: KubernetesClient, gateway: str) -> None:
        self._state_directory, self._client, self._gateway = state_directory, client, gateway

    def ExchangeToken(
        self, request: pb.EncodedToken, context: grpc.ServicerContext
    ) -> pb.EncodedToken:
        try:
            return pb.EncodedToken(text=self._create_join_token(request.text))
        except PlantError as error:
            log.warning("refused to enrol a pod", extra={"cause": error.message})
            context.set_trailing_metadata(((ERROR_CODE_HEADER, error.code),))
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)

    def _create_join_token(self, service_account_token: str) -> str:
        if not service_account_token:
            raise PlantError("forbidden", "the service-account token is empty")
        node = self._client.authenticate_node(service_account_token)
        try:
            validate_name(node)
        except ValueError as error:
            raise PlantError("forbidden", f"the node {node} cannot be an agent: {error}") from None
        with PeerRegistry(self._state_directory) as registry:
            return registry.create_node_token(node, self._gateway, _TOKEN_VALIDITY_S)


@contextmanager
def serve_enrolment(state_directory: Path, settings: KubernetesSettings) -> Iterator[int]:
    """Serve on `settings.listen` for the block, and yield the port.

    An API server that is down delays new pods, and nothing else.
    """
    client, stop_event = KubernetesClient(settings), threading.Event()
    with PeerRegistry(state_directory) as registry:
        identity = registry.authority.issue_gateway_identity([])
    options = dict(SERVER_OPTIONS) | {"grpc.max_receive_message_length": _MAX_REQUEST_BYTES}
    server = grpc.server(
        ThreadPoolExecutor(_THREAD_COUNT, "enrolment"),
        options=[*options.items()],
        maximum_concurrent_rpcs=_MAX_PENDING_CALLS,
    )
    fogward_pb2_grpc.add_KubernetesEnrolmentServicer_to_server(
        _EnrolmentService(state_directory, client, settings.gateway), server
    )
    try:
        port = server.add_secure_port(
            settings.listen, grpc.ssl_server_credentials([(identity.key, identity.certificate)])
        )
    except RuntimeError:
        raise InputError(
            f"cannot listen on {settings.listen}: is the port in use? Change `kubernetes.listen`."
        ) from None

    def publish_certificate() -> None:
        client.publish_files({CA_FILE_NAME: identity.ca_certificate.decode()})
        stop_event.wait(_PUBLISH_INTERVAL_S)

    def log_error(error: Exception) -> None:
        log.warning("cannot publish the CA certificate", extra={"cause": str(error)})

    backoff = tenacity.wait_exponential(1, _PUBLISH_INTERVAL_S)
    arguments = publish_certificate, stop_event, log_error, backoff
    server.start()
    threading.Thread(target=run_until_stopped, args=arguments, daemon=True).start()
    try:
        yield port
    finally:
        stop_event.set()
        server.stop(None).wait()
