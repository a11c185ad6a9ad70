"""One call for each paper."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.folders import claimed, staged
from sbi_vm.io.output import write_csv
from sbi_vm.io.products import Product
from sbi_vm.io.report import Section, write_report
from sbi_vm.papers import comparisons, networks, nngpd, pv_inversion, recovery
from sbi_vm.papers.study import Effort, Findings, Study
from sbi_vm.seeding import seeded

__all__ = ["STUDIES", "reproduce"]

_HEADLINES = "headlines.csv"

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

    Each study writes `NAME.html` and `NAME.csv` as it ends, and its rows of `headlines.csv`.
    The paper's other studies in the folder stay.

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
    names = list(only or studies)
    files = (_HEADLINES, *(f"{name}.{kind}" for name in names for kind in ("html", "csv")))
    remark = "A quick trial, too small to mean anything." if quick else f"Seed {seed}."
    with claimed(output, Product(f"reproduce {paper}", files, grows=True)):
        for name in names:
            with seeded(seed, list(studies).index(name)):
                findings = studies[name](Effort(quick, name if progress else None))
            tables.append(_save(findings, Path(output), paper, name, remark))
    return pd.concat(tables, ignore_index=True)


def _save(findings: Findings, output: Path, paper: str, name: str, remark: str) -> pd.DataFrame:
    """Write one study, and return its headlines."""
    table = pd.DataFrame(findings.headlines)
    first = Section("The paper beside this run", remark, table=table)
    every = own = table.assign(study=name)[["study", *table.columns]]
    if (output / _HEADLINES).exists():
        earlier = pd.read_csv(output / _HEADLINES, dtype=str, keep_default_na=False)
        every = pd.concat([earlier[earlier["study"] != name], own], ignore_index=True)
    with staged(output) as scratch:
        write_report(scratch / f"{name}.html", f"{paper}: {name}", [first, *findings.sections])
        write_csv(findings.table, scratch / f"{name}.csv")
        write_csv(every, scratch / _HEADLINES)
    return own
