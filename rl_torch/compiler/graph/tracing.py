"""Traces a module to instructions, with torch.fx.

Each node is run on an example as it is recorded, so shapes are known and an error can name the user's line.
"""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property

from rl_torch.compiler.graph.assembler import Assembler, Value
from rl_torch.compiler.graph.lowering import Lowering, UnsupportedOpError
from rl_torch.core.compat.torch import get_leaves, map_leaves
from rl_torch.core.errors import CompileError
from rl_torch.heads.inputs import InputFormat
from rl_torch.heads.side_effects import preserve_attributes, preserve_buffers_and_rng

VIEW_OPS = {
    *("getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    *("permute", "transpose", "t", "T", "mT", "movedim", "swapaxes", "flip", "roll", "narrow", "select"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "index_select"),
    *("chunk", "split", "unbind", "contiguous", "as_vectors"),
}
CAST_OPS = {"to", "type", "type_as", "float", "double", "long", "int", "cpu", "clone", "as_tensor"}
METADATA_OPS = {"size", "shape", "dim", "ndim", "numel", "dtype", "device", "is_floating_point", "len"}
FILL_OPS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
CONTAINER_TYPES: Any = (dict, tuple, list, type({}.values()), type({}.items()))
LIBRARIES = ("torch", "_operator", "builtins", "math", "rl_torch")
LIBRARY_DIRECTORIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class _NeedsExampleError(Exception):
    """The code branches on a shape."""


def _create_error(subject: str, frames: Any = None) -> CompileError:
    frames = list(frames or traceback.extract_stack())
    entries = [i for i, frame in enumerate(frames) if (frame.filename, frame.name) == (__file__, "call_head")]
    for frame in reversed(frames[max(entries, default=0) :]):  # the earlier frames are outside the head
        if not frame.filename.startswith(LIBRARY_DIRECTORIES):
            subject += f" at {Path(frame.filename).name}, line {frame.lineno}"
            subject += f": `{frame.line}`" if frame.line else ""
            break
    return CompileError(f'Cannot compile {subject}. Use engine="auto" or "autograd".')


class _Proxy(fx.Proxy):
    tracer: _Tracer

    def __len__(self) -> int:
        if self.tracer.assembler is None:
            raise _NeedsExampleError
        return len(self.tracer.examples[self.node])


class _StateAsProxies(TorchFunctionMode):
    """Replaces the head's parameters and buffers by proxies wherever torch is called on them.

    A mode belongs to one thread. `fx.Tracer.trace` patches `nn.Module` for the whole process instead.
    """

    def __init__(self, tracer: _Tracer, head: nn.Module) -> None:
        super().__init__()
        self.tracer, self.state_ids = tracer, set(map(id, (*head.parameters(), *head.buffers())))
        self.called_names: set[str] = set()  # of the functions that ran on constants

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        if self.tracer.is_recording or name.strip("_") in METADATA_OPS | {"hash", "requires_grad"}:
            return func(*args, **kwargs or {})

        def replace_state(value: Any) -> Any:
            return self.tracer.proxy(self.tracer.create_arg(value)) if id(value) in self.state_ids else value

        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), replace_state)
        if not any(isinstance(leaf, fx.Proxy) for leaf in get_leaves((args, kwargs))):
            self.called_names.add(name)
        elif is_property:
            return getattr(args[0], name)
        elif args and isinstance(args[0], fx.Proxy) and is_tensor_method_or_property(func):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)

    def has_called_random_function(self) -> bool:
        packets = [getattr(torch.ops.aten, name, None) for name in self.called_names if name[0] != "_"]
        overloads = [getattr(packet, name) for packet in filter(None, packets) for name in packet.overloads()]
        return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


