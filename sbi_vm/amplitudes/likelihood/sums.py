"""From one bin's rows to a few hundred sums, and their linear model about a first fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.events.rows import BinRows, RunRows
from sbi_vm.amplitudes.likelihood.background import background_covariances
from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.likelihood.folding import Histograms, Observables, Sample, mean_sums
from sbi_vm.amplitudes.likelihood.linear import Linear
from sbi_vm.amplitudes.likelihood.model import Model
from sbi_vm.amplitudes.likelihood.s_wave import with_s_wave_amplitudes
from sbi_vm.amplitudes.likelihood.skew import Unbinned
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import bilinears, bilinears_by_column, row_chunks
from sbi_vm.simulators.vector_meson.observables import cross_section_weights, isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import Summary, reversal_classes, whitener
from sbi_vm.simulators.vector_meson.runs import select

__all__ = ["BinSums", "Feed", "RunSums", "View", "sum_bin"]

# The isotropic share of W_ref, which bounds the optimal observables.
_FLOOR = 0.05
# The rows that give derivatives and covariances: for each event, for each bilinear, and at most.
_ROWS_PER_EVENT, _ROWS_PER_BILINEAR, _MOST_ROWS = 1.0, 250, 200_000
# A covariance needs this many rows for each of its dimensions.
_ROWS_PER_SUM = 20
_UNKNOWN_LUMINOSITY = 10.0  # the width of its logarithm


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


def _divisor(c: Tensor, tier: Tier, background: float) -> Tensor:
    """The bilinears of W_ref: the signal, and what else adds to the variance, as if isotropic."""
    flat = isotropic_bilinears(tier) * (c @ cross_section_weights(1.0, tier))
    return c + (_FLOOR + background) * flat


def _first_fit(samples: Sequence[Sample], rates: Tensor, background: float) -> Tensor:
    """Amplitudes of about unit size: from plain moments, and then from optimal observables."""
    tier, best = samples[0].model.tier, None
    c, norm = isotropic_bilinears(tier), rates @ torch.stack([sample.yields for sample in samples])
    for _ in range(2):
        observed, designs = [], []
        for sample, rate in zip(samples, rates.tolist(), strict=True):
            sums, matrix, covariance = sample.moments(_divisor(c, tier, background))
            white = whitener(rate * covariance)
            observed.append(white @ sums)
            designs.append(rate * white @ matrix)
        orthogonal, design = torch.linalg.qr(torch.cat(designs))
        rough = Likelihood.of_linear(tier, 1.0, orthogonal.T @ torch.cat(observed), design, norm, c)
        best, _ = rough.search(8, 14) if best is None else rough.maximize(best, 6)
        c = bilinears_by_column(best, tier)[:, 0]
    return tier.amplitudes(rough.parameters_of(best)[0])


def _rates(
    runs: Sequence[RunRows], counts: Tensor, expected: Tensor, absolute: bool
) -> tuple[float, Tensor]:
    """The common factor that takes the `expected` events to the counts, and each run's own."""
    if not absolute:
        return 1.0, counts / expected
    common = float(counts.sum() / expected.sum())
    errors = [sum(e.size for e in run.errors if e.scales == "luminosity") for run in runs]
    squares = torch.tensor(errors, dtype=torch.float64) ** 2
    return common, (1 + squares * counts.clamp(min=0)) / (1 + squares * common * expected)


def _whiten(covariance: Tensor, main: Tensor, others: Tensor, distrust: float) -> Tensor:
    """Rows that are standard normal: first the `others` less what follows from the `main` sums,
    then those. The noise of the former is enlarged by `distrust`."""
    unit = torch.eye(len(covariance), dtype=torch.float64)
    first = whitener(covariance[main][:, main]) @ unit[main]
    rest = unit[others] - covariance[others] @ first.T @ first
    variances = covariance.diagonal()[others]
    ridge = (1e-3 + distrust) * variances + 1e-12 * covariance.diagonal().max()
    factor = torch.linalg.cholesky(rest @ covariance @ rest.T + ridge.diag())
    return torch.cat([torch.linalg.solve_triangular(factor, rest, upper=False), first])


def _resampled(observables: Observables, run: RunRows, count: int) -> Tensor:
    """The change of the sums in each of some Poisson bootstrap replicates."""
    rows, total = torch.arange(len(run.data["weight"]) if count else 0), torch.zeros(())
    for part in row_chunks(len(rows)):
        columns = select(run.data, rows[part])
        change = torch.poisson(torch.ones(len(columns["weight"]), count)) - 1
        total = total + (observables.of_data(run, columns) * columns["weight"]) @ change
    return total.double()


