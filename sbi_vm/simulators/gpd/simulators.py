"""sbi simulators for a table of data on H⁺ at any kinematics. x is the column of noisy values."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sbi_vm.simulators.gpd.basis import Envelope, features, shapes_of
from sbi_vm.simulators.gpd.double_distribution import d_term_modes, power_series_gpd
from sbi_vm.simulators.gpd.operators import Functionals

__all__ = ["DD_RANGES", "BasisSimulator", "DoubleDistributionSimulator", "TableSimulator"]

_PART_RANGES = {
    "valence": {
        "size": (0, 3),
        "intercept": (0.2, 0.8),
        "regge_slope": (0.3, 1.3),
        "slope": (0, 2),
    },
    "sea": {"size": (0, 0.5), "intercept": (0.9, 1.3), "regge_slope": (0, 0.5), "slope": (0, 4)},
}
_SHAPE_RANGES = {"root": (-2, 3), "linear": (-1, 3), "growth": (-0.4, 0.4)}
DD_RANGES: dict[str, tuple[float, float]] = {
    **{
        f"{part}_{name}": limits
        for part, ranges in _PART_RANGES.items()
        for name, limits in (ranges | _SHAPE_RANGES).items()
    },
    "d1": (-2, 2),
    "d3": (-0.3, 0.3),
}
_GRID_SIZES = {"intercept": 9, "regge_slope": 8}


class TableSimulator(ABC):
    """Adds independent Gaussian errors to the predictions of a model."""

    def __init__(self, data: Functionals, errors: Tensor) -> None:
        self.data, self.errors = data, errors.float()

    @abstractmethod
    def mean(self, theta: Tensor) -> Tensor:
        """The predictions for rows of theta."""

    def __call__(self, theta: Tensor) -> Tensor:
        theta = torch.as_tensor(theta, dtype=torch.float32)
        rows = theta.reshape(-1, theta.shape[-1]).split(512)
        means, errors = map(self.mean, rows), self.errors.to(theta)
        x = torch.cat([torch.addcmul(mean, torch.randn_like(mean), errors) for mean in means])
        return x.view(*theta.shape[:-1], -1)


class BasisSimulator(TableSimulator):
    """Linear: θ holds standard normal coefficients of the best measured modes of the basis."""

    def __init__(self, data: Functionals, errors: Tensor, num_modes: int = 10) -> None:
        super().__init__(data, errors)
        design = torch.cat(
            features(shapes_of(data, True), data.t, data.Q2, Envelope.typical(True)), 1
        )
        modes = torch.linalg.svd(design / errors[:, None], full_matrices=False).Vh[:num_modes]
        self.design = (design @ modes.T).float()

    def mean(self, theta: Tensor) -> Tensor:
        return theta @ self.design.to(theta).T


def _chebyshev_nodes(count: int) -> Tensor:
    return torch.cos(math.pi * (torch.arange(count, dtype=torch.float64) + 0.5) / count)


def _chebyshev(unit: Tensor, count: int) -> Tensor:
    return torch.cos(torch.arange(count).to(unit) * unit.clamp(-1, 1).acos()[..., None])


class DoubleDistributionSimulator(TableSimulator):
    """Nonlinear: valence and sea double distributions and a D-term, with the θ of `DD_RANGES`.

    Each part has h(β) = size · e^(slope·t) (Q²/4)^growth β^(−intercept − regge_slope·t)
    (1 − β)^(2N+1) (1 + root·√β + linear·β), with the profile N = 1 (valence) or 2 (sea).
    The D-term falls as (1 − t/GeV²)⁻³. The integrals are tabulated once, over the two exponents.
    """

    def __init__(self, data: Functionals, errors: Tensor) -> None:
        super().__init__(data, errors)
        self._tables = {part: self._tabulate(part) for part in _PART_RANGES}
        self._d_term = data(self._d_term_modes).float()
        self._exponents = torch.stack([data.t, torch.log(data.Q2 / 4)]).float()

    @staticmethod
    def _d_term_modes(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        return 2 * d_term_modes(x, xi)[:2] / (1 - t) ** 3

    @staticmethod
    def _odd_part(part: str, x: Tensor, xi: Tensor, alpha: Tensor, series: Tensor) -> Tensor:
        order = 2 if part == "sea" else 1
        return power_series_gpd(x, xi, alpha, series, order) - power_series_gpd(
            -x, xi, alpha, series, order
        )

    def _tabulate(self, part: str) -> Tensor:
        """Chebyshev coefficients in the intercept and the Regge slope, for each power of √β."""
        nodes = {name: _chebyshev_nodes(count) for name, count in _GRID_SIZES.items()}
        limits = {name: _PART_RANGES[part][name] for name in nodes}
        intercept, slope = (
            low + (high - low) * (nodes[name] + 1) / 2 for name, (low, high) in limits.items()
        )

        def gpd(x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
            # β^(k/2) is the same as a smaller α.
            alpha = intercept.view(-1, 1, 1, 1, 1) + slope.view(-1, 1, 1, 1) * t
            alpha = alpha - torch.arange(3).view(-1, 1, 1) / 2
            return self._odd_part(part, x, xi, alpha, x.new_ones(1))

        first, second = (torch.linalg.inv(_chebyshev(nodes[n], c)) for n, c in _GRID_SIZES.items())
        return (
            torch.einsum("ai,bj,ijkn->abkn", first, second, self.data(gpd, 4)).flatten(0, 2).float()
        )

    @staticmethod
    def _named(theta: Tensor, part: str) -> dict[str, Tensor]:
        if theta.shape[-1] != len(DD_RANGES):
            raise ValueError(f"theta needs {len(DD_RANGES)} columns. Use DoubleDistributionPrior.")
        named = dict(zip(DD_RANGES, theta.unbind(-1), strict=True))
        p = {name.removeprefix(f"{part}_"): column for name, column in named.items()}
        series = torch.stack([torch.ones_like(p["root"]), p["root"], p["linear"]], -1)
        return p | {"series": p["size"][..., None] * series}

    def mean(self, theta: Tensor) -> Tensor:
        total = theta[:, -2:] @ self._d_term.to(theta)
        for part, table in self._tables.items():
            p, factors = self._named(theta, part), []
            for name, count in _GRID_SIZES.items():
                low, high = _PART_RANGES[part][name]
                factors.append(_chebyshev((2 * p[name] - low - high) / (high - low), count))
            products = torch.einsum("na,nb,nk->nabk", *factors, p["series"]).flatten(1)
            scale = torch.exp(torch.stack([p["slope"], p["growth"]], 1) @ self._exponents.to(theta))
            total = torch.addcmul(total, products @ table.to(theta), scale)
        return total

    @classmethod
    def gpd(cls, theta: Tensor, x: Tensor, xi: Tensor, t: Tensor, Q2: Tensor) -> Tensor:
        """H⁺ for each row of theta, along a new first axis."""
        theta = theta.double()
        total = torch.tensordot(theta[:, -2:], cls._d_term_modes(x, xi, t, Q2), dims=1)
        for part in _PART_RANGES:
            p = cls._named(theta.view(len(theta), *[1] * x.dim(), -1), part)
            scale = torch.exp(p["slope"] * t) * (Q2 / 4) ** p["growth"]
            alpha = p["intercept"] + p["regge_slope"] * t
            total = total + scale * cls._odd_part(part, x, xi, alpha, p["series"])
        return total
