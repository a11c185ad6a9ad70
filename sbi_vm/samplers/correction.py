"""Turning nearly right draws into exact ones."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from arviz_stats.base import array_stats
from torch import Tensor

from sbi_vm.samplers.chains import Draws, resample, sweep
from sbi_vm.samplers.mixture import Mixture, Phases
from sbi_vm.samplers.moves import Particles
from sbi_vm.samplers.target import Target

__all__ = ["Corrected", "ImportanceCheck", "correct"]

_KEPT_SWEEPS = 4
_PROPOSALS_PER_DRAW = 2
_STEPS = 8
_QUICK_SWEEPS, _MOST_SWEEPS = 5, 24
_ADAPTATIONS = 10
# Stricter than the usual 0.7, because widths are wanted as well as means.
_SAFE_PARETO_K, _MIN_EFFICIENCY = 0.5, 0.5
# A correlation, and two shifts in units of the posterior's width.
_MAX_MEMORY, _MAX_BIAS, _MAX_DRIFT = 0.65, 0.08, 0.16


@dataclass(frozen=True)
class ImportanceCheck:
    """How well draws fit a posterior: their weights' effective fraction, and tail index."""

    efficiency: float
    pareto_k: float

    @classmethod
    def of(cls, log_weights: Tensor) -> "ImportanceCheck":
        log_weights = log_weights.double().nan_to_num(-torch.inf)
        log_weights = (log_weights - log_weights.max()).clamp(min=-500)
        # ArviZ takes the negated log weights.
        smoothed, pareto_k = array_stats.psislw(-log_weights.numpy())
        weights = torch.from_numpy(smoothed).softmax(0)
        return cls(1 / float(weights.square().sum()) / len(weights), float(pareto_k))


@dataclass(frozen=True)
class Corrected:
    """`draws` is None if neither way was enough."""

    draws: Draws | None
    way: Literal["weights", "moves"]
    check: ImportanceCheck


def _mixture_of(target: Target, z: Tensor) -> Mixture:
    ones = torch.ones(z.shape[1])
    mixture = Mixture.fit(Phases(target.phase_groups), z, ones[None], z.T[:1])
    for _ in range(_ADAPTATIONS):
        size, mixture = len(mixture), mixture.adapt(z, ones)
        if len(mixture) <= size:
            break
    return mixture


def _traits(target: Target, particles: Particles) -> Tensor:
    """Signs can be forgotten long before sizes are, and log densities see all widths at once."""
    monitored = target.monitor(particles.z)
    densities = torch.stack([particles.log_likelihood, particles.log_prior], 1)
    return torch.cat([monitored, monitored.abs(), densities], 1)


def _has_settled(start: Tensor, kept: Sequence[Tensor], age: int) -> bool:
    """Whether the chains have forgotten enough of their start, given how wrong it was.

    Args:
        age: the number of sweeps from the start to the last kept state.
    """
    mean, sd = kept[-1].mean(0), kept[-1].std(0).clamp(min=1e-12)
    start, states = (start - mean) / sd, (torch.stack(list(kept)) - mean) / sd
    centred = (start - start.mean(0)) / start.std(0).clamp(min=1e-12)
    # A start that lacks a lobe is soon forgotten, although the chains only slowly leak into it.
    per_step = (states[0] * states[-1]).mean(0).clamp(0, 1) ** (1 / (len(kept) - 1))
    ages = torch.arange(age - len(kept) + 1, age + 1)[:, None]
    memory = torch.maximum((centred * states).mean(1), per_step**ages)
    bias = start.mean(0) * memory.mean(0) / (1 - memory[-1])
    drift = states[0].mean(0)
    return bool(
        memory[-1].max() < _MAX_MEMORY
        and bias.abs().max() < _MAX_BIAS
        and drift.abs().max() < _MAX_DRIFT
    )


@torch.no_grad()
def correct(target: Target, z: Tensor) -> Corrected:
    """Four draws from the target for each column of z, which must visit all of its modes.

    A Gaussian mixture fitted to z has a cheap density, so importance weights come first. Where
    they are too uneven, each column starts a Markov chain.
    """
    mixture, count = _mixture_of(target, z), _KEPT_SWEEPS * z.shape[1]

    def log_weight(points: Tensor) -> Tensor:
        log_target = sum(target.log_densities(points))
        return log_target - mixture.log_terms(points).logsumexp(0)

    def propose(size: int) -> tuple[Tensor, Tensor]:
        points, facing = mixture.sample(size)
        return points, (log_weight(points) + facing.log()).double().nan_to_num(-torch.inf)

    _, probe = propose(z.shape[1])
    # Tails that the mixture misses never show in its own draws, but z has them.
    in_tails = float(torch.exp(probe.logsumexp(0) - log_weight(z).logsumexp(0)))
    check = ImportanceCheck.of(probe)
    if min(check.efficiency, in_tails) > _MIN_EFFICIENCY:
        proposed, log_weights = propose(_PROPOSALS_PER_DRAW * count)
        check = ImportanceCheck.of(log_weights)
        chosen = resample(len(log_weights) * log_weights.softmax(0), count)
        if check.pareto_k < _SAFE_PARETO_K:
            draws = Draws.of(target, proposed[:, chosen], mixture.modes(proposed[:, chosen]))
            if draws.converged:
                return Corrected(draws, "weights", check)

    particles = Particles.at(target, z, torch.full_like(z[0], 0.35))
    start = _traits(target, particles)
    kept: deque[tuple[Tensor, Tensor]] = deque(maxlen=_KEPT_SWEEPS)
    for age in range(1, _MOST_SWEEPS + 1):
        # Slow mixing is mostly due to the funnels, which the jumps cross.
        steps, jumps = (_STEPS, 1) if age <= _QUICK_SWEEPS else (2 * _STEPS, 4)
        particles = sweep(target, particles, 1.0, mixture, steps, jumps)
        kept.append((particles.z, _traits(target, particles)))
        points, traits = zip(*kept, strict=True)
        if age >= _KEPT_SWEEPS and _has_settled(start, traits, age):
            z = torch.stack(points, -1).flatten(1)
            draws = Draws.of(target, z, mixture.modes(z))
            if draws.converged:
                return Corrected(draws, "moves", check)
        if age % _QUICK_SWEEPS == 0:
            z = torch.cat(points, 1)
            mixture = mixture.adapt(z, torch.full_like(z[0], 0.5))
    return Corrected(None, "moves", check)
