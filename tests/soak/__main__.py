"""Trains, serves and passes values while its own processes are killed, stopped and cut off, and disks fill.

It runs in namespaces of its own, so it touches no other process, network or disk. It needs util-linux,
iproute2 and nftables.
"""

import argparse
import os
import sys

parser = argparse.ArgumentParser("python -m soak", description=__doc__)
parser.add_argument(
    "--faults",
    dest="faults_wanted",
    metavar="N",
    type=int,
    default=500,
    help="make at least so many (default: 500)",
)
parser.add_argument("--minutes", type=float, default=0, help="go on for at least so long (default: 0)")
parser.add_argument("--seed", type=int, default=0, help="chooses the faults, but not the instant of each")
parser.add_argument("--only", nargs="+", metavar="SCENE", help="run these scenes alone")
parser.add_argument("--quick", action="store_true", help="leave out the faults that last until a timeout")
options = parser.parse_args()

if os.getpid() != 1:
    spaces = "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"
    os.execvp("unshare", ["unshare", *spaces, sys.executable, "-m", "soak", *sys.argv[1:]])

from soak.conductor import conduct  # noqa: E402

sys.exit(conduct(**vars(options)))
