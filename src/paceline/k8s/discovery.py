"""Asks the API server for a job's pods."""

import json
import math
import os
import time
from collections.abc import Iterator
from typing import Any

from paceline.errors import PacelineError, WaitTimeout, name_ranks
from paceline.k8s import names
from paceline.wire.address import Address

PAGE = 250
_PASSING = (410, 429, 500, 502, 503, 504)  # A page that has expired, and a server that is busy.
_ADVICE = {
    401: "The caller's credentials are wrong, or have expired.",
    403: "The caller needs the right to list pods there, which the manifest gives to the workers' account.",
}
_REQUEST_SECONDS, _MIN_SECONDS = 10.0, 1.0


def self_address(port: int | None = None) -> str:
    """This pod's IP address, or with a `port` its `HOST:PORT`."""
    return _with(_from_manifest(names.ADDRESS_VARIABLE, "self_address works only in such a pod"), port)


def worker_addresses(
    port: int | None = None,
    *,
    at_least: int = 0,
    timeout: float = 60.0,
    job: str | None = None,
    namespace: str | None = None,
) -> list[str]:
    """The addresses of the job's ready worker pods by index, as `self_address` gives them.

    Waits until `at_least` are ready, and raises `TimeoutError` after `timeout` seconds. Outside the job's
    pods, name its `job` and `namespace`; the cluster is then that of the current kubeconfig.
    """
    if not (isinstance(at_least, int) and at_least >= 0 and 0 < timeout < math.inf):
        raise ValueError(
            f"at_least must be a count and timeout positive, but are {at_least!r} and {timeout!r}."
        )
    _with("", port)
    job = _from_manifest(names.JOB_VARIABLE, "Pass job=") if job is None else job
    namespace = (
        _from_manifest(names.NAMESPACE_VARIABLE, "Pass namespace=") if namespace is None else namespace
    )
    names.check(job, namespace)
    ready = _await_ready(job, namespace, at_least, timeout)
    return [_with(ready[index], port) for index in sorted(ready)]


def _await_ready(job: str, namespace: str, at_least: int, timeout: float) -> dict[int, str]:
    try:
        from kubernetes import client
        from urllib3.exceptions import HTTPError
    except ImportError as error:
        raise ImportError(f"Finding pods needs Paceline's `k8s` extra ({error}).") from None

    what, deadline, pause = f"the pods of job {namespace}/{job}", time.monotonic() + timeout, 0.1
    with client.ApiClient(_configuration()) as connection:
        while True:
            try:
                ready = dict(_ready(_pods(client.CoreV1Api(connection), job, namespace, deadline)))
                if len(ready) >= at_least:
                    return ready
                late = name_ranks(set(range(at_least)) - set(ready)).split(maxsplit=1)[1]
                problem = f"{len(ready)} of {at_least} are ready. Not ready, by index: {late}"
            except client.ApiException as error:
                if not error.status:  # The client's way to report a failure of TLS.
                    cause = " ".join(str(error.reason).split())
                    raise PacelineError(f"Cannot list {what}: TLS failed ({cause}).") from None
                problem = f"the API server answered {error.status} {error.reason}"
                if error.status not in _PASSING:
                    advice = _ADVICE.get(error.status, "")
                    raise PacelineError(f"Cannot list {what}: {problem}. {advice}".strip()) from None
            except HTTPError as error:
                problem = f"the API server at {connection.configuration.host} did not answer ({error})"
            if (left := deadline - time.monotonic()) <= 0:
                raise WaitTimeout(f"Gave up on {what} after {timeout:g} s: {problem}.")
            time.sleep(min(pause := min(2 * pause, 2.0), left))


def _configuration() -> Any:
    from kubernetes import client, config

    settings = client.Configuration()
    load = (
        config.load_incluster_config if "KUBERNETES_SERVICE_HOST" in os.environ else config.load_kube_config
    )
    try:
        load(client_configuration=settings)
    except config.ConfigException as error:
        raise PacelineError(f"Found no credentials for a Kubernetes cluster: {error}") from None
    settings.retries = False  # They would outlast the deadline.
    return settings


def _pods(api: Any, job: str, namespace: str, deadline: float) -> Iterator[dict[str, Any]]:
    """As plain JSON: the client's own classes take longer to build than the request takes."""
    from kubernetes.client import ApiException

    selector, page = ",".join(map("=".join, names.labels(job, "worker").items())), None
    while True:
        seconds = min(max(deadline - time.monotonic(), _MIN_SECONDS), _REQUEST_SECONDS)
        answer = api.list_namespaced_pod(
            namespace,
            label_selector=selector,
            limit=PAGE,
            _continue=page,
            _request_timeout=(seconds, seconds),
            _preload_content=False,
        )
        if answer.status != 200:
            raise ApiException(answer.status, answer.reason)
        listing = json.loads(answer.data)
        yield from listing["items"]
        if not (page := listing["metadata"].get("continue")):
            return


def _ready(pods: Iterator[dict[str, Any]]) -> Iterator[tuple[int, str]]:
    for pod in pods:
        about, status = pod["metadata"], pod["status"]
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        index = about.get("annotations", {}).get(names.INDEX)
        if (
            index
            and conditions.get("Ready") == "True"
            and "podIP" in status
            and "deletionTimestamp" not in about
        ):
            yield int(index), status["podIP"]


def _from_manifest(variable: str, advice: str) -> str:
    if value := os.environ.get(variable):
        return value
    raise PacelineError(f"{variable} is not set, so this is no pod of `paceline k8s manifest`. {advice}.")


def _with(host: str, port: int | None) -> str:
    if port is not None and not (isinstance(port, int) and 0 < port < 2**16):
        raise ValueError(f"port must be a number from 1 to 65535, but is {port!r}.")
    return host if port is None else str(Address("", host, port))
