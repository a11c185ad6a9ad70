"""Figures of a GPD fit."""

import math
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sbi_vm.plots.panels import fixed_grid, grid

__all__ = [
    "data_figure",
    "densities_figure",
    "form_factors_figure",
    "loss_figure",
    "slices_figure",
    "surfaces_figure",
]

_MAX_SLICES, _MAX_SHOWN_DATA = 12, 300
_SUPERSCRIPTS = {"plus": "+", "minus": "-", "quark": "q", "antiquark": r"\bar q"}
_AXES = {"xi": r"$\xi$", "t": r"$t$ (GeV$^2$)", "x": "$x$"}
_DENSITY_TITLES = {
    "pressure": "$r^2$ pressure (GeV/fm)",
    "shear": "$r^2$ shear (GeV/fm)",
    "density_plus": r"$q + \bar q$ (fm$^{-2}$)",
    "density_minus": r"$q - \bar q$ (fm$^{-2}$)",
}


def _symbol(row: pd.Series) -> str:
    gpd = rf"\tilde {row['gpd'][0]}" if row["gpd"].endswith("t") else row["gpd"]
    return f"${gpd}^{{{_SUPERSCRIPTS[row['combination']]}}}$, {row['flavour']}"


def slices_figure(bands: pd.DataFrame) -> Figure:
    """Bands against x, with the prior's share below where it is known, and any `truth`."""
    groups = bands.groupby(["gpd", "flavour", "combination", "xi", "t", "Q2"], sort=False)
    slices = [rows.sort_values("x") for _, rows in groups][:_MAX_SLICES]
    columns, shares = min(3, len(slices)), bool(bands["prior_fraction"].notna().any())
    rows = math.ceil(len(slices) / columns)
    figure = Figure(figsize=(3.7 * columns, 3.3 * rows), layout="constrained")
    ratios = [3, 1] * rows if shares else [1] * rows
    cells = figure.add_gridspec(len(ratios), columns, height_ratios=ratios)
    for index, curve in enumerate(slices):
        row, column = divmod(index, columns)
        axes = bottom = figure.add_subplot(cells[row * (1 + shares), column])
        x, mean, sd, first = curve["x"], curve["mean"], curve["sd"], curve.iloc[0]
        if len(curve) < 8:
            axes.errorbar(x, mean, sd, fmt="o")
        else:
            for width in (1, 2):
                axes.fill_between(
                    x, mean - width * sd, mean + width * sd, color="C0", alpha=0.2, lw=0
                )
            axes.plot(x, mean)
        if "truth" in curve:
            axes.plot(x, curve["truth"], "k--", lw=1, label="truth")
            axes.legend(frameon=False)
        axes.axvline(first["xi"], color="0.6", lw=0.8, ls=":")
        title = rf"$\xi$ = {first['xi']:.3g}, $t$ = {first['t']:.3g}, $Q^2$ = {first['Q2']:.3g}"
        axes.set_title(title, fontsize=10)
        axes.set_ylabel(_symbol(first))
        if shares:
            bottom = figure.add_subplot(cells[2 * row + 1, column], sharex=axes)
            bottom.plot(x, curve["prior_fraction"], ".-" if len(curve) < 8 else "-", color="C1")
            bottom.set(ylim=(-0.05, 1.05), ylabel="prior")
            axes.tick_params(labelbottom=False)
        bottom.set_xlabel("$x$")
    return figure


def surfaces_figure(bands: pd.DataFrame) -> Figure:
    """The mean over a grid in ξ and t, with a panel for each Q²."""
    groups = list(bands.groupby("Q2"))
    figure = Figure(figsize=(3.8 * len(groups), 3.7), layout="constrained")
    for index, (_, rows) in enumerate(groups, 1):
        axes = figure.add_subplot(1, len(groups), index, projection="3d")
        axes.plot_trisurf(rows["xi"], rows["t"], rows["mean"], cmap="viridis")
        axes.set(
            xlabel=_AXES["xi"], ylabel=_AXES["t"], zlim=(bands["mean"].min(), bands["mean"].max())
        )
        axes.set_title(
            f"{_symbol(rows.iloc[0])}, $Q^2$ = {rows['Q2'].iloc[0]:.3g} GeV$^2$", fontsize=10
        )
        axes.set_box_aspect(None, zoom=0.85)
        axes.tick_params(labelsize=7, pad=0)
    return figure


