"""Invented amplitudes of a realistic size and shape, in √(nb/GeV²)."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["TruthModel", "phi_like", "rho_like", "shape_at"]

# Q², x_B and t of many events in; 9 or 18 complex amplitudes for each out.
TruthModel = Callable[[Tensor, Tensor, Tensor], Tensor]

_SIZES = torch.tensor(
    [
        *(0.7, -0.68 + 0.2j, 0.16 - 0.04j, 0.03j, -0.05 + 0.02j),
        *(0.16 + 0.08j, 0.05 - 0.03j, -0.03 + 0.02j, 0.04j),
        *(0.03j, 0.06 - 0.08j, 0.05 + 0.03j, -0.02, 0.02j, 0.03, -0.02j, 0.01, 0.02),
    ]
)
_POWERS = torch.tensor([0, 0, 1, 1, 2, 0, 0, 0, 0, *[1] * 9])
_NATURAL = torch.arange(18) % 9 < 5


def shape_at(minus_t: Tensor, unnatural: bool) -> Tensor:
    """18 amplitudes of order one, which rise with powers of √−t and fall exponentially."""
    rise, fall = minus_t.sqrt(), torch.exp(-0.6 * (minus_t - 0.75))
    factors = torch.stack([fall, fall * rise, fall * minus_t], -1)[..., _POWERS]
    return factors * (_SIZES * (_NATURAL | unnatural))


def _with_scaling(shape: Tensor, Q2: Tensor, xB: Tensor, t: Tensor, size: float) -> Tensor:
    # R grows like Q², and the cross section falls like a squared meson propagator.
    shape[..., 1] *= (Q2 / 2.2).sqrt()
    return shape * (size * torch.exp(0.6 * t) * (1 - xB) / (1 + Q2))[..., None]


def phi_like(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """No unnatural-parity exchange, and a slope of 2.4 GeV⁻²."""
    return _with_scaling(shape_at(-t, False), Q2, xB, t, 12.0)


def rho_like(Q2: Tensor, xB: Tensor, t: Tensor) -> Tensor:
    """The same with unnatural-parity exchange, and 25 times the cross section."""
    return _with_scaling(shape_at(-t, True), Q2, xB, t, 60.0)
