"""Stores generated modules on disk by their hash, so that numba can cache what it compiles from them."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numba
import numpy as np

from rl_torch.compiler import sources
from rl_torch.compiler.layout import StructType
from rl_torch.compiler.module import LOCATION_PATTERN, compute_digest
from rl_torch.core.compat import numba as compat

SOURCE_DIRECTORY_VARIABLE = "RL_TORCH_SOURCE_DIRECTORY"
SUFFIX = ".kernel"  # not .py, which tools would take for part of the package
VERSIONS = sys.version, numba.__version__, np.__version__
FINGERPRINT = compute_digest(*VERSIONS, compat.describe_processor(), sources.BUILTIN_DIGEST)
CALLEE_PATTERN = re.compile(r"^@inline.*\n(?:.+\n)+", re.MULTILINE)
LOADED_TEXTS: dict[str, str] = {}  # by module name, with the locations of users' statements


def _list_cache_directories() -> list[Path]:
    """In order of preference."""
    configured = [Path(numba.config.CACHE_DIR, "rl_torch")] if numba.config.CACHE_DIR else []
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [*configured, sources.PACKAGE / "__pycache__" / "kernels", Path(user_cache, "rl_torch", "kernels")]


def _write_file(path: Path, text: str) -> None:
    """Atomically, and with a fixed timestamp, since numba discards its entry when the file changes."""
    if not path.is_file() or path.read_bytes() != text.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(text.encode())
        os.chmod(file.name, 0o644)
        os.utime(file.name, (10**9, 10**9))
        os.replace(file.name, path)


def _describe_type(value: Any) -> Any:
    return (type(value).__name__, *map(_describe_type, value)) if isinstance(value, tuple) else value


class KernelSource:
    """The module of one method. A built-in one is found by its type, with no need to generate it."""

    text: str

    def __init__(self, struct_type: StructType, method_name: str) -> None:
        self.struct_type, self.method_name = struct_type, method_name
        self.origin = f"{struct_type.owner.__name__}.{method_name}"
        self.captured: dict[str, Any] = {}
        self.is_cacheable = True
        if is_user_code := struct_type.find_user_class() is not None:
            self.generate_text()
        identity = self._get_portable_text() if is_user_code else _describe_type(struct_type)
        self.name = f"{re.sub(r'\W', '_', self.origin)}_{compute_digest(FINGERPRINT, self.origin, identity)}"
        self.paths = [directory / f"{self.name}{SUFFIX}" for directory in _list_cache_directories()]
        if not is_user_code:
            if path := next(filter(Path.is_file, self.paths), None):
                self.text, self.paths = path.read_text(encoding="utf-8", errors="replace"), [path]
            else:
                self.generate_text()

    def _get_portable_text(self) -> str:
        """Without the users' line numbers, so that an edit elsewhere in their file costs no compile."""
        return LOCATION_PATTERN.sub("", self.text)

    def generate_text(self) -> None:
        from rl_torch.compiler.specializer import Specializer  # a warm start does not need it

        specializer, function = Specializer(), getattr(self.struct_type.owner, self.method_name)
        entry = specializer.specialize(function, (self.struct_type,), is_entry=True)
        self.text = specializer.module.write_source(entry, self.origin)
        self.captured, self.is_cacheable = specializer.module.captured, specializer.module.is_cacheable

    def load_entry(self, omits_callees: bool) -> tuple[Any, bool]:
        """Runs the module. Returns its entry function, and whether that has a file for numba's cache.

        Without its callees, which take time to define, the function can only be loaded from that cache.
        """
        if directory := os.environ.get(SOURCE_DIRECTORY_VARIABLE):
            _write_file(Path(directory, f"{self.name}.py"), self.text)
        path, LOADED_TEXTS[self.name] = None, self.text
        for candidate in self.paths if self.is_cacheable else ():
            with contextlib.suppress(OSError):
                _write_file(candidate, self._get_portable_text())
                path = candidate
                break
        namespace = {"__name__": __name__, **self.captured}  # numba imports that module to load an entry
        text = self.text
        if omits_callees:  # the line numbers stay, since they are part of the cache key
            text = CALLEE_PATTERN.sub(lambda match: "\n" * match[0].count("\n"), text)
        exec(compile(text, path or f"<{self.name}{SUFFIX}>", "exec"), namespace)
        return namespace["kernel"], path is not None
