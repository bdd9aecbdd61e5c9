"""The kernel cache, on a copy of the package that the tests may change."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import paceline

CALLEE = "from paceline.jit.compile import helper\n\n@helper\ndef amount():\n    return {}\n"
CALLER = """
from paceline.callee import amount
from paceline.jit.compile import kernel, variant

def times(factor):
    return kernel(variant(lambda: amount() * factor, factor))
"""
WRAP = """
from paceline.jit.compile import helper, kernel, variant

def doubled(function):
    inlined = helper(function)
    return kernel(variant(lambda: 2 * inlined(), function))
"""
PROGRAM = """
import sys
from paceline.caller import times
kernels = [times(int(factor)) for factor in sys.argv[1:]]
print([kernel() for kernel in kernels], sum(len(kernel.stats.cache_misses) for kernel in kernels))
"""


@pytest.fixture
def start(tmp_path):
    for package in ("jit", "fileio"):
        shutil.copytree(Path(paceline.__file__).parent / package, tmp_path / "paceline" / package)
    for name, text in {"__init__": "", "callee": CALLEE.format(7), "caller": CALLER}.items():
        (tmp_path / f"paceline/{name}.py").write_text(text)

    def start(*factors, cache=tmp_path / "cache"):
        env = os.environ | {"PACELINE_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", PROGRAM, *map(str, factors)]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    return start


def output(process):
    return process.communicate()[0].strip()


@pytest.mark.slow
def test_eight_processes_fill_it_at_once_and_it_follows_a_callee(start, tmp_path):
    racing = {factor: start(factor, 9) for factor in range(8)}
    assert all(output(process).startswith(f"[{7 * factor}, 63]") for factor, process in racing.items())
    assert output(start(*range(8), 9)) == "[0, 7, 14, 21, 28, 35, 42, 49, 63] 0"
    (tmp_path / "paceline/callee.py").write_text(CALLEE.format(5))
    assert output(start(2)) == "[10] 1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"callee": "from paceline.sub import amount", "sub/__init__": "from paceline.origin import amount"},
        {"callee": "from .sub import amount", "sub/__init__": "from ..origin import amount"},
        {"callee": "from paceline import origin\namount = origin.amount"},
        {"callee": "if True:\n    import paceline.origin, paceline.caller\namount = paceline.origin.amount"},
    ],
    ids=["re-export", "relative", "module", "nested and cyclic"],
)
def test_it_follows_a_callee_through_any_import(start, tmp_path, files):
    (tmp_path / "paceline/sub").mkdir()
    for name, text in {**files, "origin": CALLEE.format(7)}.items():
        (tmp_path / f"paceline/{name}.py").write_text(text)
    assert output(start(2)) == "[14] 1"
    (tmp_path / "paceline/origin.py").write_text(CALLEE.format(5))
    assert output(start(2)) == "[10] 1"


def test_it_follows_an_inlined_function_whose_file_is_not_imported(start, tmp_path):
    files = {
        "callee": "def amount():\n    return 7\n",
        "caller": "from paceline import callee, wrap\ntimes = lambda _: wrap.doubled(callee.amount)",
        "wrap": WRAP,
    }
    for name, text in files.items():
        (tmp_path / f"paceline/{name}.py").write_text(text)
    assert output(start(2)) == "[14] 1"
    (tmp_path / "paceline/callee.py").write_text(files["callee"].replace("7", "5"))
    assert output(start(2)) == "[10] 1"


def test_an_edit_to_a_package_without_compiled_code_recompiles_nothing(start, tmp_path):
    output(start(2))
    with (tmp_path / "paceline/fileio/atomic.py").open("a") as file:
        file.write("# A comment.\n")
    assert output(start(2)) == "[14] 0"


@pytest.mark.slow
def test_a_moved_module_does_not_load_the_entries_of_its_old_name(start, tmp_path):
    output(start(2))
    (tmp_path / "paceline/caller.py").rename(tmp_path / "paceline/moved.py")
    (tmp_path / "paceline/caller.py").write_text("from paceline.moved import times")
    assert output(start(2)) == "[14] 1"


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_time(start, tmp_path):
    output(start(2))
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert output(start(2)) == "[14] 1"
    assert output(start(2, cache="/proc/no/such/folder")) == "[14] 1"


def test_a_process_that_outlives_an_upgrade_leaves_no_old_code_under_the_new_name(start, tmp_path):
    upgrade = f"time.sleep(0.02); pathlib.Path('paceline/callee.py').write_text({CALLEE.format(5)!r})"
    program = f"import pathlib, time; from paceline.caller import times; {upgrade}; print(times(2)())"
    env = os.environ | {"PACELINE_CACHE": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env).strip() == b"14"
    assert output(start(2)) == "[10] 1"
