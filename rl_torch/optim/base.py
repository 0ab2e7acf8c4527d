"""The base class of the built-in optimizers."""

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from rl_torch.core import structs, validation
from rl_torch.core.ops import Ops
from rl_torch.core.snapshot.attributes import get_own_attributes


class TraceOptimizer(torch.optim.Optimizer, structs.Struct):
    """An optimizer whose rule is `update(ops, error)`, which both engines run.

    `lr` belongs to the parameter groups, so schedulers work; other settings are attributes.
    """

    # The names, in `state`, of the parameter-shaped buffers that per-weight rules use. They start at zero.
    buffers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: ParamsT, lr: float) -> None:
        super().__init__(params, {"lr": validation.check_number("lr", lr, 0)})

    def update(self, ops: Ops, error: float) -> None:
        raise NotImplementedError

    def step(self, closure: None = None, *, ops: Ops | None = None, error: float = 0.0) -> None:  # type: ignore[override]
        if ops is None:
            raise ValueError(
                f"{type(self).__name__} needs the error and the trace, not a gradient. Give it to a method "
                "such as rl.TDLambda, and call that method's step."
            )
        self.update(ops, error)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"numbers": structs.get_state(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with torch.optim.preserve_state_dtype_on_load():  # a remainder is wider than half precision
            super().load_state_dict(state_dict)
        structs.set_state(self, state_dict["numbers"])

    def __getstate__(self) -> dict[str, Any]:
        attributes = get_own_attributes(self)
        return super().__getstate__() | attributes | {"numbers": structs.get_state(self, attributes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "numbers"})
        structs.set_state(self, state.get("numbers", {}))
