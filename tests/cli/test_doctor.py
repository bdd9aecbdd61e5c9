"""`paceline doctor`."""

import json
import os

from click.testing import CliRunner

from paceline.cli import main

TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_NTASKS": "9"}


def test_doctor_reports_this_machine(tmp_path):
    env = TASK | {"SLURM_STEP_NUM_NODES": "1", "PACELINE_CACHE": str(tmp_path), "PACELINE_SHM": None}
    result = CliRunner().invoke(main, ["doctor", "--json", "--coordinator=127.0.1.1"], env=env)
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["problems"] == []
    assert report["cores"]["allowed"] == len(os.sched_getaffinity(0))
    assert report["shared_memory"]["works"] and "index.Tensor" in report["kernels"]["rerouted"]
    assert report["kernels"]["cache"] == str(tmp_path) and report["kernels"]["cache_is_writable"]
    assert report["job"] == {"rank": 2, "size": 3, "source": "slurm"}
    assert report["network"]["address"] == "127.0.0.1"


def test_doctor_names_each_problem(tmp_path):
    (tmp_path / "file").touch()
    env = {"RANK": "4", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "none0", "PACELINE_SHM": "0"}
    result = CliRunner().invoke(main, ["doctor"], env=env | {"PACELINE_CACHE": str(tmp_path / "file/cache")})
    assert result.exit_code == 1
    for finding in ("RANK='4'", "'none0'", "ranks use TCP: PACELINE_SHM=0", "cannot be written"):
        assert finding in result.stdout
