"""The best fit to an estimate of the bilinears, and coordinates in which the posterior is simple.

Leading axes are (experiment, observation): observations of one experiment share a precision,
which makes the heavy steps plain matrix products.
"""

from dataclasses import dataclass, fields
from functools import cache

import torch
from torch import Tensor

from sbi_vm.priors.blocks import HIERARCHY, membership
from sbi_vm.simulators.vector_meson.amplitudes import Tier, from_components, to_components
from sbi_vm.simulators.vector_meson.gauge import fix_gauge, reflections
from sbi_vm.simulators.vector_meson.intensity import bilinears

__all__ = ["LocalFit", "Measurement"]

_NATURAL = 9  # the parameters of the five T amplitudes, which come first
_UNNATURAL = slice(9, 16)
_ITERATIONS = 14


@cache
def _forms(tier: Tier) -> Tensor:
    """Q, with c = a Q a for the components a. Axes are (component, component, bilinear)."""
    unit = from_components(torch.eye(2 * tier.num_amplitudes))
    return (bilinears(unit[:, None] + unit, tier) - bilinears(unit[:, None] - unit, tier)) / 4


@cache
def _blocks(tier: Tier) -> Tensor:
    members = membership(tier, HIERARCHY).float()
    return members[members.any(1)]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1)


