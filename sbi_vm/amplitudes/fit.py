"""Amplitudes in every bin, from event files."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from joblib import parallel_config

from sbi_vm.amplitudes.bin_fitter import BinFitter
from sbi_vm.amplitudes.bins import SkippedBin, fit_each, require_one
from sbi_vm.amplitudes.checks.fitted_bin import FittedBin
from sbi_vm.amplitudes.events.event_data import EventData, open_events
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.resuming import fit_checkpoints
from sbi_vm.amplitudes.settings import Analysis, Method, PriorName, load_analysis
from sbi_vm.devices import available_device
from sbi_vm.errors import InputError, suggestion
from sbi_vm.io.checkpoints import Checkpoints
from sbi_vm.simulators.vector_meson.kinematics import MESONS

__all__ = ["fit"]

# Feed-in below this share of a bin is left to its own amplitudes.
_NEGLIGIBLE_FEED_IN = 0.005
_MOST_PASSES = 8

_Fitted = tuple[dict[int, FittedBin], list[SkippedBin]]


def fit(
    analysis: str | Path | Mapping[str, Any],
    *,
    method: Method = "auto",
    model: str | Path | None = None,
    prior: PriorName | None = None,
    cross_checks: bool = True,
    checkpoints: str | Path | None = None,
    device: str = "cpu",
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """The posterior of the helicity amplitudes in every bin.

    Args:
        analysis: the path of an `analysis.toml`, or its contents as a dictionary, in which each
            run's `data` and `mc` may be DataFrames.
        method: "auto" gives the exact posterior by the fastest route, and "exact" by tempering.
            "ddpm" is the network alone, and "ml" the maximum of the unbinned likelihood.
        model: a folder from `train`, in place of the shipped model.
        prior: overrides the prior in the settings.
        cross_checks: also make the tests, free SDMEs, projections and R with flip amplitudes.
        checkpoints: a folder for finished bins. The same call, after a kill, goes on from them.
        device: where the network draws. The likelihood stays on the CPU.
    """
    if method not in get_args(Method):
        raise InputError(f"Unknown method '{method}'. {suggestion(method, get_args(Method))}")
    settings = load_analysis(analysis, prior)
    if method == "ddpm" and (settings.prior != "hierarchical" or settings.threshold_envelope):
        raise InputError("The network alone knows only the default prior. Use the method 'auto'.")
    if model is not None and method in ("exact", "ml"):
        raise InputError(f"The method '{method}' uses no model. Leave one of the two out.")
    without_files = [run.model_copy(update={"data": "", "mc": ""}) for run in settings.run]
    fitter = BinFitter(
        settings.model_copy(update={"run": without_files, "variation": []}),
        method,
        None if model is None else AmplitudeModel.load(model),
        cross_checks,
        available_device(device),
    )
    weights = [member.state_dict() for member in fitter.network.members] if fitter.network else []
    options = method, cross_checks, [[w.numpy() for w in state.values()] for state in weights]

    def fit_all(events: EventData, fitter: BinFitter, label: str) -> _Fitted:
        saved = fit_checkpoints(checkpoints, events.analysis, options) if checkpoints else None
        with parallel_config("sequential", n_jobs=1) if events.streams else nullcontext():
            return _fit_all(events, fitter, seed, label if progress else None, saved)

    with open_events(settings, progress) as events:
        fitted, skipped = fit_all(events, fitter, "Fitting")
    bins = require_one(fitted, skipped)

    varied, fitter = {}, replace(fitter, cross_checks=False)
    for variation in settings.variation:
        with open_events(settings.varied(variation), progress) as other:
            found, failed = fit_all(other, fitter, variation.name)
        means = {number: bin_.draws.mean() for number, bin_ in found.items()}
        varied[variation.source or variation.name, variation.name] = pd.DataFrame(means)
        skipped += [
            replace(bin_, message=f"Variation '{variation.name}': {bin_.message}")
            for bin_ in failed
            if bin_.number in fitted
        ]
    record = _record(settings, events) | {"method": method, "model": model and str(model)}
    return Result(bins, skipped, record, seed, events.notes() + _notes(settings, events), varied)


def _fit_all(
    events: EventData,
    fitter: BinFitter,
    seed: int,
    description: str | None,
    saved: Checkpoints | None,
) -> _Fitted:
    """Each pass subtracts the feed-in that the last one predicts, which shrinks its error."""
    feed_in = min(events.feed_in, 0.9)
    passes = math.log(_NEGLIGIBLE_FEED_IN) / math.log(feed_in) if feed_in else 0
    for number in range(min(int(passes), _MOST_PASSES)):
        label = description and f"Feed-in, pass {number + 1}"
        others, _ = fit_each(events.labels, events.rows, fitter.estimate, (seed, number), label)
        fitter = replace(fitter, others=others)
    saved = saved and saved.within(seed)
    return fit_each(
        events.labels,
        lambda number: (events.rows(number), saved and saved.load(number)),
        fitter.fit,
        (seed,),
        description,
        (lambda number, bin_: saved.save(number, bin_.posterior.record())) if saved else None,
    )


def _record(settings: Analysis, events: EventData) -> dict[str, Any]:
    """The settings as JSON holds them, with names in place of DataFrames."""
    files = {"__all__": {"data", "mc"}}
    record = settings.model_dump(exclude={"run": files, "variation": files})
    for run, data, mc in zip(record["run"], events.data, events.mc, strict=True):
        run |= {"data": data.label, "mc": mc.label}
    for entry, variation in zip(record["variation"], settings.variation, strict=True):
        for key in ("data", "mc"):
            sources = getattr(variation, key) or []
            entry[key] = ["a DataFrame" if hasattr(s, "columns") else str(s) for s in sources]
    return record


def _notes(settings: Analysis, events: EventData) -> list[str]:
    if not settings.absolute:
        return ["With no luminosities, amplitudes are scaled to σ_T + εσ_L = 1."]
    window = "{:g} to {:g} GeV".format(*settings.mass_window) if settings.mass_window else "not set"
    branching = settings.branching_ratio or MESONS[settings.meson].branching_ratio
    flux = (
        f"Hand's flux and a branching ratio of {branching:.3g}"
        if all(run.generated for run in settings.run)
        else "the flux and branching ratio that the MC's weights hold"
    )
    return [
        "σ_T and σ_L are dσ/dt at each bin's mean kinematics, in nb/GeV² for luminosities in "
        f"nb⁻¹, with {flux}. The mass window is {window}; the MC's line shape corrects for it."
    ]
