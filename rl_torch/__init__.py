"""Learn value functions online in PyTorch.

Names are imported on first use, so that `rl-torch --help` does not wait for torch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from rl_torch import envs as envs  # registers the book's environments with Gymnasium

if TYPE_CHECKING:
    from rl_torch.api import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # The import system asks for submodules by attribute too, and those must not load the whole API.
    is_submodule = (
        importlib.util.find_spec(f"{__name__}.{name}") is not None if name.isidentifier() else False
    )
    if is_submodule:
        return importlib.import_module(f"{__name__}.{name}")
    api = importlib.import_module("rl_torch.api") if name == "__all__" or not name.startswith("__") else None
    if api is None or name not in (*api.__all__, "__all__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
