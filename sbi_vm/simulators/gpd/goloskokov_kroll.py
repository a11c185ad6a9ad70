"""The Goloskokov-Kroll model of H, E, H̃ and Ẽ, with the parameter values that Gepard uses."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from scipy.special import beta as euler_beta
from scipy.special import binom
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.simulators.gpd.double_distribution import power_series_gpd
from sbi_vm.simulators.gpd.flavours import FLAVOURS
from sbi_vm.simulators.gpd.operators import GPD

__all__ = ["LOWEST_Q2", "GPDName", "goloskokov_kroll", "pion_pole"]

GPDName = Literal["H", "E", "Ht", "Et"]

# The light sea has a pole at Q² = 0.585 GeV². At 1 GeV² it has already doubled that sea.
LOWEST_Q2 = 1.0

_Series = Sequence[Tensor | float]


class _Part(NamedTuple):
    """A valence or sea term, with the coefficients of β^(k/2) for each flavour."""

    sea: bool
    alpha: Tensor
    series: dict[str, _Series]


def _whole_powers(scale: Tensor | float, series: _Series) -> _Series:
    return [term for coefficient in series for term in (scale * coefficient, 0.0)][:-1]


def _one_minus_beta(scale: Tensor | float, power: float, terms: int) -> _Series:
    return _whole_powers(scale, [(-1) ** k * float(binom(power, k)) for k in range(terms)])


def _parts(name: GPDName, t: Tensor, Q2: Tensor) -> Iterator[_Part]:
    L = torch.log(Q2 / 4)
    valence, axial = 0.48 + 0.9 * t, 0.48 + 0.45 * t
    sea = 1.10 + 0.06 * L - 0.0027 * L**2 + 0.15 * t
    sea_slope = 2.58 + 0.25 * torch.log(0.9383**2 / (Q2 + 0.9383**2))
    if name == "H":
        up = [1.52 + 0.248 * L, 2.88 - 0.940 * L, -0.095 * L]
        down = [0.76 + 0.248 * L, 3.11 - 1.36 * L, -3.99 + 1.15 * L]
        yield _Part(False, valence, {"u": up, "d": down})
        shape = [0.123 + 0.0003 * L, -0.327 - 0.004 * L, 0.692 - 0.068 * L, -0.486 + 0.038 * L]
        strange = [torch.exp(sea_slope * t) * c for c in shape]
        light = [(1 + 0.68 / (1 + 0.52 * L)) * c for c in strange]
        yield _Part(True, sea, {"u": light, "d": light, "s": strange})
    elif name == "E":
        series = {
            "u": _one_minus_beta(1.67 / float(euler_beta(0.52, 5)), 1, 2),
            "d": _one_minus_beta(-2.03 / float(euler_beta(0.52, 6.6)), 2.6, 9),
        }
        yield _Part(False, valence, series)
        common = _one_minus_beta(-0.155 * torch.exp(0.9 * sea_slope * t), 2, 3)
        yield _Part(True, sea, dict.fromkeys("uds", common))
    elif name == "Ht":

        def normalized(charge: float, c: list[Tensor]) -> _Series:
            norm = sum(c_j * float(euler_beta(0.52 + j, 4)) for j, c_j in enumerate(c))
            return _whole_powers(charge / norm, c)

        series = {
            "u": normalized(0.926, [0.17 + 0.03 * L, 1.34 - 0.02 * L, 0.12 - 0.4 * L]),
            "d": normalized(-0.341, [-0.32 - 0.04 * L, -1.427 - 0.176 * L, 0.692 - 0.068 * L]),
        }
        yield _Part(False, axial, series)
    else:
        sizes = {"u": 14, "d": 4}
        yield _Part(
            False,
            axial,
            {q: _one_minus_beta(n * torch.exp(0.9 * t), 2, 3) for q, n in sizes.items()},
        )


def goloskokov_kroll(
    name: GPDName = "H", flavour: str = "charge-weighted", plus: bool = True
) -> GPD:
    """F⁺ or F⁻ of one flavour combination. Ẽ is without its pion pole. Q² is 1 GeV² or more."""
    weights = dict(zip("uds", FLAVOURS[flavour], strict=True))
    sign = -1 if plus == (name in ("H", "E")) else 1

    def gpd(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        if (Q2 < LOWEST_Q2).any():
            raise InputError(
                f"The GK model needs Q² ≥ {LOWEST_Q2:g} GeV², not {float(Q2.min()):g}: its sea has "
                "a pole at 0.585 GeV². Leave such points out."
            )
        t, Q2 = torch.broadcast_tensors(t, Q2)
        total = torch.zeros_like(x + xi + t)
        for part in _parts(name, t, Q2):
            if part.sea and not plus:
                continue
            coefficients = t.new_zeros(*t.shape, max(map(len, part.series.values())))
            for quark, series in part.series.items():
                for k, coefficient in enumerate(series):
                    coefficients[..., k] += weights[quark] * coefficient
            forward, backward = (
                power_series_gpd(side, xi, part.alpha, coefficients, 1 + part.sea)
                for side in (x, -x)
            )
            # The sea is odd in β, so it counts twice in F⁺.
            total = total + (1 + part.sea) * (forward + sign * backward)
        return total

    return gpd


def pion_pole(xi: Tensor, t: Tensor) -> Tensor:
    """The pole's part of Re 𝓔̃."""
    pion, cutoff, nucleon = 0.1396**2, 0.44**2, 0.938272013**2
    return 2 * 1.22 * nucleon * 1.267 * (cutoff - pion) / (xi * (pion - t) * (cutoff - t))
