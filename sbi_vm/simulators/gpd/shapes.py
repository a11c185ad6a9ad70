"""Elementary GPDs that obey polynomiality exactly, and the data that each of them gives.

A shape is a double distribution, a bump in y = logit β times a profile in α, or a mode that lives
in |x| < ξ alone: the D-term of H and E, or the pion pole of Ẽ. None depends on t or Q².
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.special import eval_jacobi
from torch import Tensor

from sbi_vm.simulators.gpd.double_distribution import d_term_modes, pole_modes, profile_norm
from sbi_vm.simulators.gpd.operators import Functionals, Kind, compton_form_factor, gauss_legendre

__all__ = ["SPACING", "Shapes", "shadow_modes"]

SPACING = 0.7
_BUMP_WIDTH = 0.6
# Each bump is tilted by this power of 1 − β. Level ones would blur the steep fall towards β = 1.
_BUILT_IN_FALLOFF = 4.5
_HEIGHT = SPACING / (_BUMP_WIDTH * math.sqrt(2 * math.pi))
_CFF_GRID_STEP = 0.08
_SHADOW_DEGREES, _SHADOW_POWERS = np.arange(9, 13), (16, 3)
_SHADOW_PEAK = 4.43e-5


def shadow_modes(data: Functionals) -> Tensor:
    """Each datum (row) of four GPDs (x² − ξ²) G(x) that no CFF and no moment up to n = 7 sees.

    G is x³ (1 − x)¹⁶ times a Jacobi polynomial that makes its first nine moments zero. The norm
    of the four peaks at 1 for ξ = 0.2.
    """
    x, xi = data.x[:, None], data.xi[:, None]
    waves = torch.from_numpy(eval_jacobi(_SHADOW_DEGREES, *_SHADOW_POWERS, 2 * x.numpy() - 1))
    weight = (1 - x) ** _SHADOW_POWERS[0] * x ** _SHADOW_POWERS[1]
    return (data.kind == Kind.VALUE)[:, None] * (x**2 - xi**2) * weight * waves / _SHADOW_PEAK


@dataclass(frozen=True)
class Shapes:
    """F⁺ or F⁻ of every profile times every bump, and then of the three modes in |x| < ξ.

    Attributes:
        centres: of the bumps, in logit β, `SPACING` apart.
        orders: N of the profiles [(1 − β)² − α²]^N.
        axial: whether F is H̃ or Ẽ, whose F⁺ is even in x.
    """

    centres: Tensor
    orders: tuple[float, ...]
    plus: bool
    axial: bool = False

    def __call__(self, x: Tensor, xi: Tensor) -> Tensor:
        """The values at x > 0, with the shapes along a new first axis."""
        x, xi = torch.broadcast_tensors(x, xi.clamp(min=1e-7))
        values, inner = self._one_side(x, xi), x < xi
        parity = 1 if self.plus == self.axial else -1
        values[inner] += parity * self._one_side(-x[inner], xi[inner])
        return torch.cat([values.movedim(-1, 0), self._inner_modes(x, xi)])

    def of(self, data: Functionals) -> Tensor:
        """Each datum (row) of each shape (column)."""
        found = data.x.new_zeros(len(data), len(self.orders) * len(self.centres) + 3)
        if (rows := data.kind == Kind.VALUE).any():
            points, index = np.unique(
                torch.stack([data.x, data.xi])[:, rows].numpy(), axis=1, return_inverse=True
            )
            parts = [self(*part).T for part in torch.from_numpy(points).split(1024, 1)]
            found[rows] = torch.cat(parts)[torch.from_numpy(index.flatten())]
        for n in data.kind[data.kind > 0].unique().tolist():
            found[data.kind == n] = self._moments(n, data.xi[data.kind == n])
        if (rows := data.kind < 0).any():
            cffs = self._form_factors(data.xi[rows])
            found[rows] = torch.where(data.kind[rows, None] == Kind.REAL, cffs.real, cffs.imag)
        return found

    def _inner_modes(self, x: Tensor, xi: Tensor) -> Tensor:
        return 2 * self.plus * (pole_modes if self.axial else d_term_modes)(x, xi)

    def _bumps(self, y: Tensor) -> Tensor:
        squares = (y[..., None] - self.centres).square_()
        return squares.mul_(-0.5 / _BUMP_WIDTH**2).clamp_(min=-60).exp_()

    def _one_side(self, x: Tensor, xi: Tensor) -> Tensor:
        """The GPD at −1 < x < 1 of each double distribution with β > 0, along a new last axis."""
        lowest, highest = self.centres[0] - 3, self.centres[-1] + 3
        low = ((x - xi) / (1 - xi)).clamp(1e-30, 1).logit().clamp(lowest, highest)[..., None]
        high = ((x + xi) / (1 + xi)).clamp(1e-30, 1).logit().clamp(lowest, highest)[..., None]
        u, du = gauss_legendre(40)
        y = low + (high - low) * u
        rest = xi[..., None] * (-y).sigmoid()
        bracket = (1 - ((x[..., None] - y.sigmoid()) / rest) ** 2).clamp(min=0)
        profiles = torch.stack([profile_norm(n) * bracket**n for n in self.orders], -2)
        measure = _HEIGHT * (high - low) * du / rest * (-y).sigmoid() ** _BUILT_IN_FALLOFF
        values = (profiles * measure[..., None, :]) @ self._bumps(y)
        return (values / (-self.centres).sigmoid() ** _BUILT_IN_FALLOFF).flatten(-2)

    def _moments(self, n: int, xi: Tensor) -> Tensor:
        """∫ (β + αξ)^(n−1) over each double distribution, term by term in ξ."""
        first, last = self.centres[[0, -1]].tolist()
        y = torch.arange(first - 3, last + 3, 0.2, dtype=torch.float64)
        beta, rest = y.sigmoid(), (-y).sigmoid()
        tilt = (rest[:, None] / (-self.centres).sigmoid()) ** _BUILT_IN_FALLOFF
        density = 0.2 * _HEIGHT * tilt * self._bumps(y)
        orders, terms = y.new_tensor(self.orders), []
        of_profile = torch.ones_like(orders)
        for k in range(0, n, 2):
            of_bump = math.comb(n - 1, k) * (beta ** (n - 1 - k) * rest**k) @ density
            terms.append(torch.outer(of_profile, of_bump).flatten())
            of_profile = of_profile * (k + 1) / (2 * orders + k + 3)
        z, dz = gauss_legendre(16)
        inner = self._inner_modes(z, z.new_ones(())) @ (z ** (n - 1) * dz)
        xi = xi[:, None]
        outer = xi ** torch.arange(0, n, 2) @ torch.stack(terms)
        return torch.cat([outer, xi ** (n - self.axial) * inner], 1)

    def _form_factors(self, xi: Tensor) -> Tensor:
        """Complex CFFs, by a spline in logit ξ where that takes fewer integrals."""
        distinct, index = xi.logit().unique(return_inverse=True)
        margin = 2 * _CFF_GRID_STEP
        grid = torch.arange(distinct[0] - margin, distinct[-1] + margin, _CFF_GRID_STEP).double()
        knots = min(distinct, grid, key=len)
        parts = [
            compton_form_factor(lambda x, xi, t, Q2: self(x, xi), part, part, part, self.axial).T
            for part in knots.sigmoid().split(8)
        ]
        if knots is distinct:
            return torch.cat(parts)[index]
        spline = CubicSpline(knots.numpy(), torch.cat(parts).numpy())
        return torch.from_numpy(np.asarray(spline(distinct.numpy())))[index]
