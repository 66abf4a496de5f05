"""A real etcd, kube-apiserver and kube-controller-manager, on loopback."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import requests
import yaml

from tests.rigs.kubernetes import manifests
from tests.rigs.kubernetes.manifests import ARGO, KUEUE, RBAC, TRAINER
from tests.rigs.processes import require, rig_env, wait_for

BIN = Path(os.environ.get("TRAINPOOL_TEST_KUBERNETES", Path(sys.prefix, "kubernetes", "bin")))
GATEWAY = "192.0.2.1"
_GATHERED = ("trainjobs", "secrets", "workflows")
_CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def _reserve():
    holder = socket.socket()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        require(
            (BIN / "kube-apiserver").exists(),
            "Kubernetes: install micromamba, and run `make servers`",
        )
        self._folder, self._token, self.trainer = folder, secrets.token_hex(), None
        self.key, self.certificate = str(folder / "key"), str(folder / "certificate")
        # One for all calls: the nodes poll, and a handshake costs more than the call itself.
        self._session = self.enter_context(requests.Session())
        self._session.trust_env = False

    def start(self):
        names = f"subjectAltName=IP:127.0.0.1,IP:{GATEWAY}"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=rig -addext".split()  # noqa: SIM905
        command = [*request, names, "-keyout", self.key, "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True)
        client, peer, self.port = (self.enter_context(_reserve()).getsockname()[1] for _ in "123")
        client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self._start(
            "etcd",
            data_dir=self._folder / "etcd",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
            unsafe_no_fsync="true",
        )
        self._start_api_server(client)
        wait_for(self._is_ready, lambda: (self._folder / "kube-apiserver.log").read_text()[-3000:])
        self.install_trainer("2.3.0")
        self._define(manifests.pytorch_job_kind())
        self._define(manifests.without_schema(ARGO, "Workflow"))
        self._define(manifests.without_schema(KUEUE, "Workload"))
        for role in manifests.cluster_roles():
            self.call("POST", f"/apis/{RBAC}/{role['kind'].lower()}s", role)
        self._start_controller_manager()
        aggregated = f"/apis/{RBAC}/clusterroles/kubeflow-edit"
        wait_for(lambda: all(k in self.call("GET", aggregated).text for k in _GATHERED))

    def _start_api_server(self, etcd):
        (self._folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            secure_port=self.port,
            permit_address_sharing="true",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            cert_dir=self._folder,
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            token_auth_file=self._folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=self.key,
            service_account_signing_key_file=self.key,
            service_cluster_ip_range="198.51.100.0/24",
            kubelet_preferred_address_types="InternalIP",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        )

    def _start_controller_manager(self):
        server = {"server": self.url, "certificate-authority": self.certificate}
        config = {
            "clusters": [{"name": "rig", "cluster": server}],
            "users": [{"name": "rig", "user": {"token": self._token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
            "current-context": "rig",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        self._start(
            "kube-controller-manager",
            kubeconfig=self._folder / "kubeconfig",
            secure_port=0,
            leader_elect="false",
            controllers="garbagecollector,job,clusterrole-aggregation",
        )

    def _start(self, program, **flags):
        env = {k: v for k, v in rig_env().items() if not k.lower().endswith("_proxy")}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self._folder / f"{program}.log").open("w") as log:
            # It ends with the tests' process, however that ends.
            command = ["setpriv", "--pdeathsig", "KILL", BIN / program, *arguments]
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

    def _is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.call("GET", "/readyz", check=False).ok

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}"

    def call(self, method, path, body=None, check=True, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": kind}
        reply = self._session.request(
            method, self.url + path, json=body, headers=headers, verify=self.certificate
        )
        assert reply.ok or not check, reply.text
        return reply

    def install_trainer(self, version):
        """With None, Trainer is not installed."""
        if version == self.trainer:
            return
        path, jobs = f"{_CRD}/trainjobs.trainer.kubeflow.org", f"/apis/{TRAINER}"
        kind = version and manifests.train_job_kind(version)
        if self.trainer:
            self.call("DELETE", path)
            for gone in (path, jobs):
                wait_for(lambda gone=gone: self.call("GET", gone, check=False).status_code == 404)
        if kind:
            self._define(kind)
        self.trainer = version

    def _define(self, kind):
        self.call("POST", _CRD, kind)
        spec = kind["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        wait_for(lambda: self.call("GET", path, check=False).ok)

    def new_namespace(self):
        return Namespace(self, f"test-{secrets.token_hex(4)}")


class Namespace:
    """With the two stock accounts and their roles."""

    def __init__(self, plane, name):
        self.plane, self.name = plane, name
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        for account in ("default", "pipeline-runner", "default-editor", "trainer"):
            self.create("serviceaccounts", {"metadata": {"name": account}})
        self.create("roles", manifests.runner_role(), RBAC)
        self._bind("pipeline-runner", "Role", "pipeline-runner")
        self._bind("default-editor", "ClusterRole", "kubeflow-edit")
        for account in ("pipeline-runner", "default-editor"):
            self.await_right(account, "batch", "jobs")

    def _bind(self, account, kind, role):
        binding = {
            "metadata": {"name": account},
            "roleRef": {"kind": kind, "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account}],
        }
        self.create("rolebindings", binding, RBAC)

    def await_right(self, account, group, resource, verb="create"):
        wanted = {"namespace": self.name, "verb": verb, "group": group, "resource": resource}
        user = f"system:serviceaccount:{self.name}:{account}"
        review = {"spec": {"user": user, "resourceAttributes": wanted}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_for(lambda: self.plane.call("POST", path, review).json()["status"]["allowed"])

    def call(self, method, resource, body=None, version="v1", **options):
        path = f"/api{'s' if '/' in version else ''}/{version}/namespaces/{self.name}/{resource}"
        return self.plane.call(method, path, body, **options)

    def create(self, resource, body, version="v1", **options):
        return self.call("POST", resource, body, version, **options).json()

    def list(self, resource, version="v1"):
        reply = self.call("GET", resource, None, version, check=False)
        return reply.json()["items"] if reply.ok or version == "v1" else []

    def apply(self, text):
        for found in yaml.safe_load_all(text):
            self.create(f"{found['kind'].lower()}s", found, found["apiVersion"])

    def token(self, account):
        return self.create(f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]
