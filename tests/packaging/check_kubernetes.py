"""Installs the Helm chart on a real control plane, and runs its pods' commands in sandboxes.

`make check-kubernetes` runs it. The tests depend on their order.
"""

import contextlib
import http.client
import json
import shutil
import ssl

import psutil
import pytest

from fognode.wire.errors import PlantError
from fognode.wire.kubernetes_enrolment import enrol_pod
from tests.packaging.kubernetes_cluster import CHECKOUT, NAMESPACE, Cluster, PodSandbox
from tests.waiting import wait_until

CHART = CHECKOUT / "deploy" / "helm" / "fogward"
BUNDLE = CHECKOUT / "tests" / "formats" / "samples" / "1" / "bundle"
STATE_OPTION = "--state=/var/lib/fogward/state"
NODES = "node-1", "node-2"
VALUES = {
    "plant": {"machines": {"press-1": {}}},
    "orchestrator": {"image": "fogward-orchestrator"},
    "agent": {"image": "fogward-agent", "notify": {"webhook": "http://127.0.0.1:1"}},
}


def run_helm(cluster, command, *options, check=True):
    options = CHART, "--values", "-", *options
    return cluster.run_command(f"helm {command}", *options, document=VALUES, check=check)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_control_plane()
        for node in NODES:
            cluster.add_node(node)
        volume = {"capacity": {"storage": "32Gi"}, "accessModes": ["ReadWriteOnce"]}
        cluster.create_object(
            "PersistentVolume", "disk", spec=volume | {"hostPath": {"path": "/unused"}}
        )
        run_helm(cluster, "install fogward")
        yield cluster


@pytest.fixture(scope="module")
def orchestrator(cluster):
    sandbox = PodSandbox(cluster, cluster.wait_for_pod("orchestrator"))
    init_process = sandbox.start_container(sandbox.pod["spec"]["initContainers"][0])
    wait_until(lambda: "waiting for /var/lib/fogward/bundles/press-1" in read_log(sandbox))
    shutil.copytree(BUNDLE, sandbox.volumes["state"] / "upload")
    (sandbox.volumes["state"] / "upload").rename(sandbox.volumes["state"] / "bundles" / "press-1")
    assert init_process.wait(60) == 0
    start_orchestrator(sandbox)
    wait_until(lambda: cluster.get_object("configmap fogward-authority").get("data"))
    return sandbox


@pytest.fixture(scope="module")
def agents(cluster, orchestrator):
    return {node: start_agent(cluster, node) for node in NODES}


def read_log(sandbox):
    return sandbox.log_path.read_text()


def start_orchestrator(sandbox):
    """Start the pod, and wait until its startup probe passes."""
    process = sandbox.process = sandbox.start_pod()
    probe = sandbox.container["startupProbe"]["httpGet"]
    ports = {port["name"]: port["containerPort"] for port in sandbox.container["ports"]}

    def is_started():
        assert process.poll() is None, read_log(sandbox)
        context = ssl._create_unverified_context()  # As a kubelet's probe is.
        connection = http.client.HTTPSConnection("127.0.0.1", ports[probe["port"]], context=context)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", probe["path"])
            return connection.getresponse().status == 200

    wait_until(is_started, 300)


def start_agent(cluster, node):
    sandbox = PodSandbox(cluster, cluster.wait_for_pod("agent", node))
    sandbox.process = sandbox.start_pod()
    return sandbox


def stop_pod(sandbox):
    (init_process,) = psutil.Process(sandbox.process.pid).children()
    init_process.children()[0].terminate()
    assert sandbox.process.wait(60) == 0


def list_ready_agents(orchestrator):
    status = json.loads(
        orchestrator.run_command("fogward", "status", STATE_OPTION, "--json").stdout
    )
    return {node["name"] for node in status["nodes"] if node["state"] == "ready"} - {"cloud"}


def delete_pod(cluster, sandbox):
    cluster.run_command("kubectl delete pod --force", sandbox.pod["metadata"]["name"])


def test_chart_rejects_missing_and_misspelt_values(cluster):
    run_helm(cluster, "lint --strict")
    for setting, expected_message in {
        "agent.image=": "/agent/image",
        "agent.alowChaos=true": "alowChaos",
        "plant.listen=x": "the chart sets plant.listen",
    }.items():
        process = run_helm(cluster, "template fogward", "--set", setting, check=False)
        assert expected_message in process.stderr


