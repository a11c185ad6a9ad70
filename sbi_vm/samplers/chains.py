"""Running many short Markov chains at once, and judging their draws."""

from dataclasses import dataclass

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor

from sbi_vm.samplers.mixture import Mixture
from sbi_vm.samplers.moves import Particles, hamiltonian_move, independent_move, jump_move
from sbi_vm.samplers.target import Target

__all__ = ["CHAINS", "MIN_ESS", "Draws", "next_beta", "record", "resample", "sweep"]

CHAINS = 4
MIN_ESS = 1000
_SURVIVING_FRACTION = 0.6
_MAX_RHAT = 1.02


@dataclass(frozen=True)
class Draws:
    """Draws (columns), ordered so that `CHAINS` equal parts are chains in ArviZ's sense.

    Attributes:
        mode: each draw's mode, from 0 for the heaviest.
        ess, rhat: the worst over the monitored quantities.
    """

    z: Tensor
    mode: Tensor
    ess: float
    rhat: float
    converged: bool

    @classmethod
    def of(cls, target: Target, z: Tensor, mode: Tensor) -> "Draws":
        """Judge draws from the target."""
        ess, rhat = _convergence(target.monitor(z))
        return cls(z, mode, ess, rhat, ess >= MIN_ESS and rhat <= _MAX_RHAT)


def next_beta(log_likelihood: Tensor, beta: float) -> float:
    """The largest step that keeps enough of the effective sample."""
    steps = (1 - beta) * torch.logspace(-12, 0, 240, dtype=torch.float64)
    weights = (steps[:, None] * log_likelihood).softmax(1)
    allowed = int((weights.square().sum(1) * len(log_likelihood) < 1 / _SURVIVING_FRACTION).sum())
    return 1.0 if allowed == len(steps) else beta + float(steps[max(allowed - 1, 0)])


def resample(weights: Tensor, count: int | None = None) -> Tensor:
    """Stratified resampling, for weights with mean one. Copies stay next to each other."""
    count = count or len(weights)
    positions = (torch.arange(count, dtype=weights.dtype) + torch.rand(count)) * (
        len(weights) / count
    )
    return torch.searchsorted(weights.cumsum(0), positions).clamp(max=len(weights) - 1)


def sweep(
    target: Target, particles: Particles, beta: float, mixture: Mixture, max_steps: int, jumps: int
) -> Particles:
    for _ in range(jumps):
        particles = jump_move(target, particles, beta)
    particles = hamiltonian_move(target, particles, beta, mixture, max_steps)
    particles = jump_move(target, particles, beta)
    return independent_move(target, particles, beta, mixture)


def record(
    target: Target, particles: Particles, mixture: Mixture, sweeps: int, thinning: int, steps: int
) -> tuple[Particles, Tensor]:
    """The last state, and draws ordered by particle."""
    # Slow mixing is mostly due to the funnels, which the jumps cross.
    history, jumps = [], 1 if thinning == 1 else 6
    for _ in range(sweeps):
        for _ in range(thinning):
            particles = sweep(target, particles, 1.0, mixture, steps, jumps)
        history.append(particles.z)
    return particles, torch.stack(history, -1).flatten(1)


def _convergence(quantities: Tensor) -> tuple[float, float]:
    chains = quantities.T.reshape(quantities.shape[1], CHAINS, -1).double().numpy()
    ess, rhat = array_stats.ess(chains, method="mean"), array_stats.rhat(chains, method="split")
    return float(np.min(ess)), float(np.max(rhat))
