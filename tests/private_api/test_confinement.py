"""Only `paceline._torch` names other libraries' private API, and nothing patches with `unittest.mock`."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

import paceline
from paceline import _torch
from paceline._torch.probe import PrivateApi

PACKAGE = Path(paceline.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

# Names with an underscore that are not PyTorch's private API.
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
ALLOWED = {
    *NAMED_TUPLE,
    "_exit",  # `os._exit` is public.
    "_getframe",  # So is `sys._getframe`.
    "_is_owned",  # CPython's `RLock`.
    "_run_module_as_main",  # CPython's `runpy`.
    "_cache",  # These three are Numba's, in jit/.
    "_rebuild",
    "_reduce",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    """The private attributes and methods that Paceline's own classes define."""
    for tree in TREES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                if getattr(node.value, "id", "") in ("self", "cls"):
                    yield node.attr
            elif isinstance(node, ast.ClassDef):
                for member in node.body:
                    targets = [getattr(member, "target", member), *getattr(member, "targets", [])]
                    yield from (getattr(each, "name", getattr(each, "id", "")) for each in targets)


def foreign_names(node, own):
    if isinstance(node, ast.Attribute):
        is_torchs = ast.unparse(node).startswith("torch.")
        names = [node.attr] if is_torchs or node.attr not in own else []
    elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
        names = [*node.module.split("."), *(alias.name for alias in node.names)]
    elif isinstance(node, ast.Import):
        names = [
            part for alias in node.names if alias.name.startswith("torch") for part in alias.name.split(".")
        ]
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
        name = getattr(node.args[1], "value", None)
        names = [name] if isinstance(name, str) and name not in own else []
    else:
        names = []
    return [name for name in names if is_private(name)]


def test_no_other_package_names_private_api():
    own = {*own_names(), *ALLOWED}
    found = [
        f"{path}:{node.lineno} {name}"
        for path, tree in TREES.items()
        if path.parts[0] != "_torch"
        for node in ast.walk(tree)
        for name in foreign_names(node, own)
    ]
    assert not found, "\n".join(found)


def test_the_source_does_not_use_mock():
    imports = [
        f"{path}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [line for line in imports if "unittest" in line] == []


def declared():
    for found in pkgutil.walk_packages(_torch.__path__, "paceline._torch."):
        yield from (
            each for each in vars(importlib.import_module(found.name)).values() if type(each) is PrivateApi
        )


@pytest.mark.parametrize("api", dict.fromkeys(declared()), ids=lambda api: api.feature)
def test_this_torch_has_every_declared_name(api):
    assert api.problem is None
