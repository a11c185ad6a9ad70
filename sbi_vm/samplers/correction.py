"""Turning nearly right draws into exact ones."""

from dataclasses import dataclass
from typing import Literal

import torch
from arviz_stats.base import array_stats
from torch import Tensor

from sbi_vm.samplers.chains import Draws, record, resample, sweep
from sbi_vm.samplers.mixture import Mixture, Phases
from sbi_vm.samplers.moves import Particles
from sbi_vm.samplers.target import Target

__all__ = ["Corrected", "ImportanceCheck", "correct"]

_KEPT_SWEEPS = 4
_PROPOSALS_PER_DRAW = 2
_STEPS = 8
_THINNINGS = (1, 2, 4)
_ADAPTATIONS = 10
# Stricter than the usual 0.7, because widths are wanted as well as means.
_SAFE_PARETO_K, _MIN_EFFICIENCY = 0.5, 0.3
_MAX_MEMORY, _MAX_DRIFT = 0.5, 0.16


@dataclass(frozen=True)
class ImportanceCheck:
    """How well draws fit a posterior: their weights' effective fraction, and tail index."""

    efficiency: float
    pareto_k: float

    @classmethod
    def of(cls, log_weights: Tensor) -> "ImportanceCheck":
        log_weights = log_weights.double().nan_to_num(-torch.inf)
        log_weights = (log_weights - log_weights.max()).clamp(min=-500)
        efficiency = 1 / float(log_weights.softmax(0).square().sum()) / len(log_weights)
        # ArviZ takes the negated log weights.
        return cls(efficiency, float(array_stats.psislw(-log_weights.numpy())[1]))


@dataclass(frozen=True)
class Corrected:
    """`draws` is None if neither way was enough."""

    draws: Draws | None
    way: Literal["weights", "moves"]
    check: ImportanceCheck


def _mixture_of(target: Target, z: Tensor) -> Mixture:
    ones = torch.ones(z.shape[1])
    mixture, refusals = Mixture.fit(Phases(target.phase_groups), z, ones[None], z.T[:1]), 0
    for _ in range(_ADAPTATIONS):
        size, mixture = len(mixture), mixture.adapt(z, ones)
        refusals += len(mixture) <= size
        if refusals >= min(size, 2):
            break
    return mixture


def _has_settled(start: Tensor, first: Tensor, last: Tensor) -> bool:
    """Whether chains have forgotten their start, and their ends no longer drift."""
    # Signs can be forgotten long before sizes are.
    start, first, last = (torch.cat([part, part.abs()], 1) for part in (start, first, last))
    start, first, last = ((part - last.mean(0)) / last.std(0) for part in (start, first, last))
    memory, drift = (start * last).mean(0) / start.std(0), first.mean(0)
    return bool(memory.max() < _MAX_MEMORY and drift.abs().max() < _MAX_DRIFT)


@torch.no_grad()
def correct(target: Target, z: Tensor) -> Corrected:
    """Four draws from the target for each column of z, which must visit all of its modes.

    A Gaussian mixture fitted to z has a cheap density, so importance weights come first. Where
    they are too uneven, each column starts a Markov chain.
    """
    mixture, count = _mixture_of(target, z), _KEPT_SWEEPS * z.shape[1]

    def log_weight(points: Tensor) -> Tensor:
        log_target = target.log_prior(points)[0] + target.log_likelihood(points)[0]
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
            draws = Draws.of(target, proposed[:, chosen], mixture)
            if draws.converged:
                return Corrected(draws, "weights", check)

    particles, start = Particles.at(target, z, torch.full_like(z[0], 0.35)), target.monitor(z)
    particles = sweep(target, particles, 1.0, mixture, _STEPS, 1)
    for thinning in _THINNINGS:
        particles, z = record(target, particles, mixture, _KEPT_SWEEPS, thinning, _STEPS * thinning)
        if _has_settled(start, target.monitor(z[:, ::_KEPT_SWEEPS]), target.monitor(particles.z)):
            draws = Draws.of(target, z, mixture)
            if draws.converged:
                return Corrected(draws, "moves", check)
        for _ in range(2):
            mixture = mixture.adapt(z, torch.full_like(z[0], 0.5))
    return Corrected(None, "moves", check)
