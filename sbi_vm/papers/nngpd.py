"""The NNGPD paper's studies, on its kinematic range, with GK's u quark as the truth."""

import pandas as pd
import torch

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.nngpd import NNGPDSettings, fit_nngpd, uncertainty_split
from sbi_vm.io.report import Section
from sbi_vm.papers.gpd_slices import exact_data, score_in_words, slice_points, with_truth
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.gpd import loss_figure, slices_figure
from sbi_vm.plots.studies import points_figure
from sbi_vm.seeding import new_seed
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import Kind

__all__ = ["closure", "noise"]

_TRUTHS = {plus: goloskokov_kroll("H", "u", plus) for plus in (True, False)}
_SLICES = [(0.05, -0.15, 5.0), (0.162, -0.38, 7.4), (0.35, -0.7, 9.0)]
_FIGURES = {"plus": 7, "minus": 8, "quark": 11, "antiquark": 11}
_PLUS_KINDS, _MINUS_KINDS = [Kind.REAL, Kind.IMAGINARY, 2, 4, 6], [1, 3, 5, 7]


def _data(effort: Effort, kinds: list[int]) -> GPDData:
    low, high = torch.tensor([[0.01, -0.8, 4], [0.5, -0.01, 10]]).double()
    kinematics = low + (high - low) * torch.rand(effort.size(9455, 10), 3)
    truths = _TRUTHS if 1 in kinds else {True: _TRUTHS[True]}
    return exact_data(truths, kinds, kinematics, "u")


def _settings(effort: Effort) -> NNGPDSettings:
    return effort.size(NNGPDSettings(), NNGPDSettings(steps=5, draws=3))


def closure(effort: Effort) -> Findings:
    """H⁺, H⁻, quarks and antiquarks from noiseless CFFs and moments, beside the default method."""
    data = _data(effort, [*_PLUS_KINDS, *_MINUS_KINDS])
    network = fit_nngpd(data, _settings(effort), bool(effort.label))
    tables = {
        (method, combination): with_truth(
            posterior, slice_points(_SLICES, combination, "u"), _TRUTHS
        )
        for method, posterior in {"nngpd": network, "gaussian": GaussianPosterior(data)}.items()
        for combination in _FIGURES
    }
    sections = [Section("Losses (Figs. 4 to 6)", figure=loss_figure(network.losses))]
    sections += [
        Section(f"{method}, {name} (Fig. {_FIGURES[name]})", figure=slices_figure(table))
        for (method, name), table in tables.items()
    ]
    headlines = []
    for name, symbol, paper in (("plus", "H⁺", "a few percent"), ("minus", "H⁻", "much wider")):
        bands = tables["nngpd", name]
        peaks = bands["truth"].abs().groupby(bands["xi"]).transform("max")
        ours = f"{(bands['sd'] / peaks).mean():.1%}"
        headlines.append(Headline(f"nngpd, {symbol}: band over the peak", paper, ours))
        headlines += [
            Headline(
                f"{method}, {symbol}: error, 1σ coverage", "", score_in_words(tables[method, name])
            )
            for method in ("nngpd", "gaussian")
        ]
    table = pd.concat(table.assign(method=method) for (method, _), table in tables.items())
    return Findings(headlines, sections, table)


def noise(effort: Effort) -> Findings:
    """How much 5% noise in the data widens the band of H⁺."""
    table = uncertainty_split(
        _data(effort, _PLUS_KINDS),
        slice_points(_SLICES, flavour="u"),
        _settings(effort),
        repeats=effort.size(2, 1),
        seed=new_seed(),
        progress=bool(effort.label),
    )
    labels = {"epistemic_sd": "sd without noise", "data_sd": "shift from the noise"}
    figure = points_figure(
        table.assign(slice=table["xi"].map(r"$\xi$ = {}".format)), "x", "$x$", labels, "slice"
    )
    ours = f"{(table['sd'] / table['epistemic_sd']).median() - 1:.0%}"
    return Findings(
        [Headline("widening of the band by noise", "slight", ours)],
        [Section("The two parts of the band (Fig. 9)", figure=figure)],
        table,
    )