class _Tracer(fx.proxy.GraphAppendingTracer):
    """With no assembler there is no example either, and only the names of the operations are checked."""

    def __init__(self, assembler: Assembler | None = None, example: Any = None, inputs: Any = None) -> None:
        super().__init__(fx.Graph())
        self.assembler, self.placeholder = assembler, (example, inputs)
        self.examples: dict[fx.Node, Any] = {}
        self.values: dict[fx.Node, Any] = {}
        self.tensors: set[fx.Node] = set()  # without an example: the nodes known to depend on tensors
        self.constants: list[Tensor] = []
        self.objects: dict[str, Any] = {}  # the tensors and modules that "get_attr" nodes name
        self.output: Any = None
        self.is_recording = False  # whether torch is being called by the tracer, and not by the head

    def call_head(self, head: nn.Module) -> None:
        output = head(self.create_proxy("placeholder", "obs", (), {}))
        self.create_node("output", "output", (self.create_arg(output),), {})

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor | nn.Module):
            return super().create_arg(a)
        self.objects[name := f"object_{len(self.objects)}"] = a
        return self.create_node("get_attr", name, (), {})

    def to_bool(self, obj: fx.Proxy) -> bool:
        if self.assembler is None and obj.node not in self.tensors:
            raise _NeedsExampleError
        if self.assembler is None or isinstance(self.values[obj.node], Value):
            raise _create_error("a branch (if, while) on the value of a tensor")
        return bool(self.examples[obj.node])

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        if self.assembler is None:
            raise _NeedsExampleError
        example = self.examples[obj.node]
        if isinstance(example, dict | type({}.keys())):
            return iter(example)
        if not hasattr(example, "__getitem__"):
            obj = self.create_proxy("call_function", list, (obj,), {})
        return (obj[i] for i in range(len(example)))  # type: ignore[index]

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        self.is_recording = True
        try:
            self._record_node(node)
        finally:
            self.is_recording = False
        return node

    def _record_node(self, node: fx.Node) -> None:
        if self.assembler is None:
            self._check_name(node)
        elif node.op == "placeholder":
            self.examples[node], self.values[node] = self.placeholder
        elif node.op == "get_attr":
            self._read_attribute(node)
        elif node.op == "output":
            self.output = fx.map_arg(node.args[0], self.values.__getitem__)
        else:
            self._run_node(node)

    def _get_op_name(self, node: fx.Node) -> str:
        if node.target is getattr:
            return str(node.args[1])
        if isinstance(node.target, str):
            return node.target
        module = getattr(node.target, "__module__", None) or "torch"
        return node.target.__name__ if module.startswith(LIBRARIES) else f"{module}.{node.target.__name__}"

    def _check_name(self, node: fx.Node) -> None:
        name = self._get_op_name(node).rstrip("_")
        if node.op in ("placeholder", "get_attr"):
            self.tensors.add(node)
        elif node.op != "output" and name not in METADATA_OPS:
            operands = self.tensors & set(node.all_input_nodes)
            if operands and not (hasattr(Lowering, name) or name in VIEW_OPS | CAST_OPS | FILL_OPS):
                if all(operand.op == "get_attr" for operand in operands) or hasattr(dict, name):
                    raise _NeedsExampleError
                raise _create_error(name)
            if operands:
                self.tensors.add(node)

    def _read_attribute(self, node: fx.Node) -> None:
        assert self.assembler is not None
        self.examples[node] = self.values[node] = value = self.objects[str(node.target)]
        if isinstance(value, Tensor):
            if value.dtype is self.assembler.dtype and value.is_contiguous() and value.grad_fn is None:
                self.values[node] = self.assembler.add_external(value)
            elif value.requires_grad:
                raise _create_error("a tensor that was computed from parameters outside forward")
            self.constants.append(value)

    def _run_node(self, node: fx.Node) -> None:
        name = self._get_op_name(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        examples = fx.map_arg((node.args, node.kwargs), self.examples.__getitem__)
        kwargs, is_in_place = dict(kwargs), name.endswith("_") and not name.startswith("_")
        is_in_place |= bool(kwargs.pop("inplace", False))
        if is_in_place and not (isinstance(args[0], Value) and args[0].buffer.tensor is None):
            raise _create_error(f"{name}, which changes the module's own state,")
        with torch.no_grad():
            self.examples[node] = example = _call_target(node, *examples)
        operands = [leaf for leaf in get_leaves((args, kwargs)) if isinstance(leaf, Value)]
        is_constant_cast = name in CAST_OPS and bool(args) and not isinstance(args[0], Value)
        if args and isinstance(args[0], CONTAINER_TYPES) and not hasattr(Lowering, name):
            self.values[node] = _call_target(node, args, kwargs)
        elif not operands or name in METADATA_OPS | FILL_OPS or is_constant_cast:
            self.values[node] = example
        elif any(operand.buffer.overwritten for operand in operands):
            raise _create_error(f"{name} on a view of a tensor that was since changed in place")
        else:
            try:
                value = self._lower_node(node, name.rstrip("_"), args, kwargs)
            except (UnsupportedOpError, TypeError) as error:
                cause = error if isinstance(error, UnsupportedOpError) else "with these arguments"
                raise _create_error(f"{name} {cause}") from None
            if is_in_place and value is not args[0]:
                args[0].buffer.overwritten = True
                args[0].buffer, args[0].positions, value = value.buffer, value.positions, args[0]
            self.values[node] = value

    def _lower_node(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        assert self.assembler is not None
        lowering, example = Lowering(self.assembler), self.examples[node]
        if name in CAST_OPS:
            if example.dtype not in (self.assembler.dtype, torch.float64, torch.int64, torch.int32):
                raise UnsupportedOpError(f"to {example.dtype}")
            if self.examples[node.all_input_nodes[0]].is_floating_point() and not example.is_floating_point():
                return lowering.trunc(args[0])
            return lowering.leaky_relu(args[0], 1.0) if name == "clone" else args[0]
        if name in VIEW_OPS:
            others = [leaf for leaf in get_leaves((args[1:], kwargs)) if isinstance(leaf, Value)]
            if name == "getitem" and isinstance(args[1], Value):
                table = self.assembler.as_value(args[0])
                return lowering.embedding(args[1], table.reshape((table.shape[0], -1))).reshape(example.shape)
            if not isinstance(args[0], Value) or (others and not name.endswith("_as")):
                raise UnsupportedOpError("with an index that depends on the input")
            source, args = args[0], map_leaves(lambda x: x.positions if isinstance(x, Value) else x, args)
            if name in ("view", "view_as"):  # positions need not have the strides that allowed the view
                return source.reshape(example.shape)
            return map_leaves(source.reindex, _call_target(node, args, kwargs))
        if name.startswith("_") or not hasattr(lowering, name):
            raise _create_error(name)
        renamed = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): item for key, item in kwargs.items()}
        return getattr(lowering, name)(*args, **renamed)


