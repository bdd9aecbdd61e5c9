"""The names on which a job's manifest and its pods agree."""

import re

JOB_VARIABLE = "PACELINE_K8S_JOB"
NAMESPACE_VARIABLE = "PACELINE_K8S_NAMESPACE"
ADDRESS_VARIABLE = "PACELINE_K8S_ADDRESS"
INDEX = "batch.kubernetes.io/job-completion-index"

_LONGEST_JOB = 45  # With "-server", the 52 characters from which a StatefulSet can still label its pods.


def labels(job: str, component: str | None = None) -> dict[str, str]:
    common = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/instance": job}
    return common | {"app.kubernetes.io/component": component} if component else common


def check(job: str, namespace: str | None) -> None:
    if len(job) > _LONGEST_JOB or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", job):
        raise ValueError(
            f"{job!r} cannot name a job. Use up to {_LONGEST_JOB} lower-case letters, digits and hyphens, "
            "with a letter first and no hyphen last."
        )
    if namespace is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        raise ValueError(
            f"{namespace!r} cannot name a namespace. Use up to 63 lower-case letters, digits and hyphens."
        )
