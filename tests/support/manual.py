"""The manual's pages as a Markdown renderer reads them, and the names and commands that they show."""

import importlib
import re
from pathlib import Path

import click
from markdown_it import MarkdownIt

from paceline.cli import main

ROOT = Path(__file__).parents[2]
ENGINES = ("ray", "paceline.ray", "accelerate", "lightning")  # Only `make test-cluster` installs them.


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.name
        self.tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        self._inline = [child for token in self.tokens for child in token.children or ()]

    def blocks(self, language):
        """Each fenced block's text, and the line at which it starts."""
        fences = (token for token in self.tokens if token.type == "fence" and token.info == language)
        return [(fence.content, fence.map[0] + 1) for fence in fences]

    def spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    def links(self):
        return [token.attrs[key] for token in self._inline for key in ("href", "src") if key in token.attrs]

    def anchors(self):
        """As GitHub makes them from headings."""
        titles = (inline.content for inline in self._after("heading_open"))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    def entries(self):
        """The spans of code in the first column of its tables."""
        cells = self._after("tr_open", 2)
        return [token.content for cell in cells for token in cell.children if token.type == "code_inline"]

    def _after(self, kind, distance=1):
        return [self.tokens[at + distance] for at, token in enumerate(self.tokens) if token.type == kind]


PAGES = {
    path.name: Page(path)
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}


def resolve(dotted):
    """What a name such as `torch.optim.SGD` stands for."""
    first, *rest = dotted.split(".")
    found = importlib.import_module(first)
    for name in rest:
        if hasattr(found, "__path__") and not hasattr(found, name):
            importlib.import_module(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def is_under(dotted, packages):
    return any(f"{dotted}.".startswith(f"{package}.") for package in packages)


def split_command(words):
    """The command that these words after `paceline` name, and the words that are left."""
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words
