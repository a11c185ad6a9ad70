"""What a fit found, as tables and draws."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.amplitudes.bins import SkippedBin
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.output import tables
from sbi_vm.io.output import provenance, write_netcdf
from sbi_vm.parallel import releasing_memory
from sbi_vm.samplers.chains import CHAINS

__all__ = ["MOST_BINS_IN_A_MATRIX", "Findings"]

MOST_BINS_IN_A_MATRIX = 40
_BINS_AT_A_TIME = 25


@dataclass(frozen=True)
class Findings:
    """All of a `Result` but its files. The report and the submission are made from it."""

    bins: list[FittedBin]
    skipped: list[SkippedBin]
    settings: dict[str, Any]
    seed: int
    notes: list[str]
    varied: tables.Varied = field(default_factory=dict)
    scale_errors: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def _syst(self) -> pd.Series:
        """By bin and quantity. It is unknown wherever one source's is."""
        by_source = self.systematics.drop_duplicates(["bin", "quantity", "source"])
        squares = by_source.set_index(["bin", "quantity"])["syst"] ** 2
        return squares.groupby(["bin", "quantity"]).sum(skipna=False) ** 0.5

    @property
    def summary(self) -> pd.DataFrame:
        """The contents of `summary.csv`."""
        rows = pd.concat(
            [bin_.summary.assign(bin=bin_.number) for bin_ in releasing_memory(self.bins)]
        )
        table = self.kinematics.reset_index().merge(rows, on="bin", suffixes=("_mean", ""))
        if self.varied:
            table = table.assign(stat=table["sd"]).join(self._syst, on=["bin", "quantity"])
        return table.join(self.failed_checks, on="bin")

    @property
    def kinematics(self) -> pd.DataFrame:
        """Each bin's quoted point and edges."""
        return self._by_bin([bin_.kinematics for bin_ in self.bins])

    @property
    def failed_checks(self) -> pd.Series:
        """The names of the checks that each bin fails, between semicolons."""
        names = [[check.name for check in b.checks if not check.passed] for b in self.bins]
        return self._by_bin([{"failed_checks": "; ".join(one)} for one in names])["failed_checks"]

    @property
    def averages(self) -> pd.DataFrame:
        """Cross sections averaged evenly between each bin's edges, with their R and SDMEs."""
        return tables.stacked({b.number: b.average for b in self.bins if b.average is not None})

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Route, convergence, goodness of fit, modes and tests, indexed by bin."""
        return self._by_bin([tables.diagnostics(bin_) for bin_ in releasing_memory(self.bins)])

    @property
    def modes(self) -> pd.DataFrame:
        """A summary of each mode that holds 1% or more, with its weight."""
        return tables.stacked({b.number: b.mode_summaries for b in releasing_memory(self.bins)})

    @property
    def systematics(self) -> pd.DataFrame:
        """Each variation's `shift` of each mean, and its source's error `syst`."""
        return tables.systematics(self.bins, self.varied) if self.varied else pd.DataFrame()

    @property
    def covariance(self) -> pd.DataFrame:
        """Of the joint draws, with labels such as `R[0]`. Variations are not in it."""
        return tables.covariance(self.bins)

    @property
    def bin_covariances(self) -> pd.DataFrame:
        """The covariance within each bin, which stays small however many there are."""
        return tables.stacked(
            {b.number: tables.bin_covariance(b) for b in releasing_memory(self.bins)}
        )

    @property
    def nuisances(self) -> pd.DataFrame:
        """What all bins together say of each scale error, in units of its stated size."""
        draws = self.scale_errors
        return pd.DataFrame({"pull": draws.mean(), "sd": draws.std()}).reset_index(names="nuisance")

    @property
    def free_sdmes(self) -> pd.DataFrame:
        """With their covariance in each bin, beside the amplitudes' own SDMEs."""
        syst = self._syst if self.varied else None
        return tables.stacked(
            {
                bin_.number: tables.free_sdmes(bin_, None if syst is None else syst[bin_.number])
                for bin_ in self.bins
                if bin_.free_sdmes
            }
        )

    @property
    def free_covariance(self) -> pd.DataFrame:
        """Of the free SDMEs across bins, with labels such as `r04_00[0]`."""
        return tables.free_covariance(self.bins)

    @property
    def projections(self) -> pd.DataFrame:
        found = {bin_.number: bin_.cross_checks.projections for bin_ in self.bins}
        return tables.stacked({number: one.table for number, one in found.items() if one})

    @property
    def rosenbluth(self) -> pd.DataFrame:
        found = {bin_.number: bin_.cross_checks.rosenbluth for bin_ in self.bins}
        lines = {n: one.line.reset_index(names="quantity") for n, one in found.items() if one}
        return tables.stacked(lines)

    @property
    def problems(self) -> list[str]:
        """Skipped bins and failed checks, in words."""
        common = self.bins[0].common_checks
        failures = [("The analysis", check) for check in common] + [
            (f"Bin {bin_.number}", check)
            for bin_ in self.bins
            for check in bin_.checks
            if check not in common
        ]
        return [bin_.message for bin_ in self.skipped] + [
            f"{who} failed the check '{check.name}'. {check.message}"
            for who, check in failures
            if not check.passed
        ]

    def saved_tables(self) -> dict[str, pd.DataFrame]:
        """By name. A covariance across very many bins is left to the draws."""
        names = ("summary", "free_sdmes", "averages", "modes", "systematics", "nuisances")
        found = {name: getattr(self, name) for name in (*names, "projections", "rosenbluth")}
        found |= {
            "diagnostics": self.diagnostics.reset_index(),
            "bin_covariances": self.bin_covariances,
        }
        if len(self.bins) <= MOST_BINS_IN_A_MATRIX:
            found["covariance"] = self.covariance.reset_index()
            found["free_covariance"] = self.free_covariance.reset_index()
        return {name: table for name, table in found.items() if len(table)}

    def _by_bin(self, rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(rows, index=pd.Index([bin_.number for bin_ in self.bins], name="bin"))

    def to_datatree(self) -> xr.DataTree:
        """The contents of `posterior.nc`, in ArviZ's layout."""
        return self._tree(_draws_of(self.bins))

    def write_draws(self, path: Path) -> None:
        """Write `to_datatree`, with only a few bins' quantities in memory at a time."""
        parts = map(_draws_of, batched(releasing_memory(self.bins), _BINS_AT_A_TIME))
        write_netcdf(self._tree({}), path, parts)

    def _tree(self, quantities: dict[str, np.ndarray]) -> xr.DataTree:
        length = len(self.bins[0].posterior.theta) // CHAINS
        modes = np.stack([bin_.posterior.mode.numpy().astype(np.int8) for bin_ in self.bins], -1)
        axes, by_draw = ("chain", "draw", "bin"), {"chain": range(CHAINS), "draw": range(length)}
        coordinates = by_draw | {"bin": [bin_.number for bin_ in self.bins]}
        errors = {
            name: (axes[:2], draws.to_numpy(np.float32).reshape(CHAINS, length))
            for name, draws in self.scale_errors.items()
        }
        # NetCDF takes a slash for a path.
        kinematics = self.kinematics.rename(columns=lambda name: name.replace("/", "∕"))
        attributes = provenance(self.seed) | {
            "settings": json.dumps(self.settings),
            "notes": json.dumps(self.notes),
            "problems": json.dumps(self.problems),
        }
        return xr.DataTree.from_dict(
            {
                "/": xr.Dataset(attrs=attributes),
                "posterior": xr.Dataset({n: (axes, v) for n, v in quantities.items()}, coordinates),
                "sample_stats": xr.Dataset(
                    {"mode": (axes, modes.reshape(CHAINS, length, -1))}, coordinates
                ),
                "scale_errors": xr.Dataset(errors, by_draw),
                "constant_data": kinematics.to_xarray(),
                "diagnostics": self.diagnostics.to_xarray(),
            }
        )


def _draws_of(bins: Sequence[FittedBin]) -> dict[str, np.ndarray]:
    """Each quantity by chain, draw and bin."""
    frames = [bin_.draws.astype(np.float32) for bin_ in bins]
    values = np.stack([frame.to_numpy().T for frame in frames], -1)
    return {
        str(n): v.reshape(CHAINS, -1, len(bins)) for n, v in zip(frames[0], values, strict=True)
    }
