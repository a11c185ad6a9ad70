"""The exact posterior of the amplitudes, for any likelihood."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.amplitudes.likelihoods import GaussianLikelihood, Likelihood
from sbi_vm.priors.amplitude import AmplitudePrior, PriorKind
from sbi_vm.priors.blocks import HIERARCHY, membership
from sbi_vm.samplers import sample_smc
from sbi_vm.simulators.vector_meson.amplitudes import from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import (
    fix_gauge,
    from_phase_basis,
    phase_groups,
    rotate_recoil,
    to_phase_basis,
)
from sbi_vm.simulators.vector_meson.intensity import bilinears_by_column

__all__ = ["ExactPosterior", "GoodnessOfFit", "exact_posterior", "scale_free_prior"]

# Where the data leave the norm free, it is held near 1. The priors keep norm and shape independent.
_NORM_TOLERANCE = 0.03
_SEARCH_STARTS, _SEARCH_STEPS = 24, 100
_CLEARLY_BETTER = 2.0  # in log likelihood


@dataclass(frozen=True)
class GoodnessOfFit:
    chi2: float
    degrees_of_freedom: int

    @property
    def p_value(self) -> float:
        """NaN if there are no more measurements than parameters."""
        return float(chi2.sf(self.chi2, self.degrees_of_freedom))


@dataclass(frozen=True)
class ExactPosterior:
    """Gauge-fixed draws `theta`, and the checks of `SMCResult`.

    If the likelihood has no scale, only the direction of each draw has a meaning.
    """

    likelihood: Likelihood
    theta: Tensor
    mode: Tensor
    ess: float
    rhat: float
    converged: bool
    goodness: GoodnessOfFit | None


def scale_free_prior(
    likelihood: Likelihood, kind: PriorKind = "hierarchical", t_prime: float | None = None
) -> AmplitudePrior:
    """A prior that says nothing about the overall size, near the size that the data show."""
    scale = (likelihood.scale or 1) * (3 if kind == "box" else 1)
    return AmplitudePrior(likelihood.tier.name, kind, scale, t_prime, concentration=1)


class _AmplitudeTarget:
    """Prior and likelihood in the sampler's terms: the phase basis, in units of the scale."""

    def __init__(self, likelihood: Likelihood, prior: AmplitudePrior) -> None:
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
        # Unpolarized beams and targets cannot see conjugation, and the rest see it weakly.
        imaginary = torch.arange(size) % 2
        unnatural = blocks[1]
        flips = torch.stack(
            [imaginary, unnatural * imaginary, (1 - unnatural) * imaginary, unnatural]
        )
        self._unnatural = torch.tensor(["_U" in name for name in self.tier.component_names])
        self._reflections = 1 - 2 * flips.T

    def sample_prior(self, count: int) -> Tensor:
        return self._to_sampler @ (self.density.sample(count) / self.scale).float()

    def log_prior(self, z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.density.value_and_gradient(self._to_prior @ z)
        return value, self._to_prior.T @ gradient

    def log_likelihood(self, z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.likelihood.of_columns(z)
        if self.likelihood.scale is not None:
            return value, gradient
        squared_norm = z.square().sum(0)
        pull = squared_norm.log() / (2 * _NORM_TOLERANCE)
        return value - pull**2 / 2, gradient - z * (pull / (_NORM_TOLERANCE * squared_norm))

    def log_remainder(self, z: Tensor) -> Tensor:
        return self.likelihood.remainder(bilinears_by_column(z, self.tier))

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
            turned = to_components(rotate_recoil(from_components(original.T), angle)).T
            # Where U is tiny, its prior allows only a turn that leaves it behind.
            left_behind = self._unnatural[:, None] & (torch.rand(count) < 0.6)
            components = torch.where(turn, torch.where(left_behind, original, turned), components)
            log_factor = log_factor * ~turn
        return self._to_sampler @ components, log_factor.sum(0)

    def monitor(self, z: Tensor) -> Tensor:
        amplitudes = from_phase_basis(torch.complex(*z.double().T.chunk(2, -1)))
        return self.scale * self.tier.parameters(fix_gauge(amplitudes, self.tier))


def exact_posterior(
    likelihood: Likelihood,
    prior: AmplitudePrior | None = None,
    test: GaussianLikelihood | None = None,
    num_particles: int = 512,
) -> ExactPosterior:
    """Sample prior × likelihood.

    Args:
        prior: `scale_free_prior(likelihood)` by default.
        test: the likelihood whose minimum χ² measures the goodness of fit.
    """
    prior = prior or scale_free_prior(likelihood)
    if prior.tier != likelihood.tier:
        raise ValueError(f"These data need a prior of the {likelihood.tier.name} tier.")
    target = _AmplitudeTarget(likelihood, prior)
    result = sample_smc(target, num_particles)
    goodness = None
    if test is not None:
        by_mode = [
            result.log_likelihood.where(result.mode == m, -math.inf) for m in result.mode.unique()
        ]
        _, best = test.maximize(result.draws[:, torch.stack(by_mode).argmax(1)])
        goodness = GoodnessOfFit(-2 * best, test.degrees_of_freedom)
    return ExactPosterior(
        likelihood,
        target.monitor(result.draws),
        result.mode,
        result.ess,
        result.rhat,
        result.converged,
        goodness,
    )
