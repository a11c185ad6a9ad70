"""Sums of functions over the data, and the Gaussian likelihood that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood
from sbi_vm.amplitudes.likelihood.samples import RunSample
from sbi_vm.simulators.vector_meson.response import Folded, Summary, whitener

__all__ = ["Moments", "gaussian_likelihood", "polarization_term"]


@dataclass(frozen=True)
class Moments:
    """Σ w f over one run's data, with mean `matrix @ c`, and its covariance at the fitted `c`.

    The covariance comes from the MC: the data's own would be correlated with the sums. Only
    background, which the MC does not hold, is taken from the negative weights.
    """

    sample: RunSample
    sums: Tensor
    matrix: Tensor
    covariance: Tensor
    shifts: dict[str, Tensor]
    c: Tensor
    folded: Folded
    typical_weight: float

    @classmethod
    def of(
        cls, sample: RunSample, summary: Summary, c: Tensor, scale: float | None, unsmeared: bool
    ) -> "Moments":
        yield_is_free = not scale or (sample.luminosity_error and sample.count > 0)
        c = sample.rate(c) if yield_is_free else c * (scale or 1) ** 2
        folded = sample.response.fold(summary, c, unsmeared)
        positive = sample.weight[sample.weight > 0].double()
        typical = float(positive.square().sum() / positive.sum()) if len(positive) else 1.0
        negative = (sample.weight < 0).nonzero()[:, 0]
        subtracted = [(sample.events[negative], -sample.weight[negative])]
        subtracted += [(part.events, part.expected) for part in sample.foreign]
        covariance = typical * folded.poisson_covariance + folded.mc_covariance
        for events, expected in subtracted:
            covariance += summary.outer(events, expected**2 + typical * expected)
        shifts = {
            name: summary.total(part.events, shift)
            for part in sample.foreign
            for name, shift in part.shifts.items()
        }
        sums = summary.total(*sample.subtracted)
        return cls(sample, sums, folded.matrix, covariance, shifts, c, folded, typical)

    def with_scale_errors(self, c: Tensor, scale: float | None, polarization: bool) -> "Moments":
        """Add the shifts that the luminosity, and perhaps the polarizations, make near c."""
        shifts, sample = dict(self.shifts), self.sample
        for error in sample.errors:
            if error.scales == "luminosity":
                # From the fit and not from the count, which would favour the low runs.
                shifts[error.name] = error.size * (scale or 1) ** 2 * self.matrix @ c
            elif polarization:
                shifts[error.name] = self.matrix @ (sample.change(error) * sample.rate(c))
        return replace(self, shifts=shifts)

    def as_in_unbinned(self, smearing: Tensor) -> "Moments":
        """The moments that the unbinned likelihood's model would predict."""
        covariance = self.typical_weight * self.folded.poisson_covariance
        return replace(self, matrix=self.folded.unsmeared_matrix @ smearing, covariance=covariance)


def gaussian_likelihood(
    runs: Sequence[Moments], summary: Summary, scale: float | None
) -> GaussianLikelihood:
    """The sums over all runs, with each run's yield as well if it has a luminosity."""
    return _build(runs, summary, scale)[0]


def polarization_term(
    runs: Sequence[Moments], summary: Summary, scale: float | None
) -> tuple[GaussianLikelihood, Callable[[Tensor], Tensor]]:
    """The likelihood with exact polarizations, and what marginalizing over them adds to it."""
    exact, projectors = _build(runs, summary, scale)
    changes = [
        (projector @ run.matrix * run.sample.change(error), run.sample)
        for run, projector in zip(runs, projectors, strict=True)
        for error in run.sample.errors
        if error.scales != "luminosity"
    ]

    def term(c: Tensor) -> Tensor:
        shifts = [change @ c * s.count / (s.response.yields @ c) for change, s in changes]
        directions = torch.stack(shifts).permute(2, 0, 1)
        factor = torch.linalg.cholesky(torch.eye(len(shifts)) + directions @ directions.mT)
        pulls = directions @ exact.residual(c).T[..., None]
        gain = torch.linalg.solve_triangular(factor, pulls, upper=False).square().sum((1, 2)) / 2
        return gain - factor.diagonal(dim1=1, dim2=2).log().sum(1)

    return exact, term


def _build(
    runs: Sequence[Moments], summary: Summary, scale: float | None
) -> tuple[GaussianLikelihood, list[Tensor]]:
    """The likelihood, and the map from each run's sums to its whitened measurements."""
    reference = summary.reference
    assert reference is not None
    identity = torch.eye(len(reference), dtype=torch.float64)
    keeps, observed, ratios, norms, linear = [], [], [], [], []
    for run, indicator in zip(runs, torch.eye(len(runs)), strict=True):
        # reference·f = 1 for every event, so `reference` picks out the yield.
        yields, count = reference @ run.matrix, torch.outer(indicator, reference)
        count = count if scale else count[:0]
        sums = torch.cat([identity, count]) @ run.sums
        if scale and not (run.sample.luminosity_error and run.sample.count > 0):
            keep = torch.cat([identity, count])
            linear.append(keep @ run.matrix)
        else:
            # The angles are taken at the observed count, so a luminosity touches only the yield.
            at_count = identity - torch.outer(run.matrix @ run.c / (yields @ run.c), reference)
            keep = torch.cat([at_count, count])
            linear.append(torch.cat([0 * identity, count]) @ run.matrix)
            ratios.append(
                run.sample.count / yields.norm() * torch.cat([identity, 0 * count]) @ run.matrix
            )
            norms.append(yields / yields.norm())
        keeps.append(keep)
        observed.append(sums)
    pairs = list(zip(runs, keeps, strict=True))
    white = whitener(torch.stack([keep @ run.covariance @ keep.T for run, keep in pairs]).sum(0))
    shifts: dict[str, Tensor] = {}
    for run, keep in pairs:
        for name, shift in run.shifts.items():
            shifts[name] = shifts.get(name, 0) + keep @ shift
    if shifts:
        # A second step, because a nuisance can dwarf the statistical errors.
        directions = white @ torch.stack(list(shifts.values()), 1)
        factor = torch.linalg.cholesky(torch.eye(len(white)) + directions @ directions.T)
        white = torch.linalg.solve_triangular(factor, white, upper=False)
    likelihood = GaussianLikelihood(
        summary.tier,
        scale,
        white @ torch.stack(observed).sum(0),
        white @ torch.stack([(scale or 1) ** 2 * torch.stack(linear).sum(0), *ratios]),
        torch.stack(norms) if norms else None,
        {name: white @ shift for name, shift in shifts.items()},
    )
    return likelihood, [white @ keep for keep in keeps]
