"""Compton form factors and Mellin moments, as weighted sums of a GPD over nodes in x.

A GPD here is a function f(x, ξ, t, Q²) on 0 < x < 1 of one charge-conjugation combination:
F⁺(x) = F(x) ∓ F(−x) for CFFs and even moments (upper sign for H and E), and F⁻ for odd moments.
It may add leading axes of its own, such as replicas or basis functions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.kinematics import PROTON_MASS

__all__ = [
    "GPD",
    "ExcisedRule",
    "Functionals",
    "Kind",
    "Rule",
    "SubtractedRule",
    "compton_form_factor",
    "gauss_legendre",
    "is_physical",
    "mellin_moment",
]

GPD = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def is_physical(xi: Tensor, t: Tensor) -> Tensor:
    return -t >= 4 * PROTON_MASS**2 * xi**2 / (1 - xi**2)


@cache
def gauss_legendre(count: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return torch.from_numpy(nodes + 1) / 2, torch.from_numpy(weights) / 2


def _kernel(x: Tensor, xi: Tensor, axial: bool) -> Tensor:
    return 2 * (xi if axial else x) / ((xi - x) * (xi + x))


@dataclass(frozen=True)
class SubtractedRule:
    """Subtracts f(ξ) and integrates the pole exactly. Nodes crowd towards x = ξ from both sides."""

    inner: int = 30
    outer: int = 60

    def nodes(self, xi: Tensor) -> tuple[Tensor, Tensor]:
        """Nodes, of which the last is ξ itself, and the weights of a plain integral."""
        xi = xi.where(xi > 0, 1e-7)[..., None]
        u, du = (part.to(xi) for part in gauss_legendre(self.inner))
        v, dv = (part.to(xi) for part in gauss_legendre(self.outer))
        angle, outer = math.pi / 2 * u, xi ** (1 - v**2)
        weights = [xi * angle.cos() * math.pi / 2 * du, -2 * v * xi.log() * outer * dv, 0 * xi]
        return torch.cat([xi * angle.sin(), outer, xi], -1), torch.cat(weights, -1)

    def principal_value(self, xi: Tensor, axial: bool = False) -> Tensor:
        x, dx = self.nodes(xi)
        weights = dx[..., :-1] * _kernel(x[..., :-1], xi[..., None], axial)
        pole = ((1 + xi) / (1 - xi) if axial else xi**2 / (1 - xi**2)).log()
        return torch.cat([weights, (pole - weights.sum(-1))[..., None]], -1)


@dataclass(frozen=True)
class ExcisedRule:
    """The PV paper's trapezoid on [−1, 1], without the points near ±ξ. It is not accurate."""

    points: int = 181
    excised: float = 2.5

    def nodes(self, xi: Tensor) -> tuple[Tensor, Tensor]:
        grid = torch.linspace(-1, 1, self.points).to(xi)[self.points // 2 :]
        dx = torch.where((grid.abs() < 1e-6) | (grid == 1), 1, 2) / (self.points - 1)
        x = torch.cat([grid.expand(*xi.shape, -1), xi[..., None]], -1)
        return x, torch.cat([dx, dx.new_zeros(1)]).to(xi).expand_as(x)

    def principal_value(self, xi: Tensor, axial: bool = False) -> Tensor:
        x, dx = self.nodes(xi)
        far = (x - xi[..., None]).abs() >= self.excised * 2 / (self.points - 1)
        return torch.where(far, dx * _kernel(x, xi[..., None], axial), 0)


Rule = SubtractedRule | ExcisedRule
_DEFAULT_RULE = SubtractedRule()


def compton_form_factor(
    gpd: GPD, xi: Tensor, t: Tensor, Q2: Tensor, axial: bool = False, rule: Rule = _DEFAULT_RULE
) -> Tensor:
    """The complex LO CFF of F⁺, with the standard sign: its imaginary part is π F⁺(ξ, ξ)."""
    values = gpd(rule.nodes(xi)[0], xi[..., None], t[..., None], Q2[..., None])
    real = (values * rule.principal_value(xi, axial)).sum(-1)
    return torch.complex(real, math.pi * values[..., -1])


def mellin_moment(
    gpd: GPD, n: int, xi: Tensor, t: Tensor, Q2: Tensor, rule: Rule = _DEFAULT_RULE
) -> Tensor:
    """∫₀¹ x^(n−1) f dx. For H and E, f is F⁺ if n is even and F⁻ if it is odd."""
    x, dx = rule.nodes(xi)
    return (gpd(x, xi[..., None], t[..., None], Q2[..., None]) * x ** (n - 1) * dx).sum(-1)


class Kind(IntEnum):
    """What a datum is. A positive kind is the order n of a Mellin moment."""

    VALUE = 0
    REAL = -1
    IMAGINARY = -2


@dataclass(frozen=True)
class Functionals:
    """A table of data on H or E, one per row. `x` matters only where the kind is `VALUE`."""

    kind: Tensor
    x: Tensor
    xi: Tensor
    t: Tensor
    Q2: Tensor
    rule: Rule = _DEFAULT_RULE

    @classmethod
    def grid(cls, kinds: list[int], xi: Tensor, t: Tensor, Q2: Tensor) -> "Functionals":
        """Every kind at every point, with the kind running slowest."""
        xi, t, Q2 = (
            part.double().repeat(len(kinds)) for part in torch.broadcast_tensors(xi, t, Q2)
        )
        return cls(torch.tensor(kinds).repeat_interleave(len(xi) // len(kinds)), 0 * xi, xi, t, Q2)

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, rows: Tensor) -> "Functionals":
        columns = (self.kind, self.x, self.xi, self.t, self.Q2)
        kind, x, xi, t, Q2 = (column[rows] for column in columns)
        return Functionals(kind, x, xi, t, Q2, self.rule)

    @cached_property
    def weights(self) -> Tensor:
        """Each row's weights on the nodes of its point."""
        x, dx = self.rule.nodes(self.xi)
        kind, last = self.kind[:, None], torch.eye(x.shape[1]).to(x)[-1]
        weights = torch.where(kind > 0, dx * x ** (kind - 1).clamp(min=0), last)
        weights[self.kind == Kind.IMAGINARY] *= math.pi
        real = self.kind == Kind.REAL
        weights[real] = self.rule.principal_value(self.xi[real])
        return weights

    @cached_property
    def points(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct points as rows of (ξ, t, Q²), their nodes, and the point of each datum."""
        fixed_x = torch.where(self.kind == Kind.VALUE, self.x, -1)
        keys = torch.stack([fixed_x, self.xi, self.t, self.Q2], 1).numpy()
        distinct, index = map(torch.from_numpy, np.unique(keys, axis=0, return_inverse=True))
        nodes = torch.where(
            distinct[:, :1] < 0, self.rule.nodes(distinct[:, 1])[0], distinct[:, :1]
        )
        return distinct[:, 1:], nodes, index.flatten()

    def __call__(self, gpd: GPD, points_per_call: int = 64) -> Tensor:
        """The predictions, along the last axis."""
        kinematics, nodes, index = self.points
        order = index.argsort()
        groups = order.split((index // points_per_call).bincount().tolist())
        found = []
        for number, rows in enumerate(groups):
            chunk = slice(number * points_per_call, (number + 1) * points_per_call)
            values = gpd(nodes[chunk], *kinematics[chunk, :, None].unbind(1))
            found.append((values[..., index[rows] - chunk.start, :] * self.weights[rows]).sum(-1))
        return torch.cat(found, -1)[..., order.argsort()]
