"""The Kubernetes objects of a job, and their YAML."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from paceline.cluster.address import RENDEZVOUS_PORT
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.k8s import names
from paceline.wire.secret import TOKEN_VARIABLE

SERVER_PORT = 7000
_INDEX_VARIABLE = "PACELINE_K8S_INDEX"
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")

Document = dict[str, Any]  # A Kubernetes object or a part of one, as YAML has it.


@dataclass(frozen=True)
class KubernetesJob:
    """The options of `paceline k8s manifest`. Values that cannot work raise `ValueError`.

    Attributes:
        program: A script, or with `module` a module, and then its arguments.
        workers: In each pod.
        cpus: Each worker pod's request and limit. By default one for each worker.
        memory: Likewise, such as "16Gi". By default there is none.
        environment: The user's variables, for the workers.
    """

    name: str
    image: str
    program: Sequence[str]
    module: bool = False
    pods: int = 1
    workers: int = 1
    servers: int = 0
    max_restarts: int = 0
    namespace: str | None = None
    cpus: int | None = None
    memory: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names.check(self.name, self.namespace)
        if not re.fullmatch(r"[!-~]+", self.image):
            raise ValueError(f"{self.image!r} cannot name an image.")
        if self.memory is not None and not re.fullmatch(r"[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)", self.memory):
            raise ValueError(f"{self.memory!r} is not an amount of memory, such as 512Mi or 16Gi.")
        if not self.program[0]:
            raise ValueError("A job needs a script.")
        for text in (*self.program, *self.environment.values()):
            if re.search("[\0\ud800-\udfff]", text):
                raise ValueError(f"{text!r} cannot go into a manifest, which holds only UTF-8 text.")
        reserved = {variable["name"] for variable in _worker_variables(self)}
        for name in self.environment:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot name an environment variable.")
            if name in reserved or name in _LAUNCHER_VARIABLES:
                raise ValueError(f"The job sets {name} itself.")


def to_yaml(job: KubernetesJob) -> str:
    """The job's manifest, for `kubectl create`. Each call makes a new secret."""
    return yaml.dump_all(_resources(job), Dumper=_Dumper, sort_keys=False, width=2**31)


def _resources(job: KubernetesJob) -> list[Document]:
    rbac = "rbac.authorization.k8s.io"
    resources = [
        _resource(job, "v1", "Secret", immutable=True, stringData={"token": secrets.token_hex(32)}),
        _resource(job, "v1", "ServiceAccount"),
        _resource(
            job, f"{rbac}/v1", "Role", rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
        ),
        _resource(
            job,
            f"{rbac}/v1",
            "RoleBinding",
            subjects=[{"kind": "ServiceAccount", "name": job.name}],
            roleRef={"apiGroup": rbac, "kind": "Role", "name": job.name},
        ),
        _resource(
            job,
            "v1",
            "Service",
            spec={"clusterIP": "None", "publishNotReadyAddresses": True, "selector": names.labels(job.name)},
        ),
    ]
    if job.servers:
        resources.append(_server_stateful_set(job))
    resources.append(_worker_job(job))
    return resources


def _resource(job: KubernetesJob, version: str, kind: str, suffix: str = "", **body: Any) -> Document:
    metadata = {"name": job.name + suffix, "labels": names.labels(job.name)}
    if job.namespace:
        metadata["namespace"] = job.namespace
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _worker_job(job: KubernetesJob) -> Document:
    """The Indexed Job. Each pod is one host of `paceline run`, so that its workers share memory."""
    command = [
        "paceline",
        "run",
        f"--workers={job.workers}",
        f"--nnodes={job.pods}",
        f"--node-rank=$({_INDEX_VARIABLE})",
        f"--rdzv-endpoint={job.name}-0.{job.name}:{RENDEZVOUS_PORT}",
        f"--rdzv-id={job.name}",
        f"--max-restarts={job.max_restarts}",
    ]
    if job.module:
        command.append("--module")
    # Without a limit, the launcher would divide all of the node's cores among its workers.
    limits = {"cpu": str(job.cpus or job.workers)}
    if job.memory:
        limits["memory"] = job.memory
    container = {
        "command": [*command, "--"],
        "args": [_escape(word) for word in job.program],
        "env": [*_worker_variables(job), *_plain_variables(job.environment)],
        "resources": {"requests": limits, "limits": limits},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "restartPolicy": "Never",
        "subdomain": job.name,
        "serviceAccountName": job.name,
        # A container's own /dev/shm has 64 MiB, which a DataLoader's workers soon fill.
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    # These are the exit codes of a launcher that has given up. No new pod would help it.
    fail_job = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2]}}
    spec = {
        "completionMode": "Indexed",
        "completions": job.pods,
        "parallelism": job.pods,
        "backoffLimit": job.max_restarts,  # How many lost pods are replaced.
        "podFailurePolicy": {"rules": [fail_job]},
        "template": _pod_template(job, "worker", container, pod),
    }
    return _resource(job, "batch/v1", "Job", spec=spec)


def _server_stateful_set(job: KubernetesJob) -> Document:
    container = {
        "command": ["paceline", "server", "--listen", f"$({names.ADDRESS_VARIABLE}):{SERVER_PORT}"],
        "env": _common_variables(job),
        "resources": {"requests": {"cpu": "1"}},
    }
    spec = {
        "serviceName": job.name,
        "replicas": job.servers,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": names.labels(job.name, "server")},
        "template": _pod_template(job, "server", container, {"automountServiceAccountToken": False}),
    }
    return _resource(job, "apps/v1", "StatefulSet", "-server", spec=spec)


def _pod_template(job: KubernetesJob, component: str, container: Document, pod: Document) -> Document:
    container = {
        "name": component,
        "image": job.image,
        **container,
        "securityContext": {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    return {
        "metadata": {"labels": names.labels(job.name, component)},
        "spec": {**pod, "containers": [container]},
    }


def _common_variables(job: KubernetesJob) -> list[Document]:
    return [
        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.name, "key": "token"}}},
        _variable_from_field(names.ADDRESS_VARIABLE, "status.podIP"),
    ]


def _worker_variables(job: KubernetesJob) -> list[Document]:
    values = {names.JOB_VARIABLE: job.name}
    if job.servers:
        hosts = (f"{job.name}-server-{index}.{job.name}" for index in range(job.servers))
        values[SERVERS_VARIABLE] = ",".join(f"{host}:{SERVER_PORT}" for host in hosts)
    return [
        *_common_variables(job),
        _variable_from_field(names.NAMESPACE_VARIABLE, "metadata.namespace"),
        _variable_from_field(_INDEX_VARIABLE, f"metadata.annotations['{names.INDEX_ANNOTATION}']"),
        *_plain_variables(values),
    ]


def _variable_from_field(name: str, path: str) -> Document:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _plain_variables(values: Mapping[str, str]) -> list[Document]:
    return [{"name": name, "value": _escape(value)} for name, value in values.items()]


def _escape(text: str) -> str:
    """Keep the kubelet from expanding `$(NAME)` in a command or a value. It turns `$$` back into `$`."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Writes YAML that Kubernetes' parser reads as PyYAML would."""

    def ignore_aliases(self, data: Any) -> bool:
        """Write a repeated value out again, and not as an alias."""
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote all but plain words. PyYAML leaves `y` and `1e3` bare, and Kubernetes would convert them."""
        is_word = re.fullmatch(r"[A-Za-z][\w./-]+", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
