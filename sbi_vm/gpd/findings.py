"""What a GPD fit found, what follows from it, and its checks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy.stats import chi2

from sbi_vm.gpd import derived
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.derived import RESOLUTION, Values
from sbi_vm.gpd.posterior import EnsembleOfGPDs, GPDPosterior, WithClosureError
from sbi_vm.gpd.tables import read_kinematics, read_points
from sbi_vm.io.report import Check
from sbi_vm.io.tables import Source

__all__ = ["GPDFindings"]

_LEAST_PROBABILITY = 1e-3
_T = np.arange(-10, 1) / 10
_MOST_T_OF_POINTS, _MOST_Q2 = 20, 3
_RADII, _X = np.arange(26) * 0.06, (0.1, 0.3)


def _joined(tables: list[pd.DataFrame], variables: list[str]) -> pd.DataFrame:
    columns = ["quantity", "flavour", *variables, "Q2", "mean", "sd", "prior_fraction"]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


@dataclass(frozen=True)
class GPDFindings:
    """All of a `GPDResult` but its files. The report is made from it."""

    method: str
    posterior: GPDPosterior
    data: GPDData
    predictions: torch.Tensor
    bands: pd.DataFrame
    closure: dict[str, float] | None
    notes: list[str]
    seed: int
    calibration: pd.DataFrame

    @property
    def chi2(self) -> float:
        """Of the posterior mean, with the stated errors and the fitted normalizations."""
        return self.data.chi2(self.predictions)

    @cached_property
    def datasets(self) -> pd.DataFrame:
        """χ², the error factor and the normalization of each data set, for each function in it."""
        data = self.data
        residuals = data.noise.whiten((self.predictions - data.values)[:, None])[:, 0]
        rows = self.calibration.assign(
            dataset=[data.datasets[index].name for index in data.dataset.tolist()],
            function=[str(data.channels[index]) for index in data.channel.tolist()],
            chi2=residuals.square().numpy(),
        )
        fitted = {str(name): (name, "max") for name in self.calibration}
        groups = rows.groupby(["dataset", "function"], sort=False, as_index=False)
        return groups.agg(data=("chi2", "size"), chi2=("chi2", "sum"), **fitted)

    @property
    def checks(self) -> list[Check]:
        sets = self.datasets.groupby("dataset", sort=False).agg(
            {"chi2": "sum", "data": "sum", "error_factor": "max"}
        )
        failed = sets[chi2.sf(sets["chi2"], sets["data"]) < _LEAST_PROBABILITY / len(sets)]
        message = f"χ² = {self.chi2:.1f} for {len(self.data)} data."
        for name, row in failed.iterrows():
            message += (
                f" The fit does not describe '{name}' ({row['chi2']:.0f} for {row['data']:.0f})"
            )
            enlarged = self.method == "gaussian" and row["error_factor"] > 1
            message += (
                f", so its errors were multiplied by up to {row['error_factor']:.1f} for the bands."
                if enlarged
                else "."
            )
        found = [Check("Goodness of fit", failed.empty, message)]
        if self.closure and not isinstance(self.posterior, WithClosureError):
            covered = self.closure["coverage_1"]
            message = (
                f"The method's own 1σ band covers {covered:.0%} of the GPDs that fit the data."
            )
            found.append(Check("Closure", covered >= 0.5, message))
        return found

    def at(self, points: Source) -> pd.DataFrame:
        """`bands` at other points, which are given as for `gpd_fit(at=…)`."""
        return self.posterior.bands(read_points(points, self.data.default_flavour))

    def cffs(self, points: Source, gpd: str = "H", flavour: str | None = None) -> pd.DataFrame:
        """Re and Im of the CFF of "H", "E", "Ht" or "Et", at rows of `xi` or `xB`, `t` and `Q2`."""
        channel = Channel.checked(gpd, flavour or self.data.default_flavour)
        return derived.compton_form_factors(self.posterior, channel, read_kinematics(points))

    def form_factor(
        self, quantity: str, t: Values = 0.0, flavour: str | None = None, Q2: Values | None = None
    ) -> pd.DataFrame:
        """Rows like those of `derived.csv`, at any t ≤ 0. Q² is by default the data's median.

        Args:
            quantity: "F1", "F2", "GA" or "GP"; "A20" to "A40", and the like for B, At and Bt;
                "C20"; "D", which is 4 C20; or "J" = (A20 + B20)/2, which is Ji's J_q at t = 0.
        """
        flavour = flavour or self.data.default_flavour
        Q2 = self._median_Q2 if Q2 is None else Q2
        return derived.form_factors(self.posterior, quantity, flavour, t, Q2)

    def pressure(
        self,
        r: Values = _RADII,
        flavour: str | None = None,
        Q2: float | None = None,
        resolution: float = RESOLUTION,
    ) -> pd.DataFrame:
        """Pressure and shear in GeV/fm³ at radii in fm, smeared by `resolution` fm."""
        flavour, Q2 = flavour or self.data.default_flavour, Q2 or self._median_Q2
        return derived.pressure_and_shear(self.posterior, flavour, r, Q2, resolution)

    def density(
        self,
        x: Values = _X,
        b: Values = _RADII,
        flavour: str | None = None,
        Q2: float | None = None,
        valence: bool = False,
        resolution: float = RESOLUTION,
    ) -> pd.DataFrame:
        """q + q̄, or the `valence` q − q̄, in 1/fm² at impact parameters in fm (the column `r`)."""
        channel = Channel.checked("H", flavour or self.data.default_flavour, not valence)
        Q2 = Q2 or self._median_Q2
        return derived.impact_parameter_density(self.posterior, channel, x, b, Q2, resolution)

    @property
    def _median_Q2(self) -> float:
        return float(self.data.functionals.Q2.median())

    def _flavours(self, separated: tuple[str, ...]) -> tuple[str, ...]:
        """The data's one flavour, or these if they have several."""
        own = tuple(dict.fromkeys(channel.flavour for channel in self.data.by_channel()))
        return own if len(own) == 1 else separated

    @cached_property
    def derived(self) -> pd.DataFrame:
        """The contents of `derived.csv`: each `form_factor` of the functions that were measured."""
        t, Q2 = self.bands["t"].unique(), self.bands["Q2"].unique()
        t = np.union1d(_T, t.round(10) if len(t) <= _MOST_T_OF_POINTS else [])[::-1]
        Q2 = np.union1d([self._median_Q2], Q2 if len(Q2) <= _MOST_Q2 else [])
        channels = self.data.by_channel()
        flavours = dict.fromkeys(("u", "d", "u+d", "u-d", *(c.flavour for c in channels)))
        tables = [
            self.form_factor(quantity, t, flavour, Q2)
            for quantity in derived.measured_form_factors(channels)
            for flavour in self._flavours(tuple(flavours))
        ]
        return _joined(tables, ["t"])

    @cached_property
    def densities(self) -> pd.DataFrame:
        """The contents of `densities.csv`: `pressure` and `density`, as far as H was measured."""
        # A network means nothing at the large |t| that these need.
        known = [] if isinstance(self.posterior, EnsembleOfGPDs) else self.data.by_channel()
        signs = dict.fromkeys(channel.plus for channel in known if channel.gpd == "H")
        tables = [self.pressure(flavour=f) for f in self._flavours(("u+d",)) if True in signs]
        tables += [
            self.density(flavour=flavour, valence=not plus)
            for plus in signs
            for flavour in self._flavours(("u", "d"))
        ]
        return _joined(tables, ["x", "r"])
