"""The result of a fit, and its files."""

from collections.abc import Sequence
from pathlib import Path

from sbi_vm.amplitudes.output.findings import Findings
from sbi_vm.amplitudes.output.submission import write_submission
from sbi_vm.io.folders import discard, staged
from sbi_vm.io.output import write_csv
from sbi_vm.io.products import FIT, SDME_FIT
from sbi_vm.io.report import Section, write_report

__all__ = ["Result"]


class Result(Findings):
    """Posteriors in every bin that could be fitted.

    Attributes:
        notes: assumptions and counts that a reader of the results should know.
        varied: the means under each systematic variation.
        scale_errors: their draws, in units of the stated errors. Row i goes with each draw i.
    """

    def save(
        self, folder: str | Path, extra_sections: Sequence[Section] = (), hepdata: bool = False
    ) -> Path:
        """Write `posterior.nc`, `report.html` and the tables, and return their folder.

        They replace the same kind of result, whole; any other file in their way is an error.
        If bad input cost a bin, earlier results are kept, and these go to `folder/partial`.

        Args:
            hepdata: also write the submission `hepdata.tar.gz`.
        """
        from sbi_vm.amplitudes.output.report import sections  # matplotlib is slow to import

        folder, product = Path(folder), SDME_FIT if "table" in self.settings else FIT
        if any(bin_.bad_input for bin_ in self.skipped) and (folder / "posterior.nc").exists():
            folder /= "partial"
        with staged(folder, product) as scratch:
            self.write_draws(scratch / "posterior.nc")
            for name, table in self.saved_tables().items():
                write_csv(table, scratch / f"{name}.csv")
            if hepdata:
                write_submission(self, scratch / "hepdata.tar.gz")
            parts = sections(self)
            write_report(
                scratch / "report.html",
                "Helicity amplitudes",
                [parts[0], *extra_sections, *parts[1:]],
            )
        discard(folder / "partial", product)
        return folder
