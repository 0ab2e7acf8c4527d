"""The private APIs of torch that this package uses. Those on hot paths are aliases, not wrappers."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.utils import _pytree

# A module's own dicts, which are live and not recursive. An entry may be None.
get_parameter_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
get_buffer_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
get_submodule_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
get_non_persistent_buffer_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
MODE_DEPENDENT_LAYERS = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.RReLU)

get_tensor_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
get_tensor_version: Callable[[Tensor], int] = attrgetter("_version")  # counts in-place modifications
get_tensor_impl_address: Callable[[Tensor], int] = attrgetter("_cdata")
is_vmap_batched: Callable[[Tensor], bool] = torch._C._functorch.is_batchedtensor

# `torch.foreach.add_` without its Python wrapper, which costs 2% of a step.
add_each_in_place: Callable[..., Any] = torch._foreach_add_

map_leaves: Callable[..., Any] = _pytree.tree_map
get_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves

# Learning-rate schedulers warn unless this attribute of the optimizer is true.
OPTIMIZER_STEPPED_ATTRIBUTE = "_opt_called"

# A lock for each storage that some thread is moving into shared memory.
SHARE_MEMORY_LOCKS: dict[int, Any] = torch.storage._share_memory_map
# Decorates a function of a storage, so that it waits until that storage's move has finished.
await_share_memory: Callable[..., Callable[..., Any]] = torch.storage._share_memory_lock_protected

_run_backward = torch.autograd.Variable._execution_engine.run_backward


def compute_gradients(output: Tensor, grad_output: Tensor, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """`torch.autograd.grad` with `allow_unused`, but without its checks, which are a tenth of a step."""
    return _run_backward((output,), (grad_output,), False, False, tuple(inputs), True, accumulate_grad=False)


def get_hook_dicts(owner: Any) -> list[dict[int, Any]]:
    """The live dicts of the hooks that run in a step of `owner`, which is a module or an optimizer."""
    names = (name for name in vars(owner) if name.endswith("_hooks") and "state_dict" not in name)
    return [hooks for name in names if isinstance(hooks := vars(owner)[name], dict)]


GLOBAL_MODULE_HOOK_DICTS = get_hook_dicts(sys.modules[nn.Module.__module__])
GLOBAL_OPTIMIZER_HOOK_DICTS = get_hook_dicts(sys.modules[Optimizer.__module__])


def is_forward_patched(module: nn.Module) -> bool:
    """Whether a forward hook or an instance attribute changes what `module(...)` computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def is_step_replaced(optimizer: Optimizer) -> bool:
    """Whether anything but a learning-rate scheduler has assigned `optimizer.step`."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_optimizer_stepped(optimizer: Optimizer) -> None:
    vars(optimizer)[OPTIMIZER_STEPPED_ATTRIBUTE] = True


def swap_storage_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchanges the data pointers of two storages, and with them the ownership of the memory."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def remap_shared_storage(storage: Any) -> Any:
    """A second mapping of the pages of a shared `storage`. torch recognizes shared memory by its deleter."""
    if storage.filename:
        return UntypedStorage.from_file(storage.filename, True, storage.nbytes())
    try:
        return storage._new_shared_fd_cpu(storage._get_shared_fd(), storage.nbytes())
    except RuntimeError:  # it has no descriptor under the "file_system" sharing strategy
        return storage._new_shared_filename_cpu(*storage._share_filename_cpu_())
