import ast
from pathlib import Path

import rl_torch

PACKAGE = Path(rl_torch.__file__).parent
# Lowest first.
LAYERS = ["core", "features", "heads", "optim", "policies", "compiler", "backends", "methods", "envs"]
LAYERS += ["analysis", "storage", "runtime", "experiments", "api", "__init__", "figures", "cli", "__main__"]


def get_layer_index(part):
    return LAYERS.index(part) if part in LAYERS else -1


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "rl_torch" and len(name) > 1)


def test_imports_point_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for part in list_imported_packages(path)
        if get_layer_index(part) > get_layer_index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert upward == []
