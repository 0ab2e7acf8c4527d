"""An image of the value function, for TensorBoard."""

import io
import math
from typing import TYPE_CHECKING

import numpy as np

from rl_torch.core import spaces
from rl_torch.runtime.recording.diagnostics import compute_outputs

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction

RESOLUTION, MAX_STATES = 64, 1024  # along a continuous axis, and along a discrete one
FIGURE_SIZE, DPI = (4.0, 3.0), 180  # TensorBoard halves it with no smoothing, which erases thinner letters


def plot_value_function(interaction: Interaction) -> tuple[bytes, int, int] | None:
    """A PNG of the value function and its size, where the state has one or two bounded dimensions."""
    bounds = spaces.get_bounds(interaction.observation_space)
    if len(bounds.low) > 2 or bounds.unbounded:
        return None
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    coordinates = [
        np.unique(np.linspace(lo, hi, MAX_STATES).round()) if is_discrete else np.linspace(lo, hi, RESOLUTION)
        for lo, hi, is_discrete in zip(*bounds, strict=True)
    ]
    points = np.stack(np.meshgrid(*coordinates), -1)
    outputs = compute_outputs(interaction.method, points.reshape(-1, len(coordinates)))
    values = outputs.max(1).reshape(points.shape[:-1])
    label = "largest action value" if interaction.control else "state value"
    figure = Figure(figsize=FIGURE_SIZE, dpi=DPI, layout="constrained")
    plot, inner = figure.subplots(), interaction.env.unwrapped
    grid_shape = (inner.nrow, inner.ncol) if hasattr(inner, "ncol") else getattr(inner, "shape", None)
    if len(coordinates) == 2:
        figure.colorbar(plot.pcolormesh(*coordinates, values), label=label)
        plot.set(xlabel="observation[0]", ylabel="observation[1]")
    elif isinstance(grid_shape, tuple) and len(grid_shape) == 2 and math.prod(grid_shape) == len(values):
        figure.colorbar(plot.imshow(values.reshape(grid_shape), aspect="auto"), label=label)
        plot.set(xlabel="column", ylabel="row")
        plot.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    else:
        plot.plot(coordinates[0], values, marker="." if len(values) <= RESOLUTION else None)
        plot.set(xlabel="observation", ylabel=label)
    for axis, is_discrete in zip((plot.xaxis, plot.yaxis), bounds.is_discrete, strict=False):
        if is_discrete:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
    plot.set_title(f"After {interaction.progress.steps:,} steps")
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue(), round(FIGURE_SIZE[0] * DPI), round(FIGURE_SIZE[1] * DPI)
