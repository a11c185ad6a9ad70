"""One call for each paper."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.output import staged, write_csv
from sbi_vm.io.report import Section, write_report
from sbi_vm.papers import comparisons, networks, nngpd, pv_inversion, recovery
from sbi_vm.papers.study import Effort, Study
from sbi_vm.seeding import seeded

__all__ = ["STUDIES", "reproduce"]

STUDIES: dict[str, dict[str, Study]] = {
    "amplitudes": {
        "closure": recovery.closure,
        "T10": recovery.selection_rule,
        "loop": recovery.closure_loop,
        "priors": comparisons.prior_scan,
        "likelihood": comparisons.against_likelihood,
        "flip": comparisons.flip_sector,
        "transfer": networks.transfer,
        "sbc": networks.calibration,
        "budget": networks.uncertainty_budget,
        "recipe": networks.recipes,
    },
    "pv-inversion": {
        "quadrature": pv_inversion.quadrature,
        "closure": pv_inversion.closure,
        "replicas": pv_inversion.replicas,
        "polynomiality": pv_inversion.polynomiality,
    },
    "nngpd": {"closure": nngpd.closure, "noise": nngpd.noise},
}


def reproduce(
    paper: str,
    output: str | Path,
    *,
    only: Sequence[str] | None = None,
    quick: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Repeat a paper's studies, and return its headline figures beside ours.

    Each study writes `NAME.html` and `NAME.csv` as it ends. `headlines.csv` comes last.

    Args:
        paper: "amplitudes", "pv-inversion" or "nngpd".
        only: the names of some of its studies.
        quick: try the studies at a size that is too small to mean anything.
    """
    if paper not in STUDIES:
        raise InputError(f"Unknown paper '{paper}'. {suggestion(paper, STUDIES)}")
    studies, tables = STUDIES[paper], []
    for name in set(only or ()) - set(studies):
        raise InputError(f"Unknown study '{name}'. {suggestion(name, studies)}")
    for name in only or studies:
        with seeded(seed, list(studies).index(name)):
            findings = studies[name](Effort(quick, name if progress else None))
        tables.append(pd.DataFrame(findings.headlines).assign(study=name))
        first = Section("The paper beside this run", f"Seed {seed}.", table=tables[-1].iloc[:, :3])
        if quick:
            first = replace(first, text="A quick trial, too small to mean anything.")
        with staged(output) as scratch:
            write_report(scratch / f"{name}.html", f"{paper}: {name}", [first, *findings.sections])
            write_csv(findings.table, scratch / f"{name}.csv")
    headlines = pd.concat(tables, ignore_index=True)[["study", "quantity", "paper", "ours"]]
    with staged(output) as scratch:
        write_csv(headlines, scratch / "headlines.csv")
    return headlines
