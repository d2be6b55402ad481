"""Finds the private names that a guard's source reads from objects other than its own."""

import ast
from pathlib import Path


def private_names_used_by(package):
    trees = [ast.parse(path.read_text()) for path in Path(package.__file__).parent.glob("*.py")]
    return {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) != "self"
    } - {"_asdict"}
