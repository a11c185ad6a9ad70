"""Prior and likelihood in the samplers' terms."""

import math

import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import Likelihood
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

# Where the data leave the norm free, it is held near 1. The priors keep norm and shape independent.
_NORM_TOLERANCE = 0.03
_SEARCH_STARTS, _SEARCH_STEPS = 24, 100
_CLEARLY_BETTER = 2.0  # in log likelihood
_RECOIL_NODES = 64
# In the log likelihood. Spread over all parameters, it moves none by over a few hundredths of σ.
_REMAINDER_TOLERANCE = 0.07


def _norm_pull(z: Tensor) -> Tensor:
    return z.square().sum(0).log() / (2 * _NORM_TOLERANCE)


class AmplitudeTarget:
    """Points are the phase basis, in units of the likelihood's scale."""

    def __init__(self, likelihood: Likelihood, prior: AmplitudePrior) -> None:
        if prior.tier != likelihood.tier:
            raise ValueError(f"These data need a prior of the {likelihood.tier.name} tier.")
        self.likelihood, self.density, self.tier = likelihood, prior.density, prior.tier
        self.phase_groups = phase_groups(self.tier)
        self.scale = likelihood.scale or 1.0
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
        value, gradient = self.likelihood.of_columns(z)
        if self.likelihood.scale is not None:
            return value, gradient
        pull = _norm_pull(z)
        return value - pull**2 / 2, gradient - z * (pull / (_NORM_TOLERANCE * z.square().sum(0)))

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        value = self.likelihood.of_bilinears(bilinears_by_column(z, self.tier))[0]
        return self.log_prior(z)[0], value if self.likelihood.scale else value - _norm_pull(
            z
        ) ** 2 / 2

    def log_remainder(self, z: Tensor) -> Tensor:
        return self.likelihood.remainder(bilinears_by_column(z, self.tier), _REMAINDER_TOLERANCE)

    def better_maximum(self, z: Tensor) -> Tensor | None:
        _, local = self.likelihood.maximize(z, _SEARCH_STEPS)
        found, best = self.likelihood.search(_SEARCH_STARTS, _SEARCH_STEPS)
        if best < local + _CLEARLY_BETTER:
            return None
        if self.likelihood.scale is None:
            found = found / found.norm()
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
        """The inverse of `monitor`, with what the data leave free drawn at random."""
        amplitudes = self.tier.amplitudes(theta.float())
        if self.likelihood.scale is None:
            size = torch.exp(_NORM_TOLERANCE * torch.randn(len(theta), 1))
            amplitudes = amplitudes * size / amplitudes.norm(dim=1, keepdim=True)
        if self.tier.has_flip and isinstance(self.density, BlockDensity):
            # The nodes crowd around zero, where a small flip block makes a narrow peak.
            edges = math.pi / 2 * torch.linspace(-1, 1, _RECOIL_NODES + 1) ** 3
            log_density = self.density.along_recoil(amplitudes, edges[:-1] + edges.diff() / 2)
            cell = torch.multinomial((log_density + edges.diff().log()).softmax(1), 1)[:, 0]
            angle = edges[cell].lerp(edges[cell + 1], torch.rand(len(theta)))
            amplitudes = rotate_recoil(amplitudes, angle)
        return self._to_sampler @ to_components(amplitudes / self.scale).T
