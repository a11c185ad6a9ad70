"""What a fit found, as tables and draws."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.amplitudes.bins import SkippedBin
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.output import tables
from sbi_vm.io.output import provenance
from sbi_vm.samplers.chains import CHAINS

__all__ = ["Findings"]


@dataclass(frozen=True)
class Findings:
    """All of a `Result` but its files. The report and the submission are made from it."""

    bins: list[FittedBin]
    skipped: list[SkippedBin]
    settings: dict[str, Any]
    seed: int
    notes: list[str]
    varied: tables.Varied = field(default_factory=dict)

    @property
    def summary(self) -> pd.DataFrame:
        """The contents of `summary.csv`."""
        rows = pd.concat([bin_.summary.assign(bin=bin_.number) for bin_ in self.bins])
        table = self._by_bin([bin_.kinematics for bin_ in self.bins]).reset_index().merge(rows)
        if not self.varied:
            return table
        by_source = self.systematics.drop_duplicates(["bin", "quantity", "source"])
        total = by_source.groupby(["bin", "quantity"])["syst"].agg(np.linalg.norm)
        return table.assign(stat=table["sd"]).join(total, on=["bin", "quantity"])

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Route, convergence, goodness of fit, modes and tests, indexed by bin."""
        return self._by_bin([tables.diagnostics(bin_) for bin_ in self.bins])

    @property
    def modes(self) -> pd.DataFrame:
        """A summary of each mode that holds 1% or more, with its weight."""
        return tables.stacked({bin_.number: bin_.mode_summaries for bin_ in self.bins})

    @property
    def systematics(self) -> pd.DataFrame:
        """Each variation's `shift` of each mean, and its source's error `syst`."""
        return tables.systematics(self.bins, self.varied) if self.varied else pd.DataFrame()

    @property
    def covariance(self) -> pd.DataFrame:
        """Across quantities and bins, with labels such as `R[0]`. Variations are not in it."""
        return tables.covariance(self.bins)

    @property
    def nuisances(self) -> pd.DataFrame:
        return tables.stacked(
            {b.number: tables.nuisances(b) for b in self.bins if b.test.nuisances}
        )

    @property
    def free_sdmes(self) -> pd.DataFrame:
        """With their covariance, beside the amplitudes' own SDMEs."""
        found = [bin_ for bin_ in self.bins if bin_.cross_checks.free_sdmes]
        return tables.stacked({bin_.number: tables.free_sdmes(bin_) for bin_ in found})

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
        return [bin_.message for bin_ in self.skipped] + [
            f"Bin {bin_.number} failed the check '{check.name}'. {check.message}"
            for bin_ in self.bins
            for check in bin_.checks
            if not check.passed
        ]

    def _by_bin(self, rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(rows, index=pd.Index([bin_.number for bin_ in self.bins], name="bin"))

    def to_datatree(self) -> xr.DataTree:
        """The contents of `posterior.nc`, in ArviZ's layout."""

        def by_draw(per_bin: list[np.ndarray]) -> tuple[tuple[str, ...], np.ndarray]:
            return ("chain", "draw", "bin"), np.stack(per_bin, -1).reshape(CHAINS, -1, len(per_bin))

        first = self.bins[0].draws
        coordinates = {
            "chain": range(CHAINS),
            "draw": range(len(first) // CHAINS),
            "bin": [bin_.number for bin_ in self.bins],
        }
        posterior = {
            name: by_draw([bin_.draws[name].to_numpy(np.float32) for bin_ in self.bins])
            for name in first.columns
        }
        modes = {"mode": by_draw([bin_.posterior.mode.numpy() for bin_ in self.bins])}
        attributes = provenance(self.seed) | {
            "settings": json.dumps(self.settings),
            "notes": json.dumps(self.notes),
            "problems": json.dumps(self.problems),
        }
        return xr.DataTree.from_dict(
            {
                "/": xr.Dataset(attrs=attributes),
                "posterior": xr.Dataset(posterior, coordinates),
                "sample_stats": xr.Dataset(modes, coordinates),
                "constant_data": self._by_bin([b.kinematics for b in self.bins]).to_xarray(),
                "diagnostics": self.diagnostics.to_xarray(),
            }
        )
