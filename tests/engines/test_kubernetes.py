"""Manifests on a real control plane. There is no kubelet, so pods' commands run as local processes."""

import json

import pytest
from click.testing import CliRunner
from support.control_plane import control_plane, path_of
from support.regression import TRAINING, assert_one_process_result
from support.sandbox import finish

from paceline.cli import main

pytestmark = pytest.mark.cluster

AWKWARD = [
    "y",
    "no",
    "1e3",
    "0o17",
    "~",
    "",
    "--pods=9",
    "$(PACELINE_TOKEN)",
    "$$",
    "a: b\n---\n# 'c\"",
    "é\u2028😀",
]
REPORT = """
import json, os, sys

store = paceline.kvstore.create("dist_sync")
store.init("sum", torch.zeros(1))
store.push("sum", torch.tensor([paceline.rank() + 1.0]))
facts = dict(
    weights=weights, sum=store.pull("sum").item(), arguments=sys.argv[1:], note=os.environ["NOTE"],
    own=paceline.k8s.self_address(), workers=paceline.k8s.worker_addresses(80, at_least=2),
)
with open(f"rank-{paceline.rank()}.json", "w") as file:
    json.dump(facts, file)
"""
DISCOVERY = """
import json, sys
import paceline

paceline.k8s.discovery.PODS_PER_PAGE = 2
for options in json.loads(sys.argv[1]):
    try:
        print(json.dumps(paceline.k8s.worker_addresses(**options)))
    except paceline.PacelineError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""
WITHOUT_TLS = """
import socket, time

server = socket.create_server(("127.0.0.1", 6445))
print()
(connection := server.accept()[0]).send(b"no TLS here")
time.sleep(300)
"""


@pytest.fixture(scope="module")
def plane():
    pytest.importorskip("kubernetes", reason="needs the k8s extra")
    with control_plane() as plane:
        yield plane


def manifest(*arguments):
    result = CliRunner().invoke(main, ["k8s", "manifest", "--image=example.test/train:1", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def discover(plane, kubeconfig, *calls):
    output = plane.sandbox.run("python", "-c", DISCOVERY, json.dumps(calls), env={"KUBECONFIG": kubeconfig})
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def pods_token(plane):
    """Makes a job of six pods, of which one is not ready and one is being deleted. Returns their token."""
    plane.create(manifest("many", "--pods=6", "train.py"), "many")
    pods = plane.pods("many", 6)
    for index in range(6):
        plane.schedule(pods[f"many-{index}"], f"127.0.1.{20 - index}", is_ready=index != 1)
    plane.call(
        "PATCH",
        path_of(pods["many-4"]),
        {"metadata": {"finalizers": ["example.test/hold"]}},
        content_type="application/merge-patch+json",
    )
    plane.call("DELETE", path_of(pods["many-4"]))
    return plane.token("many", "many")


def test_pods_join_train_use_their_server_and_get_the_users_text_unchanged(plane):
    plane.sandbox.write("train.py", TRAINING + REPORT)
    options = [
        "--pods=2",
        "-n2",
        "--servers=1",
        "--memory=2Gi",
        "--namespace=team",
        f"--env=NOTE={''.join(AWKWARD)}",
    ]
    plane.create(manifest("demo", *options, "--", "train.py", *AWKWARD), "team")
    pods = plane.pods("team", 3)
    for number, name in enumerate(("demo-0", "demo-1", "demo-server-0"), 10):
        plane.schedule(pods[name], f"127.0.0.{number}")
    plane.start(pods["demo-server-0"], log="server.log")
    for launcher in [plane.start(pods[name]) for name in ("demo-1", "demo-0")]:
        finish(launcher)
    for rank in range(4):
        facts = json.loads((plane.sandbox.folder / f"rank-{rank}.json").read_text())
        assert_one_process_result(facts.pop("weights"))
        assert facts == {
            "sum": 10,
            "arguments": AWKWARD,
            "note": "".join(AWKWARD),
            "own": f"127.0.0.{10 + rank // 2}",
            "workers": ["127.0.0.10:80", "127.0.0.11:80"],
        }


def test_the_longest_name_still_makes_pods(plane):
    name = "x" * 45
    plane.create(manifest(name, "--servers=1", "--max-restarts=2", "-m", "train"), "long")
    assert set(plane.pods("long", 2)) == {f"{name}-0", f"{name}-server-0"}


def test_discovery_lists_ready_pods_over_pages_and_says_what_is_wrong(plane, pods_token):
    job = {"job": "many", "namespace": "many"}
    calls = [
        job,
        job | {"job": "other"},
        job | {"at_least": 6, "timeout": 0.5},
        job | {"namespace": "default"},
    ]
    ready, other, late, refused = discover(plane, plane.kubeconfig("many", pods_token), *calls)
    assert ready == ["127.0.1.20", "127.0.1.18", "127.0.1.17", "127.0.1.15"] and other == []
    assert late.startswith("WaitTimeout") and late.endswith("4 of 6 are ready. Not ready, by index: 1, 4.")
    assert refused.startswith("PacelineError") and "403" in refused and "list pods" in refused


def test_discovery_tells_bad_credentials_from_a_failure_of_tls(plane):
    job = {"job": "many", "namespace": "many"}
    (error,) = discover(plane, plane.kubeconfig("wrong", "wrong"), job)
    assert "401" in error and "credentials are wrong" in error
    plane.sandbox.start("python", "-uc", WITHOUT_TLS).stdout.readline()
    (error,) = discover(plane, plane.kubeconfig("plain", "none", "https://127.0.0.1:6445"), job)
    assert error.startswith("PacelineError") and "TLS failed" in error


def test_discovery_gives_up_on_a_silent_api_server(plane):
    silent = "import socket, time; s = socket.create_server(('127.0.0.1', 6444)); print(); time.sleep(300)"
    plane.sandbox.start("python", "-uc", silent).stdout.readline()
    kubeconfig = plane.kubeconfig("silent", "none", "https://127.0.0.1:6444")
    (error,) = discover(plane, kubeconfig, {"job": "many", "namespace": "many", "timeout": 0.5})
    assert error.startswith("WaitTimeout") and "6444 did not answer" in error and "timed out" in error


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/api/v1/namespaces/many/secrets/many"),
        ("GET", "/api/v1/namespaces/many/pods?watch=true"),
        ("GET", "/api/v1/namespaces/many/pods/any/log"),
        ("GET", "/api/v1/pods"),
        ("POST", "/api/v1/namespaces/many/pods"),
        ("DELETE", "/api/v1/namespaces/many/pods"),
        ("GET", "/apis/batch/v1/namespaces/many/jobs"),
    ],
)
def test_the_workers_account_may_do_nothing_else(plane, pods_token, method, path):
    assert plane.request(method, path, token=pods_token)[0] == 403
