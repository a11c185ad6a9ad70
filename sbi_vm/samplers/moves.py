"""Markov moves that leave prior × likelihood^β unchanged."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_vm.samplers.mixture import Mixture, per_label
from sbi_vm.samplers.target import Target

__all__ = ["Particles", "hamiltonian_move", "independent_move", "jump_move"]

_ACCEPTANCE = 0.7
# Labels follow a flattened mixture, so that trajectories can cross between touching components.
_LABEL_SHARPNESS = 0.25


@dataclass(frozen=True)
class Particles:
    """Points (columns), with their log densities and their leapfrog step sizes."""

    z: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    step: Tensor

    @classmethod
    def at(cls, target: Target, z: Tensor, step: Tensor) -> "Particles":
        return cls(z, *target.log_densities(z), step)

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Tensor) -> "Particles":
        return Particles(
            self.z[:, rows], self.log_prior[rows], self.log_likelihood[rows], self.step[rows]
        )

    def log_ratio(self, proposed: "Particles", beta: float) -> Tensor:
        change = proposed.log_likelihood - self.log_likelihood
        return proposed.log_prior - self.log_prior + beta * change

    def accept(self, proposed: "Particles", log_ratio: Tensor) -> "Particles":
        """The Metropolis step. A NaN ratio, from a diverged proposal, rejects."""
        taken = torch.rand(len(self)).log() < log_ratio
        return Particles(
            torch.where(taken, proposed.z, self.z),
            torch.where(taken, proposed.log_prior, self.log_prior),
            torch.where(taken, proposed.log_likelihood, self.log_likelihood),
            proposed.step,
        )


def _draw_labels(log_probabilities: Tensor) -> Tensor:
    return torch.multinomial(log_probabilities.softmax(0).T, 1)[:, 0]


def _on_slice(mixture: Mixture, z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each point on its component's slice, and the rotation that takes it back."""
    aligned, cos, sin = (per_label(part, labels) for part in mixture.phases.align(z, mixture.axes))
    return aligned, mixture.phases.spread(cos), mixture.phases.spread(sin)


def jump_move(target: Target, particles: Particles, beta: float) -> Particles:
    """One of the target's own proposals."""
    z, log_jacobian = target.propose_jump(particles.z)
    proposed = Particles.at(target, z, particles.step)
    return particles.accept(proposed, particles.log_ratio(proposed, beta) + log_jacobian)


def independent_move(
    target: Target, particles: Particles, beta: float, mixture: Mixture
) -> Particles:
    """A fresh draw from the mixture. This is what carries particles between modes."""
    log_terms = mixture.log_terms(particles.z)
    _, cos, sin = _on_slice(mixture, particles.z, _draw_labels(log_terms))
    draws, facing = mixture.sample(len(particles))
    z = mixture.phases.rotate(draws, cos, sin)
    proposed = Particles.at(target, z, particles.step)
    hastings = log_terms.logsumexp(0) - mixture.log_terms(z).logsumexp(0)
    return particles.accept(proposed, particles.log_ratio(proposed, beta) + hastings + facing.log())


def hamiltonian_move(
    target: Target, particles: Particles, beta: float, mixture: Mixture, max_steps: int
) -> Particles:
    """HMC on the slice of a randomly chosen component, with that component's covariance."""

    def label_log_probabilities(z: Tensor) -> Tensor:
        return (_LABEL_SHARPNESS * mixture.log_terms(z)).log_softmax(0)

    before = label_log_probabilities(particles.z)
    labels, order = _draw_labels(before).sort()
    start, before = particles[order], before[labels, order]
    counts = labels.bincount(minlength=len(mixture))
    sizes = counts.tolist()

    def label_mean(values: Tensor) -> Tensor:
        return (labels.bincount(values, len(mixture)) / counts)[labels]

    def times(matrices: Tensor, columns: Tensor) -> Tensor:
        return torch.cat(
            [m @ part for m, part in zip(matrices, columns.split(sizes, 1), strict=True)], 1
        )

    y, cos, sin = _on_slice(mixture, start.z, labels)
    along = mixture.axes[0][labels].permute(1, 2, 0).contiguous()
    base_step = label_mean(start.step.log()).exp()

    def evaluate(y: Tensor) -> tuple[Particles, Tensor, Tensor]:
        z = mixture.phases.rotate(y, cos, sin)
        log_prior, prior_force = target.log_prior(z)
        log_likelihood, likelihood_force = target.log_likelihood(z)
        force = mixture.phases.rotate(prior_force.add(likelihood_force, alpha=beta), cos, -sin)
        # A slice carries the circumference of each ring that it cuts.
        radius = (along * y).sum(1, keepdim=True)
        force += (along / radius).sum(0)
        state = Particles(z, log_prior, log_likelihood, base_step)
        return state, radius, times(mixture.factors.mT, force)

    # Jitter avoids resonances, and lets some trajectories through narrow regions.
    step = base_step * torch.empty_like(base_step).uniform_(-0.9, 0.3).exp()
    num_steps = min(max_steps, math.ceil(2.2 / float(base_step.quantile(0.25))))
    momentum = torch.randn_like(y)
    energy = momentum.square().sum(0) / 2
    _, start_radius, force = evaluate(y)
    for index in range(num_steps):
        momentum.addcmul_(force, step, value=1 if index else 0.5)
        y = y.addcmul(times(mixture.factors, momentum), step)
        end, radius, force = evaluate(y)
    momentum.addcmul_(force, step, value=0.5)

    # The logarithm also rejects a trajectory that has left the half of the slice it began in.
    log_ratio = (
        start.log_ratio(end, beta)
        + (radius / start_radius).log().sum((0, 1))
        + (energy - momentum.square().sum(0) / 2)
    )
    acceptance = label_mean(log_ratio.clamp(max=0).exp().nan_to_num())
    tuned = (base_step * torch.exp(1.5 * (acceptance - _ACCEPTANCE))).clamp(1e-3, 1.2)
    after = label_log_probabilities(end.z)[labels, torch.arange(len(labels))]
    end = Particles(end.z, end.log_prior, end.log_likelihood, tuned)
    return start.accept(end, log_ratio + after - before)[order.argsort()]
