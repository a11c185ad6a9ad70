"""H of the reggeized spectator model (Goldstein, Gonzalez Hernandez and Liuti), at its input scale.

It has no Q² dependence, and breaks polynomiality above n = 1. Unphysical t has no transverse
momentum transfer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.flavours import FLAVOURS
from sbi_vm.simulators.gpd.operators import GPD, gauss_legendre

__all__ = ["spectator"]

_M = 0.9383


class _Parameters(NamedTuple):
    quark_mass: float
    diquark_mass: float
    cutoff_mass: float
    intercept: float
    slope: float
    power: float
    norm: float


_H = {
    "u": _Parameters(0.420, 0.604, 1.018, 0.210, 2.448, 0.620, 2.043),
    "d": _Parameters(0.275, 0.913, 0.860, 0.0317, 2.209, 0.658, 1.570),
}
_E = {
    "u": _Parameters(0.420, 0.604, 1.018, 0.210, 2.811, 0.863, 1.803),
    "d": _Parameters(0.275, 0.913, 0.860, 0.0317, 1.362, 1.115, -2.780),
}
_ANTIQUARK = {
    "u": _Parameters(0.38, 3.25, 1.372, 1.144, 0.1, 0.1, 1.206),
    "d": _Parameters(0.3, 2.105, 1.495, 1.125, 0.125, 0.12, 1.230),
}
_ERBL_CUBIC = {"u": 2000, "d": 1000}


def _overlap(p: _Parameters, X: Tensor, z: Tensor, t: Tensor, flip: bool = False) -> Tensor:
    """The integral over the quark's transverse momentum for X ≥ z: of H, or with `flip` of E."""
    X, z, t = X[..., None], z[..., None], t[..., None]
    final = (X - z) / (1 - z)
    shift2 = (1 - final) ** 2 * (-(z**2) * _M**2 - (1 - z) * t).clamp(min=0)

    def mass2(fraction: Tensor) -> Tensor:
        inner = p.cutoff_mass**2 - fraction * _M**2
        return fraction * p.diquark_mass**2 + (1 - fraction) * inner

    u, du = (part.to(X) for part in gauss_legendre(32))
    k2, measure = u / (1 - u), math.pi * du / (1 - u) ** 2
    mean = k2 + mass2(final) + shift2
    denominator = (k2 + mass2(X)) ** 2 * (mean**2 - 4 * k2 * shift2) ** 1.5
    mass_term = p.quark_mass + _M * X
    if flip:
        numerator = 2 * _M * (mass_term * mean - 2 * _M * (X - final) * k2)
        numerator = numerator * (1 - z) ** 2 * (1 - final) ** 4
    else:
        numerator = (mass_term * (p.quark_mass + _M * final) + k2) * mean - 2 * k2 * shift2
        numerator = numerator * (1 - X) * (1 - final) ** 2
    regge = X ** -(p.intercept + p.slope * (1 - final).clamp(min=1e-30) ** p.power * t)
    return (p.norm * regge * (1 - z / 2) * numerator / denominator * measure).sum(-1)


def _valence(quark: str, X: Tensor, z: Tensor, t: Tensor) -> Tensor:
    return _overlap(_H[quark], X, z, t) + z**2 / (4 * (1 - z)) * _overlap(_E[quark], X, z, t, True)


def _area(quark: str, z: Tensor, t: Tensor) -> Tensor:
    """∫ H dX from z to 1."""
    u, du = (part.to(z) for part in gauss_legendre(48))
    z, t = z[..., None], t[..., None]
    return (_valence(quark, z + (1 - z) * u**2, z, t) * 2 * u * (1 - z) * du).sum(-1)


def _one_flavour(quark: str, plus: bool, x: Tensor, xi: Tensor, t: Tensor) -> Tensor:
    xi = xi.clamp(min=1e-12)
    z, X = 2 * xi / (1 + xi), (x + xi) / (1 + xi)
    # Below z this is the value on the cross-over line, which the ERBL polynomials must meet.
    h = _valence(quark, X.maximum(z), z, t)
    if plus:
        h = h + 2 * _overlap(_ANTIQUARK[quark], X.maximum(z), z, t)
        A = _ERBL_CUBIC[quark]
        return torch.where(z <= X, h, A * X * (X - z) * (X - z / 2) + h * (2 * X / z - 1))
    missing = 2 * (_area(quark, 0 * z, t) / (1 + xi) - _area(quark, z, t))
    return torch.where(z <= X, h, h + 6 * (h * z - missing) / z**3 * X * (X - z))


def spectator(flavour: str = "charge-weighted", plus: bool = True) -> GPD:
    """H⁺ or H⁻. The model has no strange quarks."""
    up, down, _ = FLAVOURS[flavour]
    return lambda x, xi, t, Q2: (
        up * _one_flavour("u", plus, x, xi, t) + down * _one_flavour("d", plus, x, xi, t)
    )
