"""Asks the API server for a job's pods."""

import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from paceline.errors import PacelineError, WaitTimeout, name_ranks
from paceline.k8s import names
from paceline.util.retry import backoff
from paceline.wire.address import Address

if TYPE_CHECKING:
    from kubernetes.client import ApiException, Configuration, CoreV1Api

logger = logging.getLogger(__name__)

PODS_PER_PAGE = 250
_TRANSIENT_STATUSES = (410, 429, 500, 502, 503, 504)  # A page that has expired, and a server that is busy.
_ADVICE = {
    401: "The caller's credentials are wrong, or have expired.",
    403: "The caller needs the right to list pods there, which the manifest gives to the workers' account.",
}
_MIN_REQUEST_SECONDS = 1.0
_MAX_REQUEST_SECONDS = 10.0


def self_address(port: int | None = None) -> str:
    """This pod's address.

    Args:
        port: A port to append.

    Returns:
        Its IP address, or with a `port` its `HOST:PORT`.

    Raises:
        PacelineError: This is no pod of `paceline k8s manifest`.
        ValueError: `port` is out of range.
    """
    host = _read_variable(names.ADDRESS_VARIABLE, advice="self_address works only in such a pod")
    _check_port(port)
    return _format_address(host, port)


def worker_addresses(
    port: int | None = None,
    *,
    at_least: int = 0,
    timeout: float = 60.0,
    job: str | None = None,
    namespace: str | None = None,
) -> list[str]:
    """The addresses of the job's ready worker pods.

    Inside a pod the cluster is that pod's. Elsewhere it is that of the current kubeconfig.

    Args:
        port: A port to append to each.
        at_least: Wait until this many are ready.
        timeout: The seconds to wait for that. A busy or silent API server is asked again until then.
        job: The job's name. By default, that of this pod's job.
        namespace: Its namespace. By default, this pod's.

    Returns:
        The addresses as `self_address` gives them, in the order of the pods' indices.

    Raises:
        TimeoutError: Too few were ready in time, or the API server did not answer. The call only reads.
        PacelineError: The API server refused; or this is no pod of a job, and `job` or `namespace` is None.
        ValueError: An argument is out of range.
    """
    if not (isinstance(at_least, int) and at_least >= 0 and 0 < timeout < math.inf):
        raise ValueError(
            f"at_least must be a count and timeout positive, but are {at_least!r} and {timeout!r}."
        )
    _check_port(port)
    if job is None:
        job = _read_variable(names.JOB_VARIABLE, advice="Pass job=")
    if namespace is None:
        namespace = _read_variable(names.NAMESPACE_VARIABLE, advice="Pass namespace=")
    names.check(job, namespace)
    ready = _wait_for_pods(job, namespace, at_least, timeout)
    return [_format_address(ready[index], port) for index in sorted(ready)]


def _wait_for_pods(job: str, namespace: str, at_least: int, timeout: float) -> dict[int, str]:
    """The IP addresses of the ready worker pods by index, once there are enough."""
    try:
        from kubernetes import client
        from urllib3.exceptions import HTTPError
    except ImportError as error:
        raise ImportError(f"Finding pods needs Paceline's `k8s` extra ({error}).") from None

    subject = f"the pods of job {namespace}/{job}"
    deadline = time.monotonic() + timeout
    delays = backoff(0.2, 2.0)
    with client.ApiClient(_load_configuration()) as connection:
        api = client.CoreV1Api(connection)
        while True:
            try:
                ready = _ready_addresses(_list_worker_pods(api, job, namespace, deadline))
            except client.ApiException as error:
                problem = _describe_if_transient(error, subject)
            except HTTPError as error:
                problem = f"the API server at {connection.configuration.host} did not answer ({error})"
            else:
                if len(ready) >= at_least:
                    return ready
                _, indices = name_ranks(set(range(at_least)) - set(ready)).split(maxsplit=1)
                problem = f"{len(ready)} of {at_least} are ready. Not ready, by index: {indices}"
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise WaitTimeout(f"Gave up on {subject} after {timeout:g} s: {problem}.")
            logger.debug("Waiting for %s: %s.", subject, problem)
            time.sleep(min(next(delays), seconds_left))


def _describe_if_transient(error: "ApiException", subject: str) -> str:
    """What the API server answered, if asking again may help. Otherwise it raises a `PacelineError`."""
    if not error.status:  # The client's way to report a failure of TLS.
        cause = " ".join(str(error.reason).split())
        raise PacelineError(f"Cannot list {subject}: TLS failed ({cause}).") from None
    problem = f"the API server answered {error.status} {error.reason}"
    if error.status not in _TRANSIENT_STATUSES:
        advice = _ADVICE.get(error.status, "")
        raise PacelineError(f"Cannot list {subject}: {problem}. {advice}".strip()) from None
    return problem


def _load_configuration() -> "Configuration":
    from kubernetes import client, config

    configuration = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            config.load_kube_config(client_configuration=configuration)
    except config.ConfigException as error:
        raise PacelineError(f"Found no credentials for a Kubernetes cluster: {error}") from None
    configuration.retries = False  # They would outlast the deadline.
    return configuration


def _list_worker_pods(
    api: "CoreV1Api", job: str, namespace: str, deadline: float
) -> Iterator[dict[str, Any]]:
    """The pods as plain JSON: the client's own classes take longer to build than the request takes."""
    from kubernetes.client import ApiException

    selector = ",".join(f"{label}={value}" for label, value in names.labels(job, "worker").items())
    next_page = None
    while True:
        seconds = min(max(deadline - time.monotonic(), _MIN_REQUEST_SECONDS), _MAX_REQUEST_SECONDS)
        response = api.list_namespaced_pod(
            namespace,
            label_selector=selector,
            limit=PODS_PER_PAGE,
            _continue=next_page,
            _request_timeout=(seconds, seconds),
            _preload_content=False,
        )
        if response.status != 200:
            raise ApiException(response.status, response.reason)
        page = json.loads(response.data)
        yield from page["items"]
        next_page = page["metadata"].get("continue")
        if not next_page:
            return


def _ready_addresses(pods: Iterable[dict[str, Any]]) -> dict[int, str]:
    addresses = {}
    for pod in pods:
        metadata = pod["metadata"]
        status = pod["status"]
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        index = metadata.get("annotations", {}).get(names.INDEX_ANNOTATION)
        is_ready = conditions.get("Ready") == "True" and "deletionTimestamp" not in metadata
        if index and is_ready and "podIP" in status:
            addresses[int(index)] = status["podIP"]
    return addresses


def _read_variable(name: str, advice: str) -> str:
    if value := os.environ.get(name):
        return value
    raise PacelineError(f"{name} is not set, so this is no pod of `paceline k8s manifest`. {advice}.")


def _check_port(port: int | None) -> None:
    if port is not None and not (isinstance(port, int) and 0 < port < 2**16):
        raise ValueError(f"port must be a number from 1 to 65535, but is {port!r}.")


def _format_address(host: str, port: int | None) -> str:
    return host if port is None else str(Address("", host, port))
