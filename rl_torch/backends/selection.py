"""Chooses the backend for a method, and keeps that choice valid as the user changes things."""

import threading
from typing import Any

from rl_torch.backends import eligibility
from rl_torch.backends.autograd.batched import BatchedOps
from rl_torch.backends.autograd.dense import TorchOps
from rl_torch.backends.autograd.sparse import SparseTorchOps
from rl_torch.backends.backend import Backend
from rl_torch.backends.estimator import Estimator
from rl_torch.core.compat.torch import mark_optimizer_stepped
from rl_torch.core.errors import CompileError
from rl_torch.core.ops import Ops

ENGINES = ("auto", "compiled", "autograd")


class AutogradBackend(Backend):
    name = "autograd"

    def __init__(self, rule: Any, estimators: dict[str, Estimator]) -> None:
        self.rule = rule
        self.hooks = self._get_inspected_hooks()
        super().__init__(rule, estimators)

    def create_ops(self, estimator: Estimator) -> TorchOps:
        estimator.deferred = None
        if estimator.instance_count > 1:
            return BatchedOps(estimator)
        return (SparseTorchOps if SparseTorchOps.supports_estimator(estimator) else TorchOps)(estimator)

    def is_stale(self) -> bool:
        return self._get_inspected_hooks() != self.hooks or any(ops.is_stale() for ops in self.ops)

    def _get_inspected_hooks(self) -> list[Any]:
        """Those that the rule inspects in `prepare_build`. Python looks the others up at each call."""
        return [getattr(self.rule, name, None) for name in ("reward", "target", "update", "weight")]


class UnbuiltOps(Ops):
    """A placeholder for ops until the first observation gives their sizes. Only `clear` works."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    def clear(self) -> None:
        self.estimator.deferred = None
        for trace in self.estimator.get_traces().values():
            trace.zero_()


class BackendSelector:
    def __init__(self, rule: Any, estimators: dict[str, Estimator], requested: str) -> None:
        if requested not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, got {requested!r}.")
        self.rule, self._estimators, self.requested = rule, estimators, requested
        self._unassigned: list[UnbuiltOps] = []
        self.backend: Backend | None = None
        self.reason: str | None = None  # why "auto" chose autograd
        self.reported_reason: str | None = None
        self.lock = threading.RLock()  # a rebuild rewrites the addresses that a running kernel reads
        self.is_in_loop = False  # whether a loop is in the middle of the rule's current transition
        if requested == "compiled" and not self._find_unsupported_reason():
            from rl_torch.compiler.graph.tracing import check_traceable

            for estimator in estimators.values():
                check_traceable(estimator.head)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"backend": None, "lock": None, "is_in_loop": False}  # a backend holds addresses

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def add_estimator(self, estimator: Estimator) -> UnbuiltOps:
        """Returns the object that marks the attribute for its ops."""
        self.discard_backend()
        self._unassigned.append(UnbuiltOps(estimator))
        return self._unassigned[-1]

    @property
    def estimators(self) -> dict[str, Estimator]:
        """By the attribute of the rule that holds their ops."""
        while self._unassigned:
            ops = self._unassigned[0]
            attributes = [name for name, value in vars(self.rule).items() if value is ops]
            if len(attributes) != 1:
                raise ValueError(
                    f"The result of register_head({ops.estimator.name!r}, ...) must be assigned to exactly "
                    f"one attribute of {type(self.rule).__name__}, got {attributes}."
                )
            self._estimators[attributes[0]] = self._unassigned.pop(0).estimator
        return self._estimators

    def _find_unsupported_reason(self) -> str | None:
        if self.requested == "autograd":
            return 'engine="autograd" was asked for'
        is_required = self.requested == "compiled"
        reasons = [eligibility.find_unsupported_reason(e, is_required) for e in self.estimators.values()]
        if not is_required and eligibility.runs_user_code(self.rule):
            name = type(self.rule).__name__
            reasons.append(f'{name} runs your own code (engine="compiled" compiles it, if it can)')
        reason = next(filter(None, reasons), None)
        if reason and is_required:
            raise CompileError(f'Cannot compile: {reason}. Use engine="auto" or "autograd".')
        return reason

    @property
    def name(self) -> str:
        if all(estimator.inputs for estimator in self.estimators.values()):
            with self.lock:
                return self.get_backend().name
        return self.get_expected_name()

    def get_expected_name(self) -> str:
        """The engine, as far as can be told without compiling."""
        self.reason = self._find_unsupported_reason()
        return "autograd" if self.reason else "compiled"

    def get_backend(self) -> Backend:
        """One that matches the heads and optimizers as they are now. The caller holds `lock`."""
        backend = self.backend
        if backend is None or backend.is_stale():
            self.discard_backend()
            self.backend = backend = self._create_backend()
        return backend

    def _create_backend(self) -> Backend:
        self.rule.prepare_build()
        for estimator in self.estimators.values():
            mark_optimizer_stepped(estimator.optimizer)
        self.reason = self._find_unsupported_reason()
        if self.reason is None:
            from rl_torch.backends.cpu import CpuBackend  # numba is slow to import

            try:
                backend = CpuBackend(self.rule, self.estimators)
                while backend.aliases.has_moved():  # by another thread, during the build
                    backend = CpuBackend(self.rule, self.estimators)
                return backend
            except CompileError as error:
                if self.requested == "compiled":
                    raise
                self.reason = str(error)
        return AutogradBackend(self.rule, self.estimators)

    def store_state(self) -> None:
        if self.backend is not None:
            self.backend.store_state()

    def discard_backend(self) -> None:
        self.store_state()
        self.backend = None
