"""A real kube-apiserver on loopback, with no controllers and no nodes."""

import base64
import contextlib
import json
import os
import secrets
import ssl

from support import TOOLS, Process, free_port, http, run, wait_for

# Without the operators' schemas: the server stores these as they come.
CUSTOM_KINDS = {
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
}


class Cluster:
    def __init__(self, folder, port, token):
        self.url, self.token, self.folder = f"https://127.0.0.1:{port}", token, folder
        self.tls = ssl.create_default_context(cafile=folder / "cert.pem")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": "cert.pem"}}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps(config))

    def request(self, path, body=None, method=None):
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content}
        return http(self.url + path, body and json.dumps(body).encode(), headers, method, self.tls)

    def call(self, path, body=None, method=None):
        status, text = self.request(path, body, method)
        assert status in (200, 201), text
        return json.loads(text)

    def define(self, kind, api):
        (group, version), plural = api.split("/"), kind.lower() + "s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        annotations = {"api-approved.kubernetes.io": "unapproved, for a test"}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        metadata = {"name": f"{plural}.{group}", "annotations": annotations}
        self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": spec})
        wait_for(kind, lambda: self.request(f"/apis/{api}/{plural}")[0] == 200)


class Namespace:
    """One that enforces, and warns about, the `restricted` Pod Security level."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        cluster.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        cluster.call(self.path("serviceaccounts"), {"metadata": {"name": "default"}})

    def path(self, plural, *rest):
        api = {"deployments": "apis/apps/v1", "jobs": "apis/batch/v1"}.get(plural, "api/v1")
        return "/".join(["", api, "namespaces", self.name, plural, *rest])

    def list(self, plural):
        return {item["metadata"]["name"]: item for item in self.cluster.call(self.path(plural))["items"]}

    def add_secret(self, name, **data):
        self.cluster.call(self.path("secrets"), {"metadata": {"name": name}, "stringData": data})

    def secret(self, name):
        data = self.cluster.call(self.path("secrets", name))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def helm(self, *arguments, check=True):
        # Nothing of the user's own, so that no real cluster can be reached.
        env = {
            "PATH": os.environ["PATH"],
            "HOME": self.cluster.folder,
            "KUBECONFIG": self.cluster.folder / "kubeconfig",
        }
        result = run(TOOLS / "helm", "--namespace", self.name, *arguments, check=check, env=env)
        assert not check or "warning" not in result.stdout.lower(), result.stdout
        return result


@contextlib.contextmanager
def start(folder):
    port, token = free_port(), secrets.token_hex()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run("openssl", *certificate.split(), "-keyout", "key.pem", "-out", "cert.pem", cwd=folder)
    etcd = f"""--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}
        --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    apiserver = f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/16
        --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-account-issuer=test --service-account-key-file=key.pem --service-account-signing-key-file=key.pem"""
    with (
        Process([TOOLS / "etcd", *etcd.split()], folder / "etcd.log"),
        Process([TOOLS / "kube-apiserver", *apiserver.split()], folder / "apiserver.log"),
    ):
        cluster = Cluster(folder, port, token)
        wait_for(f"kube-apiserver, see {folder}", lambda: cluster.request("/readyz")[0] == 200)
        for kind, api in CUSTOM_KINDS.items():
            cluster.define(kind, api)
        yield cluster
