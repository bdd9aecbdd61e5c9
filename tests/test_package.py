"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_built_wheel_trains_the_example_and_writes_nothing_into_its_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "src/paceline", source / "src/paceline", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    installed = sorted(site.rglob("*"))
    assert site / "paceline/py.typed" in installed
    example = shutil.copy(ROOT / "examples/gpt.py", tmp_path)
    with open(example, "a") as script:
        script.write("print(paceline.__file__)\n")
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [site / "bin/paceline", "run", "-n", "2", example, "--steps", "3"]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert "Held-out loss" in output and output.endswith(f"{site}/paceline/__init__.py\n")
    assert sorted(site.rglob("*")) == installed
