"""Amplitudes in every bin, from event files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from sbi_vm.amplitudes.bin_fitter import BinFitter
from sbi_vm.amplitudes.bins import require_one
from sbi_vm.amplitudes.events.event_data import EventData, open_events
from sbi_vm.amplitudes.joint_fit import JointFit, fit_jointly
from sbi_vm.amplitudes.network.model import AmplitudeModel
from sbi_vm.amplitudes.output.tables import central_values
from sbi_vm.amplitudes.result import Result
from sbi_vm.amplitudes.resuming import fit_checkpoints
from sbi_vm.amplitudes.settings import Analysis, Method, PriorName, load_analysis
from sbi_vm.devices import available_device
from sbi_vm.errors import InputError, suggestion
from sbi_vm.simulators.vector_meson.kinematics import MESONS

__all__ = ["fit"]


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
            "ddpm" is the network alone, and "ml" the maximum of the likelihood.
        model: a folder from `train`, in place of the shipped model.
        prior: overrides the prior in the settings.
        cross_checks: also make the tests, projections and R with flip amplitudes.
        checkpoints: a folder for finished bins. The same call, after a kill, goes on from them.
        device: where the network draws. The likelihood stays on the CPU.
    """
    if method not in get_args(Method):
        raise InputError(f"Unknown method '{method}'. {suggestion(method, get_args(Method))}")
    settings = load_analysis(analysis, prior)
    if model is not None and method in ("exact", "ml"):
        raise InputError(f"The method '{method}' uses no model. Leave one of the two out.")
    network = None if model is None else AmplitudeModel.load(model)
    if method == "ddpm":
        known = network.prior if network else "physical"
        if settings.threshold_envelope or (
            "prior" in settings.model_fields_set and settings.prior != known
        ):
            raise InputError(
                f"The network alone knows only the {known} prior. Use the method 'auto'."
            )
        settings = settings.model_copy(update={"prior": known})
    fitter = BinFitter(settings, method, network, cross_checks, available_device(device))
    weights = [member.state_dict() for member in fitter.network.members] if fitter.network else []
    options = method, cross_checks, seed, [[w.numpy() for w in state.values()] for state in weights]

    def fit_all(events: EventData, fitter: BinFitter, label: str) -> JointFit:
        saved = fit_checkpoints(checkpoints, events.analysis, options) if checkpoints else None
        labels, shown = dict(enumerate(events.labels)), label if progress else None
        return fit_jointly(labels, events.rows, fitter, seed, shown, saved, events.streams)

    with open_events(settings, progress) as events:
        fitted, skipped, scale_errors = fit_all(events, fitter, "Fitting")[:3]
    bins = require_one(fitted, skipped)

    varied, fitter = {}, replace(fitter, cross_checks=False)
    for variation in settings.variation:
        with open_events(settings.varied(variation), progress) as other:
            found, failed = fit_all(other, fitter, variation.name)[:2]
        means = {number: central_values(bin_) for number, bin_ in found.items()}
        varied[variation.source or variation.name, variation.name] = pd.DataFrame(means)
        skipped += [
            replace(bin_, message=f"Variation '{variation.name}': {bin_.message}")
            for bin_ in failed
            if bin_.number in fitted
        ]
    record = _record(settings, events) | {"method": method, "model": model and str(model)}
    notes = events.notes() + _notes(settings)
    return Result(bins, skipped, record, seed, notes, varied, scale_errors)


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


def _notes(settings: Analysis) -> list[str]:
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
        "σ_T and σ_L are dσ/dt at each bin's quoted kinematics, in nb/GeV² for luminosities in "
        f"nb⁻¹, with {flux}. The mass window is {window}; the MC's line shape corrects for it."
    ]
