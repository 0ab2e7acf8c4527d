"""The classes that a section's `kind` can name, and the keys that their signatures accept."""

import annotationlib
import contextlib
import contextvars
import functools
import importlib
import inspect
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic
import torch
from pydantic.alias_generators import to_snake

from rl_torch import features, heads, methods, optim, policies
from rl_torch.experiments.config.parsing import ConfigError, normalize_key, suggest_name

SHORT_NAMES = {
    "n_step_td": "n_step",
    "differential_n_step_td": "differential_n_step",
    "tile_coding": "tiles",
    "ob_gd": "obgd",
}
KIND_ALIASES = {"mc": "gradient_mc", "montecarlo": "gradient_mc", "trueonline": "true_online_td_lambda"}
# These take functions, other schedulers or a metric, which a config cannot provide.
EXCLUDED_SCHEDULERS = ("lambda", "multiplicative", "sequential", "chained_scheduler", "reduce_lr_on_plateau")
EXCLUDED_OPTIMIZERS = ("LBFGS", "SparseAdam")  # they need a loss, or sparse gradients
CONTROL_HINT = ' SARSA is "td_lambda" or "n_step" with epsilon_greedy, and Q-learning adds bootstrap = "max".'

Parameters = Mapping[str, inspect.Parameter]
# Turns off `check_boolean_text`: a run of format 1 may have been trained with "no" read as true.
is_stored_run = contextvars.ContextVar("is_stored_run", default=False)


def is_subclass(target: Any, *bases: type) -> bool:
    """Unlike `issubclass`, accepts a function."""
    return isinstance(target, type) and issubclass(target, bases)


def _list_subclasses(module: Any, base: type) -> list[type]:
    classes = [value for value in vars(module).values() if is_subclass(value, base) and value is not base]
    return [cls for cls in classes if not cls.__name__.startswith("_")]


def _index_subclasses(module: Any, base: type, suffix: str = "") -> dict[str, Any]:
    """By kind: TDLambda is "td_lambda", and LinearValue, without the `suffix` "_value", is "linear"."""
    classes = {to_snake(cls.__name__).removesuffix(suffix): cls for cls in _list_subclasses(module, base)}
    return {SHORT_NAMES.get(name, name): cls for name, cls in classes.items()}


POLICIES = _index_subclasses(policies, policies.Policy, "_policy")
SCHEDULERS = _index_subclasses(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler, "_lr")
TORCH_OPTIMIZERS = _list_subclasses(torch.optim, torch.optim.Optimizer)
KINDS: dict[str, dict[str, Any]] = {
    "features": _index_subclasses(features, features.Features),
    "head": _index_subclasses(heads, heads.ValueHead, "_value"),
    "method": _index_subclasses(methods, methods.Method),
    "optimizer": _index_subclasses(optim, optim.TraceOptimizer)
    | {cls.__name__.lower(): cls for cls in TORCH_OPTIMIZERS if cls.__name__ not in EXCLUDED_OPTIMIZERS},
    "scheduler": {name: cls for name, cls in SCHEDULERS.items() if name not in EXCLUDED_SCHEDULERS},
    "policy": POLICIES,
    "target_policy": POLICIES,
}


@contextlib.contextmanager
def allow_working_directory_imports() -> Iterator[None]:
    """An installed command does not have the working directory on `sys.path`."""
    with contextlib.ExitStack() as stack:
        if (directory := os.getcwd()) not in sys.path:
            sys.path.append(directory)
            stack.callback(sys.path.remove, directory)
        yield


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_key(name).replace("λ", "lambda"))


def _import_kind(section: str, kind: str) -> Any:
    module, _, name = kind.partition(":")
    if module.endswith(".py") or "/" in module or not name:
        raise ConfigError(f'{section}.kind = {kind!r} must name a module, as in "package.module:MyClass".')
    try:
        with allow_working_directory_imports():
            target = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        raise ConfigError(f"{section}.kind = {kind!r} cannot be imported: {error}.") from error
    if not callable(target):
        raise ConfigError(f"{section}.kind = {kind!r} must name a class or a function, got {target!r}.")
    return target


