"""R with the nucleon-flip amplitudes marginalized, for targets that cannot separate them."""

from dataclasses import replace

import torch
from torch import Tensor

from sbi_vm.amplitudes.posterior.exact import NUM_DRAWS, BinPosterior, scale_free_prior
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.priors.amplitude import PriorKind
from sbi_vm.samplers import correct, sample_smc
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column, pull_back
from sbi_vm.simulators.vector_meson.observables import cross_sections

__all__ = ["ratio_with_flip"]


class _RatioTarget(AmplitudeTarget):
    """The full tier's amplitudes and prior, with a lower tier's likelihood."""

    def __init__(self, posterior: BinPosterior, prior: PriorKind) -> None:
        self._seen = posterior.likelihood.gaussian
        widened = replace(self._seen, tier=TIERS["full"])
        super().__init__(widened, scale_free_prior(widened, prior))

    def _halves(self, z: Tensor) -> Tensor:
        """The non-flip and the flip amplitudes side by side. Their bilinears add."""
        return (self._to_sampler.T @ z).view(2, 9, 2, -1).permute(2, 1, 0, 3).reshape(18, -1)

    def log_likelihood(self, z: Tensor) -> tuple[Tensor, Tensor]:
        halves, tier = self._halves(z), self._seen.tier
        c = bilinears_by_column(halves, tier).view(-1, 2, z.shape[1]).sum(1)
        value, by_c = self._seen.of_bilinears(c)
        slope = pull_back(halves, by_c.repeat(1, 2), tier).view(2, 9, 2, -1)
        return value, self._to_sampler @ slope.permute(2, 1, 0, 3).reshape(36, -1)

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        c = bilinears_by_column(self._halves(z), self._seen.tier).view(-1, 2, z.shape[1]).sum(1)
        return self.log_prior(z)[0], self._seen.value(c)

    def monitor(self, z: Tensor) -> Tensor:
        return cross_sections(self.tier.amplitudes(super().monitor(z)))[2][:, None]

    def better_maximum(self, z: Tensor) -> None:
        """Twice the parameters leave no narrow mode to lose."""


def ratio_with_flip(posterior: BinPosterior, prior: PriorKind) -> tuple[Tensor, float]:
    """Draws of R, and their effective number."""
    target, seen = _RatioTarget(posterior, prior), posterior.likelihood
    # A little of the intensity moves into flip amplitudes, and the chains find out how much.
    kept = seen.tier.amplitudes(posterior.theta[::4].float())
    flip = 0.02 * seen.scale * torch.randn_like(kept)
    starts = target.tier.parameters(fix_gauge(torch.cat([kept, flip], 1), target.tier))
    draws = correct(target, target.place(starts)).draws or sample_smc(target, NUM_DRAWS // 8)
    return target.monitor(draws.z)[:, 0], draws.ess if draws.converged else 0.0
