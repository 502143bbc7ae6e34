"""Line plots as PNG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def line_plot(curves: Mapping[str, Sequence[tuple[Any, float]]], x_label: str, y_label: str) -> bytes:
    figure = Figure(figsize=(5.2, 3.2), dpi=110)
    figure.subplots_adjust(0.16, 0.15, 0.97, 0.96)
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(
            [x for x, _ in points], [y for _, y in points], marker="o", markersize=3, label=label.replace("$", r"\$")
        )
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
