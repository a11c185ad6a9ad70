"""The Gaussian prior of `BasisSimulator`, on `Shapes` in which polynomiality is exact.

The coefficients follow a Regge-like `Envelope`, times a Gaussian process about 1 in y = logit β.
Trained estimators depend on every number here.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.operators import Functionals, Kind
from sbi_vm.simulators.gpd.shapes import SPACING, Shapes

__all__ = ["Envelope", "features", "shape_functions", "shapes_of"]

_CENTRES = torch.arange(-11.0, 3.8, SPACING, dtype=torch.float64)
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


def shape_functions(x: Tensor, xi: Tensor, plus: bool) -> Tensor:
    """F⁺ or F⁻ of every double distribution and D-term mode, along a new first axis."""
    return Shapes(_CENTRES, _PROFILE_ORDERS, plus)(x, xi)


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


def features(shapes: Tensor, t: Tensor, Q2: Tensor, envelope: Envelope) -> tuple[Tensor, Tensor]:
    """Rows of `shapes_of` in terms of standard normal coefficients: the DD's and the D-term's."""
    t, Q2 = t[:, None], Q2[:, None]
    sizes = envelope.at(_CENTRES, t, Q2).repeat(1, len(_PROFILE_ORDERS))
    # The D-term is sized by the momentum fraction, ∫ β h dβ.
    momentum = SPACING * (sizes[:, : len(_CENTRES)] * _CENTRES.sigmoid()).sum(1, keepdim=True)
    return (shapes[:, :_NUM_DD] * sizes) @ _FACTOR, shapes[:, _NUM_DD:] * _D_TERM_SD * 2 * momentum
