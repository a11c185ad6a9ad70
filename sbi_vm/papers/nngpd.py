"""The NNGPD paper's studies, on its kinematic range, with a u quark as the truth."""

from dataclasses import replace

import pandas as pd
import torch

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.nngpd import NNGPDSettings, fit_nngpd, uncertainty_split
from sbi_vm.io.report import Section
from sbi_vm.papers.gpd_slices import (
    beside_default,
    exact_data,
    score_in_words,
    slice_points,
    with_truth,
)
from sbi_vm.papers.study import Effort, Findings, Headline
from sbi_vm.plots.gpd import loss_figure, slices_figure
from sbi_vm.plots.studies import points_figure
from sbi_vm.seeding import new_seed
from sbi_vm.simulators.gpd.goloskokov_kroll import goloskokov_kroll
from sbi_vm.simulators.gpd.operators import GPD, Kind
from sbi_vm.simulators.gpd.spectator import spectator

__all__ = ["closure", "noise"]

_TRUTHS = {
    "spectator": {plus: spectator("u", plus) for plus in (True, False)},
    "GK": {plus: goloskokov_kroll("H", "u", plus) for plus in (True, False)},
}
_SLICES = [(0.05, -0.15, 5.0), (0.162, -0.38, 7.4), (0.35, -0.7, 9.0)]
_LITERAL = "nngpd with the paper's settings"
_FIGURES = {"plus": 7, "minus": 8, "quark": 11, "antiquark": 11}
_PLUS_KINDS, _MINUS_KINDS = [Kind.REAL, Kind.IMAGINARY, 2, 4, 6], [1, 3, 5, 7]


def _data(effort: Effort, truths: dict[bool, GPD], kinds: list[int]) -> GPDData:
    low, high = torch.tensor([[0.01, -0.8, 4], [0.5, -0.01, 10]]).double()
    kinematics = low + (high - low) * torch.rand(effort.size(9455, 10), 3)
    return exact_data(truths, kinds, kinematics, "u")


def _settings(effort: Effort, settings: NNGPDSettings) -> NNGPDSettings:
    return effort.size(settings, replace(settings, steps=5, draws=3))


def _closure_on(name: str, effort: Effort) -> Findings:
    truths, progress = _TRUTHS[name], bool(effort.label)
    data = _data(effort, truths, [*_PLUS_KINDS, *_MINUS_KINDS])
    network = fit_nngpd(data, _settings(effort, NNGPDSettings()), progress)
    literal = fit_nngpd(data, _settings(effort, NNGPDSettings.paper()), progress)
    posteriors = {_LITERAL: literal} | beside_default("nngpd", network, data)
    tables = {
        (method, combination): with_truth(
            posterior, slice_points(_SLICES, combination, "u"), truths
        )
        for method, posterior in posteriors.items()
        for combination in _FIGURES
    }
    sections = [Section(f"{name}: losses (Figs. 4 to 6)", figure=loss_figure(literal.losses))]
    sections += [
        Section(f"{name}: {method}, {part} (Fig. {_FIGURES[part]})", figure=slices_figure(table))
        for (method, part), table in tables.items()
        if method in (_LITERAL, "nngpd")
    ]
    headlines = []
    for part, symbol, paper in (("plus", "H⁺", "a few percent"), ("minus", "H⁻", "much wider")):
        bands = tables[_LITERAL, part]
        peaks = bands["truth"].abs().groupby(bands["xi"]).transform("max")
        ours = f"{(bands['sd'] / peaks).mean():.1%}"
        headlines.append(Headline(f"{name}, {_LITERAL}, {symbol}: band over the peak", paper, ours))
        headlines += [
            Headline(
                f"{name}, {method}, {symbol}: error, 1σ coverage",
                "",
                score_in_words(tables[method, part]),
            )
            for method in posteriors
        ]
    table = pd.concat(table.assign(method=method) for (method, _), table in tables.items())
    return Findings(headlines, sections, table.assign(model=name))


def closure(effort: Effort) -> Findings:
    """H⁺, H⁻, quarks and antiquarks from noiseless CFFs and moments, beside the default method."""
    parts = [_closure_on(name, effort) for name in _TRUTHS]
    return Findings(
        [headline for part in parts for headline in part.headlines],
        [section for part in parts for section in part.sections],
        pd.concat(part.table for part in parts),
    )


def noise(effort: Effort) -> Findings:
    """How much 5% noise in the data widens the band of H⁺."""
    table = uncertainty_split(
        _data(effort, {True: _TRUTHS["spectator"][True]}, _PLUS_KINDS),
        slice_points(_SLICES, flavour="u"),
        _settings(effort, NNGPDSettings.paper()),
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
