"""Grids of small panels, one for each quantity."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import corner
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

__all__ = ["corner_plot", "fixed_grid", "grid", "trends"]

Label = Callable[[str], str]
Layout = Literal["constrained"] | None

_DRAWN = ["x", "q16", "q50", "q84", "upper_limit", "prior_dominated"]


def grid(
    count: int, columns: int = 4, height: float = 2.0, layout: Layout = "constrained"
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(2.7 * columns, 6), height * rows + 0.6), layout=layout)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def fixed_grid(
    count: int, columns: int = 4, height: float = 2.0, legend_rows: int = 1
) -> tuple[Figure, list[Axes]]:
    """With room for a legend above. Many panels draw far faster than with an automatic layout."""
    figure, panels = grid(count, columns, height, None)
    legend = 0.28 * legend_rows
    figure.set_figheight(figure.get_figheight() + legend)
    width, total = figure.get_size_inches()
    figure.subplots_adjust(
        0.8 / width, 0.6 / total, 1 - 0.1 / width, 1 - (0.42 + legend) / total, 0.35, 0.42
    )
    for axes in panels:
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
    return figure, panels


def trends(table: pd.DataFrame, names: Sequence[str], x_label: str, label: Label) -> Figure:
    """Medians with 68% intervals against `x`, in one colour for each `series`.

    `table` has the columns of a summary, and may add `measured` and `measured_error`.
    """
    series = list(dict.fromkeys(table["series"]))
    handles = _legend(table[table["quantity"].isin(names)], series)
    figure, panels = fixed_grid(len(names), legend_rows=math.ceil(len(handles) / 4))
    step = min(0.04, 0.2 / len(series)) * (np.ptp(table["x"]) or 1)
    for name, axes in zip(names, panels, strict=True):
        rows = table[table["quantity"] == name]
        limits = rows["upper_limit"] if name.startswith("abs_") else np.nan
        values = rows.assign(upper_limit=limits)[_DRAWN].to_numpy(float)
        for index, key in enumerate(series):
            _draw_series(axes, values[rows["series"] == key], index * step, f"C{index}")
        if "measured" in rows:
            x = rows["x"] + step * (rows["series"].map(series.index) - 0.5)
            axes.errorbar(
                x, rows["measured"], rows["measured_error"], fmt="ks", ms=4.5, lw=1.5, zorder=3
            )
        if axes.get_ylim()[0] < 0 < axes.get_ylim()[1]:
            axes.axhline(0, color="0.8", lw=0.8, zorder=0)
        if table["x"].nunique() == 1:
            axes.set_xticks(table["x"].unique())
        axes.set_title(label(name), fontsize=11, y=1)
    figure.supxlabel(x_label)
    figure.legend(handles=handles, loc="upper center", ncols=4, frameon=False)
    return figure


def _legend(shown: pd.DataFrame, series: Sequence[str]) -> list[Line2D]:
    keys: dict[str, dict[str, Any]] = {
        key: {"marker": "o", "color": f"C{i}"} for i, key in enumerate(series)
    }
    if shown["prior_dominated"].any():
        keys["interval set mainly by the prior"] = {"marker": "o", "color": "0.3", "mfc": "white"}
    if (shown["upper_limit"].notna() & shown["quantity"].str.startswith("abs_")).any():
        keys["95% upper limit"] = {"marker": "v", "color": "0.3"}
    if "measured" in shown and shown["measured"].notna().any():
        keys["free SDMEs"] = {"marker": "s", "color": "k"}
    return [Line2D([], [], ls="", label=key, **style) for key, style in keys.items()]


def _draw_series(axes: Axes, rows: np.ndarray, shift: float, colour: str) -> None:
    x, low, middle, high, limit, by_prior = rows.T
    is_limit = ~np.isnan(limit)
    for chosen, bottom, top, centre, marker, size, style, width in (
        (~is_limit, low, high, middle, "o", 4.5, "-", 1.5),
        (is_limit, 0 * limit, limit, limit, "v", 6, ":", 0.8),
    ):
        if chosen.any():
            # NaN lifts the pen, and one line draws far faster than many.
            ends = np.column_stack([bottom, top, np.nan * x])[chosen].ravel()
            axes.plot(x[chosen].repeat(3) + shift, ends, style, color=colour, lw=width)
        for face, is_open in ((colour, 0), ("white", 1)):
            if (shown := chosen & (by_prior == is_open)).any():
                axes.plot(x[shown] + shift, centre[shown], marker, color=colour, mfc=face, ms=size)


def corner_plot(
    samples: Mapping[str, pd.DataFrame], label: Label, truth: Sequence[float] | None = None
) -> Figure:
    """68% and 95% contours of one or more named samples with the same columns."""
    pooled = pd.concat(samples.values())
    low, high = np.quantile(pooled, [0.001, 0.999], axis=0)
    if truth is not None:
        low, high = np.minimum(low, truth), np.maximum(high, truth)
    low, high = low - 0.1 * (high - low), high + 0.1 * (high - low)
    side = 1.5 * len(low) + 0.8
    figure = Figure(figsize=(side, side))
    for index, frame in enumerate(samples.values()):
        corner.corner(
            frame.to_numpy(),
            fig=figure,
            labels=[label(name) for name in frame.columns],
            range=list(zip(low, high, strict=True)),
            truths=truth,
            truth_color="k",
            color=f"C{index}",
            levels=(0.68, 0.95),
            smooth=1.0,
            plot_datapoints=False,
            plot_density=False,
            no_fill_contours=True,
            max_n_ticks=3,
            labelpad=0.12,
            hist_kwargs={"density": True},
            quiet=True,
        )
    for diagonal in figure.axes[:: len(low) + 1]:
        diagonal.set_ylim(0, 1.1 * diagonal.dataLim.ymax)
    handles = [Line2D([], [], color=f"C{i}", label=name) for i, name in enumerate(samples)]
    if truth is not None:
        handles.append(Line2D([], [], color="k", label="truth"))
    figure.legend(handles=handles, loc="upper right", frameon=False, fontsize=12)
    figure.subplots_adjust(left=0.11, bottom=0.11)
    return figure
