"""Figures of a calibration study."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sbi_vm.plots.panels import grid

__all__ = ["curves_figure", "rank_figure"]


def rank_figure(
    points: np.ndarray, low: np.ndarray, high: np.ndarray, curves: np.ndarray, names: Sequence[str]
) -> Figure:
    """Each parameter's rank ECDF, less the uniform one."""
    figure, panels = grid(len(names), height=1.7)
    for axes, curve, name in zip(panels, curves, names, strict=True):
        axes.fill_between(points, low - points, high - points, color="0.88", lw=0)
        axes.plot(points, curve - points, lw=1.2)
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.tick_params(labelsize=8)
    figure.supxlabel("rank of the truth")
    figure.supylabel("ECDF − uniform")
    return figure


def curves_figure(
    levels: np.ndarray,
    coverage: np.ndarray,
    summary: pd.DataFrame,
    tarp: tuple[np.ndarray, np.ndarray] | None,
) -> Figure:
    """Coverage curves, with the pulls beside them."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.7))
    left.plot(levels, coverage.T, color="C0", alpha=0.2, lw=0.8)
    left.plot(levels, coverage.mean(0), color="C0", lw=2, label="parameters, and their mean")
    if tarp:
        left.plot(*tarp, color="C1", label="joint (TARP)")
    left.plot([0, 1], [0, 1], "k--", lw=0.8)
    left.set(xlabel="credibility", ylabel="coverage", xlim=(0, 1), ylim=(0, 1))
    left.legend(frameon=False, loc="upper left")
    positions = range(len(summary))
    right.plot(positions, summary["pull_width"], "o", label="width")
    right.plot(positions, summary["pull_mean"], "s", label="mean")
    right.hlines([0, 1], -0.5, len(summary) - 0.5, "k", "--", lw=0.8)
    right.set_xticks(positions, summary["parameter"], rotation=90, parse_math=False)
    right.set_ylabel("pull")
    right.legend(frameon=False, loc="center right")
    return figure
