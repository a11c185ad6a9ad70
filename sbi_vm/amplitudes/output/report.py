"""What the report of a fit shows."""

import pandas as pd

from sbi_vm.amplitudes.bins import describe
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.output.findings import Findings
from sbi_vm.io.report import Check, Section
from sbi_vm.plots.closure import projection_figure, rosenbluth_figure
from sbi_vm.plots.panels import corner_plot, trends
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["CORNER_QUANTITIES", "sections"]

CORNER_QUANTITIES = ["re_T11", "re_T00", "im_T00", "re_T01", "re_U11", "R"]
_NO_FLIP = (
    "These data cannot separate nucleon-flip amplitudes, which are assumed to vanish. Only "
    "R_with_flip, where it is given, has them marginalized over their prior."
)
_SDME_TEXT = (
    "Black squares are the SDMEs as measured, with no amplitudes imposed: average and fit those. "
    "Beside them are the medians and 68% intervals that follow from the amplitudes."
)
_OVERVIEW = ["route", "ess", "rhat", "modes", "chi2", "dof", "p_value"]
_MOST_BINS_DRAWN = 6
_BLIND_SPOTS = (
    "Neither the goodness of fit nor the closure can see an error that other amplitudes would "
    "mimic: a smooth error in the efficiency, radiative distortions, a wrong polarization or "
    "common luminosity, the wrong sign of Φ, or nucleon-flip amplitudes that the target cannot "
    "separate. Only variations expose those."
)


def sections(result: Findings) -> list[Section]:
    table, x_name = _against_kinematics(result)
    names = list(result.bins[0].summary["quantity"])
    tier = result.bins[0].conventions.tier
    figures = {
        "Spin-density matrix elements": list(SDME_NAMES),
        "Amplitudes": [name for name in names if name in tier.component_names],
        "Moduli and cross sections": [n for n in names if n.startswith(("abs_", "sigma_", "R"))],
        "Flip combinations that no gauge changes": [n for n in names if n.startswith("im_n_")],
    }
    shown = max(result.bins, key=lambda bin_: len(bin_.mode_weights))
    corner = corner_plot({f"bin {shown.number}": shown.draws[CORNER_QUANTITIES]}, label)
    return [
        _overview(result),
        *(
            Section(
                title,
                _SDME_TEXT if "r04_00" in chosen else "Medians and 68% intervals.",
                figure=trends(table, chosen, label(x_name), label),
            )
            for title, chosen in figures.items()
            if chosen
        ),
        Section(f"Correlations in bin {shown.number}", "68% and 95% contours.", figure=corner),
        *_cross_checks(result),
        *_systematics(result),
        *map(_details, result.bins),
    ]


def _overview(result: Findings) -> Section:
    tier = result.bins[0].conventions.tier
    checks = [Check("Input", False, bin_.message) for bin_ in result.skipped]
    common = result.bins[0].common_checks
    for name in dict.fromkeys(check.name for bin_ in result.bins for check in bin_.checks):
        failures = [
            check if check in common else Check(f"{name}, bin {bin_.number}", False, check.message)
            for bin_ in result.bins
            for check in bin_.checks
            if check.name == name and not check.passed
        ]
        checks += list(dict.fromkeys(failures)) or [Check(name, True, "No bin fails it.")]
    prior = "no" if result.settings.get("method") == "ml" else f"the {result.settings['prior']}"
    text = (
        f"The {len(tier.parameter_names)} parameters of the {tier.name} tier, with {prior} prior "
        f"and seed {result.seed}."
    )
    notes = [*([] if tier.has_flip else [_NO_FLIP]), *result.notes, _BLIND_SPOTS]
    table = result.kinematics.join(result.diagnostics[_OVERVIEW]).reset_index()
    counts = [name for name in ("events", "ess") if name in table]
    table[counts] = table[counts].round().astype(int)
    return Section("Overview", text, checks, table=table, notes=notes)