def sum_bin(
    rows: BinRows,
    point: Mapping[str, float],
    s_wave: bool = False,
    histograms: Histograms | None = None,
    bootstrap: int = 0,
) -> BinSums:
    """Pass over the bin's events and MC. The amplitudes are those at `point`."""
    tier, size = rows.tier, rows.tier.num_bilinears
    runs = [run for run in rows.runs if rows.absolute or run.data["weight"].sum() > 0]
    model = Model.of(replace(rows, runs=runs), point, s_wave)
    weights = [run.data["weight"] for run in runs]
    counts = torch.stack([weight.sum(dtype=torch.float64) for weight in weights])
    positive = torch.cat(weights).clamp(min=0).double()
    unit = float(positive.square().sum() / positive.sum())
    # Subtracted background adds to the variance as if it were this share of the signal.
    background = float(torch.cat(weights).double().square().sum() / (unit * counts.sum())) - 1

    wanted = np.clip(_ROWS_PER_EVENT * len(positive), _ROWS_PER_BILINEAR * size, _MOST_ROWS)
    sizes = (wanted * counts / counts.sum()).clamp(min=_ROWS_PER_SUM * size).long().tolist()
    samples = [Sample(model, run, count) for run, count in zip(runs, sizes, strict=True)]
    yields = torch.stack([sample.yields for sample in samples])
    common, rates = _rates(runs, counts, yields @ isotropic_bilinears(tier), rows.absolute)
    amplitudes = _first_fit(samples, common * rates, background)
    reference = bilinears(amplitudes, tier)
    common, rates = _rates(runs, counts, yields @ reference, rows.absolute)
    divisor = _divisor(reference, tier, background)
    observables = Observables(model, divisor.float(), histograms)

    folds = [sample.fold(observables, reference, rows.number) for sample in samples]
    levels = (common * rates)[:, None, None]
    jacobians = levels * torch.stack([fold.jacobian for fold in folds])
    backgrounds = background_covariances(observables, samples, unit)
    poissons = unit * levels * torch.stack([fold.poisson for fold in folds]) + backgrounds
    covariances = poissons + levels**2 * torch.stack([fold.finite_mc for fold in folds])
    observed = torch.stack([observables.over_data(run) for run in runs])

    # The runs' sums are added up, but each run's count stays a sum of its own.
    count_row = model.varying.stop + s_wave * size
    cells = slice(count_row + 1 + len(model.exponents), observed.shape[1])
    own = [*range(size), count_row]

    def pooled(by_run: Tensor) -> Tensor:
        return torch.cat([by_run.sum(0)[: cells.start], by_run[:, count_row]])

    by_count = covariances[:, count_row, : cells.start]
    counts_block = covariances[:, count_row, count_row].diag()
    covariance = torch.cat(
        [
            torch.cat([covariances.sum(0)[: cells.start, : cells.start], by_count.T], 1),
            torch.cat([by_count, counts_block], 1),
        ]
    )
    places = torch.arange(len(covariance))
    main = places[(places < size) | (places >= cells.start)]
    others = places[size : cells.start]
    subtracted = max(1, sum(int((weight < 0).sum()) for weight in weights))
    scarcity = 1 / sum(sample.effective_rows for sample in samples)
    scarcity += (background / (1 + background)) ** 2 / subtracted * (torch.cat(weights).min() < 0)
    white = _whiten(covariance, main, others, float(_ROWS_PER_SUM * len(others) * scarcity) ** 2)

    def arranged(by_run: Tensor) -> Tensor:
        views = by_run[:, own].flatten(0, 1), by_run.sum(0)[cells]
        return torch.cat([white @ pooled(by_run), *views])

    scales = _scale_terms(runs, rates, rows.absolute, reversal_classes(tier))
    by_scales = torch.zeros(*observed.shape, len(scales), dtype=torch.float64)
    for column, term in enumerate(scales):
        by_scales[term.run, :, column] = jacobians[term.run, :, :size] @ (term.factor * reference)
    jacobian = arranged(torch.cat([jacobians, by_scales], 2))
    growth = {
        term.name: white
        @ pooled(jacobians[..., :size] * torch.eye(len(runs))[term.run, :, None, None])
        * term.factor
        for term in scales
        if not term.is_luminosity
    }

    def problem_of(residuals: Tensor, prior: tuple[Tensor, Tensor]) -> Linear:
        mean = torch.cat([prior[0], torch.tensor([-term.start for term in scales])])
        width = torch.cat([prior[1], torch.ones(len(scales))])
        return Linear(arranged(residuals), jacobian, len(white), mean, width)

    # The sample finds the bilinears of all terms nearly, and the whole MC is folded with those.
    rough = problem_of(observed - jacobians[..., :size] @ reference, model.prior())
    step = rough.solution[: model.of_envelope.start]
    coefficients = step + torch.nn.functional.pad(reference, (0, len(step) - size))
    predicted = levels[:, 0] * torch.stack(
        [mean_sums(observables, run, coefficients) for run in runs]
    )
    residuals = observed - predicted + jacobians[..., : len(step)] @ step

    poisson = poissons.sum(0)[:size, :size]
    information = poisson / (reference @ poisson @ reference)
    problem = problem_of(residuals, model.prior())
    problem = problem_of(residuals, model.prior(*_slopes(problem, model, information)))
    added = None
    if s_wave:
        problem, added = with_s_wave_amplitudes(problem, model, amplitudes)

    shares = (rates * (yields @ reference)) / (rates @ yields @ reference)
    scaling = torch.zeros(size, len(problem.width), dtype=torch.float64)
    first = model.of_envelope.stop
    for column, term in enumerate(scales, first):
        scaling[:, column] = shares[term.run] * term.factor * reference
    luminosities = {t.run: (first + i, t.size) for i, t in enumerate(scales) if t.is_luminosity}
    views = [len(white) + len(own) * index for index in range(len(runs) + 1)]
    of_runs = [
        RunSums(
            run.number,
            run.run.beam_energy,
            float(run.data["epsilon"] @ run.data["weight"] / counts[index]),
            View(
                slice(*views[index : index + 2]),
                observed[index, own],
                covariances[index][own][:, own],
            ),
            float((run.luminosity * levels[index]).log()),
            luminosities.get(index),
        )
        for index, run in enumerate(runs)
    ]
    feeds = {}
    for source in sorted({source for fold in folds for source in fold.fed}):
        nothing = 0 * jacobians[0, :, :size]
        parts = levels * torch.stack([fold.fed.get(source, nothing) for fold in folds])
        sums, totals = (
            torch.stack(x).sum(0) for x in zip(*(s.origin(source) for s in samples), strict=True)
        )
        share = float(parts[:, count_row].sum(0) @ reference / counts.sum())
        feeds[source] = Feed(arranged(parts), (sums / totals)[:, None], share)
    histogram = View(
        slice(views[-1], None), observed.sum(0)[cells], covariances.sum(0)[cells, cells]
    )
    return BinSums(
        rows.number,
        rows.kinematics | dict(point),
        rows.absolute,
        model,
        common**0.5,
        amplitudes,
        reference,
        rates @ yields / (rates @ yields @ reference),
        problem,
        len(others),
        {term.name: column for column, term in enumerate(scales, first) if term.name},
        scaling,
        growth,
        of_runs,
        feeds,
        histogram if histograms else None,
        Unbinned.of(runs, Summary(tier, divisor), poisson, unit),
        white @ pooled(torch.stack([_resampled(observables, run, bootstrap) for run in runs])),
        added,
    )


