"""The amplitude paper's closure tests."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.output.tables import stacked
from sbi_vm.io.report import Section
from sbi_vm.papers.experiments import Point, fit_once, grid, rms
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.closure import projection_figure
from sbi_vm.plots.studies import bands_figure
from sbi_vm.simulators.vector_meson.amplitudes import AMPLITUDE_NAMES, TIERS
from sbi_vm.simulators.vector_meson.models import phi_like, rho_like
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["MODELS", "closure", "closure_loop", "selection_rule"]

MODELS = {"φ": phi_like, "ρ⁰": rho_like}
_FIGURES = {
    ("φ", "unpolarized"): 11,
    ("ρ⁰", "unpolarized"): 12,
    ("φ", "longitudinal"): 13,
    ("ρ⁰", "longitudinal"): 15,
    ("φ", "full"): 4,
    ("ρ⁰", "full"): 16,
}
_PAPER_PULLS = {("ρ⁰", "longitudinal"): "0.75", ("ρ⁰", "full"): "0.78"}


def _bands(title: str, table: pd.DataFrame, names: Sequence[str]) -> Section:
    text = "68% intervals, with the truth dashed. Amplitudes are in √nb/GeV."
    table = table.assign(x=table["minus_t"], series=table["Q2"].map("$Q^2$ = {} GeV$^2$".format))
    return Section(title, text, figure=bands_figure(table, names, label("t"), label))


def closure(effort: Effort) -> Findings:
    """φ and ρ⁰ against |t| in three windows of Q², for each tier."""
    tables, sections, headlines = {}, [], []
    for (meson, name), number in effort.size(_FIGURES, {("φ", "unpolarized"): 11}).items():
        tier = TIERS[name]
        points = grid(Point(tier, MODELS[meson]), effort.quick)
        table = tables[meson, name] = pd.concat(effort.each(Point.recover, zip(points)))
        shown = [*tier.parameter_names, "sigma_T", "sigma_L"]
        sections.append(_bands(f"{meson}, {name} (the paper's Fig. {number})", table, shown))
        pulls = table["pull"][table["quantity"].isin(tier.parameter_names)]
        paper = _PAPER_PULLS.get((meson, name), "")
        headlines.append(Headline(f"pull RMS, {meson}, {name}", paper, f"{rms(pulls):.2f}"))
    if ("ρ⁰", "full") in tables:
        sections.append(_bands("ρ⁰, full: SDMEs (Fig. 17)", tables["ρ⁰", "full"], SDME_NAMES))
    phi = tables["φ", "unpolarized"].set_index("quantity")
    error = phi["mean"] - phi["truth"]
    relative = (error / phi["truth"])["sigma_L"].abs().median()
    headlines += [
        Headline("RMS error of the SDMEs, φ", "0.014", f"{rms(error[list(SDME_NAMES)]):.3f}"),
        Headline("median error of σ_L, φ", "5.1%", f"{relative:.1%}"),
    ]
    everything = pd.concat(tables, names=["meson", "tier"]).reset_index([0, 1])
    return Findings(headlines, sections, everything)


def _with_T10(ratio: complex, Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    amplitudes = phi_like(Q2, xB, t)
    amplitudes[..., AMPLITUDE_NAMES.index("T10")] = ratio * torch.sqrt(-t) * amplitudes[..., 0]
    return amplitudes


def _test_T10(point: Point) -> pd.DataFrame:
    fitted = fit_once(point.experiment())
    table = point.against_truth(fitted).query("quantity in ['re_T10', 'im_T10']")
    return table.assign(p_value=fitted.best_fit.tests()["T10 = 0"].p_value)


def selection_rule(effort: Effort) -> Findings:
    """One truth that obeys T10 = 0, and one that breaks it."""
    tables = {}
    for name, ratio in {"obeyed": 0j, "broken": 0.1 - 0.06j}.items():
        points = grid(Point(TIERS["unpolarized"], partial(_with_T10, ratio)), effort.quick)
        tables[name] = pd.concat(effort.each(_test_T10, zip(points)))
    pulls, broken = tables["obeyed"]["pull"].abs(), tables["broken"]
    rejected = [f"{(table['p_value'] < 0.01).mean():.0%}" for table in tables.values()]
    return Findings(
        [
            Headline(
                "mean and largest |pull| if T10 = 0",
                "0.4, 1.4",
                f"{pulls.mean():.1f}, {pulls.max():.1f}",
            ),
            Headline(
                "correlation with a true T10", "0.97", f"{broken['mean'].corr(broken['truth']):.3f}"
            ),
            Headline("bins with p < 0.01: rule obeyed, broken", "", ", ".join(rejected)),
        ],
        [_bands(f"The rule is {name}", t, ["re_T10", "im_T10"]) for name, t in tables.items()],
        pd.concat(tables, names=["rule"]).reset_index(0),
    )


def _project(point: Point) -> pd.DataFrame:
    projections = fit_once(point.experiment(), cross_checks=True).cross_checks.projections
    assert projections is not None
    return projections.table.assign(probability=projections.probability)


def closure_loop(effort: Effort) -> Findings:
    """The events that the fitted amplitudes predict, against those that were fitted."""
    tables, sections = {}, []
    for meson, model in MODELS.items():
        points = grid(Point(TIERS["unpolarized"], model), effort.quick)
        table = tables[meson] = stacked(dict(enumerate(effort.each(_project, zip(points)))))
        shown = table[table["bin"] % 7 == 0]
        sections += [
            Section(f"{meson}: the data against the fit", figure=projection_figure(shown, label)),
            Section(
                f"{meson}: corrected by 1/η (Fig. 10)",
                figure=projection_figure(shown[shown["bin"] == 0], label, corrected=True),
            ),
        ]
    table = pd.concat(tables, names=["meson"]).reset_index(0)
    ours = f"median {table['probability'].median():.2f}, lowest {table['probability'].min():.2f}"
    return Findings([Headline("each bin's fit probability", "closes", ours)], sections, table)
