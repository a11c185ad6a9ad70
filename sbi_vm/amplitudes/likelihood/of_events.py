"""The likelihood of one bin of events, with acceptance, resolution and finite MC included."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import GaussianLikelihood, Likelihood, UnbinnedLikelihood
from sbi_vm.amplitudes.likelihood.moments import Moments, gaussian_likelihood, polarization_term
from sbi_vm.amplitudes.likelihood.samples import RunSample
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears_by_column
from sbi_vm.simulators.vector_meson.observables import cross_section_weights, isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import Summary, whitener

__all__ = ["MIN_GAUSSIAN_EVENTS", "EventModel", "event_likelihood"]

MIN_GAUSSIAN_EVENTS = 1000
# The skewness that the Gaussian form leaves out falls as 1/√N.
_MAX_CORRECTED_EVENTS = 50_000
_FIRST_PASS_EVENTS = 10_000
_REGRESSION_ROWS = 60_000
# The isotropic share of the reference intensity, which bounds the optimal observables.
_FLOOR = 0.05
# Gamma shapes that stand for a known and an unknown luminosity.
_KNOWN, _UNKNOWN = 1e12, 1e-6


class EventModel:
    """The runs of one bin, and the pieces that both forms of likelihood share.

    Args:
        absolute: whether the responses include the luminosities. If not, each run's yield is free.
    """

    def __init__(self, samples: Sequence[RunSample], absolute: bool = True) -> None:
        self.tier = samples[0].response.tier
        self.samples = [sample for sample in samples if absolute or sample.count > 0]
        self.count = sum(sample.count for sample in self.samples)
        self.rows = sum(len(sample.subtracted[1]) for sample in self.samples)
        self._thinned = [s.response.thinned(_REGRESSION_ROWS // len(samples)) for s in self.samples]
        self._regressions = [response.regression_moments() for response in self._thinned]
        self._whiteners = [whitener(squared) for _, squared in self._regressions]
        # The first basis function is 1/4π.
        self._isotropic_yields = [
            4 * torch.pi * float(crossed[0] @ isotropic_bilinears(self.tier))
            for crossed, _ in self._regressions
        ]
        self.scale = (self.count / sum(self._isotropic_yields)) ** 0.5 if absolute else None

    @property
    def is_small(self) -> bool:
        variance = sum(float(sample.subtracted[1].square().sum()) for sample in self.samples)
        return self.count**2 < MIN_GAUSSIAN_EVENTS * variance

    @cached_property
    def smearings(self) -> list[Tensor]:
        """D, the regression of g(true) on g(reconstructed), for each run."""
        # Where the MC cannot tell two functions apart, leave them unsmeared.
        return [
            torch.eye(len(crossed)) + white.T @ white @ (crossed - squared)
            for (crossed, squared), white in zip(self._regressions, self._whiteners, strict=True)
        ]

    @cached_property
    def first_fit(self) -> Tensor:
        """A rough maximum, as a column for `Likelihood.of_columns`.

        Plain moments find the right mode cheaply, and some of the events then refine it.
        """
        observed, designs = [], []
        for sample, (crossed, _), white, isotropic in zip(
            self.samples, self._regressions, self._whiteners, self._isotropic_yields, strict=True
        ):
            rate = self.scale**2 if self.scale else sample.count / isotropic
            white = white * (4 * torch.pi / rate) ** 0.5
            observed.append(white @ Summary(self.tier).total(*sample.subtracted))
            designs.append(rate * white @ crossed)
        orthogonal, design = torch.linalg.qr(torch.cat(designs))
        plain = GaussianLikelihood(self.tier, 1.0, orthogonal.T @ torch.cat(observed), design[None])
        some = self.unbinned(_FIRST_PASS_EVENTS / self.rows, exact_yields=False)
        return some.maximize(plain.search(8, 50)[0], 20)[0]

    @cached_property
    def fitted(self) -> Tensor:
        """The bilinears of `first_fit`."""
        return bilinears_by_column(self.first_fit, self.tier)[:, 0]

    @cached_property
    def _designs(self) -> list[Tensor]:
        return [self._design(index, slice(None)) for index in range(len(self.samples))]

    def _design(self, run: int, rows: slice | Tensor) -> Tensor:
        parts = self.samples[run].subtracted[0][rows].chunks()
        smearing = 4 * torch.pi * self.smearings[run]
        return torch.cat([basis(part, self.tier).T.double() @ smearing for part in parts])

    def unbinned(self, share: float = 1.0, exact_yields: bool = True) -> UnbinnedLikelihood:
        """A random `share` of the events, each with the density g(reconstructed)·D·c.

        Without `exact_yields`, the normalization comes from only some of the MC.
        """
        weights = [sample.subtracted[1].double() for sample in self.samples]
        if share < 1:
            chosen = [(torch.rand(len(weight)) < share).nonzero()[:, 0] for weight in weights]
            designs = [self._design(run, rows) for run, rows in enumerate(chosen)]
            weights = [weight[rows] for weight, rows in zip(weights, chosen, strict=True)]
        else:
            designs = self._designs
        counts = torch.stack([weight.sum() for weight in weights])
        yields = torch.stack(
            [
                sample.response.yields if exact_yields else 4 * torch.pi * crossed[0]
                for sample, (crossed, _) in zip(self.samples, self._regressions, strict=True)
            ]
        )
        yields = yields * (counts.sum() / sum(self._isotropic_yields))
        # Tempering by Σw over its variance gives weights and finite MC their effect on the width.
        power = self.count / sum(sample.variance for sample in self.samples)
        errors = torch.tensor([sample.luminosity_error for sample in self.samples]).double()
        shapes = (errors**-2).clamp(max=_KNOWN if self.scale else _UNKNOWN)
        weight = power * torch.cat(weights)
        return UnbinnedLikelihood(
            self.tier,
            self.scale,
            torch.cat(designs),
            weight,
            power * yields,
            power * counts,
            shapes,
        )


def event_likelihood(model: EventModel) -> tuple[Likelihood, GaussianLikelihood]:
    """The likelihood to sample, and the one whose χ² tests the fit.

    Large bins use optimal observables for both. Small bins are sampled with the unbinned
    likelihood, and tested with plain moments, whose tails are shorter.
    """
    tier, scale, fitted, small = model.tier, model.scale, model.fitted, model.is_small
    weights = torch.cat([sample.subtracted[1] for sample in model.samples])
    equal = bool(weights.min() == weights.max())
    corrected = not small and model.rows <= _MAX_CORRECTED_EVENTS and equal
    flat = isotropic_bilinears(tier) * (fitted @ cross_section_weights(1.0, tier))
    summary = Summary(tier, flat if small else fitted.lerp(flat, _FLOOR))
    # A trace of isotropy keeps the covariance positive where the fit has a node.
    c = fitted.lerp(flat, 1e-3)
    moments = [Moments.of(sample, summary, c, scale, corrected) for sample in model.samples]

    def with_errors(c: Tensor, polarization: bool) -> list[Moments]:
        return [run.with_scale_errors(c, scale, polarization) for run in moments]

    gaussian = gaussian_likelihood(with_errors(fitted, True), summary, scale)
    if gaussian.nuisances and not small:
        # The shifts must point as precisely as all the events do.
        fitted = bilinears_by_column(gaussian.maximize(model.first_fit)[0], tier)[:, 0]
        gaussian = gaussian_likelihood(with_errors(fitted, True), summary, scale)
    gaussian = replace(gaussian, near=fitted)

    terms = [_skewness(model, moments, summary)] if corrected else []
    if any(error.scales != "luminosity" for sample in model.samples for error in sample.errors):
        exact, marginal = polarization_term(with_errors(fitted, False), summary, scale)

        def polarization(c: Tensor, tolerance: float) -> Tensor:
            # The Gaussian form has these shifts only as they are at the fit.
            allowed_for = 0 if small else gaussian.of_bilinears(c)[0] - exact.of_bilinears(c)[0]
            return marginal(c) - allowed_for

        terms.append(polarization)

    def total(c: Tensor, tolerance: float) -> Tensor:
        return torch.stack([term(c.double(), tolerance) for term in terms]).sum(0)

    offset = total(fitted[:, None], 0) if terms else 0

    def remainder(c: Tensor, tolerance: float) -> Tensor:
        return (total(c, tolerance) - offset).to(c)

    sampled = model.unbinned() if small else gaussian
    return replace(sampled, near=fitted, costly_term=remainder if terms else None), gaussian


def _skewness(
    model: EventModel, moments: Sequence[Moments], summary: Summary
) -> Callable[[Tensor, float], Tensor]:
    """The unbinned form less its own Gaussian form.

    The unbinned form treats resolution only roughly, but has the right skewness, and that error
    cancels here. Uncertain yields range too widely, so then only the shapes are compared.
    """
    known = model.scale and not any(sample.luminosity_error for sample in model.samples)
    unbinned = model.unbinned()
    shapes = torch.full_like(unbinned.shapes, _KNOWN if known else _UNKNOWN)
    unbinned, power = replace(unbinned, shapes=shapes), float(unbinned.weight[0])
    pairs = zip(moments, model.smearings, strict=True)
    idealized = [m.as_in_unbinned(d) for m, d in pairs if known or m.sample.count > 0]
    gaussian = gaussian_likelihood(idealized, summary, model.scale if known else None)
    return lambda c, tolerance: unbinned.value(c, tolerance) - power * gaussian.of_bilinears(c)[0]
