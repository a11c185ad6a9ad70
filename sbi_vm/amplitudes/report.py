"""What the report of a fit shows."""

import re
from typing import TYPE_CHECKING

import pandas as pd

from sbi_vm.amplitudes.bins import FittedBin, describe
from sbi_vm.io.report import Check, Section
from sbi_vm.plots.panels import corner_plot, trends
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

if TYPE_CHECKING:
    from sbi_vm.amplitudes.result import Result

__all__ = ["CORNER_QUANTITIES", "label", "sections"]

CORNER_QUANTITIES = ["re_T11", "re_T00", "im_T00", "re_T01", "re_U11", "R"]
_SYMBOLS = {
    "sigma_T": r"$\sigma_T$",
    "sigma_L": r"$\sigma_L$",
    "R": r"$R = \sigma_L/\sigma_T$",
    "t": r"$|t|$ (GeV$^2$)",
    "minus_t": r"$|t|$ (GeV$^2$)",
    "t_prime": r"$t'$ (GeV$^2$)",
    "Q2": r"$Q^2$ (GeV$^2$)",
    "pT2": r"$p_T^2$ (GeV$^2$)",
    "xB": r"$x_B$",
    "W": r"$W$ (GeV)",
    "epsilon": r"$\varepsilon$",
}
_BLIND_SPOTS = (
    "The intervals hold the errors of the input only. Goodness of fit does not reveal a small "
    "error in the efficiency, radiative distortions, or nucleon-flip amplitudes that the target "
    "cannot separate."
)


def label(name: str) -> str:
    """A quantity's name in mathtext. Other names are shown as they are."""
    parts = re.fullmatch(r"(?:(re|im|abs)_)?([TUnr])(?:(\d+)?_)?([01]m?[01])(_flip)?", name)
    if not parts:
        return _SYMBOLS.get(name, name.replace("$", r"\$"))
    part, letter, superscript, subscript, flip = parts.groups()
    above = r"\mathrm{flip}" if flip else superscript
    symbol = f"{letter}_{{{subscript.replace('m', '{-}')}}}" + (f"^{{{above}}}" if above else "")
    return f"$|{symbol}|$" if part == "abs" else f"{(part or '').title()} ${symbol}$".strip()


def sections(result: "Result") -> list[Section]:
    table, x_name = _against_kinematics(result)
    names = list(result.bins[0].draws.columns)
    tier = result.bins[0].conventions.tier
    figures = {
        "Amplitudes": [name for name in names if name in tier.component_names],
        "Moduli and cross sections": [n for n in names if n.startswith(("abs_", "sigma_", "R"))],
        "Spin-density matrix elements": list(SDME_NAMES),
        "Flip combinations that no gauge changes": [n for n in names if n.startswith("im_n_")],
    }
    shown = max(result.bins, key=lambda bin_: len(bin_.mode_weights))
    corner = corner_plot({f"bin {shown.number}": shown.draws[CORNER_QUANTITIES]}, label)
    return [
        _overview(result),
        *(
            Section(
                title,
                "Medians and 68% intervals.",
                figure=trends(table, chosen, label(x_name), label),
            )
            for title, chosen in figures.items()
            if chosen
        ),
        Section(f"Correlations in bin {shown.number}", "68% and 95% contours.", figure=corner),
        *map(_details, result.bins),
    ]


def _overview(result: "Result") -> Section:
    tier = result.bins[0].conventions.tier
    checks = [Check("Input", False, bin_.message) for bin_ in result.skipped]
    for name in dict.fromkeys(check.name for bin_ in result.bins for check in bin_.checks):
        failures = [
            Check(f"{name}, bin {bin_.number}", False, check.message)
            for bin_ in result.bins
            for check in bin_.checks
            if check.name == name and not check.passed
        ]
        checks += failures or [Check(name, True, "No bin fails it.")]
    sentences = [
        f"The {len(tier.parameter_names)} parameters of the {tier.name} tier, with the "
        f"{result.settings['prior']} prior and seed {result.seed}.",
        *([] if tier.has_flip else ["Nucleon-flip amplitudes are assumed to vanish."]),
        *result.notes,
        _BLIND_SPOTS,
    ]
    table = pd.DataFrame([bin_.kinematics for bin_ in result.bins], result.diagnostics.index)
    table = table.join(result.diagnostics).reset_index()
    counts = [name for name in ("events", "ess") if name in table]
    table[counts] = table[counts].round().astype(int)
    return Section("Overview", " ".join(sentences), checks, table=table)


def _details(bin_: FittedBin) -> Section:
    text = f"{describe(bin_.kinematics)}."
    if len(bin_.mode_weights) > 1:
        weights = ", ".join(f"{weight:.2f}" for weight in bin_.mode_weights)
        text += f" The posterior has separate modes, of weights {weights}; the table pools them."
    summary = bin_.summary
    limits = summary["upper_limit"].map(
        "consistent with zero: size < {:.3g} (95%)".format, "ignore"
    )
    table = summary[["quantity", "mean", "sd", "q16", "q50", "q84"]].assign(
        limit=limits.astype(object).fillna(""),
        prior=summary["prior_dominated"].map({True: "width set mainly by the prior", False: ""}),
    )
    return Section(f"Bin {bin_.number}", text, bin_.checks, table=table, folded=True)


def _against_kinematics(result: "Result") -> tuple[pd.DataFrame, str]:
    """The summary with `x`, the variable that the bins scan, and `series`, named for the others."""
    table = result.summary
    measured = {bin_.number: bin_.measured for bin_ in result.bins if len(bin_.measured)}
    if measured:
        joined = pd.concat(measured).set_axis(["measured", "measured_error"], axis=1)
        table = table.join(joined, on=["bin", "quantity"])
    binned = result.settings.get("bins")
    if binned is None:
        varying = [name for name in result.bins[0].kinematics if table[name].nunique() > 1]
    else:
        varying = [name for name in binned if table[f"{name}_low"].nunique() > 1]
    x_name = next((n for n in ("t", "minus_t", "t_prime", "Q2", *varying) if n in varying), "bin")
    mean_name = "t" if x_name == "minus_t" and "t" in table else x_name
    x = (
        table[mean_name]
        if mean_name in table
        else (table[f"{x_name}_low"] + table[f"{x_name}_high"]) / 2
    )

    series = pd.Series("posterior", table.index)
    for name in varying if binned else ():
        if name != x_name:
            ranges = table[f"{name}_low"].map(", {:g} to".format) + table[f"{name}_high"].map(
                " {:g}".format
            )
            series += ranges.str.replace(", ", f", {label(name)}: ")
    x = x.abs() if x_name in ("t", "minus_t") else x
    return table.assign(x=x, series=series.str.removeprefix("posterior, ")), x_name
