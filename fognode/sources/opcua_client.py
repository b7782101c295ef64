"""Connects to an OPC UA server, and looks up what its address space says about a node."""

import contextlib
import logging
from pathlib import Path
from urllib.parse import urlsplit

from asyncua import ua
from asyncua.client.client import Client
from asyncua.common.node import Node
from asyncua.crypto import security_policies, uacrypto
from asyncua.ua.object_ids import ObjectIds
from asyncua.ua.uaerrors import UaStatusCodeError
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fognode.sources.config import OpcUaSourceConfig
from fognode.wire.limits import MAX_TENSOR_BYTES
from pipelines.data import name_matching
from pipelines.errors import InputError

# It logs every failed connection verbosely.
logging.getLogger("asyncua").setLevel(logging.CRITICAL)

DEFAULT_PORT = 4840
_SESSION_TIMEOUT_MS = 60_000
"""Short, since a PLC has few sessions and keeps a killed client's until it expires."""
_MAX_NODES_PER_READ = ua.NodeId(
    ua.Int32(ObjectIds.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead)
)
_SECURITY_POLICIES = (
    security_policies.SecurityPolicyBasic256Sha256,
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
)


async def split_into_requests(client: Client, nodes: list[Node]) -> list[list[Node]]:
    """Split `nodes` by the server's `MaxNodesPerRead`, which asyncua does not do."""
    (data_value,) = await client.read_attributes([client.get_node(_MAX_NODES_PER_READ)])
    server_limit = data_value.Value.Value if data_value.Value else None
    max_nodes = server_limit if isinstance(server_limit, int) and server_limit > 0 else len(nodes)
    return [nodes[start : start + max_nodes] for start in range(0, len(nodes), max_nodes)]


async def read_enumeration_names(client: Client, node: Node) -> dict[int, str]:
    """Return the names of the values of `node`, or {} if it is not an enumeration.

    They are a property of the variable itself, or of its data type.
    """
    with contextlib.suppress(UaStatusCodeError):
        for owner in (node, client.get_node(await node.read_data_type())):
            for child in await owner.get_properties():
                property_name = (await child.read_browse_name()).Name
                if property_name == "EnumStrings":
                    return dict(enumerate(text.Text for text in await child.read_value() or ()))
                if property_name == "EnumValues":
                    entries = await child.read_value() or ()
                    return {entry.Value: entry.DisplayName.Text for entry in entries}
    return {}


async def resolve_node_id(client: Client, node_id: str) -> ua.NodeId:
    """Parse `node_id`, resolving an `nsu=` URI to its index, which a server restart may change."""
    if not node_id.startswith("nsu="):
        return ua.NodeId.from_string(node_id)
    uri, _, identifier = node_id.removeprefix("nsu=").partition(";")
    namespaces = await client.get_namespace_array()
    if uri not in namespaces:
        raise InputError(
            f"it has no namespace {uri!r}, only {name_matching.format_list(namespaces)}"
        )
    return ua.NodeId.from_string(f"ns={namespaces.index(uri)};{identifier}")


async def create_client(config: OpcUaSourceConfig) -> Client:
    address = urlsplit(config.url)
    if address.port is None:
        address = address._replace(netloc=f"{address.netloc.rstrip(':')}:{DEFAULT_PORT}")
    client = Client(address.geturl())
    client.name = client.description = "Fogward"
    client.session_timeout = _SESSION_TIMEOUT_MS
    client.max_messagesize = MAX_TENSOR_BYTES
    if config.user:
        client.set_user(config.user)
        client.set_password(config.read_password() or "")
    if config.security_mode == "none":
        return client
    certificate, key, pinned_certificate = (
        _read_certificate_file(path)
        for path in (config.certificate, config.key, config.server_certificate)
    )
    client_certificate = await uacrypto.load_certificate(
        certificate.path_or_content, certificate.extension
    )
    alternative_names = client_certificate.extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    ).value
    for uri in alternative_names.get_values_for_type(x509.UniformResourceIdentifier)[:1]:
        client.application_uri = uri
    modes = ua.MessageSecurityMode
    mode = modes.Sign if config.security_mode == "sign" else modes.SignAndEncrypt
    endpoints = [
        endpoint
        for endpoint in await client.connect_and_get_server_endpoints()
        if endpoint.SecurityMode == mode
    ]
    policy = next(
        (
            candidate
            for candidate in _SECURITY_POLICIES
            if any(endpoint.SecurityPolicyUri == candidate.URI for endpoint in endpoints)
        ),
        None,
    )
    if policy is None:
        raise InputError(
            f"the server offers no supported policy for `security: {config.security_mode}`"
        )
    if (
        config.user
        and config.security_mode == "sign"
        and any(map(_accepts_plaintext_passwords, endpoints))
    ):
        raise InputError(
            "with `security: sign` this server takes passwords in plaintext: use encrypt"
        )
    server_certificate = await uacrypto.load_certificate(
        pinned_certificate.path_or_content, pinned_certificate.extension
    )
    expected_der = server_certificate.public_bytes(Encoding.DER)
    if not any(
        (endpoint.ServerCertificate or b"").startswith(expected_der) for endpoint in endpoints
    ):
        raise InputError(f"the server's certificate is not {config.server_certificate}")
    await client.set_security(
        policy, certificate, key, server_certificate=pinned_certificate, mode=mode
    )
    return client


def _accepts_plaintext_passwords(endpoint: ua.EndpointDescription) -> bool:
    """Return whether a user token policy names no cipher, so asyncua would not encrypt for it."""
    token_policies = (
        policy
        for policy in endpoint.UserIdentityTokens
        if policy.TokenType == ua.UserTokenType.UserName
    )
    plaintext_uris = None, "", security_policies.SecurityPolicyNone.URI
    return any(policy.SecurityPolicyUri in plaintext_uris for policy in token_policies)


def _read_certificate_file(path: Path | None) -> uacrypto.CertProperties:
    assert path is not None
    content = path.expanduser().read_bytes()
    return uacrypto.CertProperties(content, "pem" if b"-----BEGIN" in content else "der")
