"""GPDs of double distributions h(β) π_N(β, α), in closed form, and of a D-term."""

import math
from functools import cache

import torch
from scipy.special import roots_gegenbauer
from torch import Tensor

__all__ = ["d_term_modes", "pole_modes", "power_series_gpd", "profile_norm"]

_NARROW = 0.3  # below this relative range of β the closed form cancels, and quadrature is exact


def profile_norm(order: float) -> float:
    """1/∫(1 − z²)^order dz."""
    return math.gamma(order + 1.5) / (math.sqrt(math.pi) * math.gamma(order + 1))


@cache
def _gauss_gegenbauer(order: int) -> tuple[Tensor, Tensor]:
    nodes, weights = roots_gegenbauer(5, order + 0.5)
    return torch.from_numpy(nodes), torch.from_numpy(weights)


def _half_powers(beta: Tensor, coefficients: Tensor) -> Tensor:
    """Σ_k coefficients[..., k] β^(k/2)."""
    root, total = beta.sqrt(), coefficients[..., -1]
    for coefficient in coefficients.unbind(-1)[-2::-1]:
        total = torch.addcmul(coefficient, total, root)
    return total


def power_series_gpd(
    x: Tensor, xi: Tensor, alpha: Tensor, coefficients: Tensor, order: int
) -> Tensor:
    """The GPD on −1 < x < 1 of h(β) = β^(−α) (1 − β)^(2N+1) Σ_k c_k β^(k/2), for β > 0.

    N is the `order` of the profile. For α > 1 the integral is continued analytically, which is
    right in the odd combination f(x) − f(−x). Use double precision.
    """
    xi = xi.where(xi > 0, 1e-9)
    inside = (x > -xi) & (x < 1)
    x = torch.where(inside, x, 0)
    low, high = (x - xi) / (1 - xi), (x + xi) / (1 + xi)
    norm = profile_norm(order) * (1 - xi**2) ** order / xi ** (2 * order + 1)
    # Half-integer α has removable poles.
    alpha = alpha + 2e-8 * ((2 * alpha - (2 * alpha).round()).abs() < 2e-8)

    # [(β − low)(high − β)]^N, by rising powers of β.
    polynomial = [torch.ones_like(low)]
    for _ in range(order):
        previous, polynomial = polynomial, [torch.zeros_like(low)] * (len(polynomial) + 2)
        for i, a in enumerate((-low * high, low + high, low.new_tensor(-1))):
            for j, b in enumerate(previous):
                polynomial[i + j] = torch.addcmul(polynomial[i + j], a, b)
    exponents = 1 - alpha[..., None] + torch.arange(coefficients.shape[-1]).to(alpha) / 2

    def antiderivative(beta: Tensor) -> Tensor:
        total = torch.zeros_like(beta)
        for m in reversed(range(len(polynomial))):
            total = total * beta + polynomial[m] * _half_powers(
                beta, coefficients / (exponents + m)
            )
        return total * torch.exp((1 - alpha) * beta.log())

    positive = low > 0
    closed = antiderivative(high)
    if positive.any():
        closed = closed - positive * antiderivative(torch.where(positive, low, 1))

    half = xi * (1 - x) / (1 - xi**2)
    narrow = 2 * half < _NARROW * high
    if narrow.any():
        total = torch.zeros_like(closed)
        for node, weight in zip(*_gauss_gegenbauer(order), strict=True):
            beta = torch.where(narrow, high - half * (1 - node), 1)
            total = total + weight * torch.exp(-alpha * beta.log()) * _half_powers(
                beta, coefficients
            )
        closed = torch.where(narrow, total * half ** (2 * order + 1), closed)
    return inside * norm * closed


def d_term_modes(x: Tensor, xi: Tensor) -> Tensor:
    """(1 − z²) C_n^(3/2)(z) for n = 1, 3, 5 along a new first axis, with z = x/ξ and |z| < 1."""
    z = (x / xi.clamp(min=1e-30)).clamp(-1, 1)
    gegenbauer = [3 * z, 2.5 * z * (7 * z**2 - 3), 21 / 8 * z * (33 * z**4 - 30 * z**2 + 5)]
    return (1 - z**2) * torch.stack(gegenbauer)


def pole_modes(x: Tensor, xi: Tensor) -> Tensor:
    """As `d_term_modes`, with n = 0, 2, 4 and over ξ: a pion's distribution amplitude in Ẽ."""
    z = (x / xi.clamp(min=1e-30)).clamp(-1, 1)
    gegenbauer = [torch.ones_like(z), 1.5 * (5 * z**2 - 1), 15 / 8 * (21 * z**4 - 14 * z**2 + 1)]
    return (1 - z**2) * torch.stack(gegenbauer) / xi.clamp(min=1e-30)
