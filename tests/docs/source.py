"""The product's source as syntax trees, for checking the manual against."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def _nodes():
    files = [
        file
        for name in ("logprobe", "serve_app", "workers")
        for file in (ROOT / name).rglob("*.py")
    ]
    trees = [ast.parse(file.read_bytes()) for file in files]
    assigned = [node for tree in trees for node in tree.body if isinstance(node, ast.Assign)]
    constants = {
        ast.unparse(node.targets[0]): node.value.value
        for node in assigned
        if isinstance(node.value, ast.Constant)
    }
    return [node for tree in trees for node in ast.walk(tree)], constants


def nodes(kind):
    return [node for node in _nodes()[0] if isinstance(node, kind)]


def value_of(node):
    """That of a literal or of a module's constant. Anything else gives its source, in a tuple."""
    if isinstance(node, ast.Constant):
        return node.value
    return _nodes()[1].get(source := ast.unparse(node), (source,))