class _ScaleTerm(NamedTuple):
    """A standard normal parameter that multiplies some of one run's bilinears.

    Attributes:
        name: empty for an unknown luminosity, which each bin has for itself.
        factor: the relative change of each bilinear, at 1σ.
        start: its value at the reference.
    """

    name: str
    run: int
    size: float
    factor: Tensor
    start: float
    is_luminosity: bool


def _scale_terms(
    runs: Sequence[RunRows], rates: Tensor, absolute: bool, classes: Tensor
) -> list[_ScaleTerm]:
    terms = []
    touched = {"luminosity": torch.ones(()), "beam": classes % 2, "target": classes // 2}
    for index, run in enumerate(runs):
        if not absolute:
            size = _UNKNOWN_LUMINOSITY
            terms.append(_ScaleTerm("", index, size, size * torch.ones(()), 0.0, True))
        for error in run.errors:
            luminosity = error.scales == "luminosity"
            start = float(rates[index].log()) / error.size if luminosity else 0.0
            factor = error.size * touched[error.scales]
            terms.append(_ScaleTerm(error.name, index, error.size, factor, start, luminosity))
    return terms


def _slopes(problem: Linear, model: Model, information: Tensor) -> tuple[Tensor, Tensor]:
    """Each c_i, and the mean square of its relative change of W, less that of its noise."""
    size, count = len(information), len(model.names)
    rows = slice(size, size * (1 + count))
    slopes = problem.solution[rows].view(count, size)
    gain = problem.gain[rows].view(count, size, problem.fitted)
    noise = (information @ gain * gain).sum((1, 2))
    return slopes, ((slopes @ information * slopes).sum(1) - noise).clamp(min=0)
