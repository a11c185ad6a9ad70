"""A result as a HEPData submission."""

from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.output.findings import Findings
from sbi_vm.simulators.vector_meson.observables import SDME_NAMES

__all__ = ["write_submission"]

_UNITS = dict.fromkeys(("Q2", "t", "minus_t", "t_prime", "pT2"), "GeV^2") | {
    "W": "GeV",
    "xB": "",
    "epsilon": "",
}


def write_submission(result: Findings, path: Path) -> None:
    """The free SDMEs, the amplitudes and what follows from them, with a row for each bin."""
    from hepdata_lib import Submission

    summary = result.summary
    summary = summary.assign(value=summary["q50"], up=summary["q84"] - summary["q50"])
    summary = summary.assign(down=summary["q16"] - summary["q50"])
    names = list(dict.fromkeys(summary["quantity"]))
    groups = {
        "Helicity amplitudes": [
            n for n in names if n in result.bins[0].conventions.tier.component_names
        ],
        "Cross sections": [name for name in names if name.startswith(("sigma_", "R"))],
        "SDMEs from the amplitudes": list(SDME_NAMES),
    }
    submission = Submission()
    submission.comment = "Helicity amplitudes from sbi-vm."
    description = " ".join(["Posterior medians and 68% intervals.", *_conventions(result)])
    if len(free := result.free_sdmes):
        free = free.assign(quantity=free["sdme"], up=free["stat"], down=-free["stat"])
        submission.add_table(
            _table(
                "Free SDMEs",
                "With no amplitudes imposed: the values to average or to fit.",
                free,
                result,
            )
        )
    for title, chosen in groups.items():
        submission.add_table(
            _table(title, description, summary[summary["quantity"].isin(chosen)], result)
        )
    with TemporaryDirectory(dir=path.parent) as scratch:
        # hepdata-lib writes its archive into the working directory.
        with chdir(scratch):
            submission.create_files("tables")
        (Path(scratch) / "submission.tar.gz").replace(path)


def _conventions(result: Findings) -> list[str]:
    keys = ("prior", "gauge", "sign_convention")
    stated = [
        f"{key.replace('_', ' ')}: {result.settings[key]}" for key in keys if key in result.settings
    ]
    flip = (
        []
        if result.bins[0].conventions.tier.has_flip
        else ["Nucleon-flip amplitudes are taken as zero."]
    )
    return [f"{'; '.join(stated).capitalize()}.", *flip, *(n for n in result.notes if "σ_T" in n)]


def _table(title: str, description: str, rows: pd.DataFrame, result: Findings) -> Any:
    from hepdata_lib import Table, Uncertainty, Variable

    table, absolute = Table(title), result.bins[0].conventions.absolute
    table.description = description
    kinematics, failed = result.kinematics, result.failed_checks
    if failed.any():
        kinematics["failed checks"] = failed.replace("", "none")
    for name in kinematics.columns.drop("events", errors="ignore"):
        variable = Variable(
            name,
            is_binned=False,
            units=_UNITS.get(name.removesuffix("_low").removesuffix("_high"), ""),
        )
        variable.values = kinematics[name].tolist()
        table.add_variable(variable)
    for name in rows["quantity"].unique():
        part = rows[rows["quantity"] == name].set_index("bin").reindex(kinematics.index)
        units = "nb/GeV^2" if str(name).startswith("sigma_") else ""
        units = "(nb/GeV^2)^0.5" if absolute and "amplitudes" in title.split()[:2] else units
        variable = Variable(label(str(name)), is_independent=False, is_binned=False, units=units)
        variable.values = ["-" if pd.isna(value) else value for value in part["value"]]
        stat = Uncertainty("stat", is_symmetric=False)
        stat.values = list(zip(part["down"].fillna(0), part["up"].fillna(0), strict=True))
        variable.add_uncertainty(stat)
        if "syst" in part and part["syst"].notna().all():
            syst = Uncertainty("syst")
            syst.values = part["syst"].tolist()
            variable.add_uncertainty(syst)
        table.add_variable(variable)
    return table