def _call_target(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _trace_head(tracer: _Tracer, head: nn.Module) -> None:
    """Raises CompileError if the forward pass has side effects, which the program would not repeat."""
    mode = _StateAsProxies(tracer, head)
    try:
        with preserve_attributes(head) as changed_names, preserve_buffers_and_rng(head):
            random_state = torch.get_rng_state()
            with mode:
                tracer.call_head(head)
            # Another thread may have drawn too.
            has_sampled = not random_state.equal(torch.get_rng_state()) and mode.has_called_random_function()
    except CompileError, _NeedsExampleError:
        raise
    except Exception as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise _create_error(f"this code ({cause})", traceback.extract_tb(error.__traceback__)) from None
    if changed_names or has_sampled:
        effect = f"assigns to self.{changed_names[0]}" if changed_names else "draws random numbers"
        name = type(head).__name__
        raise CompileError(f'Cannot compile {name}: its forward {effect}. Use engine="autograd".')


def check_traceable(head: nn.Module) -> None:
    """Raises CompileError if `head` cannot compile, whatever the shape of its observations."""
    with contextlib.suppress(_NeedsExampleError):
        _trace_head(_Tracer(), head)


def assemble_head(head: nn.Module, inputs: InputFormat, reference: Tensor) -> tuple[Assembler, Value, Any]:
    """The head's instructions, its output, and the tensors whose contents they have copied."""
    layout = inputs.layout
    assembler = Assembler(reference.dtype, layout.size)
    float_inputs, indices = InputFormat(layout, inputs.nested, ()), np.arange(float(layout.size))[None]
    index_batch = float_inputs.create_batch(indices, reference.new_zeros(0).double())
    values = map_leaves(lambda positions: Value(assembler.input, positions.long()), index_batch)
    tracer = _Tracer(assembler, inputs.create_batch(layout.flat[None], reference), values)
    _trace_head(tracer, head)
    output = assembler.as_value(tracer.output)
    return assembler, output, [t for t in tracer.constants if id(t) not in assembler.externals]
