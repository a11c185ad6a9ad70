"""Figures of studies with known truths."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import norm

from sbi_vm.plots.panels import Label, fixed_grid

__all__ = ["bands_figure", "by_quantity_figure", "points_figure", "pulls_figure"]


def _legend_above(figure: Figure, location: str = "outside upper center") -> Figure:
    entries = figure.axes[0].get_legend_handles_labels()
    columns = 4 if len("".join(entries[1])) < 70 else 2
    figure.legend(*entries, loc=location, ncols=columns, frameon=False)  # type: ignore[call-overload]
    return figure


def bands_figure(table: pd.DataFrame, names: Sequence[str], x_label: str, label: Label) -> Figure:
    """`q16` to `q84`, and the dashed `truth`, against `x` for each `series`."""
    figure, panels = fixed_grid(len(names), 6 if len(names) > 16 else 4)
    for name, axes in zip(names, panels, strict=True):
        for index, (key, rows) in enumerate(table[table["quantity"] == name].groupby("series")):
            x, colour = rows["x"], f"C{index}"
            axes.fill_between(x, rows["q16"], rows["q84"], color=colour, alpha=0.4, lw=0, label=key)
            axes.plot(x, rows["truth"], "--", color=colour, lw=1)
        axes.set_title(label(name), fontsize=11, y=1)
    figure.supxlabel(x_label)
    return _legend_above(figure, "upper center")


def by_quantity_figure(
    table: pd.DataFrame, y_label: str, label: Label, log: bool = False
) -> Figure:
    """A series of points for each column, over the quantities in the index."""
    figure = Figure(figsize=(max(8, 0.3 * len(table)), 4), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(table))
    for index, (name, marker) in enumerate(zip(table, "os^v", strict=False)):
        shift = 0.15 * (index - (table.shape[1] - 1) / 2)
        axes.plot(positions + shift, table[name], marker, ms=5, label=str(name).replace("_s", " s"))
    axes.set_xticks(positions, map(label, table.index), rotation=90)
    axes.set(ylabel=y_label, yscale="log" if log else "linear")
    if not log:
        axes.axhline(0, color="0.6", lw=0.8, zorder=0)
    axes.grid(axis="x", color="0.93")
    return _legend_above(figure)


def points_figure(
    table: pd.DataFrame,
    x: str,
    x_label: str,
    y_labels: Mapping[str, str],
    by: str,
    log: bool = False,
) -> Figure:
    """A panel for each of some columns, with a colour for each value of `by`."""
    figure = Figure(figsize=(max(6, 3.8 * len(y_labels)), 3.4), layout="constrained")
    panels, scale = figure.subplots(1, len(y_labels), squeeze=False)[0], "log" if log else "linear"
    for axes, (y, y_label) in zip(panels, y_labels.items(), strict=True):
        for key, rows in table.groupby(by, sort=False):
            style = "o-" if log else "-" if len(rows) > 50 else "o"
            axes.plot(rows[x], rows[y], style, ms=4, label=str(key).replace("_s", " s"))
        axes.set(xlabel=x_label, ylabel=y_label, xscale=scale, yscale=scale)
    return _legend_above(figure)


def pulls_figure(pulls: Mapping[str, pd.Series]) -> Figure:
    """Histograms against a standard normal."""
    figure, edges = (
        Figure(figsize=(4.2 * len(pulls), 3.2), layout="constrained"),
        np.linspace(-4, 4, 41),
    )
    for axes, (name, values) in zip(figure.subplots(1, len(pulls)), pulls.items(), strict=True):
        axes.hist(values.clip(-4, 4), edges, density=True, alpha=0.6)
        axes.plot(edges, norm.pdf(edges), "k", lw=1)
        axes.set(title=name, xlabel="pull", ylabel="density")
    return figure
