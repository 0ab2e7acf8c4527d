"""What a backend provides. The defaults run everything as the Python that it is."""

from typing import Any

from rl_torch.backends.estimator import Estimator
from rl_torch.backends.instances import AttributeTable, Rows
from rl_torch.core.structs import Struct


class Backend:
    """`estimators` maps each attribute of `rule` that holds ops to what those ops work on."""

    name: str

    def __init__(self, rule: Any, estimators: dict[str, Estimator]) -> None:
        self.ops = tuple(map(self.create_ops, estimators.values()))
        vars(rule).update(zip(estimators, self.ops, strict=True))
        self.learner = rule.create_learner(self)

    def create_ops(self, estimator: Estimator) -> Any:
        raise NotImplementedError

    def is_stale(self) -> bool:
        """Whether the method, a head or an optimizer has changed so that this backend no longer matches."""
        raise NotImplementedError

    def compile_methods[T: Struct](self, struct: T, *names: str) -> T:
        """An object with the methods `names` of `struct`. Compiled code calls those through pointers."""
        return struct

    def create_table(self, owner: Any, rows: Rows) -> AttributeTable:
        return AttributeTable(owner, rows)

    def update_links(self, struct: Struct) -> None:
        """Called after an array of `struct` has been replaced."""

    def recover_moved_tensors(self) -> None:
        """Called right after a kernel, when only another thread can have moved a tensor since `is_stale`."""

    def store_state(self) -> None:
        """Writes whatever only this backend holds back to the estimators and the instances' rows."""
