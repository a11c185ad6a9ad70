"""The paper's prior: flat in the gauge-fixed parameters, times a random overall factor."""

import math

import torch
from torch import Tensor

from sbi_vm.priors.support import GaugeDomain
from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, log_orbit_volume

__all__ = ["BoxDensity"]

_SMALLEST_FACTOR = 0.03


class BoxDensity:
    """θ = s·u, with u uniform in a bounded `GaugeDomain` and s uniform in [0.03, 1]."""

    def __init__(self, tier: Tier, domain: GaugeDomain) -> None:
        self.tier, self.domain = tier, domain
        widths = domain.half_widths
        # The range of T11_flip is averaged over T11.
        lengths = torch.where(domain.below_T11, 2 * widths - widths**2 / widths[0], 2 * widths)
        self._log_volume = float(torch.where(domain.positive, widths, lengths).log().sum())

    def sample_parameters(self, count: int) -> Tensor:
        widths = self.domain.half_widths
        inside = widths.new_empty(0, len(widths))
        while len(inside) < count:
            draws = widths * (2 * torch.rand(count, len(widths), dtype=torch.float64) - 1)
            draws = torch.where(self.domain.positive, draws.abs(), draws)
            inside = torch.cat([inside, draws[self.domain.check(draws)]])
        return inside[:count] * widths.new_empty(count, 1).uniform_(_SMALLEST_FACTOR, 1)

    def log_prob(self, theta: Tensor) -> Tensor:
        """The integral of s^(−dimension) over the factors whose box contains θ."""
        power = theta.shape[-1] - 1
        reach = (theta.abs() / self.domain.half_widths.to(theta)).amax(-1)
        log_reach = reach.clamp(_SMALLEST_FACTOR, 1).log()
        integral = torch.log(-torch.expm1(power * log_reach) / power) - power * log_reach
        return integral - self._log_volume - math.log(1 - _SMALLEST_FACTOR)

    def sample(self, count: int) -> Tensor:
        """Components, with one draw per column."""
        return to_components(self.tier.amplitudes(self.sample_parameters(count))).T

    def value_and_gradient(self, components: Tensor) -> tuple[Tensor, Tensor]:
        """The log density of each column, spread evenly over its orbit, and its gradient."""
        with torch.enable_grad():
            components = components.detach().requires_grad_()
            amplitudes = fix_gauge(from_components(components.T), self.tier)
            on_slice = self.log_prob(self.tier.parameters(amplitudes))
            value = on_slice - log_orbit_volume(amplitudes, self.tier)
            return value.detach(), torch.autograd.grad(value.sum(), components)[0]
