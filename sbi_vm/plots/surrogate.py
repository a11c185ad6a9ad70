"""A learned detector beside the events that it was not trained on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sbi_vm.plots.panels import grid

__all__ = ["acceptance_figure", "residual_figure"]

_UNITS = {"p": " (GeV)", "θ": " (rad)", "φ": " (rad)"}


def acceptance_figure(table: pd.DataFrame) -> Figure:
    groups = table.groupby("variable", sort=False)
    figure, panels = grid(len(groups))
    for axes, (name, rows) in zip(panels, groups, strict=True):
        axes.errorbar(
            rows["x"], rows["sample"], rows["error"], fmt="ko", ms=2.5, lw=1, label="sample"
        )
        axes.plot(rows["x"], rows["surrogate"], label="surrogate")
        axes.set(
            xlabel=f"{name}{_UNITS.get(str(name)[-1], '')}", ylim=(0, 1.1 * axes.get_ylim()[1])
        )
    figure.supylabel("acceptance")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    return figure


def residual_figure(samples: Mapping[str, pd.DataFrame]) -> Figure:
    first = next(iter(samples.values()))
    figure, panels = grid(first.shape[1])
    for axes, name in zip(panels, first.columns, strict=True):
        low, high = np.quantile(first[name], [0.002, 0.998])
        for label, frame in samples.items():
            axes.hist(frame[name], 40, range=(low, high), histtype="step", log=True, label=label)
        particle, variable = name.split()
        axes.set_xlabel(f"{particle} " + ("Δp/p" if variable == "p" else f"Δ{variable} (rad)"))
        axes.locator_params("x", nbins=3)
    figure.supylabel("events")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    return figure
