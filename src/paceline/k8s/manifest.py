"""The Kubernetes objects of a job, and their YAML."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from paceline.k8s import names
from paceline.wire.secret import VARIABLE as TOKEN_VARIABLE

STORE_PORT, SERVER_PORT = 29500, 7000
MOST_PODS, MOST_SERVERS = 10_000, 256

Object = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`command` runs in each of the `pods`, which each ask for `cpus` and `memory`."""

    name: str
    image: str
    command: Sequence[str]
    pods: int = 1
    servers: int = 0
    namespace: str | None = None
    cpus: int = 1
    memory: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names.check(self.name, self.namespace)
        if not (1 <= self.pods <= MOST_PODS and 0 <= self.servers <= MOST_SERVERS and self.cpus >= 1):
            raise ValueError(
                f"A job has 1 to {MOST_PODS:,} pods of at least one CPU, and up to {MOST_SERVERS} servers."
            )
        if not re.fullmatch(r"[!-~]+", self.image):
            raise ValueError(f"{self.image!r} cannot name an image.")
        if self.memory is not None and not re.fullmatch(r"[0-9]+(\.[0-9]+)?([kMGT]|[KMGT]i)", self.memory):
            raise ValueError(f"{self.memory!r} is not an amount of memory, such as 512Mi or 16Gi.")
        if not self.command or not self.command[0]:
            raise ValueError("A job needs a command.")
        for text in (*self.command, *self.environment.values()):
            if re.search("[\0\ud800-\udfff]", text):
                raise ValueError(f"{text!r} cannot go into a manifest, which holds only UTF-8 text.")
        taken = {variable["name"] for variable in _own_variables(self)}
        for name in self.environment:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot name an environment variable.")
            if name in taken:
                raise ValueError(f"The manifest sets {name} itself.")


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
    defaults = {"PYTHONHASHSEED": str(secrets.randbits(32)), "PYTHONUNBUFFERED": "1"}
    defaults["OMP_NUM_THREADS"] = str(job.cpus)  # A pod without a limit sees all of its node's cores.
    container = {
        "command": [_literal(word) for word in job.command],
        "env": [*_own_variables(job), *_variables({**defaults, **job.environment})],
        "resources": {"requests": {"cpu": str(job.cpus)} | ({"memory": job.memory} if job.memory else {})},
    }
    pod = {"restartPolicy": "Never", "subdomain": job.name, "serviceAccountName": job.name}
    spec = {
        "completionMode": "Indexed",
        "completions": job.pods,
        "parallelism": job.pods,
        "backoffLimit": 0,  # A new pod could not join ranks that are already running.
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
        # A Service that happens to be named "master" would otherwise set MASTER_PORT.
        "spec": {**pod, "enableServiceLinks": False, "containers": [container]},
    }


def _common_variables(job: Job) -> list[Object]:
    return [
        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.name, "key": "token"}}},
        _field(names.ADDRESS_VARIABLE, "status.podIP"),
    ]


def _own_variables(job: Job) -> list[Object]:
    values = {
        "WORLD_SIZE": str(job.pods),
        "MASTER_ADDR": f"{job.name}-0.{job.name}",
        "MASTER_PORT": str(STORE_PORT),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        names.JOB_VARIABLE: job.name,
    }
    if job.servers:
        hosts = (f"{job.name}-server-{index}.{job.name}" for index in range(job.servers))
        values["PACELINE_SERVERS"] = ",".join(f"{host}:{SERVER_PORT}" for host in hosts)
    return [
        *_common_variables(job),
        _field(names.NAMESPACE_VARIABLE, "metadata.namespace"),
        _field("RANK", f"metadata.annotations['{names.INDEX}']"),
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
