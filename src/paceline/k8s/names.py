"""The names on which a job's manifest and its pods agree."""

import re

JOB_VARIABLE = "PACELINE_K8S_JOB"
NAMESPACE_VARIABLE = "PACELINE_K8S_NAMESPACE"
ADDRESS_VARIABLE = "PACELINE_K8S_ADDRESS"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

# With "-server" that makes 52 characters, the most with which a StatefulSet can still label its pods.
_MAX_JOB_NAME_LENGTH = 45


def labels(job: str, component: str | None = None) -> dict[str, str]:
    """The labels of a job's objects, or of its "worker" or "server" pods."""
    common = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/instance": job}
    if component is None:
        return common
    return common | {"app.kubernetes.io/component": component}


def check(job: str, namespace: str | None) -> None:
    """Raise `ValueError` unless Kubernetes would accept these names for all of a job's objects."""
    if len(job) > _MAX_JOB_NAME_LENGTH or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", job):
        raise ValueError(
            f"{job!r} cannot name a job. Use up to {_MAX_JOB_NAME_LENGTH} lower-case letters, digits and "
            "hyphens, with a letter first and no hyphen last."
        )
    if namespace is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        raise ValueError(
            f"{namespace!r} cannot name a namespace. Use up to 63 lower-case letters, digits and hyphens."
        )
