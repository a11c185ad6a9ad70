"""Sums of functions over the data, and the Gaussian likelihood that they make."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihoods import GaussianLikelihood
from sbi_vm.amplitudes.samples import RunSample
from sbi_vm.simulators.vector_meson.response import Folded, Summary, whitener

__all__ = ["Moments", "gaussian_likelihood"]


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
        c = c * scale**2 if scale else sample.rate(c)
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

    def with_scale_errors(self, c: Tensor) -> "Moments":
        """Add the shifts that the run's luminosity and polarizations make near c."""
        sample = self.sample
        changes = {e.name: sample.change(e, sample.rate(c)[:, None])[:, 0] for e in sample.errors}
        return replace(self, shifts=self.shifts | {n: self.matrix @ d for n, d in changes.items()})

    def as_in_unbinned(self, smearing: Tensor) -> "Moments":
        """The moments that the unbinned likelihood's model would predict."""
        covariance = self.typical_weight * self.folded.poisson_covariance
        return replace(self, matrix=self.folded.unsmeared_matrix @ smearing, covariance=covariance)


def gaussian_likelihood(
    runs: Sequence[Moments], summary: Summary, scale: float | None
) -> GaussianLikelihood:
    """The sums over all runs, with each run's yield as well if its luminosity is known."""
    reference = summary.reference
    assert reference is not None
    identity = torch.eye(len(reference), dtype=torch.float64)
    observed, covariances, designs, norms = [], [], [], []
    shifts: dict[str, list[Tensor]] = defaultdict(list)
    for run, indicator in zip(runs, torch.eye(len(runs)), strict=True):
        # reference·f = 1 for every event, so `reference` picks out the yield.
        yields = reference @ run.matrix
        if scale:
            keep = torch.cat([identity, torch.outer(indicator, reference)])
            observed.append(keep @ run.sums)
            designs.append(scale**2 * keep @ run.matrix)
        else:
            keep = identity - torch.outer(run.matrix @ run.c / (yields @ run.c), reference)
            observed.append(run.sums)
            designs.append(run.sample.count * run.matrix / yields.norm())
            norms.append(yields / yields.norm())
        covariances.append(keep @ run.covariance @ keep.T)
        for name, shift in run.shifts.items():
            shifts[name].append(keep @ shift)
    white = whitener(torch.stack(covariances).sum(0))
    totals = {name: torch.stack(parts).sum(0) for name, parts in shifts.items()}
    if totals:
        # A second step, because a nuisance can dwarf the statistical errors.
        directions = white @ torch.stack(list(totals.values()), 1)
        factor = torch.linalg.cholesky(torch.eye(len(white)) + directions @ directions.T)
        white = torch.linalg.solve_triangular(factor, white, upper=False)
    design = white @ torch.stack(designs)
    return GaussianLikelihood(
        summary.tier,
        scale,
        white @ torch.stack(observed).sum(0),
        design.sum(0, keepdim=True) if scale else design,
        None if scale else torch.stack(norms),
        {name: white @ shift for name, shift in totals.items()},
    )
