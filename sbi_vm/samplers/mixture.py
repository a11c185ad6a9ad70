"""A Gaussian mixture that follows the particles, and sets the geometry of their moves.

A free phase stretches a posterior into a ring. Each component therefore turns every point to
face its own mean, and is Gaussian on that slice, which is flat however the points lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

__all__ = ["Mixture", "Phases", "per_label"]

_MAX_COMPONENTS = 8
_MIN_MEMBERS = 8


def per_label(values: Tensor, labels: Tensor) -> Tensor:
    """Column n of `values[labels[n]]`."""
    return values.gather(0, labels.expand(1, *values.shape[1:]))[0]


class Phases:
    """Independent phase rotations of groups of complex components."""

    def __init__(self, group_sizes: Sequence[int]) -> None:
        self.group = torch.arange(len(group_sizes)).repeat_interleave(torch.tensor(group_sizes))
        self._masks = torch.nn.functional.one_hot(self.group).T.repeat(1, 2)

    def axes(self, means: Tensor) -> Tensor:
        """Unit vectors along each group of each mean, then along i times it: (2, K, G, d)."""
        along = torch.nn.functional.normalize(means[:, None] * self._masks, dim=-1)
        real, imag = along.chunk(2, -1)
        return torch.stack([along, torch.cat([-imag, real], -1)])

    def spread(self, per_group: Tensor) -> Tensor:
        """One row for each complex component, from one for each group."""
        return per_group.index_select(-2, self.group)

    @staticmethod
    def rotate(z: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        real, imag = z.chunk(2, -2)
        return torch.cat([cos * real - sin * imag, sin * real + cos * imag], -2)

    def align(self, z: Tensor, axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z turned to face each mean, with the cosine and sine of each group's turn undone."""
        overlap = axes @ z
        cos, sin = overlap / torch.hypot(*overlap).clamp(min=1e-30)
        return self.rotate(z, self.spread(cos), -self.spread(sin)), cos, sin


@dataclass(frozen=True)
class Mixture:
    """Components along the first axis. `factors` map white noise onto each slice."""

    phases: Phases
    log_weights: Tensor
    means: Tensor
    axes: Tensor
    factors: Tensor
    whiteners: Tensor

    def __len__(self) -> int:
        return len(self.means)

    @classmethod
    def fit(cls, phases: Phases, z: Tensor, shares: Tensor, means: Tensor) -> "Mixture":
        """One M step. `shares[k, n]` is the weight that point n gives to component k."""
        members = shares.sum(1)
        kept = members >= members.max().clamp(max=_MIN_MEMBERS)
        shares, members = shares[kept] / members[kept, None], members[kept, None, None]
        aligned, cos, sin = phases.align(z, phases.axes(means[kept]))
        # The prior may care about the phases between groups, so keep them typical.
        between = torch.complex(cos, sin) * torch.complex(cos, -sin)[:, :1]
        turn = phases.spread((between * shares[:, None]).sum(-1, keepdim=True).angle())
        means = phases.rotate(aligned @ shares[..., None], turn.cos(), turn.sin())[..., 0]

        axes = phases.axes(means)
        centred = phases.align(z, axes)[0] - means[..., None]
        covariance = ((centred * shares[:, None]) @ centred.mT).double()
        identity = torch.eye(len(z), dtype=torch.float64)
        # Few members give a singular covariance, and rounding can make it indefinite.
        variances = covariance.diagonal(dim1=1, dim2=2)[..., None, None]
        scarcity = variances.median(1).values * (len(z) / members) ** 2 / 100
        covariance += (scarcity + 1e-6 * variances.sum(1) + 1e-12) * identity
        across = torch.nn.functional.normalize(axes[1].double(), dim=-1)
        off_slice = across.mT @ across
        on_slice = identity - off_slice
        cholesky = torch.linalg.cholesky(on_slice @ covariance @ on_slice + off_slice)
        whiteners = torch.linalg.solve_triangular(cholesky, identity, upper=False)
        log_weights = (members / members.sum()).log().flatten()
        return cls(phases, log_weights, means, axes, (on_slice @ cholesky).to(z), whiteners.to(z))

    def log_terms(self, z: Tensor) -> Tensor:
        """Each component's term in the density of the rings through z, up to a constant."""
        aligned = self.phases.align(z, self.axes)[0]
        distance = (self.whiteners @ (aligned - self.means[..., None])).square().sum(1)
        log_scale = self.whiteners.diagonal(dim1=1, dim2=2).log().sum(1)
        log_circumference = (self.axes[0] @ aligned).clamp(min=1e-30).log().sum(1)
        return (self.log_weights + log_scale)[:, None] - distance / 2 - log_circumference

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws, and whether each lies on the half of its slice that `log_terms` describes."""
        labels = torch.multinomial(self.log_weights.exp(), count, replacement=True)
        every = self.means[..., None] + self.factors @ torch.randn(self.means.shape[1], count)
        return per_label(every, labels), (per_label(self.axes[0] @ every, labels) > 0).all(0)

    def refit(self, z: Tensor, weights: Tensor, iterations: int = 1) -> "Mixture":
        mixture = self
        for _ in range(iterations):
            shares = mixture.log_terms(z).softmax(0) * weights
            mixture = Mixture.fit(self.phases, z, shares, mixture.means)
        return mixture

    def adapt(self, z: Tensor, weights: Tensor) -> "Mixture":
        """Refit to weighted points, with one component more or fewer if the fit pays for it."""
        current = self.refit(z, weights)
        log_terms = current.log_terms(z)
        candidates = [current]
        if len(current) < _MAX_COMPONENTS:
            candidates.append(
                current._split(z, log_terms.softmax(0) * weights).refit(z, weights, 2)
            )
        if len(current) > 1:
            kept = torch.arange(len(current)) != torch.randint(len(current), ())
            shares = log_terms[kept].softmax(0) * weights
            candidates.append(Mixture.fit(self.phases, z, shares, current.means[kept]))
        cost = len(z) * (len(z) + 3) / 2
        return max(
            candidates, key=lambda m: float(m.log_terms(z).logsumexp(0) @ weights) - cost * len(m)
        )

    def _split(self, z: Tensor, shares: Tensor) -> "Mixture":
        """Cut a component in two across its longest axis. Large, wide ones are chosen most."""
        spread = self.log_weights.exp() * self.factors.square().sum((1, 2))
        chosen = int(torch.multinomial(spread.sqrt(), 1))
        centred = self.phases.align(z, self.axes)[0][chosen] - self.means[chosen, :, None]
        longest = torch.linalg.eigh(self.factors[chosen] @ self.factors[chosen].T)[1][:, -1]
        far_half = shares[chosen] * (longest @ centred > 0)
        shares = torch.cat([shares, far_half[None]])
        shares[chosen] -= far_half
        return Mixture.fit(self.phases, z, shares, torch.cat([self.means, self.means[[chosen]]]))

    def modes(self, z: Tensor) -> Tensor:
        """Each point's mode, from 0 for the heaviest. Overlapping components form one mode."""
        shares = self.log_terms(z).softmax(0)
        overlap = shares @ shares.T / shares.sum(1, keepdim=True).clamp(min=1)
        count, merged = connected_components((overlap > 0.01).numpy(), directed=False)
        labels = torch.from_numpy(merged).long()[shares.argmax(0)]
        return labels.bincount(minlength=count).argsort(descending=True).argsort()[labels]