def data_figure(table: pd.DataFrame) -> Figure:
    """Data and fit, with a panel for each kind, against the variable that takes most values."""
    groups = list(table.groupby("panel", sort=False))
    figure, panels = grid(len(groups), height=2.6)
    figure.set_figwidth(max(figure.get_figwidth(), 9))
    for axes, (name, rows) in zip(panels, groups, strict=True):
        rows = rows.iloc[:: math.ceil(len(rows) / _MAX_SHOWN_DATA)]
        across = max(_AXES, key=lambda column: rows[column].nunique())
        axes.errorbar(
            rows[across], rows["value"], rows["error"], fmt="k.", ms=3, lw=0.5, label="data"
        )
        axes.plot(
            rows[across], rows["fit"], "o", color="C3", mfc="none", ms=4, mew=0.7, label="fit"
        )
        axes.set_title(str(name), fontsize=9)
        axes.set_xlabel(_AXES[across])
    panels[0].legend(frameon=False)
    return figure


def _band(axes: Axes, across: pd.Series, rows: pd.DataFrame, colour: int, label: str) -> None:
    mean, sd = rows["mean"], rows["sd"]
    axes.fill_between(across, mean - sd, mean + sd, color=f"C{colour}", alpha=0.2, lw=0)
    axes.plot(across, mean, color=f"C{colour}", label=label)


def form_factors_figure(derived: pd.DataFrame) -> Figure:
    """A panel for each quantity of `derived.csv`, at its lowest Q², with 1σ bands against −t."""
    derived = derived[derived["Q2"] == derived["Q2"].min()]
    separated = derived["flavour"].isin(["u", "d"])
    groups = list(
        (derived[separated] if separated.any() else derived).groupby("quantity", sort=False)
    )
    figure, panels = fixed_grid(len(groups), 5, 2.2)
    for axes, (name, table) in zip(panels, groups, strict=True):
        for colour, (flavour, rows) in enumerate(table.groupby("flavour", sort=False)):
            _band(axes, -rows["t"], rows, colour, str(flavour))
        axes.set_title(str(name), fontsize=10)
    figure.supxlabel(rf"$-t$ (GeV$^2$), at $Q^2$ = {derived['Q2'].min():.3g} GeV$^2$", fontsize=10)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="upper center", ncols=5, frameon=False
    )
    return figure


def densities_figure(densities: pd.DataFrame) -> Figure:
    """A panel for each quantity of `densities.csv`, with 1σ bands against the distance."""
    groups = list(densities.groupby("quantity", sort=False))
    figure, panels = fixed_grid(len(groups), height=2.6, legend_rows=0)
    for axes, (name, table) in zip(panels, groups, strict=True):
        is_force = name in ("pressure", "shear")
        for colour, (_, rows) in enumerate(table.groupby(["flavour", "x"], dropna=False)):
            first, weight = rows.iloc[0], rows["r"] ** 2 if is_force else 1
            label = first["flavour"] + ("" if is_force else f", $x$ = {first['x']:g}")
            weighted = rows.assign(mean=weight * rows["mean"], sd=weight * rows["sd"])
            _band(axes, rows["r"], weighted, colour, label)
        axes.axhline(0, color="0.6", lw=0.8)
        axes.set_title(_DENSITY_TITLES[str(name)], fontsize=10)
        axes.set_xlabel("$r$ (fm)" if is_force else "$b$ (fm)")
        axes.legend(frameon=False, fontsize=7)
    return figure


def loss_figure(losses: Mapping[str, pd.DataFrame]) -> Figure:
    """Each unweighted term of each training, as a running mean."""
    figure = Figure(figsize=(6.5 * len(losses), 3.6), layout="constrained")
    for index, (name, table) in enumerate(losses.items(), 1):
        axes = figure.add_subplot(1, len(losses), index)
        smooth = table.rolling(max(1, len(table) // 50), min_periods=1).mean()
        axes.plot(smooth, lw=1, label=list(smooth.columns))
        axes.set(title=name, xlabel="step", ylabel="loss")
        if (smooth.min() > 0).all():
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=1e-2)
        axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
