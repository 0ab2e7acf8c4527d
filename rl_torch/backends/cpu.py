"""A method's compiled form, and the check that it still matches the original."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

from rl_torch.backends import eligibility
from rl_torch.backends.backend import Backend
from rl_torch.backends.estimator import Estimator
from rl_torch.backends.instances import Rows
from rl_torch.backends.kernels.base_ops import CompiledOps
from rl_torch.backends.kernels.dense import DenseOps
from rl_torch.backends.kernels.instances import StagedDenseOps, WordTable
from rl_torch.backends.kernels.sparse import SparseOps
from rl_torch.compiler import layout
from rl_torch.compiler.guards.containers import CHANGED, EVENT_COUNT, ContainerWatch, take_snapshot
from rl_torch.compiler.guards.guard import Guard
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.guards.user_code import UserCode
from rl_torch.compiler.kernel import Kernel
from rl_torch.core.compat import torch as compat
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import Struct


class KernelTable(Struct):
    """A proxy for another struct, with a kernel in place of each of some of its methods."""


def _create_user_code(struct: Struct) -> UserCode:
    if names := set(eligibility.list_replaced_functions(struct)) - {"step"}:
        name = type(struct).__name__
        raise CompileError(f"Cannot compile {name}: its {min(names)} was replaced. Subclass it.")
    return UserCode(struct)


class CpuBackend(Backend):
    name = "compiled"

    def __init__(self, rule: Any, estimators: dict[str, Estimator]) -> None:
        if numba.config.DISABLE_JIT:
            raise CompileError("numba's DISABLE_JIT option is set")
        self.estimators, optimizers = list(estimators.values()), [e.optimizer for e in estimators.values()]
        for name in (layout.CODE_VERSION, layout.SWITCHED_NAMES):
            rule.linked_objects.pop(name, None)
        structs = [rule, *(optimizer for optimizer in optimizers if isinstance(optimizer, Struct))]
        self.user_code = list(map(_create_user_code, filter(eligibility.runs_user_code, structs)))
        self.guard, self.aliases = Guard(eligibility.is_known_module), Aliases()
        self.tables: list[WordTable] = []
        self.learner_kernels: dict[str, Kernel] = {}
        super().__init__(rule, estimators)
        for user_code in self.user_code:
            user_code.attach()
        for owner in (rule, *optimizers):
            if all(owner is not user_code.struct for user_code in self.user_code):
                self.guard.watch_containers([vars(owner)])
                self.guard.watch_class(type(owner))
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.parameter_lists = [group["params"] for group in self.groups]
        self.guard.watch_containers([*compat.GLOBAL_OPTIMIZER_HOOK_DICTS, *self.parameter_lists])
        self.containers = self.guard.create_container_watch()
        self.event_counts, self.event_counts_seen = EVENT_COUNT.data, self.containers.event_count.data
        self.get_status = self.containers.get_status
        self.needs_polling = bool(self.guard.readers or self.guard.unwatched_parameters or self.user_code)
        self.settings = ContainerWatch(list(map(take_snapshot, self.groups)))

    def create_ops(self, estimator: Estimator) -> CompiledOps:
        guard, optimizer = self.guard, estimator.optimizer
        guard.watch_head(estimator.head)
        ops: CompiledOps
        if SparseOps.supports_estimator(estimator):
            ops = SparseOps(estimator, self.aliases)
            guard.watch_version(estimator.get_traces()["weight"])  # these ops keep their own copy
        else:
            if estimator.instance_count > 1:
                ops = StagedDenseOps(estimator, self.aliases, self.create_table)
            else:
                ops = DenseOps(estimator, self.aliases)
            guard.watch_constants(ops.constants, estimator.head)
        states = [state for p in estimator.head.parameters() if (state := optimizer.state.get(p))]
        guard.watch_containers(compat.get_hook_dicts(optimizer))
        guard.watch_containers([optimizer.param_groups, optimizer.state, *states])
        for tensor in (value for state in states for value in state.values() if isinstance(value, Tensor)):
            guard.watch_tensor(tensor)
        return ops

    def create_table(self, owner: Any, rows: Rows) -> Any:
        self.tables.append(WordTable(owner, rows))
        return self.tables[-1]

    def is_stale(self) -> bool:
        """Also adopts changed optimizer settings, and tells autograd that the weights are about to change."""
        status = self.get_status()
        if status and (status == CHANGED or self.aliases.has_moved() or not self._adopt_settings()):
            self.event_counts_seen[0] = -1  # so that the next call compares everything again
            return True
        return self.needs_polling and self._poll_readers()

    def _poll_readers(self) -> bool:
        if self.guard.unwatched_parameters:
            torch.autograd.graph.increment_version(self.guard.unwatched_parameters)
        return self.guard.has_reading_changed() or any(code.is_stale() for code in self.user_code)

    def recover_moved_tensors(self) -> None:
        if self.event_counts[0] != self.event_counts_seen[0]:
            self.aliases.copy_to_moved_tensors()

    def _adopt_settings(self) -> bool:
        """Whether the kernels now have the optimizers' current settings."""
        if self.settings.get_status() != CHANGED:
            return True
        pairs = zip(self.groups, self.parameter_lists, strict=True)
        return (
            all(group.get("params") is parameters for group, parameters in pairs)
            and not any(eligibility.find_unsupported_option(e.optimizer) for e in self.estimators)
            and all(ops.read_settings() for ops in self.ops)
            and self.settings.accept_values()
        )

    def compile_methods[T: Struct](self, struct: T, *names: str) -> T:
        table, kernels = KernelTable(), self.learner_kernels if struct is self.learner else {}
        if missing_names := [name for name in names if name not in kernels]:
            struct_type = layout.link(struct)
            kernels |= {name: Kernel(struct, name, struct_type) for name in missing_names}
            for name in missing_names if self.user_code else ():
                kernels[name].call = functools.partial(self._call_user_code, kernels[name].call)
        vars(table).update({name: kernels[name] for name in names})
        return table  # type: ignore[return-value]

    def _call_user_code(self, call: Callable[..., Any], *args: Any) -> Any:
        for code in self.user_code:
            code.push_attributes()
        try:
            return call(*args)
        finally:
            for code in self.user_code:
                code.pull_attributes()

    def update_links(self, struct: Struct) -> None:
        layout.link(struct)

    def store_state(self) -> None:
        for ops in self.ops:
            ops.store_state()
        for table in self.tables:
            table.store_numbers()
