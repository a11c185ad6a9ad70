"""The PV paper's studies: H⁺ from real parts alone."""

from dataclasses import replace
from itertools import product

import pandas as pd
import torch

from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.posterior import EnsembleOfGPDs
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.gpd.report import surfaces
from sbi_vm.io.report import Section
from sbi_vm.papers.gpd_slices import (
    beside_default,
    exact_data,
    relative_error,
    score_in_words,
    slice_points,
    with_truth,
)
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.gpd import slices_figure, surfaces_figure
from sbi_vm.plots.studies import points_figure
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import GPD, ExcisedRule, Kind, compton_form_factor
from sbi_vm.simulators.gpd.relations import polynomiality_residual
from sbi_vm.simulators.gpd.surrogate import surrogate

__all__ = ["closure", "polynomiality", "quadrature", "replicas"]

_KINEMATICS = torch.cartesian_prod(
    torch.linspace(0.08, 0.35, 16), torch.linspace(-0.9, -0.3, 4), torch.tensor([1.0, 4.0, 8.0])
).double()
_SLICES = [(0.12, -0.4, 2.0), (0.21, -0.6, 4.0), (0.3, -0.8, 6.0)]
# The paper does not give its coefficients. These give its size, about 0.1.
_TEST_FUNCTION = surrogate(
    torch.tensor([1.0, 0.1, -0.02, 0.5, 0.05, 0.1, -0.4, 0.03, -0.1, 0.1]).double()
)
_TRUTHS = {"the test function": _TEST_FUNCTION, "GK": goloskokov_kroll()}


def _real_parts(truth: GPD) -> GPDData:
    return exact_data({True: truth}, [Kind.REAL], _KINEMATICS)


def _settings(effort: Effort) -> PVSettings:
    return PVSettings(replicas=effort.size(8, 2), noise=False, steps=effort.size(1200, 5))


def _cff_error(posterior: EnsembleOfGPDs, data: GPDData) -> float:
    return float((posterior.predict(data) - data.values).norm() / data.values.norm())


def quadrature(effort: Effort) -> Findings:
    """The paper's excised trapezoid against the subtracted integral."""
    xi, t, Q2 = torch.linspace(0.08, 0.35, 120).double(), *torch.tensor([-0.6, 4.0]).double()
    parts, headlines = [], []
    for name, truth in _TRUTHS.items():
        exact = compton_form_factor(truth, xi, t, Q2).real
        error = compton_form_factor(truth, xi, t, Q2, rule=ExcisedRule()).real - exact
        error = 100 * error / exact.square().mean().sqrt()
        parts.append(pd.DataFrame({"truth": name, "xi": xi.numpy(), "error": error.numpy()}))
        ours = f"{error.square().mean().sqrt():.0f}%"
        headlines.append(Headline(f"RMS error of the paper's integral, on {name}", "", ours))
    table = pd.concat(parts)
    figure = points_figure(table, "xi", r"$\xi$", {"error": "error (% of the RMS)"}, "truth")
    return Findings(headlines, [Section("Re 𝓗 by the excised rule", figure=figure)], table)


def _noiseless(name: str, settings: PVSettings) -> pd.DataFrame:
    data = _real_parts(_TRUTHS[name])
    posterior = fit_pvdnn(data, settings, progress=False)
    bands = with_truth(posterior, slice_points(_SLICES), {True: _TRUTHS[name]})
    # Zero stands for the default settings.
    return bands.assign(name=name, lambda_x=settings.lambda_x or 0, cff=_cff_error(posterior, data))


