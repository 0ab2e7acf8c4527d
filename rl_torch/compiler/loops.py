"""A `range` for built-in kernels, whose loops LLVM leaves as they are written.

Most of them run once or twice. LLVM would unroll and vectorize them, and set up pointers for a long run, and
that preparation costs several times the loop itself. It cannot, if it does not know how the counter moves.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from rl_torch.compiler.intrinsics import I64
from rl_torch.core.compat import numba as compat


class Counter(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("counter", types.int64)


@register_model(Counter)
class CounterModel(models.StructModel):
    def __init__(self, manager: Any, counter_type: Counter) -> None:
        bounds = [(name, types.int64) for name in ("start", "stop", "step")]
        super().__init__(manager, counter_type, [("next", types.EphemeralPointer(types.int64)), *bounds])


def plain_range(*bounds: int) -> range:
    return range(*bounds)


@type_callable(plain_range)
def _infer_type(context: Any) -> Any:
    return lambda start, stop=None, step=None: Counter()


@lower_builtin(plain_range, types.VarArg(types.Any))
def _start_iteration(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bounds = [context.cast(builder, *pair, types.int64) for pair in zip(args, signature.args, strict=True)]
    state = context.make_helper(builder, Counter())
    state.start, state.stop, state.step, *_ = *([I64(0), *bounds] if len(bounds) == 1 else bounds), I64(1)
    state.next = compat.allocate_variable(builder, state.start)
    return state._getvalue()


@lower_builtin("iternext", Counter)
@compat.lower_iterator_step
def _advance_counter(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, Counter(), args[0])
    value, is_ascending = builder.load(state.next), builder.icmp_signed(">", state.step, I64(0))
    below, above = (builder.icmp_signed(sign, value, state.stop) for sign in "<>")
    result.set_valid(builder.select(is_ascending, below, above))
    result.yield_(value)
    # Or else each use as an index would test for a negative one.
    stays_positive = builder.and_(is_ascending, builder.icmp_signed(">=", state.start, I64(0)))
    builder.assume(builder.or_(builder.not_(stays_positive), builder.icmp_signed(">=", value, I64(0))))
    # Empty assembly: it returns its argument, on any processor.
    hidden = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [builder.add(value, state.step)], False)
    for attribute in ("readnone", "nounwind"):
        hidden.attributes.add(attribute)
    builder.store(hidden, state.next)
