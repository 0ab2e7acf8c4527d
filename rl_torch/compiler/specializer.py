"""Turns methods of structs into plain functions, with one version for each combination of struct types.

It follows which expressions are structs, so that it can resolve each method call, `super()` and linked member
before numba sees the code. Static flags are folded, and trivial functions are inlined.
"""

import ast
import copy
import inspect
import os
import re
from annotationlib import Format
from typing import Any, NamedTuple

import numpy as np

from rl_torch.compiler import intrinsics, layout, loops, sources, weight_view
from rl_torch.compiler.layout import ArrayType, KernelType, ListType, StructType, TupleType
from rl_torch.compiler.module import GeneratedFunction, GeneratedModule, get_names, is_literal
from rl_torch.compiler.replacements import REPLACEMENTS, TORCH_FUNCTIONS
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import encode_string, is_builtin

ADDRESS_ARRAY = ArrayType(np.dtype(np.int64), 1)
NUMPY_TYPES = np.ndarray, np.generic
type Expressions = list[ast.expr]
type Types = tuple[Any, ...]


class FunctionType(NamedTuple):
    """A function as a value. At run time that value is its struct if it is a method, and None otherwise."""

    function: Any
    receiver_type: StructType | None = None


class Namespace(NamedTuple):
    """A module or a class."""

    value: Any


class WeightViewType(NamedTuple):
    """The `p` of a per-weight rule. Each of `names` is read through `load_weights` and written likewise."""

    names: tuple[str, ...]


def _set_type[T: ast.expr](node: T, static_type: Any) -> T:
    node.static_type = static_type  # type: ignore[attr-defined]
    return node


def _get_type(node: ast.AST | None) -> Any:
    """None for the expressions that numba types by itself."""
    return getattr(node, "static_type", None)


def _get_tracked_type(node: ast.AST | None) -> Any:
    """The type that follows a value into a variable, an argument or a result."""
    static_type = _get_type(node)
    return None if static_type in (bool, int, float) or isinstance(static_type, ArrayType) else static_type


def _create_call(name: str, *arguments: ast.expr | str) -> ast.Call:
    return ast.Call(ast.Name(name), [ast.Name(a) if isinstance(a, str) else a for a in arguments])


def _is_torch_function(value: Any) -> bool:
    return inspect.isbuiltin(value) and value in TORCH_FUNCTIONS


def _get_namespace(value: Any) -> Namespace | None:
    return Namespace(value) if inspect.ismodule(value) or isinstance(value, type) else None


class Specializer:
    def __init__(self) -> None:
        self.module = GeneratedModule()
        self._results: dict[Any, GeneratedFunction | None] = {}

    def specialize(self, function: Any, argument_types: Types, is_entry: bool = False) -> GeneratedFunction:
        """An entry function takes the address of its struct, so that Python and other kernels can call it."""
        if (key := (function, argument_types)) not in self._results:
            self._results[key] = None
            self._results[key] = _Rewriter(self, function).rewrite(argument_types, is_entry)
        if (result := self._results[key]) is None:
            raise CompileError(f"{function.__qualname__} calls itself")
        return result


