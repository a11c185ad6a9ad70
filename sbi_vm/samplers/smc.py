"""Tempered sequential Monte Carlo, followed by Markov moves until the draws have converged."""

import torch
from torch import Tensor

from sbi_vm.samplers.chains import Draws, next_beta, record, resample, sweep
from sbi_vm.samplers.mixture import Mixture, Phases
from sbi_vm.samplers.moves import Particles
from sbi_vm.samplers.target import Target

__all__ = ["sample_smc"]

_KEPT_SWEEPS = 8
_TEMPERING_STEPS, _FINAL_STEPS = 8, 24
_SETTLING_SWEEPS = 8
_THINNINGS = (1, 2, 4, 8, 16)


def _add_mode(
    target: Target, particles: Particles, mixture: Mixture, point: Tensor
) -> tuple[Particles, Mixture]:
    """Settle half of the particles around a point. Later moves between modes set its weight."""
    kept = particles[torch.arange(0, len(particles), 2)]
    spread = 0.3 * mixture.factors.norm(dim=-1).median()
    settlers = Particles.at(target, point + spread * torch.randn_like(kept.z), kept.step)
    own = Mixture.fit(mixture.phases, settlers.z, torch.ones(1, len(kept)), point.T)
    for _ in range(_SETTLING_SWEEPS):
        settlers = sweep(target, settlers, 1.0, own, _TEMPERING_STEPS, 1)
        own = own.refit(settlers.z, torch.ones(len(kept)))
    z = torch.cat([kept.z, settlers.z], 1)
    shares = torch.block_diag(mixture.log_terms(kept.z).softmax(0), torch.ones(1, len(kept)))
    both = Mixture.fit(mixture.phases, z, shares, torch.cat([mixture.means, own.means]))
    return Particles.at(target, z, torch.cat([kept.step, settlers.step])), both


@torch.no_grad()
def sample_smc(target: Target, num_particles: int = 512) -> Draws:
    """Draw from a posterior that may have several modes, funnels and free phases.

    The result holds eight draws per particle. They are taken further and further apart until
    every monitored quantity has `MIN_ESS` effective draws, or a limit is reached.
    """
    z = target.sample_prior(num_particles)
    particles = Particles.at(target, z, torch.full((num_particles,), 0.3))
    ones = torch.ones(num_particles)
    mixture = Mixture.fit(Phases(target.phase_groups), z, ones[None], z.T[:1])

    beta = 0.0
    while beta < 1:
        previous, beta = beta, next_beta(particles.log_likelihood, beta)
        weights = num_particles * ((beta - previous) * particles.log_likelihood).softmax(0)
        mixture = mixture.adapt(particles.z, weights)
        particles = sweep(target, particles[resample(weights)], beta, mixture, _TEMPERING_STEPS, 1)

    # A mode that the prior disfavours can die out before the likelihood has made its case.
    missed = target.better_maximum(particles.z[:, particles.log_likelihood.argmax(), None])
    if missed is not None:
        particles, mixture = _add_mode(target, particles, mixture, missed)

    particles, z = record(target, particles, mixture, 3, 1, _FINAL_STEPS)
    for thinning in _THINNINGS:
        for _ in range(2):
            mixture = mixture.adapt(z, torch.ones(z.shape[1]) * 2 * num_particles / z.shape[1])
        particles, z = record(target, particles, mixture, _KEPT_SWEEPS, thinning, _FINAL_STEPS)
        draws = Draws.of(target, z, mixture.modes(z))
        if draws.converged:
            break
    return draws
