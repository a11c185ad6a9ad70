"""The result of a fit, and its files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.amplitudes import tables
from sbi_vm.amplitudes.bins import SkippedBin
from sbi_vm.amplitudes.fitted_bin import FittedBin
from sbi_vm.amplitudes.submission import write_submission
from sbi_vm.io.output import provenance, staged, write_csv
from sbi_vm.io.report import Section, write_report
from sbi_vm.samplers.chains import CHAINS

__all__ = ["Result"]

_OPTIONAL_TABLES = ("modes", "systematics", "free_sdmes", "nuisances", "projections", "rosenbluth")


@dataclass(frozen=True)
class Result:
    """Posteriors in every bin that could be fitted.

    Attributes:
        notes: assumptions and counts that a reader of the results should know.
        varied: the means under each systematic variation.
    """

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

    def save(
        self, folder: str | Path, extra_sections: Sequence[Section] = (), hepdata: bool = False
    ) -> Path:
        """Write `posterior.nc`, `report.html` and the tables, and return their folder.

        If bad input cost a bin, earlier results are kept, and these go to `folder/partial`.

        Args:
            hepdata: also write the submission `hepdata.tar.gz`.
        """
        from sbi_vm.amplitudes.report import sections  # matplotlib is slow to import

        folder = Path(folder)
        if any(bin_.bad_input for bin_ in self.skipped) and (folder / "posterior.nc").exists():
            folder /= "partial"
        optional = {name: getattr(self, name) for name in _OPTIONAL_TABLES}
        always = {"summary": self.summary, "covariance": self.covariance.reset_index()}
        always["diagnostics"] = self.diagnostics.reset_index()
        with staged(folder) as scratch:
            self.to_datatree().to_netcdf(scratch / "posterior.nc", engine="h5netcdf")
            for name, table in (always | optional).items():
                # An empty table replaces an earlier fit's, which would pass for this one's.
                if len(table) or (folder / f"{name}.csv").exists():
                    write_csv(table, scratch / f"{name}.csv")
            if hepdata:
                write_submission(self, scratch / "hepdata.tar.gz")
            parts = sections(self)
            write_report(
                scratch / "report.html",
                "Helicity amplitudes",
                [parts[0], *extra_sections, *parts[1:]],
            )
        return folder
