"""Sum rules and consistency conditions that a GPD must obey."""

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.operators import (
    GPD,
    Rule,
    SubtractedRule,
    compton_form_factor,
    mellin_moment,
)

__all__ = [
    "angular_momentum",
    "form_factor",
    "generalized_form_factors",
    "polynomiality_residual",
    "subtraction_constant",
]

_XI = torch.linspace(0.05, 0.6, 8, dtype=torch.float64)
_DEFAULT_RULE = SubtractedRule()


def _polynomial_fit(gpd: GPD, n: int, t: Tensor, Q2: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    xi, t, Q2 = torch.broadcast_tensors(_XI.to(t), t[..., None], Q2[..., None])
    moments = mellin_moment(gpd, n, xi, t, Q2, rule)
    powers = (2 * _XI[:, None]) ** torch.arange(0, n + 1, 2)
    coefficients = moments @ torch.linalg.pinv(powers).T.to(moments)
    return coefficients, moments - coefficients @ powers.T.to(moments)


def form_factor(minus: GPD, t: Tensor, Q2: Tensor) -> Tensor:
    """F₁ from H⁻, or F₂ from E⁻."""
    return generalized_form_factors(minus, 1, t, Q2)[..., 0]


def generalized_form_factors(gpd: GPD, n: int, t: Tensor, Q2: Tensor) -> Tensor:
    """The coefficients of (2ξ)⁰, (2ξ)², … in moment n: for H the A_n,i, then C_n if n is even."""
    return _polynomial_fit(gpd, n, t, Q2, _DEFAULT_RULE)[0]


def polynomiality_residual(
    gpd: GPD, n: int, t: Tensor, Q2: Tensor, rule: Rule = _DEFAULT_RULE
) -> Tensor:
    """What an even polynomial of degree n leaves of the moment, at eight ξ from 0.05 to 0.6."""
    return _polynomial_fit(gpd, n, t, Q2, rule)[1]


def angular_momentum(H_plus: GPD, E_plus: GPD, Q2: Tensor) -> Tensor:
    """Ji's sum rule, J = [A(0) + B(0)]/2."""
    t = torch.zeros_like(Q2)
    return sum(
        generalized_form_factors(f, 2, t, Q2)[..., 0] for f in (H_plus, E_plus)
    ) / t.new_tensor(2)


def subtraction_constant(plus: GPD, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
    """Re 𝓗 less the dispersion integral of Im 𝓗. Polynomiality makes it independent of ξ."""

    def diagonal(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        return plus(x, x, t, Q2)

    dispersive = compton_form_factor(diagonal, xi, t, Q2, rule=SubtractedRule(200, 60))
    return (compton_form_factor(plus, xi, t, Q2) - dispersive).real
