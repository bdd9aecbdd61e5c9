"""Every snippet of the docs that has its own imports is a whole program, and runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SNIPPETS = {
    page.name: programs
    for page in sorted(ROOT.glob("docs/*.md"))
    if (programs := re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(page, tmp_path):
    program = "\n".join(SNIPPETS[page])
    (tmp_path / "snippets.py").write_text(program)
    launcher = [] if "paceline.launch" in program else ["-m", "paceline", "run", "-n", "2"]
    subprocess.run([sys.executable, *launcher, tmp_path / "snippets.py"], check=True)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
