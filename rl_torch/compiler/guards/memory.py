"""Memory that kernels may address: it stays allocated whatever is done to the tensor that it came from.

A reference to a tensor or to its storage does not keep its memory alive. `share_memory_`, which pickling
for another process calls, frees it and leaves the same storage object pointing elsewhere. So kernels work on
aliases, whose storages own the memory and are reachable from nowhere else.
"""

import ctypes
import weakref

import torch
from torch import Tensor, UntypedStorage

from rl_torch.core.compat import torch as compat

_owners: weakref.WeakValueDictionary[tuple[int, int], UntypedStorage] = weakref.WeakValueDictionary()


@compat.await_share_memory
def _acquire_memory(storage: UntypedStorage) -> UntypedStorage:
    """A private storage that owns the memory of `storage`. Views of `storage` stay valid."""
    key = address, size = storage.data_ptr(), storage.nbytes()
    if size == 0:
        return UntypedStorage(0)
    if storage.is_shared():
        return compat.remap_shared_storage(storage)
    if (owner := _owners.get(key)) is None:
        buffer = (ctypes.c_char * size).from_address(address)
        owner = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        compat.swap_storage_memory(storage, owner)
        buffer.owner = _owners[key] = owner  # type: ignore[attr-defined]
    return owner


def wait_for_moves() -> None:
    for lock in list(compat.SHARE_MEMORY_LOCKS.values()):
        with lock:
            pass


class Aliases:
    """The aliases of one build. Every address that a kernel has of a torch tensor comes from `get`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Tensor, Tensor, UntypedStorage, int]] = {}

    def get(self, tensor: Tensor) -> Tensor:
        """A detached tensor over the memory of `tensor`."""
        while id(tensor) not in self._entries:
            view = tensor.detach()  # whose storage and shape no other thread can reassign
            storage, address = view.untyped_storage(), view.data_ptr()
            owner = _acquire_memory(storage)
            if view.data_ptr() == address:
                with torch.inference_mode(False):
                    alias = torch.empty(0, dtype=view.dtype, device="cpu")
                    alias.set_(owner, view.storage_offset(), view.shape, view.stride())
                self._entries[id(tensor)] = tensor, alias, storage, address
        return self._entries[id(tensor)][1]

    def has_moved(self) -> bool:
        wait_for_moves()
        return any(tensor.data_ptr() != address for tensor, _, _, address in self._entries.values())

    def copy_to_moved_tensors(self) -> None:
        """Restores the updates that a kernel made while another thread moved a storage."""
        wait_for_moves()
        for tensor, alias, storage, address in self._entries.values():
            if tensor.data_ptr() != address and tensor.untyped_storage() is storage:
                tensor.data.copy_(alias)
