"""Imports among the package's parts run one way."""

import ast
import importlib.util
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "dwconv3d"
# Each may import those before it. Stored models hold the names of the single modules.
PARTS = [
    "_operators",
    "_autograd",
    "_routing",
    "_layers",
    "_functional",
    "_modules",
    "_causal",
    "_convert",
    "_flops",
    "_integrations",
    "_diagnostics",
    "__init__",
    "__main__",
]


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1] for alias in node.names)


def test_no_part_imports_a_later_one():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
    }
    assert ("_layers", "_operators") in edges
    assert [edge for edge in edges if PARTS.index(edge[1]) > PARTS.index(edge[0])] == []
