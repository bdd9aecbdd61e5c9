"""The rules that keep the source readable, as far as a program can check them."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import paceline

PACKAGE = Path(paceline.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def undocumented(scope):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from [] if ast.get_docstring(node) else [node]
            yield from [] if node.name.startswith("_") else undocumented(node)
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
            is_exempt = any(name.endswith(("overload", ".setter")) for name in decorators)
            yield from [] if is_exempt or ast.get_docstring(node) else [node]


def test_each_module_class_and_public_function_has_a_docstring():
    found = [str(path) for path, tree in TREES.items() if not ast.get_docstring(tree)]
    found += [
        f"{path}:{node.lineno} {node.name}" for path, tree in TREES.items() for node in undocumented(tree)
    ]
    assert not found, "\n".join(found)


def test_no_folder_has_many_more_than_fifteen_modules():
    counts = Counter(path.parent for path in TREES if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_no_two_public_classes_share_a_name():
    paths = defaultdict(list)
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                paths[node.name].append(str(path))
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}


def test_no_condition_hides_in_a_statement_or_a_loops_iterable():
    found = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if (isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp))
        or (isinstance(node, ast.For) and isinstance(node.iter, ast.IfExp))
    ]
    assert not found, "\n".join(found)
