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
from paceline.wire.secret import VARIABLE as TOKEN_VARIABLE

SERVER_PORT = 7000
_INDEX_VARIABLE = "PACELINE_K8S_INDEX"
_LAUNCHERS_OWN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")

Object = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`program` is a script, or a module, and its arguments. `cpus` and `memory` are for each pod."""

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
        taken = {variable["name"] for variable in _own_variables(self)}
        for name in self.environment:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot name an environment variable.")
            if name in taken or name in _LAUNCHERS_OWN:
                raise ValueError(f"The job sets {name} itself.")


def to_yaml(job: Job) -> str:
    return yaml.dump_all(objects(job), Dumper=_Dumper, sort_keys=False, width=2**31)


def objects(job: Job) -> list[Object]:
    rbac = "rbac.authorization.k8s.io"
    made = [
        _object(job, "v1", "Secret", immutable=True, stringData={"token": secrets.token_hex(32)}),
        _object(job, "v1", "ServiceAccount"),
        _object(
            job, f"{rbac}/v1", "Role", rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
        ),
        _object(
            job,
            f"{rbac}/v1",
            "RoleBinding",
            subjects=[{"kind": "ServiceAccount", "name": job.name}],
            roleRef={"apiGroup": rbac, "kind": "Role", "name": job.name},
        ),
        _object(
            job,
            "v1",
            "Service",
            spec={"clusterIP": "None", "publishNotReadyAddresses": True, "selector": names.labels(job.name)},
        ),
    ]
    return [*made, *([_servers(job)] if job.servers else []), _workers(job)]


def _object(job: Job, version: str, kind: str, suffix: str = "", **body: Any) -> Object:
    about = {"name": job.name + suffix, "labels": names.labels(job.name)}
    if job.namespace:
        about["namespace"] = job.namespace
    return {"apiVersion": version, "kind": kind, "metadata": about, **body}


def _workers(job: Job) -> Object:
    """Each pod is one host of `paceline run`, so that its workers share memory."""
    command = [
        *("paceline", "run", f"--workers={job.workers}", f"--nnodes={job.pods}"),
        *(f"--node-rank=$({_INDEX_VARIABLE})", f"--rdzv-endpoint={job.name}-0.{job.name}:{RENDEZVOUS_PORT}"),
        *(f"--rdzv-id={job.name}", f"--max-restarts={job.max_restarts}"),
        *(["--module"] if job.module else []),
        "--",
    ]
    # Without a limit, the launcher would divide all of the node's cores among its workers.
    resources = {"cpu": str(job.cpus or job.workers)} | ({"memory": job.memory} if job.memory else {})
    container = {
        "command": command,
        "args": [_literal(word) for word in job.program],
        "env": [*_own_variables(job), *_variables(job.environment)],
        "resources": {"requests": resources, "limits": resources},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    pod = {
        "restartPolicy": "Never",
        "subdomain": job.name,
        "serviceAccountName": job.name,
        # A container's own /dev/shm has 64 MiB, which a DataLoader's workers soon fill.
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    gave_up = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2]}}
    spec = {
        "completionMode": "Indexed",
        "completions": job.pods,
        "parallelism": job.pods,
        "backoffLimit": job.max_restarts,  # Replaces a lost pod, but none whose launcher has given up.
        "podFailurePolicy": {"rules": [gave_up]},
        "template": _template(job, "worker", container, pod),
    }
    return _object(job, "batch/v1", "Job", spec=spec)


def _servers(job: Job) -> Object:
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
        "template": _template(job, "server", container, {"automountServiceAccountToken": False}),
    }
    return _object(job, "apps/v1", "StatefulSet", "-server", spec=spec)


def _template(job: Job, component: str, container: Object, pod: Object) -> Object:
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


def _common_variables(job: Job) -> list[Object]:
    return [
        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.name, "key": "token"}}},
        _field(names.ADDRESS_VARIABLE, "status.podIP"),
    ]


def _own_variables(job: Job) -> list[Object]:
    values = {names.JOB_VARIABLE: job.name}
    if job.servers:
        hosts = (f"{job.name}-server-{index}.{job.name}" for index in range(job.servers))
        values[SERVERS_VARIABLE] = ",".join(f"{host}:{SERVER_PORT}" for host in hosts)
    return [
        *_common_variables(job),
        _field(names.NAMESPACE_VARIABLE, "metadata.namespace"),
        _field(_INDEX_VARIABLE, f"metadata.annotations['{names.INDEX}']"),
        *_variables(values),
    ]


def _field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _variables(values: Mapping[str, str]) -> list[Object]:
    return [{"name": name, "value": _literal(value)} for name, value in values.items()]


def _literal(text: str) -> str:
    """The kubelet replaces `$(NAME)` in commands and values, and `$$` with `$`."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words: Kubernetes reads `y` and `1e3`, which PyYAML leaves bare, as no strings."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z][\w./-]+", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