def find_kind(section: str, kind: Any) -> tuple[str, Any]:
    """The canonical name of `kind`, and its class or function. "package.module:Name" imports the module."""
    if not isinstance(kind, str):
        raise ConfigError(f"{section}.kind must be a name, got {kind!r}.")
    if ":" in kind:
        return kind.strip(), _import_kind(section, kind.strip())
    query = _strip_punctuation(KIND_ALIASES.get(_strip_punctuation(kind), kind))
    for name, cls in KINDS[section].items():
        if query in (_strip_punctuation(name), _strip_punctuation(cls.__name__)):
            return name, cls
    is_control = section == "method" and re.search("sarsa|^q(learning|lambda)?$", query)
    hint = CONTROL_HINT if is_control else suggest_name(kind, list(KINDS[section]))
    options = f'{", ".join(KINDS[section])}, or "your_module:YourClass"'
    raise ConfigError(f"Unknown {section}.kind {kind!r}.{hint} The kinds are: {options}.")


def _list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Tolerates annotations that name what is imported only under TYPE_CHECKING."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return list(signature.parameters.values())


def has_var_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _list_parameters(function))


def _resolve_annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """The parameter's type, or Any if it has no annotation that evaluates."""
    if parameter.annotation is parameter.empty:
        return Any
    owner = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return typing.get_type_hints(owner, getattr(inspect.unwrap(function), "__globals__", {}))["value"]
    except Exception:  # an annotation is an arbitrary expression
        return Any


@functools.cache
def get_parameters(target: Callable[..., Any]) -> Parameters:
    """The named parameters of `target`, and those of each base class that `**kwargs` would be passed to."""
    functions = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    parameters: dict[str, inspect.Parameter] = {}
    for function in functions:
        for parameter in _list_parameters(function)[isinstance(target, type) :]:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                annotation = _resolve_annotation(parameter, function)
                parameters.setdefault(parameter.name, parameter.replace(annotation=annotation))
        if not has_var_keyword(function):
            break
    return parameters


def _list_member_types(annotation: Any) -> list[type]:
    """The classes in a union, including those of its literals."""
    if isinstance(annotation, types.UnionType):
        return [cls for member in typing.get_args(annotation) for cls in _list_member_types(member)]
    if typing.get_origin(annotation) is typing.Literal:
        return list(map(type, typing.get_args(annotation)))
    return [annotation] if isinstance(annotation, type) else []


def check_boolean_text(key: str, value: Any, parameter: inspect.Parameter | None) -> None:
    """Raises if `value` is a string that may be meant as a boolean, since Python reads "no" as true."""
    if isinstance(value, Mapping):
        for name, entry in value.items():
            check_boolean_text(f"{key}.{name}", entry, None)
    declared = [type(parameter.default), *_list_member_types(parameter.annotation)] if parameter else []
    if is_stored_run.get() or not isinstance(value, str) or any(issubclass(cls, str) for cls in declared):
        return
    if bool in declared:
        raise ConfigError(f"{key} must be true or false, in lower case and without quotes, got {value!r}.")
    if value.strip().lower() in ("false", "no", "off"):
        hint = "Write false, without quotes. If the parameter takes a string, annotate it as str."
        raise ConfigError(f"{key} is the string {value!r}, which Python reads as true. {hint}")


@functools.cache
def _get_adapter(annotation: Any) -> Any:
    return pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def convert_value(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type: 1 converts to a float, and 1e6 to an integer."""
    message = f"{key} cannot be {str(value).lower() if isinstance(value, bool) else repr(value)}."
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(message)
    try:
        result = _get_adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        raise ConfigError(f"{message} {error.errors()[0]['msg'].replace('Input', 'It')}.") from None
    except pydantic.PydanticUserError, TypeError, NameError:  # an annotation that pydantic cannot evaluate
        return value
    if isinstance(value, bool) and not isinstance(result, bool):
        raise ConfigError(message)
    return result
