"""A rough fit of one bin, which only chooses the optimal observables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.amplitudes.likelihood.folding import Sample
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column
from sbi_vm.simulators.vector_meson.observables import cross_section_weights, isotropic_bilinears
from sbi_vm.simulators.vector_meson.response import whitener

__all__ = ["divisor_of", "first_fit"]

# The isotropic share of W_ref, which bounds the optimal observables.
_FLOOR = 0.05


def divisor_of(c: Tensor, tier: Tier, background: float) -> Tensor:
    """The bilinears of W_ref: the signal, and what else adds to the variance, as if isotropic."""
    flat = isotropic_bilinears(tier) * (c @ cross_section_weights(1.0, tier))
    return c + (_FLOOR + background) * flat


def first_fit(samples: Sequence[Sample], rates: Tensor, background: float) -> Tensor:
    """Amplitudes of about unit size: from plain moments, and then from optimal observables."""
    tier, best = samples[0].model.tier, torch.empty(0)
    c, norm = isotropic_bilinears(tier), rates @ torch.stack([sample.yields for sample in samples])
    for _ in range(2):
        observed, designs = [], []
        for sample, rate in zip(samples, rates.tolist(), strict=True):
            sums, matrix, covariance = sample.moments(divisor_of(c, tier, background))
            white = whitener(rate * covariance)
            observed.append(white @ sums)
            designs.append(rate * white @ matrix)
        orthogonal, design = torch.linalg.qr(torch.cat(designs))
        rough = Likelihood.of_linear(tier, 1.0, orthogonal.T @ torch.cat(observed), design, norm, c)
        best, _ = rough.maximize(best, 6) if len(best) else rough.search(8, 14)
        c = bilinears_by_column(best, tier)[:, 0]
    return tier.amplitudes(rough.parameters_of(best)[0])