def closure(effort: Effort) -> Findings:
    """Noiseless closure, and the dependence of the paper's form on the curvature's weight."""
    default = _settings(effort)
    plain, weights = replace(default, form="plain"), effort.size([1e-6, 1e-4, 1e-2, 1.0], [1e-4])
    settings = [default, *(replace(plain, lambda_x=weight) for weight in weights)]
    table = pd.concat(effort.each(_noiseless, product(_TRUTHS, settings)))
    rows, sections, headlines = [], [], []
    for (name, weight), bands in table.groupby(["name", "lambda_x"], sort=False):
        error = relative_error(bands)
        if weight:
            rows.append({"truth": name, "weight": weight, "gpd": error, "cff": bands["cff"].max()})
        else:
            sections.append(Section(f"Closure on {name} (Fig. 1)", figure=slices_figure(bands)))
            paper = "small beside 0.1" if name != "GK" else ""
            ours = f"{error:.1%}, with Re 𝓗 fitted to {bands['cff'].max():.1%}"
            headlines.append(Headline(f"error of H⁺ without noise, on {name}", paper, ours))
    labels = {"gpd": "relative error of $H^+$", "cff": "relative error of the CFF"}
    figure = points_figure(pd.DataFrame(rows), "weight", r"$\lambda_x$", labels, "truth", True)
    return Findings(headlines, [*sections, Section("The scan of λ_x", figure=figure)], table)


def replicas(effort: Effort) -> Findings:
    """Bands and surfaces from GK's real parts with 5% noise, beside the default method's."""
    data = _real_parts(_TRUTHS["GK"])
    data = data.with_values(data.draw_replicas(1)[0])
    settings = replace(_settings(effort), replicas=effort.size(50, 2), noise=True)
    network = fit_pvdnn(data, settings, bool(effort.label))
    tables = {
        method: with_truth(posterior, slice_points(_SLICES), {True: _TRUTHS["GK"]})
        for method, posterior in beside_default("pvdnn", network, data).items()
    }
    sections = [Section(f"{m} (Fig. 2)", figure=slices_figure(t)) for m, t in tables.items()]
    surface = surfaces(network, data)
    assert surface is not None
    sections.append(Section("pvdnn at x = 0.25 (Figs. 3 and 4)", figure=surfaces_figure(surface)))
    headlines = [
        Headline(f"{method}: error, 1σ coverage", "", score_in_words(table))
        for method, table in tables.items()
    ]
    return Findings(headlines, sections, pd.concat(tables, names=["method"]).reset_index(0))


@torch.no_grad()
def _residual(posterior: EnsembleOfGPDs, n: int) -> float:
    t, Q2 = torch.tensor([-0.6, 4.0])
    return float(
        polynomiality_residual(posterior.members[Channel()], n, t, Q2).square().mean().sqrt()
    )


def _with_penalty(settings: PVSettings) -> dict[str, float | str]:
    data = _real_parts(_TRUTHS["GK"])
    posterior = fit_pvdnn(data, settings, progress=False)
    row = {"weight": settings.lambda_poly, "cff": _cff_error(posterior, data)}
    return {"truth": "GK", **row, **{f"moment_{n}": _residual(posterior, n) for n in (2, 4)}}


def polynomiality(effort: Effort) -> Findings:
    """What a penalty on the moments gains, and costs."""
    weights = effort.size([1e-2, 1.0, 1e2, 1e4, 1e6, 1e8], [1.0, 1e4])
    tasks = [(replace(_settings(effort), form="plain", lambda_poly=weight),) for weight in weights]
    table = pd.DataFrame(effort.each(_with_penalty, tasks))
    change = table[["moment_2", "cff"]].iloc[-1] / table[["moment_2", "cff"]].iloc[0]
    ours = f"residual × {change['moment_2']:.2g}, CFF error × {change['cff']:.2g}"
    labels = {"cff": "relative error of the CFF"}
    labels |= {f"moment_{n}": f"residual of moment {n}" for n in (2, 4)}
    figure = points_figure(table, "weight", r"$\lambda_\mathrm{poly}$", labels, "truth", True)
    return Findings(
        [Headline("from the weakest penalty to the strongest", "one falls, one rises", ours)],
        [Section("The scan (Fig. 5)", figure=figure)],
        table,
    )
