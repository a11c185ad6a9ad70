"""The result of a fit, and its files."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.amplitudes.bins import FittedBin, SkippedBin
from sbi_vm.io.output import provenance, staged
from sbi_vm.io.report import Section, write_report
from sbi_vm.samplers.smc import CHAINS

__all__ = ["Result"]


@dataclass(frozen=True)
class Result:
    """Posteriors in every bin that could be fitted.

    Attributes:
        notes: assumptions and counts that a reader of the results should know.
    """

    bins: list[FittedBin]
    skipped: list[SkippedBin]
    settings: dict[str, Any]
    seed: int
    notes: list[str]

    @property
    def summary(self) -> pd.DataFrame:
        """The contents of `summary.csv`."""
        rows = pd.concat([bin_.summary.assign(bin=bin_.number) for bin_ in self.bins])
        return self._by_bin([bin_.kinematics for bin_ in self.bins]).reset_index().merge(rows)

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Convergence, goodness of fit and the number of modes, indexed by bin."""
        return self._by_bin([_diagnostics(bin_) for bin_ in self.bins])

    @property
    def problems(self) -> list[str]:
        """Skipped bins and failed checks, in words."""
        return [bin_.message for bin_ in self.skipped] + [
            f"Bin {bin_.number} failed the check '{check.name}'. {check.message}"
            for bin_ in self.bins
            for check in bin_.checks
            if not check.passed
        ]

    def _by_bin(self, rows: Sequence[dict[str, float]]) -> pd.DataFrame:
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

    def save(self, folder: str | Path, extra_sections: Sequence[Section] = ()) -> Path:
        """Write `posterior.nc`, `summary.csv` and `report.html`, and return their folder.

        If bad input cost a bin, earlier results are kept, and these go to `folder/partial`.
        """
        from sbi_vm.amplitudes.report import sections  # matplotlib is slow to import

        folder = Path(folder)
        if any(bin_.bad_input for bin_ in self.skipped) and (folder / "posterior.nc").exists():
            folder /= "partial"
        with staged(folder) as scratch:
            self.to_datatree().to_netcdf(scratch / "posterior.nc", engine="h5netcdf")
            self.summary.to_csv(scratch / "summary.csv", index=False, float_format="%.7g")
            parts = sections(self)
            write_report(
                scratch / "report.html",
                "Helicity amplitudes",
                [parts[0], *extra_sections, *parts[1:]],
            )
        return folder


def _diagnostics(bin_: FittedBin) -> dict[str, float]:
    posterior = bin_.posterior
    row = {"ess": posterior.ess, "rhat": posterior.rhat, "modes": len(bin_.mode_weights)}
    if posterior.goodness:
        row["chi2"] = posterior.goodness.chi2
        row["dof"] = posterior.goodness.degrees_of_freedom
        row["p_value"] = posterior.goodness.p_value
    return row
