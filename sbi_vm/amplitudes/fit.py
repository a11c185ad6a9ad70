"""Amplitudes in every bin, from event files."""

from collections.abc import Mapping
from itertools import pairwise, product
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.bins import FittedBin, TooFewEventsError, fit_each
from sbi_vm.amplitudes.event_files import EventFile
from sbi_vm.amplitudes.event_likelihood import RunSample, event_likelihood
from sbi_vm.amplitudes.exact import exact_posterior, scale_free_prior
from sbi_vm.amplitudes.quantities import Conventions
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.settings import Analysis, Method, PriorName, load_analysis
from sbi_vm.errors import InputError, suggestion
from sbi_vm.simulators.vector_meson.kinematics import MESONS, t_min
from sbi_vm.simulators.vector_meson.response import Response
from sbi_vm.simulators.vector_meson.runs import Run, tier_of

__all__ = ["fit"]

_MIN_EVENTS = 20
_MIN_MC_ROWS = 1000


def fit(
    analysis: str | Path | Mapping[str, Any],
    *,
    method: Method = "auto",
    prior: PriorName | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """The exact posterior of the helicity amplitudes in every bin.

    Args:
        analysis: the path of an `analysis.toml`, or its contents as a dictionary, in which each
            run's `data` and `mc` may be DataFrames.
        method: "auto" takes the fastest route to the exact posterior, which is "exact".
        prior: overrides the prior in the settings.
    """
    if method not in get_args(Method):
        raise InputError(f"Unknown method '{method}'. {suggestion(method, get_args(Method))}")
    settings = load_analysis(analysis, prior)
    fitter = _EventFitter(settings)
    labels = [
        ", ".join(f"{low:g} ≤ {name} < {high:g}" for name, (low, high) in edges.items())
        for edges in fitter.edges
    ]
    fitted, skipped = fit_each(labels, fitter.fit_bin, seed, progress)
    record = settings.model_dump(exclude={"run": {"__all__": {"data", "mc"}}})
    for run, data, mc in zip(record["run"], fitter.data, fitter.mc, strict=True):
        run |= {"data": data.table.label, "mc": mc.table.label}
    return Result(fitted, skipped, record | {"method": "exact"}, seed, fitter.notes())


class _EventFitter:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.runs = [
            Run(r.beam_energy, r.beam_polarization, r.target, r.target_polarization, r.target_axis)
            for r in analysis.run
        ]
        self.data, self.mc = (
            [EventFile(analysis, run, number, is_mc) for number, run in enumerate(analysis.run, 1)]
            for is_mc in (False, True)
        )
        self.edges = [
            dict(zip(analysis.bins, cell, strict=True))
            for cell in product(*map(pairwise, analysis.bins.values()))
        ]
        self.conventions = Conventions(
            tier_of(self.runs),
            analysis.absolute,
            analysis.gauge,
            analysis.sign_convention == "opposite",
        )

    def fit_bin(self, number: int) -> FittedBin:
        data = [file.columns(number) for file in self.data]
        shared = [
            name for name in ("Q2", "xB", "t", "epsilon", "weight") if all(name in d for d in data)
        ]
        pooled = {name: torch.cat([columns[name] for columns in data]).double() for name in shared}
        weight = pooled.pop("weight")
        _require_events(weight)
        kinematics = {
            name: float(values @ weight / weight.sum()) for name, values in pooled.items()
        }
        kinematics["epsilon"] = self.analysis.reference_epsilon or kinematics["epsilon"]
        for name, (low, high) in self.edges[number].items():
            kinematics |= {f"{name}_low": low, f"{name}_high": high}
        kinematics["events"] = float(weight.sum())

        likelihood, test = event_likelihood(self._samples(number, data), self.analysis.absolute)
        t_prime = self._t_prime(pooled, weight) if self.analysis.threshold_envelope else None
        prior = scale_free_prior(likelihood, self.analysis.prior, t_prime)
        posterior = exact_posterior(likelihood, prior, test)
        return FittedBin(number, kinematics, posterior, self.conventions)

    def _samples(self, number: int, data: list[dict[str, Tensor]]) -> list[RunSample]:
        samples = []
        for run, settings, columns, data_file, mc_file in zip(
            self.runs, self.analysis.run, data, self.data, self.mc, strict=True
        ):
            mc = mc_file.columns(number)
            if mc["weight"].sum() > 0:
                response = Response.from_monte_carlo(
                    mc,
                    run,
                    self.conventions.tier,
                    settings.luminosity or 1 / float(mc["weight"].sum()),
                    data_file.unknown_share("helicity"),
                    data_file.unknown_share("target_spin"),
                )
                samples.append(RunSample(run.events(columns), columns["weight"], response))
            elif len(columns["weight"]):
                raise TooFewEventsError(
                    f"{mc_file.table.label} has no rows in it, but {data_file.table.label} has. "
                    "Generate MC that covers the bin."
                )
        rows = sum(len(sample.response) for sample in samples)
        if rows < _MIN_MC_ROWS:
            raise TooFewEventsError(
                f"It has {rows} MC rows and needs {_MIN_MC_ROWS}. Generate more, or widen the bin."
            )
        return samples

    def _t_prime(self, pooled: dict[str, Tensor], weight: Tensor) -> float:
        forward = t_min(pooled["Q2"], pooled["xB"], MESONS[self.analysis.meson])
        t_prime = float(((forward - pooled["t"]).clamp(min=0) * weight).nansum() / weight.sum())
        if not t_prime > 0:
            raise InputError(
                f"Its events have no t′ > 0 for meson = '{self.analysis.meson}', which "
                "'threshold_envelope' needs. Check the meson, and the columns Q2, xB and t."
            )
        return t_prime

    def notes(self) -> list[str]:
        notes = []
        for run, data, mc in zip(self.runs, self.data, self.mc, strict=True):
            for file in (data, mc):
                if outside := int(np.sum(file.bin_numbers < 0)):
                    total = len(file.table)
                    notes.append(f"{file.table.label}: {outside} of {total} rows lie in no bin.")
            if not mc.has_resolution:
                notes.append(f"{mc.table.label} has no '…_true' angles, so resolution is ignored.")
            if not run.beam_polarization and "helicity" in data.table:
                notes.append(
                    f"{data.table.label}: helicities are unused, as beam_polarization is 0."
                )
        if not self.analysis.absolute:
            notes.append("With no luminosities, amplitudes are scaled to σ_T + εσ_L = 1.")
        return notes


def _require_events(weight: Tensor) -> None:
    if not len(weight):
        raise TooFewEventsError("It is empty. Check the edges under [bins], and their units.")
    effective = float(weight.sum().clamp(min=0) ** 2 / weight.square().sum())
    if not effective >= _MIN_EVENTS:
        raise TooFewEventsError(
            f"It has {effective:.0f} effective events and needs {_MIN_EVENTS}. Widen the bin."
        )
