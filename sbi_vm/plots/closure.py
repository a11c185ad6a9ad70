"""Figures of the conventional cross-checks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sbi_vm.plots.panels import Label, fixed_grid, grid

__all__ = ["projection_figure", "rosenbluth_figure"]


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
