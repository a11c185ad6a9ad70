"""The likelihood of one bin of events, with acceptance, resolution and finite MC included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihoods import (
    GaussianLikelihood,
    Likelihood,
    UnbinnedLikelihood,
    whitener,
)
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import Events, basis
from sbi_vm.simulators.vector_meson.observables import cross_section_weights
from sbi_vm.simulators.vector_meson.response import Folded, Response, Summary

__all__ = ["MIN_GAUSSIAN_EVENTS", "RunSample", "event_likelihood"]

MIN_GAUSSIAN_EVENTS = 1000
# The skewness that the Gaussian form leaves out falls as 1/√N.
_MAX_CORRECTED_EVENTS = 50_000
_FIRST_PASS_EVENTS = 10_000
_REGRESSION_ROWS = 60_000
# The isotropic share of the reference intensity, which bounds the optimal observables.
_FLOOR = 0.05


@dataclass(frozen=True)
class RunSample:
    """One run's events in one bin, and the detector's response there."""

    events: Events
    weight: Tensor
    response: Response

    @property
    def count(self) -> float:
        return float(self.weight.double().sum())

    @property
    def variance(self) -> float:
        """Of the count less its prediction, with the MC's share for isotropic decays."""
        shares = self.response.weight / self.response.weight.sum()
        return float(self.weight.square().sum() + self.count**2 * shares.square().sum())


