"""Detects changes to dicts, lists and words of memory. An unchanged dict costs no time."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from rl_torch.compiler.guards.tensor_layout import Word
from rl_torch.compiler.intrinsics import I64, define_intrinsic
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import cast_pointer
from rl_torch.core.compat import numba as compat
from rl_torch.core.structs import Struct

UNCHANGED, UNRELATED_EVENT, CHANGED = range(3)
POINTER = ir.IntType(8).as_pointer()
EVENT_COUNT = np.zeros(1, np.int64)  # of modifications to any watched dict


def _install_watcher() -> int:
    """Registers a native callback, since CPython forbids a dict watcher to run Python code."""
    module = binding.parse_assembly(f"""
        define i32 @count_event(i32 %event, ptr %dict, ptr %key, ptr %value) {{
            %previous = atomicrmw add ptr inttoptr (i64 {EVENT_COUNT.ctypes.data} to ptr), i64 1 monotonic
            ret i32 0
        }}""")
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    library = binding.create_mcjit_compiler(module, machine)
    callback = ctypes.c_void_p(library.get_function_address("count_event"))
    watcher_id = ctypes.pythonapi.PyDict_AddWatcher(callback)
    # Never freed, since watched dicts are modified until the interpreter is gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, EVENT_COUNT)))
    return watcher_id


_WATCHER_ID = _install_watcher()


def count_events(table: dict[Any, Any]) -> None:
    ctypes.pythonapi.PyDict_Watch(_WATCHER_ID, ctypes.py_object(table))


def _emit_api_call(builder: Any, name: str, result_type: Any, address: Any, *arguments: Any) -> Any:
    """Calls the function `name` of CPython's C API on the object at `address`."""
    values = [builder.inttoptr(address, POINTER), *arguments]
    prototype = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(compat.declare_function(builder.module, prototype, name), values)


def _declare_function(name: str) -> Any:
    """An API function from a tuple of integers to a size or a borrowed reference."""

    @define_intrinsic(lambda arguments: types.int64(arguments))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_api_call(builder, name, I64, *compat.unpack_tuple(builder, arguments))

    return call


_get_dict_size, _get_list_size = _declare_function("PyDict_Size"), _declare_function("PyList_Size")
_get_list_item = _declare_function("PyList_GetItem")


@define_intrinsic(lambda table, position: types.UniTuple(types.int64, 2)(types.int64, types.int64))
def _get_next_value(context: Any, builder: Any, signature: Any, table: Any, position: Any) -> Any:
    """The id of a dict's next value, and the position after it."""
    cursor, value = (compat.allocate_variable(builder, initial) for initial in (position, POINTER(None)))
    _emit_api_call(builder, "PyDict_Next", ir.IntType(32), table, cursor, value.type(None), value)
    actual = builder.ptrtoint(builder.load(value), I64)
    return context.make_tuple(builder, signature.return_type, [actual, builder.load(cursor)])


Snapshot = tuple[Any, list[Any]]  # a container and its items, which are held so that no id is reused


def take_snapshot(container: dict[Any, Any] | list[Any]) -> Snapshot:
    if isinstance(container, list):
        return container, list(container)
    count_events(container)
    return container, list(dict.values(container))


def _encode_ids(snapshots: list[Snapshot], container_type: type) -> Any:
    rows = [(id(c), len(items), *map(id, items)) for c, items in snapshots if isinstance(c, container_type)]
    return np.array([number for row in rows for number in row], np.int64)


class ContainerWatch(Struct):
    """`get_status()` says whether each container still holds the objects of its snapshot.

    Each of `words` must still have its content too, and may be valid only if those before it have. If they
    have, the 32-bit counter at each of `counter_addresses` is incremented.
    """

    def __init__(
        self, snapshots: list[Snapshot], words: Sequence[Word] = (), counter_addresses: Sequence[int] = ()
    ) -> None:
        self.words = np.array(words, np.int64).ravel()
        self.counter_addresses = np.array(counter_addresses, np.int64)
        self.counter_type = np.zeros(1, np.int32)
        self._snapshots, self.events = snapshots, EVENT_COUNT
        self.event_count = np.full(1, -1, np.int64)  # when the dicts were last compared
        self.dict_ids, self.list_ids = _encode_ids(snapshots, dict), _encode_ids(snapshots, list)
        self._kernel = Kernel(self, "compare_snapshots")
        self.get_status = self._kernel.call

    def accept_values(self) -> bool:
        """Takes new snapshots of the dicts. False, with no effect, if one has changed its size."""
        snapshots = [take_snapshot(container) for container, _ in self._snapshots]
        if any(len(new[1]) != len(old[1]) for new, old in zip(snapshots, self._snapshots, strict=True)):
            return False
        self._snapshots, self.dict_ids[:] = snapshots, _encode_ids(snapshots, dict)
        return True

    def compare_snapshots(self) -> int:
        """Each container is encoded as its id, its size and the ids of its items."""
        words, ids, k = self.words, self.list_ids, 0
        for i in range(0, len(words), 2):
            if cast_pointer(words[i], words)[0] != words[i + 1]:
                return CHANGED
        while k < len(ids):
            if _get_list_size((ids[k],)) != ids[k + 1]:
                return CHANGED
            for i in range(ids[k + 1]):
                if _get_list_item((ids[k], i)) != ids[k + 2 + i]:
                    return CHANGED
            k += 2 + ids[k + 1]
        for i in range(len(self.counter_addresses)):
            cast_pointer(self.counter_addresses[i], self.counter_type)[0] += 1
        if self.events[0] == self.event_count[0]:
            return UNCHANGED
        ids, k = self.dict_ids, 0
        while k < len(ids):
            if _get_dict_size((ids[k],)) != ids[k + 1]:
                return CHANGED
            position = 0
            for i in range(ids[k + 1]):
                actual, position = _get_next_value(ids[k], position)
                if actual != ids[k + 2 + i]:
                    return CHANGED
            k += 2 + ids[k + 1]
        self.event_count[0] = self.events[0]
        return UNRELATED_EVENT