def test_pods_without_host_path_meet_restricted_security_standard(cluster):
    cluster.run_command("kubectl create namespace strict")
    cluster.run_command("kubectl label namespace strict pod-security.kubernetes.io/warn=restricted")
    for host_path, is_restricted in (("", True), ("/srv", False)):
        options = "-n", "strict", "--set", f"agent.hostPath={host_path}"
        manifest_path = cluster.directory / "strict.yaml"
        manifest_path.write_text(run_helm(cluster, "template fogward", *options).stdout)
        process = cluster.run_command("kubectl apply -n strict --dry-run=server -f", manifest_path)
        assert ("would violate" not in process.stderr) is is_restricted, process.stderr


def test_service_accounts_have_only_their_permissions(cluster):
    for account, action, expected in (
        ("orchestrator", "create tokenreviews", "yes"),
        ("orchestrator", "patch configmap/fogward-authority", "yes"),
        ("orchestrator", "patch configmap/fogward-plant", "no"),
        ("orchestrator", "get secrets", "no"),
        ("agent", "create tokenreviews", "no"),
        ("agent", "patch configmap/fogward-authority", "no"),
    ):
        user = f"system:serviceaccount:{NAMESPACE}:fogward-{account}"
        process = cluster.run_command(f"kubectl auth can-i {action} --as {user}", check=False)
        assert process.stdout.strip() == expected
    secrets = cluster.get_object("secrets")["items"]
    assert {secret["type"] for secret in secrets} == {"helm.sh/release.v1"}


def test_each_node_enrols_passes_probes_and_refuses_hazards(orchestrator, agents):
    wait_until(lambda: list_ready_agents(orchestrator) == set(NODES))
    for probe_name in ("startupProbe", "livenessProbe", "readinessProbe"):
        wait_until(lambda name=probe_name: agents["node-1"].is_probe_passing(name))
    injection = orchestrator.run_command(
        "fogward", "inject", "node_failure", "--node", "node-1", "--for", "1s", STATE_OPTION
    )
    assert "--allow-chaos" in injection.stderr


def test_other_tokens_are_refused(cluster, orchestrator, agents, tmp_path):
    shutil.copy(agents["node-1"].volumes["credentials"] / "authority.pem", tmp_path)
    unbound_token = cluster.run_command("kubectl create token fogward-agent --audience fogward")
    for token, expected_message in {
        "text": "rejected the token",
        cluster.create_token(agents["node-1"].pod): "rejected the token",
        cluster.create_token(orchestrator.pod, "fogward"): "only system:serviceaccount",
        unbound_token.stdout: "not bound to a node",
    }.items():
        (tmp_path / "token").write_text(token)
        with pytest.raises(PlantError, match=expected_message):
            enrol_pod("127.0.0.1:7444", tmp_path, tmp_path / "state")


def test_agent_starts_during_outage_and_reconnects_after_upgrade(cluster, orchestrator, agents):
    stop_pod(orchestrator)
    stop_pod(agents["node-1"])
    (agents["node-1"].volumes["state"] / "state" / "agent-status.pb").unlink()
    assert not agents["node-1"].is_probe_passing("startupProbe")
    agent = agents["node-1"] = start_agent(cluster, "node-1")
    wait_until(lambda: agent.is_probe_passing("startupProbe"))
    assert not agent.is_probe_passing("readinessProbe")
    run_helm(cluster, "upgrade fogward")
    assert cluster.get_object("configmap fogward-authority")["data"]
    start_orchestrator(orchestrator)
    wait_until(lambda: list_ready_agents(orchestrator) == set(NODES))


def test_revocation_outlasts_pod_and_state_until_readmission(
    cluster, orchestrator, agents, tmp_path
):
    old_agent = agents["node-2"]
    assert not orchestrator.run_command("fogward", "revoke", "node-2", STATE_OPTION).returncode
    assert old_agent.process.wait(60) == 2
    delete_pod(cluster, old_agent)
    shutil.rmtree(old_agent.volumes["state"])
    agent = start_agent(cluster, "node-2")
    assert (agent.process.wait(60), "was revoked" in read_log(agent)) == (2, True)

    assert orchestrator.run_command("fogward", "token", "--name", "node-2", STATE_OPTION).stdout

    def is_deleted_pods_token_refused():  # The API server caches a review for some seconds.
        try:
            enrol_pod("127.0.0.1:7444", old_agent.volumes["credentials"], tmp_path / "state")
        except PlantError as error:
            return "rejected the token" in error.message
        return shutil.rmtree(tmp_path / "state")

    wait_until(is_deleted_pods_token_refused)
    start_agent(cluster, "node-2")
    wait_until(lambda: list_ready_agents(orchestrator) == set(NODES))
