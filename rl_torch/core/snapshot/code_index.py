"""Finds the variables that an environment's or a policy's code uses, and the names that it assigns."""

import dis
import functools
import importlib.machinery
import inspect
import sys
import types
from typing import Any, NamedTuple

from rl_torch.core.compat.gymnasium import GENERATOR_ATTRIBUTE, SEED_ATTRIBUTE
from rl_torch.core.introspection import LRU_CACHE_TYPE, MISSING, get_cell_contents, get_label, get_package

# Their module-level state is limited to the global generators, which a checkpoint saves separately.
KNOWN_PACKAGES = {"rl_torch", "gymnasium", "numpy", "scipy", "torch", "numba", "ale_py", "pygame", "cv2"}
KNOWN_PACKAGES |= sys.stdlib_module_names
ENTRY_POINTS = {"step", "reset", "__call__", "probabilities", "distribute", "follow"}
# Special methods are called without being named.
ENTRY_POINTS |= {"__next__", "__iter__", "__getitem__", "__setitem__", "__iadd__", "__enter__"}
EXTERNAL_INPUT_NAMES = {"read", "readline", "readlines", "read_text", "read_bytes", "recv", "urlopen"}
EXTERNAL_INPUT_NAMES |= {"environ", "getenv", "getpid", "urandom", "secrets", "SystemRandom", "uuid4"}
WRAPPED_FUNCTION_ATTRIBUTES = ("__func__", "fget", "fset", "__wrapped__")
GENERATOR_CONSTRUCTORS = ("default_rng", "RandomState", "Random")  # which read entropy if given no seed


class CodeNames(NamedTuple):
    used: frozenset[str]
    loaded_globals: frozenset[str]
    assigned_attributes: frozenset[str]
    assigned_variables: frozenset[str]


@functools.lru_cache(4096)
def scan_code(code: types.CodeType) -> CodeNames:
    used, loaded_globals, attributes, variables = set(code.co_names), set(), set(), set()
    previous = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            loaded_globals.add(instruction.argval)
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            variables.add(instruction.argval)
        is_initialization = code.co_name == "__init__" and "self" in str(previous)
        if instruction.opname in ("STORE_ATTR", "DELETE_ATTR") and not is_initialization:
            attributes.add(instruction.argval)
        if instruction.opname == "CALL" and instruction.arg == 0 and previous in GENERATOR_CONSTRUCTORS:
            used |= set() if code.co_name == "__init__" else {"urandom"}
        if instruction.opname != "PUSH_NULL":
            previous = instruction.argval
    variables -= set(code.co_cellvars)  # locals of one call
    for nested in (scan_code(const) for const in code.co_consts if isinstance(const, types.CodeType)):
        used |= nested.used
        loaded_globals |= nested.loaded_globals
        attributes |= nested.assigned_attributes
        variables |= nested.assigned_variables - set(code.co_cellvars)
    return CodeNames(*map(frozenset, (used, loaded_globals, attributes, variables)))


