"""Mistakes that show only once the data and the MC have all been read."""

from sbi_vm.amplitudes.column_names import AZIMUTHS, TRUE
from sbi_vm.amplitudes.events.event_file import EventFile
from sbi_vm.amplitudes.settings import Analysis
from sbi_vm.errors import InputError

__all__ = ["check_phi_convention", "check_run"]


def check_run(number: int, data: EventFile, mc: EventFile, runs: int) -> None:
    # A run of low energy may reach none of the bins, but then its MC does not either.
    unreached = runs > 1 and data.dropped["lie in no bin"] and not mc.largest_bin
    if not data.largest_bin and not unreached:
        raise InputError(
            f"{data.label}: run {number} has no events: {data.losses or 'there are no rows'}. "
            "Check the file, the meson, the cuts and the bins' edges (in GeV), or remove the run."
        )
    if "beam_energy" in data.names and mc.names and "beam_energy" not in mc.names:
        raise InputError(
            f"{data.label} has a beam energy for each event, but {mc.label} has not. Give it in "
            "both, or make a run for each energy."
        )
    if "beam_polarization" in data.names and (odd := data.odd_polarization or mc.odd_polarization):
        raise odd


def check_phi_convention(analysis: Analysis, files: list[EventFile]) -> None:
    signed = {name + suffix for name in AZIMUTHS[1:] for suffix in ("", TRUE)}
    if analysis.phi_convention == "trento" and not any(file.used & signed for file in files):
        raise InputError(
            f"{files[0].label}: 'phi_convention' is for files that hold the angle Φ, but here it "
            "is computed from momenta, with the right sign. Remove that setting. If the check of "
            "Φ's sign fails, see that each particle's px, py and pz are mapped rightly."
        )