class Measurement:
    """Whitened estimates `observed` of D c, for each experiment's `root` D."""

    def __init__(self, tier: Tier, root: Tensor, observed: Tensor) -> None:
        self.tier, self.root, self.observed = tier, root, observed
        self._size = 2 * tier.num_amplitudes
        forms = _forms(tier).to(root)
        self.forms = (forms.flatten(0, 1) @ root.mT).view(len(root), self._size, -1)
        self.strength = root.square().sum((1, 2))[:, None, None] / root.shape[-1]
        self._blocks = _blocks(tier).to(root)

    def linearize(self, a: Tensor) -> tuple[Tensor, Tensor]:
        """The residual at the components a, and the Jacobian of the prediction."""
        half = (a @ self.forms).unflatten(-1, (self._size, -1))
        return self.observed - (a[..., None, :] @ half)[..., 0, :], half.add_(half)

    def predict(self, amplitudes: Tensor) -> Tensor:
        """For amplitudes with any further leading axes."""
        return torch.einsum("...gbj,gkj->...gbk", bilinears(amplitudes, self.tier), self.root)

    def log_likelihood(self, amplitudes: Tensor) -> Tensor:
        return -(self.observed - self.predict(amplitudes)).square().sum(-1) / 2

    def ridge(self, a: Tensor, curvature: Tensor) -> Tensor:
        """The precision of a Gaussian stand-in for the hierarchical prior, near a."""
        # A block that enters only through its square is still bounded, at fourth order.
        spread = 1 / (curvature + 8 * self.strength.sqrt())
        return (self._blocks.sum(1) / ((a.square() + spread) @ self._blocks.T)) @ self._blocks

    def spectral_start(self) -> Tensor:
        """Roughly the leading eigenvector of the estimate, seen as a matrix of products."""
        forms = _forms(self.tier).to(self.root)
        gram = self.root @ (forms.flatten(0, 1).T @ forms.flatten(0, 1)) @ self.root.mT
        gram.diagonal(dim1=1, dim2=2).add_(1e-3 * self.strength[:, 0] + 10)
        dual = torch.linalg.solve(gram, self.observed.mT).mT
        matrix = dual @ self.forms.view(len(dual), -1, dual.shape[-1]).mT
        matrix = matrix.unflatten(-1, (self._size, -1))
        a = (self._blocks[0] * torch.arange(1, self._size + 1).to(dual).sin()).expand_as(
            matrix[..., 0]
        )
        for _ in range(8):
            a = torch.nn.functional.normalize((matrix @ a[..., None])[..., 0] + 0.05 * a, dim=-1)
        # Zero is a saddle point for the small blocks.
        return 0.9 * a + 0.08 * (1 - self._blocks[0]) * torch.arange(self._size).to(a).cos()

    def descend(self, a: Tensor, iterations: int = _ITERATIONS) -> Tensor:
        """Levenberg-Marquardt from the components a, towards a maximum of the posterior."""
        residual, jacobian = self.linearize(a)
        damping = (0.03 * self.strength).expand(*a.shape[:-1], 1)
        for step in range(iterations):
            if step == iterations // 2:
                a = self._best_reflection(a)
                residual, jacobian = self.linearize(a)
            hessian = jacobian @ jacobian.mT
            diagonal = hessian.diagonal(dim1=-2, dim2=-1)
            # The prior joins late, or it would hold a large block at its saddle point.
            ridge = self.ridge(a, diagonal) * (step > iterations // 3)
            diagonal += ridge + damping + 1e-5 * self.strength
            gradient = (jacobian @ residual[..., None]) - (ridge * a)[..., None]
            trial = a + torch.linalg.solve_ex(hessian, gradient).result[..., 0]
            new_residual, new_jacobian = self.linearize(trial)
            gain = _dot(residual - new_residual, residual + new_residual)
            worse = ~(gain + _dot(ridge, a.square() - trial.square()) > 0)
            trial[worse], new_residual[worse] = a[worse], residual[worse]
            new_jacobian[worse] = jacobian[worse]
            a, residual, jacobian = trial, new_residual, new_jacobian
            damping = torch.where(worse[..., None], 6 * damping + 1e-4 * self.strength, damping / 4)
        return a

    def _best_reflection(self, a: Tensor) -> Tensor:
        images = reflections(self.tier).to(a)[:, None, None] * a
        best = self.log_likelihood(from_components(images)).argmax(0)
        return images.take_along_dim(best[None, ..., None], 0)[0]


@dataclass(frozen=True)
class LocalFit:
    """A maximum `theta` of the posterior, with the Cholesky `factor` of the precision there.

    Attributes:
        bend: how the natural-parity amplitudes must move to make room for the other amplitudes'
            own bilinears, which is most of what makes the posterior curved.
        features: all that a network needs to know of the measurement.
        log_evidence: Laplace's estimate of this maximum's weight.
    """

    theta: Tensor
    factor: Tensor
    bend: Tensor
    features: Tensor
    log_evidence: Tensor

    @classmethod
    def at(cls, measurement: Measurement, a: Tensor) -> "LocalFit":
        tier = measurement.tier
        a = to_components(fix_gauge(from_components(a), tier))
        free = tier.parameters(from_components(torch.arange(a.shape[-1]).float())).long()
        residual, jacobian = measurement.linearize(a)
        ridge = measurement.ridge(a, jacobian.square().sum(-1))
        theta, jacobian, ridge = a[..., free], jacobian[..., free, :], ridge[..., free]
        precision = (jacobian @ jacobian.mT).double() + torch.diag_embed(
            ridge + 1e-6 * measurement.strength
        )
        factor = torch.linalg.cholesky_ex(precision).L.float()
        identity = torch.eye(len(free)).to(factor)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        sd, diagonal = inverse.norm(dim=-2), factor.diagonal(dim1=-2, dim2=-1)

        forms = measurement.forms.view(len(a), a.shape[-1], a.shape[-1], -1)[:, free][:, :, free]
        second_order = (2 * residual @ forms.flatten(1, 2).mT).view_as(factor)
        second_order = inverse @ second_order @ inverse.mT
        gradient = inverse @ (jacobian @ residual[..., None] - (ridge * theta)[..., None])
        blocks = _blocks(tier).to(a)[1:, free]
        norms, spreads = theta.square() @ blocks.T, sd.square() @ blocks.T
        rank = measurement.root.any(-1).sum(-1, keepdim=True)
        chi2 = _dot(residual, residual)
        rows, columns = torch.tril_indices(7, 7, -1)
        unnatural = (..., _UNNATURAL, _UNNATURAL)
        signed = [
            5 * theta,
            theta / sd,
            gradient[..., 0],
            (theta[..., None, :] @ factor)[..., 0, 3:],
            (inverse @ (ridge * theta)[..., None])[..., 0],
            (inverse.square() @ ridge[..., None])[..., 0],
            second_order.diagonal(dim1=-2, dim2=-1),
            second_order[unnatural][..., rows, columns],
            (factor / diagonal[..., None, :])[unnatural][..., rows, columns],
            ((chi2 - rank + len(free)) / 8)[..., None],
        ]
        strength = measurement.strength.expand(*a.shape[:-1], 1)
        positive = [sd, diagonal * sd, spreads, 1 + norms / spreads, strength]
        features = torch.cat([torch.cat(signed, -1).asinh(), torch.cat(positive, -1).log()], -1)
        log_evidence = (ridge.log() / 2 - diagonal.log()).sum(-1) - _dot(ridge, theta**2) / 2
        bend = inverse[..., :_NATURAL, :_NATURAL] @ jacobian[..., :_NATURAL, :]
        return cls(theta, factor, bend, features, log_evidence - chi2 / 2)

    def __getitem__(self, observations: Tensor) -> "LocalFit":
        return LocalFit(*(getattr(self, field.name)[:, observations] for field in fields(self)))

    def _curvature(self, measurement: Measurement, shift: Tensor) -> Tensor:
        rest = torch.nn.functional.pad(shift[..., _NATURAL:], (_NATURAL, 0))
        own = measurement.predict(measurement.tier.amplitudes(rest))
        moved = torch.einsum("gbnk,...gbk->...gbn", self.bend, own)
        return torch.nn.functional.pad(moved, (0, shift.shape[-1] - _NATURAL))

    def whiten(self, measurement: Measurement, theta: Tensor) -> Tensor:
        """Coordinates in which the posterior near the maximum is close to a standard normal."""
        shift = theta - self.theta
        linear = torch.einsum("...gbi,gbij->...gbj", shift, self.factor)
        return linear + self._curvature(measurement, shift)

    def unwhiten(self, measurement: Measurement, white: Tensor) -> Tensor:
        """The inverse of `whiten`. Both have a constant Jacobian, that of `factor`."""
        inverse = torch.linalg.inv(self.factor.double()).to(white)

        def linear(white: Tensor) -> Tensor:
            return torch.einsum("...gbi,gbij->...gbj", white, inverse)

        return self.theta + linear(white - self._curvature(measurement, linear(white)))