class _Rewriter(ast.NodeTransformer):
    def __init__(self, specializer: Specializer, function: Any) -> None:
        self.specializer, self.module, self.function = specializer, specializer.module, function
        self.tree, self.outer = sources.parse_function(function), sources.get_outer_variables(function)
        self.is_builtin, self.path = is_builtin(function), os.path.basename(function.__code__.co_filename)
        nodes = list(ast.walk(self.tree))
        self.local_names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self.local_names |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        self.local_types: dict[str, Any] = {}
        self.aliases: dict[str, ast.expr] = {}  # the variables of unrolled loops
        self.result_type: Any = None
        self.line = self.tree.lineno

    def rewrite(self, argument_types: Types, is_entry: bool) -> GeneratedFunction:
        tree, signature = self.tree, self.tree.args
        names = [a.arg for a in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]
        self.parameter_names, self.local_types = names, dict(zip(names, argument_types, strict=False))
        vararg = signature.vararg and ast.arg(signature.vararg.arg)
        tree.args = ast.arguments(args=list(map(ast.arg, names)), vararg=vararg)
        tree.decorator_list, tree.returns, tree.type_params = [], None, []
        tree.body = self._visit_block(tree.body[ast.get_docstring(tree) is not None :]) or [ast.Pass()]
        if is_entry:
            tree.args.args[0].arg, struct_type = "address", self.module.bind_type(argument_types[0])
            cast = self._call_intrinsic("cast_struct", "address", struct_type)
            tree.body.insert(0, ast.Assign([ast.Name(names[0])], cast))
        tree.name = self.function.__qualname__.rpartition("<locals>.")[2].replace(".", "_").lstrip("_")
        ast.fix_missing_locations(tree)
        function = GeneratedFunction(tree.name, tree, self.result_type, self.path, self.is_builtin)
        record_types = [self.module.bind_type(t) for t in argument_types if isinstance(t, StructType)]
        definitions = [self.module.definitions[name] for name in record_types]
        return self.module.add_function(function, self.function.__module__, definitions)

    def _create_error(self, cause: str) -> CompileError:
        return CompileError(f"at {self.path}, line {self.line}: {cause}")

    def _call_intrinsic(self, name: str, *arguments: ast.expr | str) -> ast.Call:
        name = self.module.bind(name, getattr(intrinsics, name), intrinsics.__name__)
        return _create_call(name, *arguments)

    # Statements

    def _visit_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        for statement in statements:
            self.line, result = statement.lineno, self.visit(statement)
            results = result if isinstance(result, list) else [result]
            block += [s for s in results if not isinstance(s, ast.Pass)]
            if block and isinstance(block[-1], ast.Return | ast.Raise):
                break
        return block

    def visit_If(self, node: ast.If | ast.While) -> Any:
        node.test = self.visit(node.test)
        if isinstance(node, ast.If) and isinstance(node.test, ast.Constant):
            return self._visit_block(node.body if node.test.value else node.orelse)
        node.body, node.orelse = self._visit_block(node.body) or [ast.Pass()], self._visit_block(node.orelse)
        return node

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> Any:
        """Unrolls a loop over a tuple of structs, or with one iteration. It must have no `break`."""
        node.iter = self.visit(node.iter)
        if self.is_builtin and ast.unparse(node.iter) == "plain_range(1)":
            node.iter = _set_type(ast.Tuple([ast.Constant(0)]), TupleType(()))
        if isinstance(_get_type(node.iter), TupleType) and isinstance(node.target, ast.Name):
            block = []
            for item in node.iter.elts:  # type: ignore[attr-defined]
                self.aliases[node.target.id] = item
                block += self._visit_block(copy.deepcopy(node.body))
            self.aliases.pop(node.target.id, None)
            return block
        node.body, node.orelse = self._visit_block(node.body) or [ast.Pass()], self._visit_block(node.orelse)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        node.value = self.visit(node.value)
        if isinstance(node.value, ast.Call) and getattr(node.value, "is_error", False):
            return ast.copy_location(ast.Raise(node.value), node)
        return ast.Pass() if isinstance(node.value, ast.Constant) else node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        self.result_type = _get_tracked_type(node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        value, first = self.visit(node.value), node.targets[0]
        if self._is_weight_access(first):
            store = self._access_weights(weight_view.store_weights, first, value)
            return ast.copy_location(ast.Expr(store), node)
        node.targets = [self.visit(target) for target in node.targets]
        statements = [node]
        if (
            isinstance(first, ast.Tuple)
            and not isinstance(value, ast.Tuple)
            and int in map(_get_type, first.elts)
        ):
            statements.insert(0, ast.copy_location(ast.Assign([ast.Name("unpacked_")], value), node))
            value = ast.Tuple(
                [ast.Subscript(ast.Name("unpacked_"), ast.Constant(k)) for k in range(len(first.elts))]
            )
        for target in node.targets:
            value = self._check_assignment(target, value)
        node.value = value
        return statements

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        assignment = node.value and ast.copy_location(ast.Assign([node.target], node.value), node)
        return self.visit(assignment) if assignment else []

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if isinstance(node.target, ast.Attribute):
            operand = ast.Attribute(copy.deepcopy(node.target.value), node.target.attr, ast.Load())
            if self._is_weight_access(operand) or isinstance(node.op, ast.Div | ast.Pow):
                result = ast.BinOp(operand, node.op, node.value)
                if not isinstance(_get_type(self.visit(copy.deepcopy(operand))), ArrayType):
                    return self.visit_Assign(ast.copy_location(ast.Assign([node.target], result), node))
            if isinstance(_get_type(array := self.visit(operand)), ArrayType):  # modified in place
                node.target, node.value = ast.Subscript(array, ast.Slice()), self.visit(node.value)
                return node
        node.target = self.visit(node.target)
        node.value = self._check_assignment(node.target, self.visit(node.value))
        return node

    def _is_weight_access(self, node: ast.expr) -> bool:
        base = node.value if isinstance(node, ast.Attribute) else None
        return isinstance(base, ast.Name) and isinstance(self.local_types.get(base.id), WeightViewType)

    def _check_assignment(self, target: ast.expr, value: ast.expr) -> ast.expr:
        """Records the type of a local variable. Returns `value`, with a check if an attribute needs one."""
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                return ast.Tuple(list(map(self._check_assignment, targets, values, strict=True)))
            case ast.Name(name), _:
                value_type = _get_tracked_type(value)
                if self.local_types.setdefault(name, value_type) != value_type:
                    raise self._create_error(f"{name} is assigned objects of different types")
            case ast.Attribute(_, name), _ if _get_type(target) in (int, bool) and not self.is_builtin:
                return self._call_intrinsic("reject_float", value, ast.Constant(name))
        return value

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.aliases:
            return self.aliases[node.id]
        if node.id in self.local_names:
            return _set_type(node, self.local_types.get(node.id))
        if node.id == "range" and self.is_builtin:
            return ast.Name(self.module.bind("plain_range", loops.plain_range, loops.__name__))
        if node.id not in self.outer:
            return node
        is_importable = self.is_builtin and node.id in self.function.__globals__
        module_name = self.function.__module__ if is_importable else None
        return self._refer_to(node.id, self.outer[node.id], module_name)

    def _refer_to(self, name: str, value: Any, module_name: str | None = None) -> ast.expr:
        """An expression for a value that is known at compile time."""
        if _is_torch_function(value):
            module, name = TORCH_FUNCTIONS[value]
            value, module_name = getattr(module, name), module.__name__
        if sources.is_compiled_with_caller(value):
            return _set_type(ast.Constant(None), FunctionType(value))
        while name in self.local_names:
            name += "_"
        node = ast.Name(self.module.bind(name, value, module_name))
        node.literal = value  # type: ignore[attr-defined]
        return _set_type(node, _get_namespace(value))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        name, base = node.attr, node.value
        if isinstance(base, ast.Call) and isinstance(base.func, ast.Name) and base.func.id == "super":
            receiver = self.visit(ast.Name(self.parameter_names[0]))
            parent = super(self.outer["__class__"], _get_type(receiver).owner)
            return self._bind_method(receiver, getattr(parent, name))
        node.value = base = self.visit(base)
        match base_type := _get_type(base):
            case StructType():
                return self._get_member(node, base_type)
            case WeightViewType() if name not in ("g", "lr"):
                return self._access_weights(weight_view.load_weights, node)
            case Namespace(namespace):
                value = getattr(namespace, name, None)
                is_data = isinstance(value, NUMPY_TYPES) or (value is not None and is_literal(value))
                if is_data or _is_torch_function(value) or sources.is_compiled_with_caller(value):
                    return self._refer_to(f"{ast.unparse(base)}_{name}".replace(".", "_"), value)
                return _set_type(node, _get_namespace(value))
        return node

    def _bind_method(self, receiver: ast.expr, function: Any) -> ast.expr:
        return _set_type(copy.copy(receiver), FunctionType(function, _get_type(receiver)))

    def _get_member(self, node: ast.Attribute, struct_type: StructType) -> ast.expr:
        name, base, member = node.attr, node.value, struct_type.get_member(node.attr)
        is_read = isinstance(node.ctx, ast.Load)
        if member and isinstance(member.type, type) and (member.type is not str or is_read):
            return _set_type(node, member.type)
        if isinstance(node.ctx, ast.Store):
            raise self._create_error(f"{name!r} is not an existing number, so compiled code cannot assign it")
        if member is None:
            match value := inspect.getattr_static(struct_type.owner, name, None):
                case staticmethod():
                    return self._refer_to(name, value.__func__)
                case property():
                    return self._call_function(self._bind_method(base, value.fget), [])
            if inspect.isfunction(value):
                return self._bind_method(base, value)
            if value is not None and is_literal(value):
                return ast.Constant(value)
        if member is None or member.type is None:
            raise self._create_error(f"the attribute {name!r} is not a number or an array")
        if isinstance(member.type, layout.Constant):
            return ast.Constant(member.type.value)
        if isinstance(member.type, TupleType):
            offset, item_types = member.offset, enumerate(member.type.item_types)
            items = [self._load_link("load_link", base, f"{name}_{k}", offset + k, t) for k, t in item_types]
            return _set_type(ast.Tuple(items), member.type)
        loader = "load_switched_link" if name in struct_type.switched_names else "load_link"
        loader = "call_kernel" if isinstance(member.type, KernelType) else loader
        return self._load_link(loader, base, name, member.offset, member.type)

    def _load_link(self, loader: str, base: ast.expr, name: str, offset: int, member_type: Any) -> ast.expr:
        offset_name = self.module.define(f"{name.upper().lstrip('_')}_AT_{offset}", str(offset))
        type_name = self.module.bind_type(ADDRESS_ARRAY if isinstance(member_type, ListType) else member_type)
        return _set_type(self._call_intrinsic(loader, base, offset_name, type_name), member_type)

    def _access_weights(self, operation: Any, node: Any, *value: ast.expr) -> ast.expr:
        names = (_get_type(node.value) or self.local_types[node.value.id]).names
        name = names[3] if node.attr == "m" and "m" not in names and len(names) > 3 else node.attr
        if name not in names:
            raise self._create_error(f"the optimizer's buffers must list {name!r} to use it")
        index = self.module.define(f"{name.upper()}_INDEX", str(names.index(name)))
        function = _set_type(ast.Constant(None), FunctionType(operation))
        return self._call_function(function, [ast.Name(ast.unparse(node.value)), ast.Name(index), *value])

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        match _get_type(node.value):
            case ListType(item_type):
                type_name = self.module.bind_type(item_type)
                call = self._call_intrinsic("load_item", node.value, node.slice, type_name)
                return _set_type(call, item_type)
            case StructType(owner):
                return self._call_function(self._bind_method(node.value, owner.__getitem__), [node.slice])  # type: ignore[index]
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        def encode(operand: ast.expr) -> ast.expr:
            if isinstance(operand, ast.Tuple | ast.List):
                return ast.Tuple(list(map(encode, operand.elts)))
            text = operand.value if isinstance(operand, ast.Constant) else getattr(operand, "literal", None)
            if isinstance(text, tuple):
                return encode(ast.Tuple(list(map(ast.Constant, text))))
            if _get_type(operand) is str:
                return operand
            if not isinstance(text, str):  # numba would find the integer unequal to every string
                raise self._create_error(
                    "a string attribute can be compared only with another, or a constant"
                )
            label = re.sub("[^A-Z0-9]", "", text.upper())
            return ast.Name(self.module.define(f"STRING_{label}", str(encode_string(text))))

        self.generic_visit(node)
        if any(_get_type(operand) is str for operand in (node.left, *node.comparators)):
            node.left, node.comparators = encode(node.left), list(map(encode, node.comparators))
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_constant = isinstance(node.op, ast.Not) and isinstance(node.operand, ast.Constant)
        return ast.Constant(not node.operand.value) if is_constant else node  # type: ignore[attr-defined]

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Folds the leading constants."""
        first, *rest = node.values
        first, others = self.visit(first), rest[0] if len(rest) == 1 else ast.BoolOp(node.op, rest)
        if not isinstance(first, ast.Constant):
            return ast.BoolOp(node.op, [first, *map(self.visit, rest)])
        return first if bool(first.value) == isinstance(node.op, ast.Or) else self.visit(others)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if isinstance(test := self.visit(node.test), ast.Constant):
            return self.visit(node.body if test.value else node.orelse)
        node.test, node.body, node.orelse = test, self.visit(node.body), self.visit(node.orelse)
        if _get_tracked_type(node.body) != _get_tracked_type(node.orelse):
            raise self._create_error("the two branches of a conditional expression have different types")
        return _set_type(node, _get_tracked_type(node.body))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node.func, _get_type(node.func), list(map(_get_type, node.args)):
            case ast.Name("len"), _, [StructType(owner)]:
                return self._call_function(self._bind_method(node.args[0], owner.__len__), [])  # type: ignore[attr-defined]
            case ast.Call() as call, KernelType(), _:
                return ast.Call(call.func, [*call.args, ast.Tuple(node.args)])
            case _, FunctionType(function), _ if function is weight_view.create_weight_view:
                names, *arguments = node.args
                view = self._call_function(node.func, [ast.Constant(0), *arguments])
                return _set_type(view, WeightViewType(ast.literal_eval(ast.unparse(names))))
            case _, FunctionType(), _:
                return self._call_function(node.func, node.args, node.keywords)
        return node

    def _call_function(self, callee: ast.expr, arguments: Expressions, keywords: Any = ()) -> ast.expr:
        function, receiver_type = _get_type(callee)
        function = REPLACEMENTS.get(function) or getattr(function, "compiled_form", function)
        if receiver_type:
            arguments = [_set_type(copy.copy(callee), receiver_type), *arguments]
        if hasattr(function, "raises_in_python"):
            address = self._call_intrinsic("get_struct_address", arguments[0])
            call = self._call_intrinsic("HostError", address, ast.Constant(function.__name__))
            call.is_error = True  # type: ignore[attr-defined]
            return call
        if not any(isinstance(argument, ast.Starred) for argument in arguments):
            arguments = self._bind_arguments(function, arguments, keywords)
        result = self.specializer.specialize(function, tuple(map(_get_tracked_type, arguments)))
        value = self._inline(result, arguments) or _create_call(result.name, *arguments)
        return _set_type(value, result.result_type)

    def _bind_arguments(self, function: Any, arguments: Expressions, keywords: Any) -> Expressions:
        """All of them by position, with the defaults filled in."""
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
        try:
            bound = signature.bind(*arguments, **{str(k.arg): k.value for k in keywords})
        except TypeError as error:
            raise self._create_error(f"{function.__qualname__}: {error}") from None
        bound.apply_defaults()
        values = [*bound.args, *bound.kwargs.values()]
        return [v if isinstance(v, ast.expr) else self._refer_to("DEFAULT", v) for v in values]

    def _inline(self, function: GeneratedFunction, arguments: list[ast.expr]) -> ast.expr | None:
        """The body in place of the call, if it is one expression. Each function costs compile time."""
        match function.tree.body:
            case [ast.Pass()]:
                body: ast.expr = ast.Constant(None)
            case [ast.Return(ast.expr() as body) | ast.Expr(body)]:
                if not function.is_builtin or function.tree.args.vararg:
                    return None
            case _:
                return None
        values = dict(zip((parameter.arg for parameter in function.tree.args.args), arguments, strict=False))
        is_pure = all(isinstance(a, ast.Name | ast.Constant) or _is_link(a) for a in arguments)
        if not is_pure or self.local_names.intersection(get_names(body)) - values.keys():
            return None
        return _Substitution(values).visit(ast.parse(ast.unparse(body), mode="eval").body)  # on a copy


def _is_link(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name("load_link"), [base, *_]):
            return isinstance(base, ast.Name) or _is_link(base)
    return False


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return copy.copy(self.values.get(node.id, node))
