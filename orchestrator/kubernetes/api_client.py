"""The two calls that the orchestrator makes to its cluster's API server."""

import contextlib
import http.client
import json
import os
from typing import Any

from fognode.sources.base_config import read_secret_file
from fognode.tls import create_client_context
from fognode.wire.errors import PlantError
from orchestrator.kubernetes.settings import KubernetesSettings
from pipelines.errors import InputError

AUDIENCE = "fogward"
"""The API server accepts no token of this audience, and the orchestrator no other."""
_TIMEOUT_S = 10.0
_MAX_RESPONSE_BYTES = 1 << 20
_NODE_NAME_KEY = "authentication.kubernetes.io/node-name"
_NODE_UID_KEY = "authentication.kubernetes.io/node-uid"


class KubernetesClient:
    """Each method raises `PlantError` with the code `unreachable` if the API server fails."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        try:
            self._host = os.environ["KUBERNETES_SERVICE_HOST"]
            self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
        except KeyError, ValueError:
            raise InputError(
                "the plant file has `kubernetes`, but KUBERNETES_SERVICE_HOST and "
                "KUBERNETES_SERVICE_PORT do not name an API server: run `serve` in a pod"
            ) from None
        self._namespace = read_secret_file(settings.credentials / "namespace")
        self._tls_context = create_client_context(settings.credentials / "ca.crt")

    def publish_files(self, files: dict[str, str]) -> None:
        """Store `files`, by name, in the ConfigMap of the settings."""
        path = f"/api/v1/namespaces/{self._namespace}/configmaps/{self._settings.config_map}"
        self._send_request("PATCH", path, {"data": files}, "application/merge-patch+json")

    def authenticate_node(self, token: str) -> str:
        """Return the name of the node to which an agent's `token` is bound.

        Raises `PlantError` with the code `forbidden` for any other token.
        """
        review = {
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": token, "audiences": [AUDIENCE]},
        }
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        status = self._send_request("POST", path, review, "application/json").get("status", {})
        if not (status.get("authenticated") and AUDIENCE in status.get("audiences", ())):
            raise PlantError(
                "forbidden",
                f"the API server rejected the token: it must have the audience {AUDIENCE!r}, be "
                "unexpired, and belong to a pod that still exists",
            )
        user = status["user"]
        expected_user = f"system:serviceaccount:{self._namespace}:{self._settings.service_account}"
        if user.get("username") != expected_user:
            raise PlantError(
                "forbidden", f"only {expected_user} may enrol, not {user.get('username')}"
            )
        # A pod may name any node. Its token has a node UID only if that node exists.
        claims = user.get("extra", {})
        if not (claims.get(_NODE_NAME_KEY) and claims.get(_NODE_UID_KEY)):
            raise PlantError(
                "forbidden",
                "the token is not bound to a node: use a pod's projected token, on Kubernetes "
                "1.30 or later",
            )
        return str(claims[_NODE_NAME_KEY][0])

    def _send_request(self, method: str, path: str, body: object, content_type: str) -> Any:
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=_TIMEOUT_S, context=self._tls_context
        )
        try:
            # The kubelet rotates the token, so it is read for each request.
            token = read_secret_file(self._settings.credentials / "token")
            headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
            with contextlib.closing(connection):
                connection.request(method, path, json.dumps(body), headers)
                response = connection.getresponse()
                if response.status < 300:
                    return json.loads(response.read(_MAX_RESPONSE_BYTES))
            cause = f"HTTP {response.status} {response.reason}"
        except (OSError, ValueError, InputError, http.client.HTTPException) as error:
            cause = str(error)
        raise PlantError("unreachable", f"{method} {path} failed at the API server: {cause}")
