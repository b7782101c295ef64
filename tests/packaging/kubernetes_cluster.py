"""A real Kubernetes control plane on loopback, and a substitute for its kubelets.

There is no container runtime. `PodSandbox` runs a scheduled pod's containers with this checkout in
place of their image, under bubblewrap, with the pod's volumes, user and read-only root.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.fognode.sources.servers import create_certificate
from tests.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]
NAMESPACE = "plant"
API_PORT = 6443
_TOKEN = "administrator"


class Cluster(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == [
            "lo"
        ], "run this with `make check-kubernetes`, in a network namespace that has only loopback"
        self.directory = directory
        self.certificate, self._key = create_certificate(directory, "api")
        self._config_path = directory / "kubeconfig"
        server = {
            "server": f"https://127.0.0.1:{API_PORT}",
            "certificate-authority": str(self.certificate),
        }
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        self._config_path.write_text(json.dumps(config))
        (directory / "tokens.csv").write_text(f"{_TOKEN},admin,admin,system:masters\n")

    def start_control_plane(self):
        self.start_process("etcd", ["etcd", "--data-dir", "etcd", "--unsafe-no-fsync"])
        api_server = f"""kube-apiserver --etcd-servers http://127.0.0.1:2379
            --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {API_PORT}
            --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24
            --tls-cert-file api.pem --tls-private-key-file api.key --token-auth-file tokens.csv
            --authorization-mode Node,RBAC --service-account-issuer https://127.0.0.1
            --service-account-key-file api.key --service-account-signing-key-file api.key"""
        self.start_process("api-server", api_server.split())
        wait_until(lambda: not self.run_command("kubectl get --raw /readyz", check=False).stderr)
        options = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0"
        controllers = "daemonset,statefulset,serviceaccount,root-ca-cert-publisher"
        controllers += ",persistentvolume-binder --root-ca-file api.pem"
        self.start_process(
            "controllers", f"kube-controller-manager {options} --controllers {controllers}".split()
        )
        self.start_process("scheduler", f"kube-scheduler {options}".split())
        self.run_command(f"kubectl create namespace {NAMESPACE}")

    def start_process(self, name, command):
        """Start `command` until the exit, with its output in `NAME.log`."""
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def run_command(self, command, *arguments, document=None, check=True):
        process = subprocess.run(
            [*command.split(), *map(str, arguments)],
            input=document and json.dumps(document),
            env=os.environ | {"KUBECONFIG": str(self._config_path), "HOME": str(self.directory)},
            capture_output=True,
            text=True,
        )
        assert not (check and process.returncode), process.stderr
        return process

    def get_object(self, description):
        return json.loads(self.run_command(f"kubectl get {description} -o json").stdout)

    def create_object(self, kind, name, **fields):
        document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.run_command("kubectl create -f -", document=document)

    def add_node(self, name):
        resources = {"cpu": "4", "memory": "8Gi", "pods": "10"}
        self.create_object("Node", name, status={"capacity": resources, "allocatable": resources})
        self.run_command(f"kubectl taint node {name} node.kubernetes.io/not-ready-")

    def wait_for_pod(self, component, node=None):
        """Return the pod of `component` that is bound to `node`, or to any node."""

        def find_pod():
            pods = self.get_object(f"pods -l app.kubernetes.io/component={component}")["items"]
            bound_pods = {pod["spec"].get("nodeName"): pod for pod in pods}
            bound_pods.pop(None, None)
            return bound_pods.get(node) if node else next(iter(bound_pods.values()), None)

        return wait_until(find_pod)

    def create_token(self, pod, audience=None):
        """Return the token that a kubelet would request for `pod`."""
        command = f"""kubectl create token {pod["spec"]["serviceAccountName"]}
            --bound-object-kind Pod --bound-object-name {pod["metadata"]["name"]}"""
        return self.run_command(command, *(["--audience", audience] if audience else [])).stdout


class PodSandbox:
    def __init__(self, cluster, pod):
        self._cluster, self.pod, self._spec = cluster, pod, pod["spec"]
        self._name = pod["metadata"]["name"]
        self.container = self._spec["containers"][0]
        self.volumes = {
            volume["name"]: self._create_volume(volume) for volume in self._spec["volumes"]
        }
        services = cluster.get_object("services")["items"]
        names = [f"{service['metadata']['name']}.{NAMESPACE}.svc" for service in services]
        self._hosts_path = cluster.directory / "hosts"
        self._hosts_path.write_text(f"127.0.0.1 localhost {self._name} {' '.join(names)}\n")

    def start_container(self, container):
        command = container.get("command") or ["fogward", *container["args"]]
        name = f"{self._name}-{container['name']}"
        self.log_path = self._cluster.directory / f"{name}.log"
        return self._cluster.start_process(name, [*self._build_prefix(container), *command])

    def start_pod(self):
        for container in self._spec.get("initContainers", ()):
            assert self.start_container(container).wait(60) == 0, self.log_path.read_text()
        return self.start_container(self.container)

    def run_command(self, *command):
        """Run `command` as `kubectl exec` would."""
        prefix = self._build_prefix(self.container)
        return subprocess.run([*prefix, *command], capture_output=True, text=True)

    def is_probe_passing(self, probe_name):
        return not self.run_command(*self.container[probe_name]["exec"]["command"]).returncode

    def _create_volume(self, volume):
        persistent_name = volume.get("persistentVolumeClaim", {}).get("claimName")
        if "hostPath" in volume:
            persistent_name = self._spec["nodeName"]
        path = self._cluster.directory / (persistent_name or f"{self._name}-{volume['name']}")
        path.mkdir(exist_ok=True)
        if "emptyDir" in volume:
            path.chmod(0o777)
        if "persistentVolumeClaim" in volume:
            shutil.chown(path, group=self._spec["securityContext"]["fsGroup"])
            path.chmod(0o2775)
        for source in volume.get("projected", {}).get("sources", [volume]):
            files = {}
            if "configMap" in source:
                config_map = self._cluster.get_object(f"configmap {source['configMap']['name']}")
                files = config_map.get("data", {})
            elif token := source.get("serviceAccountToken"):
                files = {token["path"]: self._cluster.create_token(self.pod, token.get("audience"))}
            elif "downwardAPI" in source:
                files = {"namespace": NAMESPACE}
            for name, content in files.items():
                (path / name).write_text(content)
        return path

    def _build_prefix(self, container):
        security = self._spec["securityContext"] | container["securityContext"]
        command = "bwrap --die-with-parent --unshare-pid --unshare-uts --proc /proc --dev /dev"
        arguments = [*command.split(), "--hostname", self._name, "--clearenv", "--chdir", "/"]
        for name, value in {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": "/var/lib/fogward",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": API_PORT,
            **{key: os.environ[key] for key in os.environ if key.startswith(("RAY_", "ORT_"))},
        }.items():
            arguments += ["--setenv", name, value]
        arguments += ["--dir", "/run", "--dir", "/var", "--symlink", "../run", "/var/run"]
        mounts = [
            ("--ro-bind" if mount.get("readOnly") else "--bind", self.volumes[mount["name"]], path)
            for mount in container["volumeMounts"]
            if (path := mount["mountPath"])
        ]
        image_paths = (
            "/usr",
            "/bin",
            "/lib",
            "/lib64",
            "/sys",
            sys.base_prefix,
            sys.prefix,
            CHECKOUT,
        )
        mounts += [("--ro-bind", path, path) for path in (*image_paths, *sys.path)]
        mounts.append(("--ro-bind", self._hosts_path, "/etc/hosts"))
        for option, source, target in mounts:
            if Path(source).is_absolute() and Path(source).exists():
                for parent in reversed(Path(target).parents):
                    arguments += ["--dir", parent]  # Otherwise only root may enter it.
                arguments += [option, source, target]
        if security["readOnlyRootFilesystem"]:
            arguments += ["--remount-ro", "/"]
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", ()))
        user = f"--reuid {security['runAsUser']} --regid {security['runAsGroup']} --clear-groups"
        arguments += f"setpriv {user} --no-new-privs --inh-caps -all".split()
        return [*map(str, arguments), f"--bounding-set=-all{added}"]
