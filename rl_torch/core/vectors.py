"""Operations on whole vectors, for code that both engines run. Each has a kernel of the same name."""

from rl_torch.core.structs import FloatArray


def copy(target: FloatArray, source: FloatArray) -> None:
    target[:] = source


def fill(target: FloatArray, value: float) -> None:
    target[:] = value


def dot(left: FloatArray, right: FloatArray) -> float:
    return float(left @ right)


def add_scaled(target: FloatArray, scale: float, source: FloatArray) -> None:
    target += scale * source


def is_within_bounds(vector: FloatArray, low: FloatArray, high: FloatArray) -> bool:
    return b"\0" not in ((low <= vector) & (vector <= high)).tobytes()  # quicker than all() on a few


def find_maximum(values: FloatArray, mask: FloatArray) -> float:
    """The largest of the values that the mask allows."""
    return max([value for value, allowed in zip(values.tolist(), mask.tolist(), strict=True) if allowed])
