"""The default posterior, given that the forward limit of H⁺ is a probability density."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import Channel
from sbi_vm.gpd.posterior import Term
from sbi_vm.gpd.sector import DRAWS, Sector, square_root
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED
from sbi_vm.simulators.gpd.operators import Functionals, Kind

__all__ = ["PositiveSector"]

_X = torch.linspace(-4.6, 2.2, 35, dtype=torch.float64).sigmoid()
_TRIALS, _MOST_ROUNDS = 2000, 50


class PositiveSector(Sector):
    """q + q̄ ≥ 0 for 0.01 < x < 0.9 at Q² = 4 GeV², for u and d or for the charge-weighted sum.

    Forward limits are drawn until enough are positive, and the rest of each GPD given those.
    """

    def _forward_limits(self) -> list[Tensor]:
        """Each member's rows."""
        wanted = Functionals(torch.full(_X.shape, Kind.VALUE), _X, 0 * _X, 0 * _X, 0 * _X + 4)
        flavours = ("u", "d") if self.prior.by_flavour else (CHARGE_WEIGHTED,)
        parts = [next(self.combined([Term.plain(wanted, Channel("H", f))])) for f in flavours]
        return [torch.cat(rows) for rows in zip(*parts, strict=True)]

    @cached_property
    def coefficients(self) -> list[Tensor]:
        generator, members = torch.Generator().manual_seed(self.seed), []
        for solution, rows in zip(self.solutions, self._forward_limits(), strict=True):
            rows = rows / rows.norm(dim=1, keepdim=True)
            cross = solution.covariance_with(rows)
            members.append((solution, rows, cross, square_root(cross @ rows.T)))

        found, owners = [], torch.arange(0)
        for _ in range(_MOST_ROUNDS):
            for index, (solution, rows, _, root) in enumerate(members):
                white = torch.randn(_TRIALS, len(rows), generator=generator, dtype=torch.float64)
                limits = rows @ solution.mean + white @ root.T
                found.append(limits[(limits > 0).all(1)])
                owners = torch.cat([owners, torch.full((len(found[-1]),), index)])
            if len(owners) >= DRAWS:
                break
        else:
            raise InputError(
                "Hardly any GPD that fits these data has a positive forward limit. Check the sign "
                "of 'ImH' and of the moments, or fit without `positivity`."
            )

        chosen, coefficients = torch.randperm(len(owners), generator=generator)[:DRAWS], []
        for index, (solution, rows, cross, _) in enumerate(members):
            limits = torch.cat(found)[chosen][owners[chosen] == index]
            free = solution.sample(len(limits), generator)
            inverse = torch.linalg.pinv(cross @ rows.T, rtol=1e-12, hermitian=True)
            coefficients.append(free + (limits - free @ rows.T) @ inverse @ cross)
        return coefficients

    def mean(self, terms: Sequence[Term]) -> Tensor:
        return self.draws(terms).mean(0)

    def summary(self, terms: Sequence[Term]) -> Tensor:
        """The prior's share of the variance is taken to be what it is without positivity."""
        draws, (_, variance, from_prior) = self.draws(terms), super().summary(terms)
        share = from_prior / variance.clamp(min=1e-300)
        return torch.stack([draws.mean(0), draws.var(0), share * draws.var(0)])
