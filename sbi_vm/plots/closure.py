"""Figures of the conventional cross-checks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sbi_vm.plots.panels import Label, fixed_grid, grid

__all__ = ["coverage_figure", "projection_figure", "rosenbluth_figure"]


def coverage_figure(table: pd.DataFrame, label: Label) -> Figure:
    """The mean pull and two coverages of each quantity in a closure's table, coloured by bin."""
    names = list(dict.fromkeys(table["quantity"]))
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    panels = figure.subplots(3, sharex=True)
    places = table["quantity"].map(names.index)
    bins = table["bin"].rank(method="dense") - 1
    is_linear = np.array([name.startswith("free_") for name in names])
    bias, edges = np.where(is_linear, 0.2, 0.8), np.arange(len(names) + 1) - 0.5
    rows = (
        ("mean_pull", "mean pull", 0, -bias, bias),
        ("coverage_68", "68% coverage", 0.68, 0.5, np.ones(len(names))),
        ("coverage_95", "95% coverage", 0.95, 0.87, np.ones(len(names))),
    )
    for axes, (column, title, nominal, low, high) in zip(panels, rows, strict=True):
        axes.stairs(high, edges, baseline=low, fill=True, color="0.92")
        axes.axhline(nominal, color="0.4", lw=0.8)
        spread = 0.6 * (bins - bins.max() / 2) / (bins.max() + 1)
        points = axes.scatter(places + spread, table[column], 14, table["bin"], zorder=3)
        axes.set(ylabel=title, xlim=(edges[0], edges[-1]))
        axes.use_sticky_edges = False
    panels[-1].set_xticks(range(len(names)), map(label, names), rotation=90, fontsize=9)
    if bins.max():
        figure.colorbar(
            points, ax=panels, label="bin", ticks=MaxNLocator(integer=True), aspect=50, pad=0.01
        )
    return figure


def projection_figure(table: pd.DataFrame, label: Label, corrected: bool = False) -> Figure:
    """A row of histograms for each bin of `Result.projections`."""
    points, errors, curve = (
        ("corrected", "corrected_error", "model")
        if corrected
        else ("observed", "error", "predicted")
    )
    groups = table.groupby(["bin", "variable"], sort=False)
    figure, panels = fixed_grid(len(groups), table["variable"].nunique(), height=1.7)
    for axes, ((number, variable), rows) in zip(panels, groups, strict=True):
        limit = rows["centre"].iloc[-1] + rows["centre"].diff().iloc[-1] / 2
        axes.stairs(
            rows[curve], np.linspace(-limit, limit, len(rows) + 1), baseline=None, label="fit"
        )
        axes.errorbar(
            rows["centre"], rows[points], rows[errors], fmt="ko", ms=2.5, lw=1, label="data"
        )
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        if variable == table["variable"].iloc[0]:
            axes.set_ylabel(f"bin {number}: {'density' if corrected else 'events'}")
        if number == table["bin"].iloc[-1]:
            axes.set_xlabel(label(str(variable)))
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="upper center", ncols=2, frameon=False
    )
    return figure


def rosenbluth_figure(bins: Mapping[int, tuple[pd.DataFrame, pd.DataFrame]]) -> Figure:
    """Each bin's points, with the line of its σ_T and σ_L."""
    figure, (axes,) = grid(1, height=3.6)
    for index, (number, (points, line)) in enumerate(bins.items()):
        sigma_T, sigma_L = line["value"][["sigma_T", "sigma_L"]]
        colour, epsilon = f"C{index}", np.linspace(points["epsilon"].min() - 0.05, 1, 10)
        axes.errorbar(
            points["epsilon"], points["value"], points["error"], fmt="o", ms=4, color=colour
        )
        axes.plot(epsilon, sigma_T + epsilon * sigma_L, color=colour, lw=1, label=f"bin {number}")
    axes.set(xlabel=r"$\varepsilon$", ylabel=r"$\sigma_T + \varepsilon\sigma_L$", yscale="log")
    figure.legend(loc="outside right upper", frameon=False, fontsize=8, ncols=1 + len(bins) // 20)
    return figure
