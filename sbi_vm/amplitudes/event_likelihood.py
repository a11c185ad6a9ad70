"""The likelihood of one bin of events, with acceptance, resolution and finite MC included."""

from collections.abc import Sequence
from dataclasses import dataclass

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
from sbi_vm.simulators.vector_meson.response import Response, Summary

__all__ = ["MIN_GAUSSIAN_EVENTS", "RunSample", "event_likelihood"]

MIN_GAUSSIAN_EVENTS = 1000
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

    unbinned = _unbinned(samples, tier, scale)
    fitted = unbinned.first_fit()
    flat = _isotropic(tier) * (fitted @ cross_section_weights(1.0, tier))
    if count**2 < MIN_GAUSSIAN_EVENTS * sum(float(s.weight.square().sum()) for s in samples):
        return unbinned, _gaussian(samples, tier, scale, fitted, flat)
    gaussian = _gaussian(samples, tier, scale, fitted, fitted.lerp(flat, _FLOOR))
    return gaussian, gaussian


def _isotropic(tier: Tier) -> Tensor:
    """Bilinears with no angular structure and σ_T = σ_L = ½."""
    return cross_section_weights(1.0, tier) / 2


def _unbinned(samples: Sequence[RunSample], tier: Tier, scale: float | None) -> UnbinnedLikelihood:
    """The density of an event is g(reconstructed)·D·c, where D regresses g(true) on it.

    A large bin is thinned, which is enough for the first pass.
    """
    share = min(1.0, _FIRST_PASS_EVENTS / sum(len(sample.weight) for sample in samples))
    designs, weights = [], []
    for sample in samples:
        mc = sample.response.thinned(_REGRESSION_ROWS // len(samples))
        mean, second_moment = mc.regression_moments()
        white = whitener(second_moment)
        # Where the MC cannot tell two functions apart, leave them unsmeared.
        smearing = torch.eye(len(mean)) + white.T @ white @ (mean - second_moment)
        rows = (torch.rand(len(sample.weight)) < share).nonzero()[:, 0]
        designs.append(4 * torch.pi * basis(sample.events[rows], tier).T.double() @ smearing)
        weights.append(sample.weight[rows].double())
    weight = torch.cat(weights)
    counts = torch.stack([part.sum() for part in weights])
    yields = torch.stack([sample.response.yields for sample in samples])
    yields *= weight.sum() / (yields @ _isotropic(tier)).sum()
    # Tempering by Σw over its variance gives weights and finite MC their right effect on the width.
    variance = sum(
        float(
            s.weight.square().sum()
            + s.count**2 * (s.response.weight / s.response.weight.sum()).square().sum()
        )
        for s in samples
    )
    power = sum(sample.count for sample in samples) / variance
    return UnbinnedLikelihood(
        tier, scale, torch.cat(designs), power * weight, power * yields, power * counts
    )


def _gaussian(
    samples: Sequence[RunSample], tier: Tier, scale: float | None, fitted: Tensor, reference: Tensor
) -> GaussianLikelihood:
    """Sums of f = g/W_reference over all runs, with each run's yield as well if that is known."""
    summary = Summary(tier, reference)
    identity = torch.eye(len(reference), dtype=torch.float64)
    observed, covariances, designs, norms = [], [], [], []
    for index, sample in enumerate(samples):
        # A trace of isotropy keeps the covariance positive where the fit has a node.
        c = fitted.lerp(reference, 0.01)
        c = c * (scale**2 if scale else sample.count / float(sample.response.yields @ c))
        sums, matrix, covariance = _moments(sample, summary, c)
        # reference·f = 1 for every event, so `reference` picks out the yield.
        yields = reference @ matrix
        if scale:
            keep = torch.cat([identity, torch.outer(torch.eye(len(samples))[index], reference)])
            observed.append(keep @ sums)
            designs.append(scale**2 * keep @ matrix)
        else:
            keep = identity - torch.outer(matrix @ c / (yields @ c), reference)
            observed.append(sums)
            designs.append(sample.count * matrix / yields.norm())
            norms.append(yields / yields.norm())
        covariances.append(keep @ covariance @ keep.T)
    white = whitener(torch.stack(covariances).sum(0))
    design = white @ torch.stack(designs)
    total = white @ torch.stack(observed).sum(0)
    if scale:
        return GaussianLikelihood(tier, scale, total, design.sum(0, keepdim=True))
    return GaussianLikelihood(tier, scale, total, design, torch.stack(norms))


def _moments(sample: RunSample, summary: Summary, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ w f over the data, its mean matrix, and its covariance.

    The covariance comes from the MC: the data's own would be correlated with the sums.
    Only background, which the MC does not hold, is taken from the negative weights.
    """
    folded = sample.response.fold(summary, c)
    positive = sample.weight[sample.weight > 0].double()
    typical = float(positive.square().sum() / positive.sum()) if len(positive) else 1.0
    negative = (sample.weight < 0).nonzero()[:, 0]
    f, weight = summary(sample.events[negative]), sample.weight[negative]
    background = (f * (weight**2 - typical * weight)) @ f.T
    covariance = typical * folded.poisson_covariance + folded.mc_covariance + background
    return summary.total(sample.events, sample.weight), folded.matrix, covariance