class Variable(NamedTuple):
    """A global, a class attribute or a closure variable. `owner` is a namespace dict, a class or a cell."""

    owner: Any
    name: str

    def get_value(self) -> Any:
        if isinstance(self.owner, types.CellType):
            return get_cell_contents(self.owner)
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, MISSING)

    def set_value(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            is_cell = isinstance(self.owner, types.CellType)
            setattr(self.owner, "cell_contents" if is_cell else self.name, value)


class CodeIndex:
    """The code that is reachable from `ENTRY_POINTS`, matched by name over all the classes added.

    Variables are collected only from user code, and from the packages in `own_packages`.
    """

    def __init__(self, own_packages: set[str]) -> None:
        self.own_packages = own_packages
        self.assigned_names = {GENERATOR_ATTRIBUTE, SEED_ATTRIBUTE}
        self.variables: dict[str, Variable] = {}
        self.external_inputs: set[str] = set()  # functions that read files, entropy or native modules
        self.classes: dict[str, type] = {}
        self._used_names: set[str] = set(ENTRY_POINTS)
        self._members: dict[str, list[type]] = {}  # the classes that define each name that is not used yet
        self._visited: set[Any] = set()

    def is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in KNOWN_PACKAGES:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package in self.own_packages or not ("site-packages" in file or "dist-packages" in file)

    def add_class(self, cls: type, is_instantiated: bool = False) -> None:
        """`is_instantiated` means that reachable code may call the constructor."""
        if cls not in self._visited:
            self._visited.add(cls)
            self.classes[get_label(cls)] = cls
            package = get_package(cls)
            for base in cls.__bases__:
                self.add_class(base)
            if package in ("gymnasium", "rl_torch") or self.is_user_module(cls.__module__):
                for name in list(vars(cls)):
                    if name in self._used_names:
                        self._add_member(cls, name)
                    else:
                        self._members.setdefault(name, []).append(cls)
        if is_instantiated and self.is_user_module(cls.__module__):
            for base in cls.__mro__:
                if inspect.isfunction(constructor := vars(base).get("__init__")):
                    self.add_function(constructor, include_closure=True)

    def add_function(self, function: types.FunctionType, include_closure: bool = False) -> None:
        if function in self._visited:
            return
        self._visited.add(function)
        code, label = function.__code__, get_label(function)
        names = scan_code(code)
        self.assigned_names |= names.assigned_attributes | names.assigned_variables
        if self.is_user_module(function.__globals__.get("__name__", "")):
            if names.used & EXTERNAL_INPUT_NAMES:
                self.external_inputs.add(label)
            for name in sorted(names.loaded_globals):
                self._add_global(function.__globals__, name, names.used, label)
            if include_closure:
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    self._add_variable(f"{label}.{name}", Variable(cell, name))
                for index, default in enumerate(function.__defaults__ or ()):
                    if isinstance(default, list | dict | set):
                        self._add_variable(f"{label}.defaults[{index}]", Variable({"": default}, ""))
        for name in sorted(names.used - self._used_names - {"__init__"}):
            self._used_names.add(name)
            for cls in self._members.pop(name, ()):
                self._add_member(cls, name)

    def add_cache(self, cached_function: Any) -> None:
        """The contents of an `lru_cache` cannot be read, which matters only if it holds random results."""
        if inspect.isfunction(function := cached_function.__wrapped__):
            self.add_function(function, include_closure=True)
            names = (*scan_code(function.__code__).used, *function.__code__.co_freevars)
            if any("rand" in name or "rng" in name for name in names):
                self.external_inputs.add(get_label(function))

    def _add_member(self, cls: type, name: str) -> None:
        member = vars(cls).get(name)
        candidates = [member, *(getattr(member, name, None) for name in WRAPPED_FUNCTION_ATTRIBUTES)]
        if isinstance(member, functools.cached_property):
            candidates.append(member.func)
            self.assigned_names.add(name)
        if isinstance(member, LRU_CACHE_TYPE):
            self.add_cache(member)
        for function in filter(inspect.isfunction, candidates):
            self.add_function(function, include_closure=True)
        is_data = not (hasattr(type(member), "__get__") or name.startswith("__") or name == "metadata")
        if is_data and self.is_user_module(cls.__module__):
            self._add_variable(f"{get_label(cls)}.{name}", Variable(cls, name))

    def _add_global(self, namespace: dict[str, Any], name: str, used: frozenset[str], reader: str) -> None:
        value = namespace.get(name, MISSING)
        module = value if inspect.ismodule(value) else None
        if inspect.isbuiltin(value):
            module = sys.modules.get(value.__module__ or "")
        if module and _is_unknown_extension(module):
            self.external_inputs.add(reader)
        elif not inspect.ismodule(value):
            prefix = str(namespace.get("__name__")).replace("__mp_main__", "__main__")
            self._add_variable(f"{prefix}:{name}", Variable(namespace, name))
        elif self.is_user_module(value.__name__) and (value, reader) not in self._visited:
            self._visited.add((value, reader))
            for attribute in sorted(used & vars(value).keys()):
                self._add_global(vars(value), attribute, used, reader)

    def _add_variable(self, key: str, variable: Variable) -> None:
        while self.variables.setdefault(key, variable).owner is not variable.owner:
            key += "'"  # closures of one function share a label


def _is_unknown_extension(module: types.ModuleType) -> bool:
    is_native = isinstance(getattr(module, "__loader__", None), importlib.machinery.ExtensionFileLoader)
    return is_native and module.__name__.partition(".")[0] not in KNOWN_PACKAGES
