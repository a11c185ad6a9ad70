"""R with the nucleon-flip amplitudes marginalized, for targets that cannot separate them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import Likelihood
from sbi_vm.amplitudes.posterior.exact import scale_free_prior
from sbi_vm.amplitudes.posterior.target import AmplitudeTarget
from sbi_vm.priors.amplitude import PriorKind
from sbi_vm.samplers import sample_smc
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.observables import cross_sections

__all__ = ["ratio_with_flip"]

_PARTICLES, _MIN_ESS = 128, 100


@dataclass(frozen=True)
class _WithFlip(Likelihood):
    """A lower tier's likelihood, of the full tier's amplitudes."""

    seen: Likelihood

    def of_bilinears(self, c: Tensor) -> tuple[Tensor, Tensor]:
        size = self.seen.tier.num_bilinears
        value, gradient = self.seen.of_bilinears(c[:size])
        return value, torch.nn.functional.pad(gradient, (0, 0, 0, len(c) - size))


class _RatioTarget(AmplitudeTarget):
    def monitor(self, z: Tensor) -> Tensor:
        return cross_sections(self.tier.amplitudes(super().monitor(z)))[2][:, None]

    def better_maximum(self, z: Tensor) -> None:
        """Twice the parameters leave no narrow mode to lose."""


def ratio_with_flip(likelihood: Likelihood, prior: PriorKind) -> tuple[Tensor, bool]:
    """Draws of R, and whether they have converged."""
    widened = _WithFlip(TIERS["full"], likelihood.scale, likelihood)
    target = _RatioTarget(widened, scale_free_prior(widened, prior))
    draws = sample_smc(target, _PARTICLES, _MIN_ESS)
    return target.monitor(draws.z)[:, 0], draws.converged