def event_likelihood(
    samples: Sequence[RunSample], absolute: bool = True
) -> tuple[Likelihood, GaussianLikelihood]:
    """The likelihood to sample, and the one whose χ² tests the fit.

    Large bins use optimal observables for both. Small bins are sampled with the unbinned
    likelihood, and tested with plain moments, whose tails are shorter.

    Args:
        absolute: whether the responses include the luminosities. If not, each run's yield is free.
    """
    tier = samples[0].response.tier
    if not absolute:
        samples = [sample for sample in samples if sample.count > 0]
    count = sum(sample.count for sample in samples)
    isotropic_yield = sum(float(s.response.yields @ _isotropic(tier)) for s in samples)
    scale = (count / isotropic_yield) ** 0.5 if absolute else None

    size = sum(len(sample.weight) for sample in samples)
    smearings = [_smearing(s.response.thinned(_REGRESSION_ROWS // len(samples))) for s in samples]
    unbinned = _unbinned(samples, smearings, scale, share=_FIRST_PASS_EVENTS / size)
    fitted = unbinned.first_fit()
    if _FIRST_PASS_EVENTS < size <= _MAX_CORRECTED_EVENTS:
        unbinned = _unbinned(samples, smearings, scale, share=1)

    weights = torch.cat([sample.weight for sample in samples])
    small = count**2 < MIN_GAUSSIAN_EVENTS * float(weights.square().sum())
    corrected = not small and size <= _MAX_CORRECTED_EVENTS and bool(weights.min() == weights.max())
    flat = _isotropic(tier) * (fitted @ cross_section_weights(1.0, tier))
    summary = Summary(tier, flat if small else fitted.lerp(flat, _FLOOR))
    # A trace of isotropy keeps the covariance positive where the fit has a node.
    moments = [_Moments.of(s, summary, fitted.lerp(flat, 1e-3), scale, corrected) for s in samples]
    gaussian = _gaussian(moments, summary, scale)
    if not corrected:
        return unbinned if small else gaussian, gaussian

    # The unbinned form treats resolution only roughly, but has the right skewness. Its difference
    # from its own Gaussian form is that skewness, with the error of the resolution cancelled.
    idealized = [m.as_in_unbinned(d) for m, d in zip(moments, smearings, strict=True)]
    own_gaussian, power = _gaussian(idealized, summary, scale), float(unbinned.weight[0])

    def beyond_gaussian(c: Tensor) -> Tensor:
        def difference(c: Tensor) -> Tensor:
            return unbinned.value(c) - power * own_gaussian.of_bilinears(c.double())[0]

        return (difference(c) - difference(fitted[:, None])).to(c)

    return replace(gaussian, beyond_gaussian=beyond_gaussian), gaussian


def _isotropic(tier: Tier) -> Tensor:
    """Bilinears with no angular structure and σ_T = σ_L = ½."""
    return cross_section_weights(1.0, tier) / 2


def _smearing(response: Response) -> Tensor:
    """D, the regression of g(true) on g(reconstructed)."""
    crossed, squared = response.regression_moments()
    white = whitener(squared)
    # Where the MC cannot tell two functions apart, leave them unsmeared.
    return torch.eye(len(crossed)) + white.T @ white @ (crossed - squared)


def _unbinned(
    samples: Sequence[RunSample], smearings: Sequence[Tensor], scale: float | None, share: float
) -> UnbinnedLikelihood:
    """A random `share` of the events, each with the density g(reconstructed)·D·c."""
    tier, designs, weights = samples[0].response.tier, [], []
    for sample, smearing in zip(samples, smearings, strict=True):
        rows = (torch.rand(len(sample.weight)) < share).nonzero()[:, 0]
        designs.append(4 * torch.pi * basis(sample.events[rows], tier).T.double() @ smearing)
        weights.append(sample.weight[rows].double())
    weight = torch.cat(weights)
    counts = torch.stack([part.sum() for part in weights])
    yields = torch.stack([sample.response.yields for sample in samples])
    yields *= weight.sum() / (yields @ _isotropic(tier)).sum()
    # Tempering by Σw over its variance gives weights and finite MC their effect on the width.
    power = sum(sample.count for sample in samples) / sum(sample.variance for sample in samples)
    return UnbinnedLikelihood(
        tier, scale, torch.cat(designs), power * weight, power * yields, power * counts
    )


@dataclass(frozen=True)
class _Moments:
    """Σ w f over one run's data, with mean `matrix @ c`, and its covariance at the fitted `c`.

    The covariance comes from the MC: the data's own would be correlated with the sums. Only
    background, which the MC does not hold, is taken from the negative weights.
    """

    sums: Tensor
    matrix: Tensor
    covariance: Tensor
    c: Tensor
    count: float
    folded: Folded
    typical_weight: float

    @classmethod
    def of(
        cls, sample: RunSample, summary: Summary, c: Tensor, scale: float | None, unsmeared: bool
    ) -> "_Moments":
        c = c * (scale**2 if scale else sample.count / float(sample.response.yields @ c))
        folded = sample.response.fold(summary, c, unsmeared)
        positive = sample.weight[sample.weight > 0].double()
        typical = float(positive.square().sum() / positive.sum()) if len(positive) else 1.0
        negative = (sample.weight < 0).nonzero()[:, 0]
        f, weight = summary(sample.events[negative]), sample.weight[negative]
        background = (f * (weight**2 - typical * weight)) @ f.T
        covariance = typical * folded.poisson_covariance + folded.mc_covariance + background
        sums = summary.total(sample.events, sample.weight)
        return cls(sums, folded.matrix, covariance, c, sample.count, folded, typical)

    def as_in_unbinned(self, smearing: Tensor) -> "_Moments":
        """The moments that the unbinned likelihood's model would predict."""
        covariance = self.typical_weight * self.folded.poisson_covariance
        return replace(self, matrix=self.folded.unsmeared_matrix @ smearing, covariance=covariance)


def _gaussian(
    runs: Sequence[_Moments], summary: Summary, scale: float | None
) -> GaussianLikelihood:
    """The sums over all runs, with each run's yield as well if its luminosity is known."""
    reference = summary.reference
    assert reference is not None
    identity = torch.eye(len(reference), dtype=torch.float64)
    observed, covariances, designs, norms = [], [], [], []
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
            designs.append(run.count * run.matrix / yields.norm())
            norms.append(yields / yields.norm())
        covariances.append(keep @ run.covariance @ keep.T)
    white = whitener(torch.stack(covariances).sum(0))
    design, total = white @ torch.stack(designs), white @ torch.stack(observed).sum(0)
    if scale:
        return GaussianLikelihood(summary.tier, scale, total, design.sum(0, keepdim=True))
    return GaussianLikelihood(summary.tier, scale, total, design, torch.stack(norms))
