import subprocess
import sys

PROGRAM = """
import multiprocessing, os, sys
from paceline.util.lifecycle import ExitHook

def hook(word):
    return ExitHook(lambda: print(word, flush=True))

hook("first")
hook("cancelled").cancel()
hook("second")
if not os.fork():
    sys.exit()
os.wait()
child = multiprocessing.get_context("fork").Process(target=hook, args=("child",))
child.start()
child.join()
"""


def test_each_hook_runs_once_in_the_process_that_made_it():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == [
        "child",
        "second",
        "first",
    ]
