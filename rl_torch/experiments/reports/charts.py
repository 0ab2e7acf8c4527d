"""The data of a plot. `drawing` renders it, so that this module needs no matplotlib."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from rl_torch.analysis.intervals import FloatArray, bootstrap_interval

LineStyle = Literal["solid", "points", "reference"]
# "ordered" samples a colormap. "grouped" gives shades of one color to labels that agree up to a comma.
Palette = Literal["distinct", "ordered", "grouped"]


class Curve:
    """The mean and 95% interval of `samples`, whose rows are runs. It is infinite where a run diverged."""

    def __init__(self, label: str, x: ArrayLike, samples: ArrayLike, style: LineStyle = "solid") -> None:
        self.label, self.x, self.style = label, np.asarray(x, np.float64), style
        samples = np.atleast_2d(np.asarray(samples, np.float64))
        samples = np.broadcast_to(samples, (len(samples), len(self.x)))
        self.mean, self.low, self.high = bootstrap_interval(samples)
        self.run_count, self.diverged_counts = len(samples), np.isinf(samples).sum(0)

    def get_value(self, x: float) -> float:
        return self.mean[np.isclose(self.x, x)].item()

    def compute_average(self, first: float, last: float) -> float:
        """Over the closed interval of x from `first` to `last`."""
        return float(self.mean[(first <= self.x) & (self.x <= last)].mean())


def build_sensitivity_curves(scores: Mapping[tuple[str, float], FloatArray]) -> dict[str, Curve]:
    """One curve for each label. `scores` has the score of each run, by label and x."""
    columns: dict[str, dict[float, FloatArray]] = {}
    for (label, x), column in scores.items():
        columns.setdefault(label, {})[x] = column
    return {name: Curve(name, [*c], np.column_stack([*c.values()]), "points") for name, c in columns.items()}


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    title: str = ""
    y_range: tuple[float, float] | None = None
    log_y: bool = False
    palette: Palette = "distinct"
    min_band_runs: int = 10  # with fewer runs, the bands are so wide that they hide the curves

    def generate_rows(self) -> Iterator[dict[str, Any]]:
        for curve in self.curves:
            points = zip(curve.x, curve.mean, curve.low, curve.high, curve.diverged_counts, strict=True)
            series = {"panel": self.title, "series": curve.label, "x_axis": self.x_label}
            for x, y, low, high, diverged in points:
                point = {"x": x, "y_axis": self.y_label, "y": y, "low": low, "high": high}
                yield series | point | {"runs": curve.run_count, "diverged": diverged}


@dataclass(frozen=True)
class Surface:
    """A panel that shows `z` over the grid of `x` and `y`. All three have the same shape."""

    title: str
    labels: tuple[str, str, str]
    x: FloatArray
    y: FloatArray
    z: FloatArray

    def generate_rows(self) -> Iterator[dict[str, Any]]:
        for point in zip(self.x.flat, self.y.flat, self.z.flat, strict=True):
            yield {"panel": self.title, **dict(zip(self.labels, point, strict=True))}
