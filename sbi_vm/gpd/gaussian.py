"""The default method: the posterior of a Gaussian process on double distributions."""

from collections.abc import Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.gpd.data import GPDS, Channel, GPDData
from sbi_vm.gpd.positivity import PositiveSector
from sbi_vm.gpd.posterior import GPDPosterior, Term
from sbi_vm.gpd.prior import SMALLEST_XI, SectorPrior
from sbi_vm.gpd.sector import Sector
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED
from sbi_vm.simulators.gpd.operators import Kind

__all__ = ["GaussianPosterior"]


class GaussianPosterior(GPDPosterior):
    """H, E, H̃ and Ẽ at any point, by flavour if any datum names one.

    A function on which there are no data is answered from the prior alone.

    Args:
        positivity: keep only the GPDs whose forward limit H⁺(x, 0, 0) is positive.
    """

    def __init__(self, data: GPDData, *, positivity: bool = False) -> None:
        self._data, self._positivity = data, positivity
        self._sectors: dict[SectorPrior, Sector] = {}
        self._measured = list(data.by_channel())
        self.by_flavour = any(channel.flavour != CHARGE_WEIGHTED for channel in self._measured)
        self._seed = int(torch.randint(2**31, ()))
        if (data.functionals.xi[data.functionals.kind < Kind.VALUE] < SMALLEST_XI).any():
            raise InputError(
                f"Column 'xi' of the CFFs goes below {SMALLEST_XI:g}, which the default method's "
                "basis does not reach. Remove those rows."
            )

    def _prior_of(self, channel: Channel) -> SectorPrior:
        if not self.by_flavour and channel.flavour != CHARGE_WEIGHTED:
            raise InputError(
                f"Flavour '{channel.flavour}' was asked for, but no datum has a 'flavour'. "
                "Add data that do, or ask for the charge-weighted GPD."
            )
        # H is fitted alone unless it shares its D-term with data on E.
        with_E = any(c.gpd == "E" and c.plus == channel.plus for c in (channel, *self._measured))
        gpds = ("H", "E") if with_E and not channel.axial else (channel.gpd,)
        return SectorPrior(gpds, channel.plus, self.by_flavour)

    def _channels_of(self, prior: SectorPrior) -> list[Channel]:
        return [c for c in self._measured if c.gpd in prior.gpds and c.plus == prior.plus]

    def _sector(self, prior: SectorPrior) -> Sector:
        if prior not in self._sectors:
            seed = self._seed + 2 * GPDS.index(prior.gpds[-1]) + prior.plus
            positive = self._positivity and prior.plus and "H" in prior.gpds
            data = self._data.only(self._channels_of(prior))
            self._sectors[prior] = (PositiveSector if positive else Sector)(prior, data, seed)
        return self._sectors[prior]

    def _split(self, terms: Sequence[Term]) -> Iterator[tuple[Sector, list[Term]]]:
        """Sectors are measured by different data, and are taken as independent."""
        priors = [self._prior_of(term.channel) for term in terms]
        for prior in dict.fromkeys(priors):
            yield self._sector(prior), [t for t, p in zip(terms, priors, strict=True) if p == prior]

    def draws_of(self, terms: Sequence[Term]) -> Tensor:
        return torch.stack([sector.draws(own) for sector, own in self._split(terms)]).sum(0)

    def mean_of(self, terms: Sequence[Term]) -> Tensor:
        return torch.stack([sector.mean(own) for sector, own in self._split(terms)]).sum(0)

    def summary_of(self, terms: Sequence[Term]) -> Tensor:
        return torch.stack([sector.summary(own) for sector, own in self._split(terms)]).sum(0)

    def calibration(self, data: GPDData) -> pd.DataFrame:
        """For each fitted datum: `error_factor`, `normalization` and `normalization_sd`."""
        found = data.values.new_empty(len(data), 3)
        for channel, rows in data.by_channel().items():
            fitted, dataset = self._sector(self._prior_of(channel)).calibration, data.dataset[rows]
            scale = fitted.normalizations
            # A function's weights are its rough part alone, so that their factor says nothing.
            stated, weights = data.noise.errors[rows], data.weighting.errors[rows]
            misfit = fitted.error_factors[dataset] * weights / stated
            is_function = data.spread[rows].any(1)
            factor = torch.where(is_function, (misfit**2 - 1).clamp(min=1).sqrt(), misfit)
            columns = [factor, scale[dataset], (scale * fitted.covariance.diag().sqrt())[dataset]]
            found[rows] = torch.stack(columns, 1)
        return pd.DataFrame(
            found.numpy(), columns=["error_factor", "normalization", "normalization_sd"]
        )

    @property
    def error_factor(self) -> float:
        """The largest factor by which any errors were enlarged."""
        return float(self.calibration(self._data)["error_factor"].max())
