import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_few_faults_in_each_kind_of_work():
    tools = all(map(shutil.which, ["unshare", "ip", "ss", "nft"]))
    if not tools or subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "true"]).returncode:
        pytest.skip("it needs namespaces, iproute2 and nftables")
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    options = "--faults", "9", "--quick", "--only", "training", "server", "channel"
    done = subprocess.run(
        [sys.executable, "-m", "soak", *options],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "9 faults in" in done.stdout
