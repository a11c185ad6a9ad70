"""The figure of a comparison of estimators."""

import pandas as pd
from matplotlib.figure import Figure

__all__ = ["comparison_figure"]

# Each score's label and its ideal value. Times have none, and get a logarithmic axis.
_PANELS = {
    "c2st": ("C2ST", 0.5),
    "width": ("width / exact", 1.0),
    "coverage": ("68% coverage", 0.68),
    "training_seconds": ("training (s)", None),
    "sampling_seconds": ("1000 draws (s)", None),
}


def comparison_figure(table: pd.DataFrame) -> Figure:
    shown = [name for name in _PANELS if name in table]
    figure = Figure(figsize=(2.3 * len(shown), 0.45 * len(table) + 1), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True)
    for axes, name in zip(panels, shown, strict=True):
        label, ideal = _PANELS[name]
        axes.plot(table[name], range(len(table)), "o")
        axes.set_xlabel(label)
        axes.grid(axis="y", color="0.9")
        if ideal is None:
            axes.set(xscale="log", xlim=(table[name].min() / 4, table[name].max() * 4))
            axes.tick_params(axis="x", which="minor", labelbottom=False)
        else:
            axes.axvline(ideal, color="k", ls="--", lw=0.8)
    panels[0].set_yticks(range(len(table)), table.index, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    return figure
