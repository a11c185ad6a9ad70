"""The posterior beside the likelihood's maximum, and under other priors."""

from dataclasses import replace
from typing import get_args

import pandas as pd
from torch import Tensor

from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.settings import PriorName
from sbi_vm.io.report import Section
from sbi_vm.papers.experiments import Point, fit_once, grid, rms
from sbi_vm.papers.recovery import MODELS
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.studies import by_quantity_figure, pulls_figure
from sbi_vm.simulators.vector_meson.amplitudes import AMPLITUDE_NAMES, TIERS
from sbi_vm.simulators.vector_meson.gauge import Gauge
from sbi_vm.simulators.vector_meson.models import phi_like, rho_like
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["against_likelihood", "flip_sector", "prior_scan"]

_TIER = TIERS["unpolarized"]
_NATURAL = list(_TIER.parameter_names[:9])
_METHODS = {"posterior": "auto", "ML": "ml"}
_GAUGES: tuple[Gauge, ...] = ("principal", "im_U11")


def _by_both_methods(point: Point) -> pd.DataFrame:
    settings = point.experiment()
    posterior, ml = (point.against_truth(fit_once(settings, method=m)) for m in _METHODS.values())
    return posterior.assign(ml=ml["mean"], ml_sd=ml["sd"])


def against_likelihood(effort: Effort) -> Findings:
    """The same events by both methods, and the coverage at one truth."""
    point = Point(_TIER, phi_like)
    both = pd.concat(effort.each(_by_both_methods, zip(grid(point, effort.quick))))
    both = both.set_index("quantity")
    sdmes, widths = both.loc[list(SDME_NAMES)], both["sd"] / both["ml_sd"]
    agreement = (sdmes["mean"] - sdmes["ml"]) / (sdmes["sd"] ** 2 + sdmes["ml_sd"] ** 2) ** 0.5
    repeats = pd.concat(effort.each(Point.recover, [(point,)] * effort.size(120, 2)))
    repeats = repeats[repeats["quantity"].isin(_NATURAL)]
    covered = repeats["truth"].between(repeats["q16"], repeats["q84"]).mean()
    headlines = [
        Headline(
            "SDMEs, posterior − ML: mean and width of the pull",
            "−0.12, 0.55",
            f"{agreement.mean():.2f}, {agreement.std():.2f}",
        ),
        Headline("width over ML's, natural amplitudes", "2.3", f"{widths[_NATURAL].median():.2f}"),
        Headline("width over ML's, SDMEs", "2.7", f"{widths[list(SDME_NAMES)].median():.2f}"),
        Headline(
            "one truth: 68% coverage, pull width",
            "0.87, 0.62",
            f"{covered:.2f}, {repeats['pull'].std():.2f}",
        ),
    ]
    figure = pulls_figure(
        {"SDMEs: posterior − ML": agreement, "natural amplitudes − one truth": repeats["pull"]}
    )
    text = "The curves are standard normals. Both methods see the same events, so they differ less."
    return Findings(
        headlines, [Section("Pulls (Fig. 18)", text, figure=figure)], both.reset_index()
    )


def _small_real_U11(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """A truth that reads the same in the principal gauge and in the paper's."""
    amplitudes, U11 = rho_like(Q2, xB, t), AMPLITUDE_NAMES.index("U11")
    amplitudes[..., U11] = 0.3 * amplitudes[..., U11].abs()
    return amplitudes


def _flip_errors(point: Point, luminosity_factor: float) -> pd.DataFrame:
    settings, parts = point.experiment(luminosity_factor, 10), []
    for name, method in _METHODS.items():
        fitted = fit_once(settings, method=method)
        for gauge in _GAUGES:
            gauged = replace(fitted, conventions=replace(fitted.conventions, gauge=gauge))
            table = point.against_truth(gauged)
            flip = table[table["quantity"].str.fullmatch("(re|im)_[TU].*_flip")]
            parts.append(flip.assign(method=name, gauge=gauge, luminosity=luminosity_factor))
    return pd.concat(parts)


def flip_sector(effort: Effort) -> Findings:
    """Errors of the flip amplitudes in two gauges, at the paper's statistics and at ten times."""
    point = Point(TIERS["full"], _small_real_U11)
    factors = [0.2] if effort.quick else [1.0] * 12 + [10.0] * 4
    table = pd.concat(effort.each(_flip_errors, [(point, factor) for factor in factors]))
    table["error"] = (table["mean"] - table["truth"]) / rms(table["truth"])
    errors = table.groupby(["gauge", "luminosity", "method"])["error"].agg(rms).unstack()
    headlines = [
        Headline(
            f"flip error ÷ flip size, ML and posterior: {gauge} gauge, luminosity × {factor:g}",
            "1.8, 0.58" if (gauge, factor) == ("im_U11", 1) else "",
            f"{ml:.2f}, {posterior:.2f}",
        )
        for gauge, factor, ml, posterior in errors[["ML", "posterior"]].reset_index().to_numpy()
    ]
    nominal = table[table["luminosity"] == factors[0]]
    series = nominal["method"] + ", " + nominal["gauge"] + " gauge"
    by_name = (
        nominal.groupby(["quantity", series], sort=False)["error"].agg(rms).unstack(sort=False)
    )
    figure = by_quantity_figure(by_name, "RMS error ÷ flip size", label, log=True)
    return Findings(headlines, [Section("The flip amplitudes", figure=figure)], table)


def _by_all_priors(point: Point) -> pd.DataFrame:
    settings = point.experiment()
    tables = {p: point.against_truth(fit_once(settings, prior=p)) for p in get_args(PriorName)}
    default = tables["physical"]
    return pd.concat(
        table.assign(prior=prior, shift=(table["mean"] - default["mean"]) / default["sd"])
        for prior, table in tables.items()
    )


def prior_scan(effort: Effort) -> Findings:
    """The same events under each prior. The paper leaves this for later."""
    tables, sections, headlines = {}, [], []
    names = [*_TIER.parameter_names, "sigma_T", "sigma_L", "R"]
    for meson, model in list(MODELS.items())[: effort.size(2, 1)]:
        points = grid(Point(_TIER, model), effort.quick)[:: effort.size(1, 2)]
        table = tables[meson] = pd.concat(effort.each(_by_all_priors, zip(points)))
        means = table.pivot_table("pull", "quantity", "prior", sort=False).loc[names]
        figure = by_quantity_figure(means, "mean pull", label)
        sections.append(Section(f"{meson}: the mean pull over all bins", figure=figure))
        for name in ("T11", "U11"):
            pulls = means.loc[f"re_{name}"].items()
            ours = ", ".join(f"{pull:+.1f} {prior}" for prior, pull in pulls)
            headlines.append(Headline(f"mean pull of {name}, {meson}", "", ours))
    return Findings(headlines, sections, pd.concat(tables, names=["meson"]).reset_index(0))
