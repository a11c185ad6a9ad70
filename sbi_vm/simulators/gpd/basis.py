"""A flexible basis of GPDs in which polynomiality is exact, and the Gaussian prior on it.

A basis function is a double distribution, a bump in y = logit β times a profile in α, or a mode
of the D-term. It is multiplied by smooth functions of t and of ln Q². The coefficients follow a
Regge-like `Envelope`, times a Gaussian process about 1 in y, t and ln Q².
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.double_distribution import d_term_modes, profile_norm
from sbi_vm.simulators.gpd.operators import Functionals, Kind, gauss_legendre

__all__ = ["Envelope", "KinematicModes", "features", "shape_functions", "shapes_of"]

_SPACING = 0.7
_CENTRES = torch.arange(-11.0, 3.8, _SPACING, dtype=torch.float64)
_BUMP_WIDTH = 0.6
# Each bump is tilted by this power of 1 − β. Level ones would blur the steep fall towards β = 1.
_BUILT_IN_FALLOFF = 4.5
_PROFILE_ORDERS = (1, 2, 4)
# A mean profile, and two changes of it that leave the forward limit alone, scaled by their sd.
_PROFILE_MODES = torch.tensor(
    [[0.45, 0.55, 0], [0.9, -0.7, -0.2], [-0.1, 0.4, -0.3]], dtype=torch.float64
)
_D_TERM_SD = torch.tensor([0.5, 0.1, 0.03], dtype=torch.float64)
# The relative sd and the correlation length in y of each modulation of the envelope.
_MODULATIONS = ((1.0, 1e3), (0.5, 3.0), (0.15, 1.0))
# A further one grows as ln(1 − β), since the power of the fall-off is uncertain.
_TAIL_SD = 0.6
_NUM_DD = len(_PROFILE_ORDERS) * len(_CENTRES)


def _one_side(x: Tensor, xi: Tensor) -> Tensor:
    """The GPD at −1 < x < 1 of each double distribution with β > 0, along a new last axis."""
    lowest, highest = _CENTRES[0] - 3, _CENTRES[-1] + 3
    low = ((x - xi) / (1 - xi)).clamp(1e-30, 1).logit().clamp(lowest, highest)[..., None]
    high = ((x + xi) / (1 + xi)).clamp(1e-30, 1).logit().clamp(lowest, highest)[..., None]
    u, du = gauss_legendre(40)
    y = low + (high - low) * u
    rest = xi[..., None] * (-y).sigmoid()
    bracket = (1 - ((x[..., None] - y.sigmoid()) / rest) ** 2).clamp(min=0)
    profiles = torch.stack([profile_norm(n) * bracket**n for n in _PROFILE_ORDERS], -2)
    bumps = (y[..., None] - _CENTRES).square_().mul_(-0.5 / _BUMP_WIDTH**2).clamp_(min=-60).exp_()
    height = _SPACING / (_BUMP_WIDTH * math.sqrt(2 * math.pi))
    measure = height * (high - low) * du / rest * (-y).sigmoid() ** _BUILT_IN_FALLOFF
    values = (profiles * measure[..., None, :]) @ bumps
    return (values / (-_CENTRES).sigmoid() ** _BUILT_IN_FALLOFF).flatten(-2)


def shape_functions(x: Tensor, xi: Tensor, plus: bool) -> Tensor:
    """F⁺ or F⁻ of every double distribution and D-term mode, along a new first axis."""
    x, xi = torch.broadcast_tensors(x, xi.clamp(min=1e-7))
    values, inner = _one_side(x, xi), x < xi
    values[inner] += (-1 if plus else 1) * _one_side(-x[inner], xi[inner])
    return torch.cat([values.movedim(-1, 0), 2 * plus * d_term_modes(x, xi)])


def shapes_of(data: Functionals, plus: bool) -> Tensor:
    """Each datum (row) of each shape function (column). These depend on neither t nor Q²."""
    shapes = torch.zeros(len(data), _NUM_DD + len(_D_TERM_SD), dtype=torch.float64)
    is_value = data.kind == Kind.VALUE
    for rows in is_value.nonzero()[:, 0].split(1024):
        shapes[rows] = shape_functions(data.x[rows], data.xi[rows], plus).T
    if not is_value.all():
        integrals = data[~is_value]
        integrals = replace(integrals, t=0 * integrals.t, Q2=0 * integrals.Q2)
        shapes[~is_value] = integrals(lambda x, xi, t, Q2: shape_functions(x, xi, plus), 8).T
    return shapes


@dataclass(frozen=True)
class Envelope:
    """The size of the forward limit: e^(log_size + slope·t) β^(−α) (1 − β)^falloff (Q²/4)^growth,
    with α = intercept + regge_slope·t."""

    log_size: Tensor
    intercept: Tensor
    falloff: Tensor
    regge_slope: Tensor
    slope: Tensor
    growth: Tensor

    @classmethod
    def typical(cls, plus: bool, gpd: str = "H") -> "Envelope":
        """F⁺ holds the sea, and positivity makes E fall faster than H."""
        values = [0, 0.9 if plus else 0.5, 3.5 if gpd == "H" else 5.0, 0.5, 1.0, 0]
        return cls(*torch.tensor(values).double())

    @classmethod
    def spread(cls) -> Tensor:
        """How far each field may plausibly lie from its typical value."""
        return torch.tensor([2.0, 0.25, 1.0, 0.35, 1.0, 0.2]).double()

    def vector(self) -> Tensor:
        return torch.stack([getattr(self, field.name) for field in fields(self)])

    def at(self, y: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        """β (1 − β) h(β), the density in y."""
        log_beta, log_rest = torch.nn.functional.logsigmoid(torch.stack([y, -y]))
        power = 1 - self.intercept - self.regge_slope * t
        overall = self.log_size + self.slope * t + self.growth * torch.log(Q2 / 4)
        return torch.exp(overall + power * log_beta + (self.falloff + 1) * log_rest)


def _gaussian_kernel(first: Tensor, second: Tensor, length: float) -> Tensor:
    return torch.exp(-0.5 * ((first[:, None] - second) / length) ** 2)


def _modulation_factor() -> Tensor:
    """The square root of the coefficients' covariance, before the envelope."""
    kernel = sum(
        sd**2 * _gaussian_kernel(_CENTRES, _CENTRES, length) for sd, length in _MODULATIONS
    )
    log_rest = torch.nn.functional.logsigmoid(-_CENTRES)
    kernel = kernel + _TAIL_SD**2 * torch.outer(log_rest, log_rest) * _gaussian_kernel(
        _CENTRES, _CENTRES, 1.0
    )
    values, vectors = torch.linalg.eigh(kernel)
    return torch.kron(
        _PROFILE_MODES.T.contiguous(), (vectors * values.clamp(min=0).sqrt()).contiguous()
    )


