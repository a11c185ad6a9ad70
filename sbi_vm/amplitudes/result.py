"""The result of a fit, and its files."""

from collections.abc import Sequence
from pathlib import Path

from sbi_vm.amplitudes.output.findings import Findings
from sbi_vm.amplitudes.output.submission import write_submission
from sbi_vm.io.output import staged, write_csv
from sbi_vm.io.report import Section, write_report

__all__ = ["Result"]

_OPTIONAL_TABLES = ("modes", "systematics", "free_sdmes", "nuisances", "projections", "rosenbluth")


class Result(Findings):
    """Posteriors in every bin that could be fitted.

    Attributes:
        notes: assumptions and counts that a reader of the results should know.
        varied: the means under each systematic variation.
    """

    def save(
        self, folder: str | Path, extra_sections: Sequence[Section] = (), hepdata: bool = False
    ) -> Path:
        """Write `posterior.nc`, `report.html` and the tables, and return their folder.

        If bad input cost a bin, earlier results are kept, and these go to `folder/partial`.

        Args:
            hepdata: also write the submission `hepdata.tar.gz`.
        """
        from sbi_vm.amplitudes.output.report import sections  # matplotlib is slow to import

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
