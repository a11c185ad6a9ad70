"""From one bin's rows to a few hundred sums, and their linear model about a first fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.events.rows import BinRows
from sbi_vm.amplitudes.likelihood.background import background_covariances
from sbi_vm.amplitudes.likelihood.first_fit import divisor_of, first_fit
from sbi_vm.amplitudes.likelihood.folding import Histograms, Observables, Sample, mean_sums
from sbi_vm.amplitudes.likelihood.layout import Layout
from sbi_vm.amplitudes.likelihood.linear import Linear
from sbi_vm.amplitudes.likelihood.model import Model
from sbi_vm.amplitudes.likelihood.s_wave import with_s_wave_amplitudes
from sbi_vm.amplitudes.likelihood.scales import ScaleTerm, run_rates, scale_terms
from sbi_vm.amplitudes.likelihood.skew import Unbinned
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.observables import isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import Summary

__all__ = ["BinSums", "Feed", "RunSums", "View", "sum_bin"]

# The rows that give derivatives and covariances are as many as the events, within these limits.
_FEWEST_ROWS, _ROWS_PER_BILINEAR, _MOST_ROWS = 14_000, 250, 200_000
_FEWEST_ROWS_PER_BILINEAR = 20  # in each run


class View(NamedTuple):
    """Sums that a cross-check looks at: their `rows` in the problem, and their covariance."""

    rows: slice
    observed: Tensor
    covariance: Tensor


class RunSums(NamedTuple):
    """One run in one bin.

    Attributes:
        view: of its optimal observables, and then of its count.
        level: the logarithm of its events for unit MC weight and unit bilinears.
        luminosity: the place of its logarithm among the parameters, and its error; or None.
    """

    number: int
    beam_energy: float
    epsilon: float
    view: View
    level: float
    luminosity: tuple[int, float] | None


class Feed(NamedTuple):
    """Rows that were generated in another bin: the derivatives of the sums by their bilinears,
    their mean true coordinates, and their share of the events."""

    jacobian: Tensor
    point: Tensor
    share: float


@dataclass(frozen=True)
class BinSums:
    """All that the fit keeps of a bin's events.

    The parameters of `problem` are the changes of the model's, and then of the scale errors'. Its
    first `auxiliary` rows only serve to measure nuisances.

    Attributes:
        amplitudes: of the first fit.
        reference, norm, scale: as in `Likelihood`.
        shared: the place of each named scale error among the parameters.
        scaling: how each parameter changes the bilinears that the runs see on average.
        growth: how each polarization error's shift of the fitted rows follows the bilinears.
        replicates: the change of the fitted rows in each bootstrap replicate.
        s_wave: the S wave's part of each row.
    """

    number: int
    kinematics: dict[str, float]
    absolute: bool
    model: Model
    scale: float
    amplitudes: Tensor
    reference: Tensor
    norm: Tensor
    problem: Linear
    auxiliary: int
    shared: dict[str, int]
    scaling: Tensor
    growth: dict[str, Tensor]
    runs: list[RunSums]
    feeds: dict[int, Feed]
    histograms: View | None
    unbinned: Unbinned
    replicates: Tensor
    s_wave: Tensor | None


class _Folding:
    """A bin's runs at a first fit: the sums of its optimal observables, and their derivatives."""

    def __init__(self, rows: BinRows, model: Model, histograms: Histograms | None) -> None:
        self.runs, self.model, tier = rows.runs, model, rows.tier
        self.size = tier.num_bilinears
        weight = torch.cat([run.data["weight"] for run in rows.runs]).double()
        self.counts = torch.stack(
            [run.data["weight"].sum(dtype=torch.float64) for run in rows.runs]
        )
        self.unit = float(weight.clamp(min=0).square().sum() / weight.clamp(min=0).sum())
        # Subtracted background adds to the variance as if it were this share of the signal.
        background = float(weight.square().sum() / (self.unit * weight.sum())) - 1

        wanted = np.clip(len(weight), max(_FEWEST_ROWS, _ROWS_PER_BILINEAR * self.size), _MOST_ROWS)
        sizes = (wanted * self.counts / weight.sum()).clamp(
            min=_FEWEST_ROWS_PER_BILINEAR * self.size
        )
        self.samples = [Sample(model, run, int(n)) for run, n in zip(rows.runs, sizes, strict=True)]
        yields = torch.stack([sample.yields for sample in self.samples])
        common, rates = run_rates(rows, self.counts, yields @ isotropic_bilinears(tier))
        self.amplitudes = first_fit(self.samples, common * rates, background)
        self.reference = bilinears(self.amplitudes, tier)
        self.common, rates = run_rates(rows, self.counts, yields @ self.reference)
        self.yields = rates[:, None] * yields / (rates @ yields @ self.reference)
        self.scales = scale_terms(rows, rates)

        self.divisor = divisor_of(self.reference, tier, background)
        self.observables = Observables(model, self.divisor.float(), histograms)
        self.observed = torch.stack([self.observables.over_data(run) for run in rows.runs])
        self.folds = [s.fold(self.observables, self.reference, rows.number) for s in self.samples]
        self.levels = (self.common * rates)[:, None, None]
        parts = ((fold.jacobian, fold.poisson, fold.finite_mc) for fold in self.folds)
        jacobians, poissons, finite = map(torch.stack, zip(*parts, strict=True))
        self.jacobians, poissons = self.levels * jacobians, self.unit * self.levels * poissons
        poissons += background_covariances(self.observables, self.samples, self.unit)
        self.poisson = poissons.sum(0)[: self.size, : self.size]
        self.covariances = poissons + self.levels**2 * finite

        scarcity = 1 / sum(sample.effective_rows for sample in self.samples)
        scarcity += (background / (1 + background)) ** 2 / max(1, int((weight < 0).sum()))
        self.layout = Layout(model, self.covariances, scarcity)

    def by_scale(self, term: ScaleTerm) -> Tensor:
        """The derivatives of the runs' sums by the bilinears that a scale error multiplies."""
        found = torch.zeros_like(self.jacobians[..., : self.size])
        found[term.run] = self.jacobians[term.run, :, : self.size] * term.factor
        return found

    def problem(self) -> Linear:
        model, layout, reference = self.model, self.layout, self.reference
        by_scales = [layout(self.by_scale(term) @ reference) for term in self.scales]
        jacobian = torch.column_stack([layout(self.jacobians), *by_scales])

        def linear(residuals: Tensor, prior: tuple[Tensor, Tensor]) -> Linear:
            mean = torch.cat([prior[0], torch.tensor([-term.start for term in self.scales])])
            width = torch.cat([prior[1], torch.ones(len(self.scales))])
            return Linear(layout(residuals), jacobian, layout.fitted, mean, width)

        # The sample finds the bilinears of all terms nearly, and the whole MC is folded with those.
        rough = linear(self.observed - self.jacobians[..., : self.size] @ reference, model.prior())
        step = rough.solution[: model.of_envelope.start]
        coefficients = step + torch.nn.functional.pad(reference, (0, len(step) - self.size))
        means = torch.stack([mean_sums(self.observables, run, coefficients) for run in self.runs])
        residuals = (
            self.observed - self.levels[:, 0] * means + self.jacobians[..., : len(step)] @ step
        )
        information = self.poisson / (reference @ self.poisson @ reference)
        slopes = _slopes(linear(residuals, model.prior()), model, information)
        return linear(residuals, model.prior(*slopes))

    def of_run(self, index: int) -> RunSums:
        run, own, first = self.runs[index], self.layout.own, self.model.of_envelope.stop
        terms = enumerate(self.scales, first)
        return RunSums(
            run.number,
            run.run.beam_energy,
            float(run.data["epsilon"] @ run.data["weight"] / self.counts[index]),
            View(
                self.layout.rows_of(index),
                self.observed[index, own],
                self.covariances[index][own][:, own],
            ),
            float((run.luminosity * self.levels[index]).log()),
            next(
                ((place, t.size) for place, t in terms if t.run == index and t.is_luminosity), None
            ),
        )

    def feed(self, source: int) -> Feed:
        nothing = torch.zeros_like(self.jacobians[0, :, : self.size])
        parts = self.levels * torch.stack([fold.fed.get(source, nothing) for fold in self.folds])
        sums, weights = zip(*(sample.origin(source) for sample in self.samples), strict=True)
        share = parts[:, self.layout.count_row].sum(0) @ self.reference / self.counts.sum()
        return Feed(
            self.layout(parts), torch.stack(sums).sum(0)[:, None] / sum(weights), float(share)
        )


