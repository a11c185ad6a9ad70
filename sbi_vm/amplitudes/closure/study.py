"""The bias and the coverage of `fit` at one truth, on a user's own MC, bins and yields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.stats import norm
from torch import Tensor
from tqdm.auto import tqdm

from sbi_vm.amplitudes.bin_fitter import BinFitter
from sbi_vm.amplitudes.bins import require_one
from sbi_vm.amplitudes.closure.coverage import against_truth, tally, worst_values
from sbi_vm.amplitudes.closure.toys import ToyMaker
from sbi_vm.amplitudes.column_names import KINEMATICS, TRUE
from sbi_vm.amplitudes.events.event_data import open_events
from sbi_vm.amplitudes.events.rows import RunRows
from sbi_vm.amplitudes.joint_fit import JointFit, fit_jointly
from sbi_vm.amplitudes.labels import label
from sbi_vm.amplitudes.quantities import quantities
from sbi_vm.amplitudes.settings import PriorName, load_analysis
from sbi_vm.errors import InputError, require_within
from sbi_vm.io.folders import staged
from sbi_vm.io.output import write_csv
from sbi_vm.io.products import CLOSURE
from sbi_vm.io.report import Check, Section, write_report
from sbi_vm.parallel import stream_tasks
from sbi_vm.seeding import new_seed
from sbi_vm.simulators.vector_meson.gauge import fix_gauge
from sbi_vm.simulators.vector_meson.intensity import bilinears
from sbi_vm.simulators.vector_meson.models import TruthModel, load_truth
from sbi_vm.simulators.vector_meson.runs import Columns, select

__all__ = ["Closure", "closure"]

_TOYS_PER_TASK = 5
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Closure:
    """`table` has each bin's and quantity's truth, typical `sd`, pulls and coverages.

    Attributes:
        notes: on the truth, and on toys that could not be fitted.
    """

    table: pd.DataFrame
    notes: list[str]

    @property
    def checks(self) -> list[Check]:
        """A target fails if its worst quantity misses it by more than the toys' own noise."""
        return [
            Check(
                str(name),
                bool(row["beyond"] < norm.isf(_FALSE_ALARMS / row["tested"])),
                f"The worst is {row['value']:.2f}, for {row['quantity']} in bin {row['bin']}. "
                f"The target is {row['bound']}.",
            )
            for name, row in worst_values(self.table).iterrows()
        ]

    def save(self, folder: str | Path) -> Path:
        """Write `closure.csv` and `closure.html`, and return their folder."""
        from sbi_vm.plots.closure import coverage_figure  # matplotlib is slow to import

        shown = self.table[~self.table["quantity"].str.match("(re|im|abs)_[TUn]")]
        text = "A point for each bin. Within the grey bands, a quantity meets its target."
        sections = [
            Section("Verdict", checks=self.checks, notes=self.notes),
            Section("Bias and coverage", text, figure=coverage_figure(shown, label)),
            Section("Every quantity", table=self.table, folded=True),
        ]
        with staged(folder, CLOSURE) as scratch:
            write_csv(self.table, scratch / "closure.csv")
            write_report(scratch / "closure.html", "Closure at one truth", sections)
        return Path(folder)


