"""Kubernetes' real API server, etcd and controllers in a sandbox, and a little of a kubelet's work."""

import base64
import contextlib
import json
import re
import secrets

import trustme

from support.sandbox import require, sandbox

SERVER = "https://127.0.0.1:6443"
_REQUEST = """
import http.client, json, ssl, sys
method, path, body, headers = json.loads(sys.argv[1])
context = ssl.create_default_context(cafile="ca.crt")
connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=context)
try:
    connection.request(method, path, body and body.encode(), headers)
    answer = connection.getresponse()
    print(json.dumps([answer.status, answer.read().decode()]))
except ConnectionError as error:
    print(json.dumps([0, str(error)]))
"""


class ControlPlane:
    """A client of the API server in a sandbox, which also does what the scheduler and a kubelet would."""

    def __init__(self, box):
        self.sandbox = box
        self.admin_token = secrets.token_hex(16)

    def request(self, method, path, body=None, token=None, content_type="application/json"):
        """The status and the text of the answer."""
        headers = {"Authorization": f"Bearer {token or self.admin_token}", "Content-Type": content_type}
        text = json.dumps(body) if isinstance(body, dict) else body
        return json.loads(
            self.sandbox.run("python", "-IS", "-c", _REQUEST, json.dumps([method, path, text, headers]))
        )

    def call(self, *request, **options):
        """The JSON answer to a request that must succeed."""
        status, text = self.request(*request, **options)
        assert status in (200, 201), text
        return json.loads(text)

    def create(self, manifest, namespace):
        """Sends the YAML as it is, so that Kubernetes' own parser reads it."""
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        for document in manifest.split("\n---\n"):
            version, kind = re.match(r"apiVersion: (\S+)\nkind: (\w+)", document).groups()
            path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{kind.lower()}s"
            self.call("POST", f"{path}?fieldValidation=Strict", document, content_type="application/yaml")

    def pods(self, namespace, count):
        """Those that the controllers have made, by host name."""

        def made():
            pods = self.call("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
            return len(pods) == count and {pod["spec"]["hostname"]: pod for pod in pods}

        return self.sandbox.eventually(made)

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, name, token=None, server=SERVER):
        settings = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": server, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "it", "user": {"token": token or self.admin_token}}],
        }
        return str(self.sandbox.write(name, json.dumps(settings)))

    def schedule(self, pod, address, is_ready=True):
        """Give a pod its address, and a name in /etc/hosts where the cluster's DNS would give it one."""
        metadata = pod["metadata"]
        spec = pod["spec"]
        status = {"podIP": address, "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        self.call(
            "PATCH", f"{path_of(pod)}/status", {"status": status}, content_type="application/merge-patch+json"
        )
        pod["status"] = status
        service_path = f"/api/v1/namespaces/{metadata['namespace']}/services/{spec['subdomain']}"
        service = self.call("GET", service_path)["spec"]
        assert service["clusterIP"] == "None" and service["selector"].items() <= metadata["labels"].items()
        with open(self.sandbox.folder / "hosts", "a") as hosts:
            print(address, f"{spec['hostname']}.{spec['subdomain']}", file=hosts)

    def start(self, pod, **options):
        """Run a pod's command with its environment. All pods see the same files."""
        (container,) = pod["spec"]["containers"]
        env = {}
        for variable in container["env"]:
            env[variable["name"]] = self._value(pod, variable, env)
        if pod["spec"].get("automountServiceAccountToken", True):
            self.sandbox.write(
                "token", self.token(pod["metadata"]["namespace"], pod["spec"]["serviceAccountName"])
            )
            self.sandbox.run("install", "-Dt", "/run/secrets/kubernetes.io/serviceaccount", "token", "ca.crt")
        command = [_expand(word, env) for word in container["command"] + container.get("args", [])]
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
        return self.sandbox.start(*command, env=env, **options)

    def _value(self, pod, variable, env):
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            part, name, key = re.fullmatch(
                r"(\w+)\.(\w+)(?:\['(.+)'])?", source["fieldRef"]["fieldPath"]
            ).groups()
            return pod[part][name][key] if key else pod[part][name]
        if secret := source.get("secretKeyRef"):
            path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/secrets/{secret['name']}"
            return base64.b64decode(self.call("GET", path)["data"][secret["key"]]).decode()
        return _expand(variable.get("value", ""), env)


def path_of(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def _expand(text, env):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text
    )


@contextlib.contextmanager
def control_plane():
    require("etcd", "kube-apiserver", "kube-controller-manager")
    with sandbox() as box:
        plane = ControlPlane(box)
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(box.folder / "ca.crt")
        certificate.cert_chain_pems[0].write_to_path(box.folder / "server.crt")
        certificate.private_key_pem.write_to_path(box.folder / "server.key")
        box.write("users.csv", f"{plane.admin_token},admin,1,system:masters\n")
        box.start("etcd", "--data-dir=etcd", log="etcd.log")
        box.start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--endpoint-reconciler-type=none"),
            *(
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--service-cluster-ip-range=10.0.0.0/24",
            ),
            *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key", "--cert-dir=."),
            *(
                "--authorization-mode=RBAC",
                "--token-auth-file=users.csv",
                f"--service-account-issuer={SERVER}",
            ),
            *("--service-account-key-file=server.key", "--service-account-signing-key-file=server.key"),
            log="apiserver.log",
        )
        box.eventually(lambda: plane.request("GET", "/readyz")[0] == 200)
        box.start(
            *("kube-controller-manager", f"--kubeconfig={plane.kubeconfig('admin')}", "--secure-port=0"),
            *("--leader-elect=false", "--controllers=job,statefulset,serviceaccount"),
            log="controllers.log",
        )
        yield plane