def sum_bin(
    rows: BinRows,
    point: Mapping[str, float],
    s_wave: bool = False,
    histograms: Histograms | None = None,
    bootstrap: int = 0,
) -> BinSums:
    """Pass over the bin's events and MC. The amplitudes are those at `point`."""
    rows = replace(rows, runs=[r for r in rows.runs if rows.absolute or r.data["weight"].sum() > 0])
    model = Model.of(rows, point, s_wave)
    folding = _Folding(rows, model, histograms)
    layout, reference, problem, added = folding.layout, folding.reference, folding.problem(), None
    if s_wave:
        problem, added = with_s_wave_amplitudes(problem, model, folding.amplitudes)
    scales = dict(enumerate(folding.scales, model.of_envelope.stop))
    scaling = torch.zeros(len(reference), len(problem.width), dtype=torch.float64)
    for place, term in scales.items():
        scaling[:, place] = folding.yields[term.run] @ reference * term.factor * reference
    cells, sources = layout.cells, sorted({source for fold in folding.folds for source in fold.fed})
    counted = folding.observed.sum(0)[cells], folding.covariances.sum(0)[cells, cells].clone()
    replicates = [folding.observables.resampled(run, bootstrap) for run in rows.runs]
    return BinSums(
        rows.number,
        rows.kinematics | dict(point),
        rows.absolute,
        model,
        folding.common**0.5,
        folding.amplitudes,
        reference,
        folding.yields.sum(0),
        problem,
        layout.auxiliary,
        {term.name: place for place, term in scales.items() if term.name},
        scaling,
        {
            t.name: layout.whitened(folding.by_scale(t))
            for t in scales.values()
            if not t.is_luminosity
        },
        [folding.of_run(index) for index in range(len(rows.runs))],
        {source: folding.feed(source) for source in sources},
        View(layout.histogram_rows, *counted) if histograms else None,
        Unbinned.of(rows.runs, Summary(rows.tier, folding.divisor), folding.poisson, folding.unit),
        layout.whitened(torch.stack(replicates)),
        added,
    )


def _slopes(problem: Linear, model: Model, information: Tensor) -> tuple[Tensor, Tensor]:
    """Each c_i, and the mean square of its relative change of W, less that of its noise."""
    size, count = len(information), len(model.names)
    rows = slice(size, size * (1 + count))
    slopes = problem.solution[rows].view(count, size)
    gain = problem.gain[rows].view(count, size, problem.fitted)
    noise = (information @ gain * gain).sum((1, 2))
    return slopes, ((slopes @ information * slopes).sum(1) - noise).clamp(min=0)