def closure(
    analysis: str | Path | Mapping[str, Any],
    *,
    toys: int = 100,
    truth: TruthModel | str | Path | None = None,
    prior: PriorName | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Closure:
    """Fit the analysis, draw toys like its data from its own MC, and fit each of them.

    Args:
        analysis: as for `fit`.
        truth: by default each bin's best fit, with the fitted fall of the cross section. Or a
            function of Q2, xB and t, or a file that defines one, as for `generate_lab`. Without
            luminosities, its toys have the data's yields.
        prior: overrides the prior in the settings.
    """
    require_within("toys", toys, 10, 100_000)
    settings = load_analysis(analysis, prior)
    fitter = BinFitter(settings, "auto", None, False, "cpu")
    with open_events(settings, progress) as events:
        labels, shown = dict(enumerate(events.labels)), "Fitting" if progress else None
        fit = fit_jointly(labels, events.rows, fitter, seed, shown, None, events.streams)
        require_one(fit.bins, fit.skipped)
        rows = {number: events.rows(number) for number in fit.bins}
    model = None if truth is None else load_truth(truth, events.tier)
    maker = ToyMaker.of(rows, partial(_of_model, model, fit) if model else partial(_of_fit, fit))
    if model and not settings.absolute:
        maker = maker.with_the_datas_yields()
    truths = {number: _true_values(fit, number, model) for number in fit.bins}

    sizes = [min(_TOYS_PER_TASK, toys - start) for start in range(0, toys, _TOYS_PER_TASK)]
    tasks = ((maker, fitter, truths, size) for size in sizes)
    streams = [(seed, 4, number) for number in range(len(sizes))]
    tables = []
    with tqdm(desc="Toys", total=toys, disable=not progress, delay=0.5) as bar:
        for size, found in zip(sizes, stream_tasks(_fit_toys, tasks, streams, None), strict=True):
            tables += found
            bar.update(size)
    notes = [f"{toys} toys, drawn at {'the given truth' if model else 'the best fit'}."]
    if lost := toys * len(truths) - len(tables):
        notes.append(f"{lost} of their bins could not be fitted, and are left out.")
    return Closure(tally(tables), notes + [bin_.message for bin_ in fit.skipped])


def _of_fit(fit: JointFit, number: int, run: RunRows, mc: Columns) -> Tensor:
    """Each row follows the bin that it was generated in, if that was fitted."""
    sources = mc.get("source_bin", torch.full_like(mc["weight"], number)).long()
    rates = torch.zeros(len(fit.bins[number].best_fit.c), len(sources))
    for source in sources.unique().tolist():
        there = source in fit.bins and any(
            r.number == run.number for r in fit.marginals[source].sums.runs
        )
        home, rows = source if there else number, (sources == source).nonzero()[:, 0]
        sums = fit.marginals[home].sums
        levels = [math.exp(one.level) for one in sums.runs if one.number == run.number]
        level = run.luminosity * sums.scale**2 if sums.absolute else sum(levels)
        envelope = sums.model.envelope(sums.model.offsets(select(mc, rows), TRUE))
        rates[:, rows] = torch.outer(level * fit.bins[home].best_fit.c.float(), envelope)
    return rates


def _of_model(model: TruthModel, fit: JointFit, number: int, run: RunRows, mc: Columns) -> Tensor:
    if not all(name in mc and name in run.data for name in KINEMATICS):
        raise InputError("A 'truth' needs the columns Q2, xB and t, in the data and the MC.")
    amplitudes = model(*(mc.get(name + TRUE, mc[name]) for name in KINEMATICS))
    conventions = fit.bins[number].conventions
    return (run.luminosity if conventions.absolute else 1) * bilinears(
        amplitudes, conventions.tier
    ).T


def _true_values(fit: JointFit, number: int, model: TruthModel | None) -> pd.Series:
    bin_ = fit.bins[number]
    tier, theta = bin_.conventions.tier, bin_.posterior.likelihood.parameters_of(bin_.best_fit.z)
    if model:
        amplitudes = model(*(torch.tensor([bin_.kinematics[name]]) for name in KINEMATICS))
        theta = tier.parameters(fix_gauge(amplitudes, tier))
    return quantities(theta, bin_.kinematics["epsilon"], bin_.conventions).iloc[0]


def _fit_toys(
    maker: ToyMaker, fitter: BinFitter, truths: Mapping[int, pd.Series], count: int
) -> list[pd.DataFrame]:
    tables = []
    for _ in range(count):
        toy = maker()
        bins = fit_jointly(dict.fromkeys(toy, ""), toy.__getitem__, fitter, new_seed()).bins
        tables += [against_truth(bin_, truths[number]) for number, bin_ in bins.items()]
    return tables
