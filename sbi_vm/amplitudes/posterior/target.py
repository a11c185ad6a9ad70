"""Prior and likelihood in the samplers' terms."""

import math

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.density import Likelihood
from sbi_vm.priors.amplitude import AmplitudePrior
from sbi_vm.priors.blocks import HIERARCHY, BlockDensity, membership
from sbi_vm.simulators.vector_meson.amplitudes import from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import (
    phase_groups,
    reflections,
    rotate_recoil,
    to_phase_basis,
)
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = ["AmplitudeTarget"]

_SEARCH_STARTS, _SEARCH_STEPS = 24, 40
_CLEARLY_BETTER = 2.0  # in log likelihood
_RECOIL_NODES = 64


class AmplitudeTarget:
    """Points are the phase basis, in units of the likelihood's scale."""

    def __init__(self, likelihood: Likelihood, prior: AmplitudePrior) -> None:
        if prior.tier != likelihood.tier:
            raise ValueError(f"These data need a prior of the {likelihood.tier.name} tier.")
        self.likelihood, self.density, self.tier = likelihood, prior.density, prior.tier
        self.phase_groups = phase_groups(self.tier)
        self.scale = likelihood.scale
        size = 2 * self.tier.num_amplitudes
        z = to_phase_basis(from_components(torch.eye(size)))
        self._to_sampler = torch.cat([z.real, z.imag], 1).T.contiguous()
        self._to_prior = self.scale * self._to_sampler.T
        blocks = membership(self.tier, HIERARCHY)[1:].float()
        # The box's only funnel is its overall factor.
        self._blocks = torch.ones(size, 1) if prior.kind == "box" else blocks[blocks.any(1)].T
        self._unnatural = torch.tensor(["_U" in name for name in self.tier.component_names])
        self._reflections = reflections(self.tier)[1:].T

    def sample_prior(self, count: int) -> Tensor:
        return self._to_sampler @ (self.density.sample(count) / self.scale).float()

    def log_prior(self, z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.density.value_and_gradient(self._to_prior @ z)
        return value, self._to_prior.T @ gradient

    def log_likelihood(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.likelihood.of_columns(z)

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_prior(z)[0], self.likelihood.value(bilinears_by_column(z, self.tier))

    def better_maximum(self, z: Tensor) -> Tensor | None:
        _, local = self.likelihood.maximize(z, _SEARCH_STEPS)
        found, best = self.likelihood.search(_SEARCH_STARTS, _SEARCH_STEPS)
        if best < local + _CLEARLY_BETTER:
            return None
        # In the default gauge the flip amplitudes are small, as the prior expects.
        amplitudes = self.tier.amplitudes(self.monitor(found) / self.scale)
        return self._to_sampler @ to_components(amplitudes).T.float()

    def propose_jump(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Rescale one block, which crosses the prior's funnels, or else reflect; and turn R(α)."""
        count, components = z.shape[1], self._to_sampler.T @ z
        reflect = torch.rand(count) < 0.15
        signs = self._reflections[:, torch.randint(self._reflections.shape[1], (count,))]
        block = self._blocks[:, torch.randint(self._blocks.shape[1], (count,))]
        log_factor = block * (torch.randn(count) * torch.rand(count) * ~reflect)
        components = components * torch.where(reflect, signs, log_factor.exp())
        if self.tier.has_flip:
            turn = torch.rand(count) < 0.4
            angle = torch.randn(count) * torch.empty(count).uniform_(-5, 0).exp()
            original = self._to_sampler.T @ z
            kept, flipped = original.chunk(2)
            turned = angle.cos() * original + angle.sin() * torch.cat([-flipped, kept])
            # Where U is tiny, its prior allows only a turn that leaves it behind.
            left_behind = self._unnatural[:, None] & (torch.rand(count) < 0.6)
            components = torch.where(turn, torch.where(left_behind, original, turned), components)
            log_factor = log_factor * ~turn
        return self._to_sampler @ components, log_factor.sum(0)

    def monitor(self, z: Tensor) -> Tensor:
        return self.likelihood.parameters_of(z)

    def place(self, theta: Tensor) -> Tensor:
        """The inverse of `monitor`, with the recoil rotation drawn at random."""
        amplitudes = self.tier.amplitudes(theta.float())
        if self.tier.has_flip and isinstance(self.density, BlockDensity):
            # The nodes crowd around zero, where a small flip block makes a narrow peak.
            edges = math.pi / 2 * torch.linspace(-1, 1, _RECOIL_NODES + 1) ** 3
            log_density = self.density.along_recoil(amplitudes, edges[:-1] + edges.diff() / 2)
            cell = torch.multinomial((log_density + edges.diff().log()).softmax(1), 1)[:, 0]
            angle = edges[cell].lerp(edges[cell + 1], torch.rand(len(theta)))
            amplitudes = rotate_recoil(amplitudes, angle)
        return self._to_sampler @ to_components(amplitudes / self.scale).T
