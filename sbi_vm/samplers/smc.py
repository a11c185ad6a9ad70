"""Tempered sequential Monte Carlo, followed by Markov moves until the draws have converged."""

from dataclasses import dataclass

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor

from sbi_vm.samplers.mixture import Mixture, Phases
from sbi_vm.samplers.moves import Particles, hamiltonian_move, independent_move, jump_move
from sbi_vm.samplers.target import Target

__all__ = ["CHAINS", "SMCResult", "sample_smc"]

CHAINS = 4
_KEPT_SWEEPS = 8
_SURVIVING_FRACTION = 0.6
_MAX_RHAT = 1.02
_TEMPERING_STEPS, _FINAL_STEPS = 8, 24
_SETTLING_SWEEPS = 8
_THINNINGS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class SMCResult:
    """Draws (columns), ordered so that `CHAINS` equal parts are chains in ArviZ's sense.

    Attributes:
        mode: each draw's mode, from 0 for the heaviest.
        ess, rhat: the worst over the monitored quantities.
    """

    draws: Tensor
    log_likelihood: Tensor
    mode: Tensor
    ess: float
    rhat: float
    converged: bool


def _next_beta(log_likelihood: Tensor, beta: float) -> float:
    """The largest step that keeps enough of the effective sample."""
    steps = (1 - beta) * torch.logspace(-12, 0, 240, dtype=torch.float64)
    weights = (steps[:, None] * log_likelihood).softmax(1)
    allowed = int((weights.square().sum(1) * len(log_likelihood) < 1 / _SURVIVING_FRACTION).sum())
    return 1.0 if allowed == len(steps) else beta + float(steps[max(allowed - 1, 0)])


def _resample(weights: Tensor) -> Tensor:
    """Systematic resampling, for weights with mean one. Copies stay next to each other."""
    positions = torch.arange(len(weights)) + torch.rand(())
    return torch.searchsorted(weights.cumsum(0), positions).clamp(max=len(weights) - 1)


def _reweight(log_weights: Tensor) -> Tensor:
    """Indices that apply the weights, or as much of them as the draws can carry."""
    if not log_weights.any():
        return torch.arange(len(log_weights))
    log_weights = log_weights.double()
    return _resample(len(log_weights) * (_next_beta(log_weights, 0) * log_weights).softmax(0))


def _sweep(
    target: Target, particles: Particles, beta: float, mixture: Mixture, max_steps: int, jumps: int
) -> Particles:
    for _ in range(jumps):
        particles = jump_move(target, particles, beta)
    particles = hamiltonian_move(target, particles, beta, mixture, max_steps)
    particles = jump_move(target, particles, beta)
    return independent_move(target, particles, beta, mixture)


def _record(
    target: Target, particles: Particles, mixture: Mixture, sweeps: int, thinning: int
) -> tuple[Particles, Tensor, Tensor]:
    """The last state, then draws and their log likelihoods, ordered by particle."""
    # Slow mixing is mostly due to the funnels, which the jumps cross.
    history, jumps = [], 1 if thinning == 1 else 6
    for _ in range(sweeps):
        for _ in range(thinning):
            particles = _sweep(target, particles, 1.0, mixture, _FINAL_STEPS, jumps)
        history.append(particles)
    draws = torch.stack([state.z for state in history], -1).flatten(1)
    return particles, draws, torch.stack([s.log_likelihood for s in history], -1).flatten()


def _add_mode(
    target: Target, particles: Particles, mixture: Mixture, point: Tensor
) -> tuple[Particles, Mixture]:
    """Settle half of the particles around a point. Later moves between modes set its weight."""
    kept = particles[torch.arange(0, len(particles), 2)]
    spread = 0.3 * mixture.factors.norm(dim=-1).median()
    settlers = Particles.at(target, point + spread * torch.randn_like(kept.z), kept.step)
    own = Mixture.fit(mixture.phases, settlers.z, torch.ones(1, len(kept)), point.T)
    for _ in range(_SETTLING_SWEEPS):
        settlers = _sweep(target, settlers, 1.0, own, _TEMPERING_STEPS, 1)
        own = own.refit(settlers.z, torch.ones(len(kept)))
    z = torch.cat([kept.z, settlers.z], 1)
    shares = torch.block_diag(mixture.log_terms(kept.z).softmax(0), torch.ones(1, len(kept)))
    both = Mixture.fit(mixture.phases, z, shares, torch.cat([mixture.means, own.means]))
    return Particles.at(target, z, torch.cat([kept.step, settlers.step])), both


def _convergence(quantities: Tensor) -> tuple[float, float]:
    chains = quantities.T.reshape(quantities.shape[1], CHAINS, -1).double().numpy()
    ess, rhat = array_stats.ess(chains, method="mean"), array_stats.rhat(chains, method="split")
    return float(np.min(ess)), float(np.max(rhat))


@torch.no_grad()
def sample_smc(target: Target, num_particles: int = 512, min_ess: float = 1000) -> SMCResult:
    """Draw from a posterior that may have several modes, funnels and free phases.

    The result holds eight draws per particle. They are taken further and further apart until
    every monitored quantity has `min_ess` effective draws, or a limit is reached.
    """
    z = target.sample_prior(num_particles)
    particles = Particles.at(target, z, torch.full((num_particles,), 0.3))
    ones = torch.ones(num_particles)
    mixture = Mixture.fit(Phases(target.phase_groups), z, ones[None], z.T[:1])

    beta = 0.0
    while beta < 1:
        previous, beta = beta, _next_beta(particles.log_likelihood, beta)
        weights = num_particles * ((beta - previous) * particles.log_likelihood).softmax(0)
        mixture = mixture.adapt(particles.z, weights)
        particles = _sweep(
            target, particles[_resample(weights)], beta, mixture, _TEMPERING_STEPS, 1
        )

    # A mode that the prior disfavours can die out before the likelihood has made its case.
    missed = target.better_maximum(particles.z[:, particles.log_likelihood.argmax(), None])
    if missed is not None:
        particles, mixture = _add_mode(target, particles, mixture, missed)

    particles, draws, _ = _record(target, particles, mixture, 3, 1)
    for thinning in _THINNINGS:
        for _ in range(2):
            mixture = mixture.adapt(
                draws, torch.ones(draws.shape[1]) * 2 * num_particles / draws.shape[1]
            )
        particles, draws, log_likelihood = _record(
            target, particles, mixture, _KEPT_SWEEPS, thinning
        )
        kept = _reweight(target.log_remainder(draws))
        draws, log_likelihood = draws[:, kept], log_likelihood[kept]
        ess, rhat = _convergence(target.monitor(draws))
        converged = ess >= min_ess and rhat <= _MAX_RHAT
        if converged:
            break
    return SMCResult(draws, log_likelihood, mixture.modes(draws), ess, rhat, converged)