_FACTOR = _modulation_factor()


@dataclass(frozen=True)
class KinematicModes:
    """The leading modes of a Gaussian process 1 + sd·g(v) over a range of one variable."""

    anchors: Tensor
    length: float
    sd: float
    projection: Tensor

    @classmethod
    def over(cls, values: Tensor, length: float, sd: float) -> "KinematicModes":
        anchors = torch.linspace(float(values.min()), float(values.max()), 24, dtype=torch.float64)
        eigenvalues, vectors = torch.linalg.eigh(
            1 + sd**2 * _gaussian_kernel(anchors, anchors, length)
        )
        kept = eigenvalues > 1e-6 * len(anchors)
        return cls(anchors, length, sd, vectors[:, kept] / eigenvalues[kept].sqrt())

    def __call__(self, values: Tensor) -> Tensor:
        return (
            1 + self.sd**2 * _gaussian_kernel(values, self.anchors, self.length)
        ) @ self.projection


def features(shapes: Tensor, t: Tensor, Q2: Tensor, envelope: Envelope) -> tuple[Tensor, Tensor]:
    """Rows of `shapes_of` in terms of standard normal coefficients: the DD's and the D-term's."""
    t, Q2 = t[:, None], Q2[:, None]
    sizes = envelope.at(_CENTRES, t, Q2).repeat(1, len(_PROFILE_ORDERS))
    # The D-term is sized by the momentum fraction, ∫ β h dβ.
    momentum = _SPACING * (sizes[:, : len(_CENTRES)] * _CENTRES.sigmoid()).sum(1, keepdim=True)
    return (shapes[:, :_NUM_DD] * sizes) @ _FACTOR, shapes[:, _NUM_DD:] * _D_TERM_SD * 2 * momentum
