"""Bad input to the manifest and to discovery. tests/engines/ runs them against a control plane."""

import os

import pytest
from click.testing import CliRunner

import paceline
from paceline.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Demo"], "cannot name a job"),
        (["1st"], "cannot name a job"),
        (["demo\n"], "cannot name a job"),
        (["x" * 46], "cannot name a job"),
        (["demo", "--namespace=a/b"], "cannot name a namespace"),
        (["demo", "--image=a b"], "cannot name an image"),
        (["demo", "--memory=16"], "not an amount of memory"),
        (["demo", "--pods=0"], "not in the range"),
        (["demo", "--env=A"], "not NAME=VALUE"),
        (["demo", "--env=A B=1"], "cannot name an environment variable"),
        (["demo", "--env=PACELINE_TOKEN=1"], "sets PACELINE_TOKEN itself"),
        (["demo", "--env=A=\udcff"], "only UTF-8"),
    ],
)
def test_a_bad_manifest_is_refused(arguments, message):
    result = CliRunner().invoke(main, ["k8s", "manifest", "--image=train", *arguments, "train.py"])
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


def test_discovery_outside_a_pod_says_so(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(paceline.PacelineError, match="PACELINE_K8S_ADDRESS is not set"):
        paceline.k8s.self_address()
    with pytest.raises(paceline.PacelineError, match="Pass job="):
        paceline.k8s.worker_addresses()
    with pytest.raises(ValueError, match="cannot name a job"):
        paceline.k8s.worker_addresses(job="a,b", namespace="default")
    monkeypatch.setattr(os, "environ", {"PACELINE_K8S_ADDRESS": "fd00::1"})
    assert paceline.k8s.self_address(80) == "[fd00::1]:80"
