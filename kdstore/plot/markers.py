"""Scatter markers, their colors and legends, and text that comes from the user's data."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import hsv_to_rgb
from matplotlib.text import Text
from numpy.typing import NDArray

type Floats = NDArray[np.floating]
type Style = dict[str, Any]  # Matplotlib's keyword arguments

DARK_GRAY, LIGHT_GRAY, BLUE, ORANGE, RED = "#22303c", "#b4bcc4", "#2b7bba", "#f0a030", "#d1273b"
LEGEND_STYLE: Style = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
_CATEGORY_COLORS = np.delete(colormaps["tab10"](range(10)), 7, axis=0)  # 7 is gray
# 2**64 divided by the golden ratio: Fibonacci hashing keeps the hues of consecutive labels far apart.
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SATURATION_VALUE_PAIRS = np.array([(0.9, 0.85), (0.55, 0.95), (0.95, 0.55), (0.6, 0.7)])


def draw_markers(ax: Axes, positions: Floats, linewidths: float = 0, **style: Any) -> PathCollection:
    return ax.scatter(positions[:, 0], positions[:, 1], linewidths=linewidths, **style)


def compute_marker_area(point_count: int) -> float:
    return float(np.clip(12_000 / max(point_count, 1), 1.5, 36))


def draw_color_scale(ax: Axes, positions: Floats, values: np.ndarray, title: str, style: Style) -> None:
    """Color by numbers or times, with a color bar."""
    is_time = values.dtype.kind == "M"
    numbers = dates.date2num(values) if is_time else np.ma.filled(values.astype(float), np.nan)
    colormap = colormaps["viridis"].with_extremes(bad=LIGHT_GRAY)
    collection = draw_markers(ax, positions, c=numbers, cmap=colormap, plotnonfinite=True, **style)
    colorbar = ax.figure.colorbar(collection, cax=ax.inset_axes((1.03, 0, 0.03, 1)))
    if is_time:
        colorbar.locator = locator = dates.AutoDateLocator()
        colorbar.formatter = dates.ConciseDateFormatter(locator)
    set_literal_text(colorbar.ax.yaxis.label, title)


def draw_categories(ax: Axes, positions: Floats, values: np.ndarray, title: str, style: Style) -> None:
    """Color the most frequent values, with a legend."""
    # NaN differs from itself, and pandas' NA compares as NA, which has no truth value.
    labels = [label if str(label == label) == "True" else None for label in values.tolist()]
    counts = Counter(label for label in labels if label is not None)
    groups = [
        (str(name), color, np.array([label == name for label in labels]))
        for (name, _), color in zip(counts.most_common(len(_CATEGORY_COLORS)), _CATEGORY_COLORS)
    ]
    is_other = ~np.any([np.zeros(len(labels), bool), *(mask for *_, mask in groups)], axis=0)
    if is_other.any():
        groups.append(("(other or missing)", LIGHT_GRAY, is_other))
    handles = [draw_markers(ax, positions[mask], color=color, **style) for _, color, mask in groups[::-1]]
    # The texts are set afterwards, since Matplotlib drops labels that start with an underscore.
    scale = np.sqrt(36 / style["s"])
    legend = ax.legend(handles[::-1], ["-"] * len(groups), title="-", markerscale=scale, **LEGEND_STYLE)
    set_literal_text(legend.get_title(), title)
    for text, (name, *_) in zip(legend.get_texts(), groups):
        set_literal_text(text, name)


def draw_integer_labels(ax: Axes, positions: Floats, values: np.ndarray, style: Style) -> None:
    """Give each of any number of labels a distinct color, and -1 gray."""
    is_noise = np.ma.filled(values == -1, True)
    labels = np.ma.getdata(values)[~is_noise].astype(np.uint64)
    hues = labels * _GOLDEN_RATIO_MULTIPLIER / 2.0**64
    colors = hsv_to_rgb(np.column_stack([hues, _SATURATION_VALUE_PAIRS[labels % len(_SATURATION_VALUE_PAIRS)]]))
    noise = draw_markers(ax, positions[is_noise], color=LIGHT_GRAY, label="noise", **style)
    draw_markers(ax, positions[~is_noise], c=colors, label="labelled", **style)
    if is_noise.any():
        ax.legend(handles=[noise], markerscale=np.sqrt(36 / style["s"]), **LEGEND_STYLE)


def set_literal_text(artist: Text, text: str) -> None:
    """Show `text` without parsing it as TeX, with control characters escaped, truncated to 40 characters."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    artist.set(text=escaped if len(escaped) <= 40 else escaped[:39] + "…", parse_math=False, usetex=False)
