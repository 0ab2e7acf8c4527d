"""The syntax tree of a function, and the variables that it reads from outside."""

import ast
import copy
import dis
import functools
import hashlib
import inspect
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_torch.core.errors import CompileError

PACKAGE = Path(__file__).parents[1]
# Read at import, so that they describe the code in memory even if the package is upgraded later.
BUILTIN_SOURCES = {
    str(path): path.read_bytes()
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.relative_to(PACKAGE).parts[0] not in ("cli", "experiments", "figures")
}
BUILTIN_DIGEST = hashlib.sha256(b"".join(BUILTIN_SOURCES.values())).hexdigest()
_user_sources: dict[str, dict[str, str]] = {}  # each version of a file that has been read


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)


def get_used_names(code: types.CodeType) -> set[str]:
    return {name for inner in _walk_code(code) for name in inner.co_names}


def get_outer_variables(function: Any) -> dict[str, Any]:
    """The globals and closure variables that `function` may read."""
    code, namespace = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    # Evaluating a name resolves a lazy import, which a lookup in the dict would not.
    variables = {name: eval(name, namespace) for name in sorted(get_used_names(code) & namespace.keys())}
    return variables | {name: cell.cell_contents for name, cell in cells}


def is_compiled_with_caller(value: Any) -> bool:
    """numba has its own versions of the functions of NumPy and of the standard library."""
    return inspect.isfunction(value) and not str(value.__module__).startswith(("numpy", "random", "torch"))


@functools.cache
def _index_definitions(source: str | bytes) -> dict[tuple[str, int], ast.FunctionDef]:
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    return {(node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])): node for node in nodes}


def _describe_bytecode(code: types.CodeType) -> list[tuple[str, Any]]:
    """Without what depends on the rest of the file, such as how a module's function is called."""
    instructions = [i for inner in _walk_code(code) for i in dis.get_instructions(inner)]
    return [
        (i.opname, None if i.opcode in dis.hasjump or inspect.iscode(i.argval) else repr(i.argval))
        for i in instructions
        if i.opname not in ("PUSH_NULL", "EXTENDED_ARG")
    ]


@functools.cache
def _compile_file(source: str) -> list[types.CodeType]:
    try:
        return list(_walk_code(compile(source, "<source>", "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _is_source_of(source: str, code: types.CodeType) -> bool:
    key = code.co_name, code.co_firstlineno
    return any(
        (other.co_name, other.co_firstlineno) == key and _describe_bytecode(other) == _describe_bytecode(code)
        for other in _compile_file(source)
    )


def _find_source(function: Any) -> str | bytes:
    code, filename = function.__code__, function.__code__.co_filename
    if filename in BUILTIN_SOURCES:
        return BUILTIN_SOURCES[filename]
    try:
        current = "".join(inspect.findsource(function)[0])
    except OSError:
        raise CompileError(f"{code.co_qualname} has no source code. Define it in a file") from None
    if not os.path.isfile(filename):
        return current
    versions = _user_sources.setdefault(filename, {})
    for source in (*versions, current):
        if _is_source_of(source, code):
            return versions.setdefault(source, source)
    raise CompileError(f"{Path(filename).name} has changed since {code.co_qualname} was imported")


def parse_function(function: Any) -> ast.FunctionDef:
    """A new tree, which the caller may modify."""
    code = function.__code__
    definitions = _index_definitions(_find_source(function))
    if (definition := definitions.get((code.co_name, code.co_firstlineno))) is None:
        raise CompileError(f"{code.co_qualname} is not defined with def")
    return copy.deepcopy(definition)