def _cross_checks(result: Findings) -> list[Section]:
    found = []
    if (tests := result.diagnostics.drop(columns=_OVERVIEW)).size:
        text = (
            "SCHC and T10 are likelihood-ratio tests of s-channel helicity conservation and of "
            "T10 = 0: a small p is evidence against them. free_sdme_chi2 compares the free SDMEs "
            "with the amplitudes' own."
        )
        found.append(Section("Tests and diagnostics", text, table=tests.reset_index()))
    if len(projections := result.projections):
        worst = result.diagnostics["closure_p"].nsmallest(_MOST_BINS_DRAWN).index
        shown = projections[projections["bin"].isin(worst)]
        text = f"The {len(worst)} bins with the lowest closure_p; projections.csv has them all."
        found += [
            Section("The data against the fit", text, figure=projection_figure(shown, label)),
            Section(
                "Distributions corrected by 1/η",
                "η is the acceptance in each cell, given the fit in the other angles.",
                figure=projection_figure(shown[shown["bin"] == worst[0]], label, corrected=True),
            ),
        ]
    separations = {b.number: r for b in result.bins if (r := b.cross_checks.rosenbluth)}
    if separations:
        posterior = result.summary[["bin", "quantity", "mean", "sd"]]
        table = result.rosenbluth.merge(posterior).set_axis(
            ["bin", "quantity", "from the line", "its error", "posterior mean", "sd"], axis=1
        )
        points = {n: (r.points, r.line) for n, r in separations.items()}
        text = "From the yields alone, with the acceptance of the amplitude fit."
        found.append(
            Section("Rosenbluth separation", text, figure=rosenbluth_figure(points), table=table)
        )
    if len(nuisances := result.nuisances):
        text = "What all bins together say of each scale error, in units of the stated error."
        found.append(Section("Nuisance parameters", text, table=nuisances, folded=True))
    return found


def _systematics(result: Findings) -> list[Section]:
    if not result.varied:
        return []
    keys = ["bin", "quantity"]
    by_source = result.systematics.pivot_table("syst", keys, "source", sort=False)
    table = result.summary.set_index(keys)[["mean", "stat", "syst"]].join(
        by_source.add_prefix("from ")
    )
    text = (
        "Each source's largest shift of the mean; syst is their sum in quadrature. "
        "systematics.csv has every quantity."
    )
    shown = table.reset_index().query("quantity in ['sigma_T', 'sigma_L', 'R', 're_T11', 're_T00']")
    return [Section("Systematic errors", text, table=shown)]


def _details(bin_: FittedBin) -> Section:
    text = f"{describe(bin_.kinematics)}."
    if len(bin_.mode_weights) > 1:
        weights = ", ".join(f"{weight:.2f}" for weight in bin_.mode_weights)
        text += f" The table pools modes of weights {weights}; modes.csv has each."
    summary = bin_.summary
    limits = summary["upper_limit"].map(
        "consistent with zero: size < {:.3g} (95%)".format, "ignore"
    )
    table = summary[["quantity", "mean", "sd", "q16", "q50", "q84"]].assign(
        limit=limits.astype(object).fillna(""),
        prior=summary["prior_dominated"].map({True: "set mainly by the prior", False: ""}),
    )
    return Section(f"Bin {bin_.number}", text, bin_.checks, table=table, folded=True)


def _against_kinematics(result: Findings) -> tuple[pd.DataFrame, str]:
    """The summary with `x`, the variable that the bins scan, and `series`, named for the others."""
    table = result.summary
    measured = {bin_.number: bin_.measured for bin_ in result.bins if len(bin_.measured)}
    if len(free := result.free_sdmes):
        measured = {
            int(rows["bin"].iloc[0]): rows.set_index("sdme")[["value", "stat"]]
            for _, rows in free.groupby("bin")
        }
    if measured:
        joined = pd.concat(measured).set_axis(["measured", "measured_error"], axis=1)
        table = table.join(joined, on=["bin", "quantity"])
    binned = next(iter(result.settings.get("bin") or []), result.settings.get("bins"))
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
