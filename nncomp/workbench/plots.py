"""The report's plots, as SVG elements. No text from a model enters them."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from nncomp.tools.profiling import StepProfile

_BLUE, _RED = "#2f6db3", "#b0402e"


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def arena_plot(live_bytes: Sequence[int], arena_bytes: int) -> str:
    axes = (figure := Figure((6, 3.6), layout="constrained")).subplots()
    axes.stairs(np.array(live_bytes) / 1e6, fill=True, color=_BLUE, alpha=0.6, label="live tensors")
    axes.axhline(arena_bytes / 1e6, color=_RED, label="the arena")
    axes.set(xlabel="kernel call", ylabel="MB", ylim=(0, 1.25 * arena_bytes / 1e6 or 1))
    axes.legend(loc="upper right", ncols=2, frameon=False)
    return _svg(figure)


def roofline_plot(kernels: Sequence[Sequence[StepProfile]], bytes_per_second: float) -> str:
    """A circle for each kernel that multiplies, with its area as its share of the time."""
    axes = (figure := Figure((6, 3.6), layout="constrained")).subplots()
    total = sum(step.seconds for calls in kernels for step in calls)
    counted = [calls for calls in kernels if calls[0].flops and calls[0].bytes]
    intensities = [calls[0].flops / calls[0].bytes for calls in counted]
    for number, (calls, intensity) in enumerate(zip(counted, intensities)):
        seconds = sum(step.seconds for step in calls)
        point = intensity, len(calls) * calls[0].flops / seconds / 1e9
        axes.scatter(*point, 15 + 900 * seconds / total, _BLUE, alpha=0.55, linewidths=0)
        if number < 4:  # the slowest come first
            line = {"arrowstyle": "-", "color": "#999999", "linewidth": 0.5}
            below = 0, -22 - 12 * number
            axes.annotate(
                calls[0].kernel, point, below, "data", "offset points", line, size=8, ha="center"
            )
    span = np.geomspace(min(intensities, default=1) / 3, max(intensities, default=1) * 3, 200)
    for peak in sorted({calls[0].peak_flops_per_second for calls in counted}):
        label = f"{peak / 1e9:.0f} GFLOP/s; {bytes_per_second / 1e9:.0f} GB/s from memory"
        axes.plot(span, np.minimum(peak, span * bytes_per_second) / 1e9, color=_RED, label=label)
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s")
    if counted:
        axes.set_ylim(top=1.5 * axes.get_ylim()[1])
        axes.legend(loc="lower right", frameon=False)
    return _svg(figure)
