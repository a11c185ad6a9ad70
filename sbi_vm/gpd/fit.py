"""GPDs with error bands, from tables of CFFs, moments and forward limits."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.errors import InputError, suggestion
from sbi_vm.gpd.closure import closure_against
from sbi_vm.gpd.data import GPDData, to_tensor
from sbi_vm.gpd.findings import GPDFindings
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.nngpd import NNGPDSettings, fit_nngpd
from sbi_vm.gpd.posterior import EnsembleOfGPDs, GPDPosterior, WithClosureError
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.gpd.tables import read_data_with_notes, read_points
from sbi_vm.io.folders import staged
from sbi_vm.io.output import provenance, write_csv, write_netcdf
from sbi_vm.io.products import GPD_FIT
from sbi_vm.io.report import write_report
from sbi_vm.io.tables import Source
from sbi_vm.seeding import seeded
from sbi_vm.simulators.gpd.operators import is_physical

__all__ = ["GPDResult", "gpd_fit", "method_named"]

Method = Literal["gaussian", "pvdnn", "nngpd", "ddpm"]
Band = Literal["closure", "paper"]
Settings = PVSettings | NNGPDSettings | None


class GPDResult(GPDFindings):
    """A fit, with `bands`, the contents of `gpd.csv`.

    Attributes:
        data: the data that the method used.
        closure: for a network, its `error` on the GPDs that fit the data, as a fraction of their
            RMS, and the share of them in its own band: `coverage_1` and `coverage_2`.
    """

    def save(self, folder: str | Path) -> None:
        """Write `gpd.csv`, `derived.csv`, `densities.csv`, `datasets.csv`, `posterior.nc` and
        `report.html`."""
        from sbi_vm.gpd.report import sections  # matplotlib is slow to import

        attributes = provenance(self.seed) | {
            "settings": json.dumps({"method": self.method}),
            "chi2": self.chi2,
            "data": len(self.data),
        }
        draws = self.posterior.draws_at(self.bands).float().numpy()
        groups = {
            "/": xr.Dataset(attrs=attributes),
            "posterior": xr.Dataset({"gpd": (("chain", "draw", "point"), draws[None])}),
            "constant_data": self.bands.rename_axis("point").to_xarray().drop_vars("point"),
        }
        with staged(folder, GPD_FIT) as scratch:
            self.bands.to_csv(scratch / "gpd.csv", index=False, float_format="%.10g")
            for name in ("derived", "densities", "datasets"):
                write_csv(getattr(self, name), scratch / f"{name}.csv")
            write_netcdf(xr.DataTree.from_dict(groups), scratch / "posterior.nc")
            write_report(
                scratch / "report.html", "Generalized parton distributions", sections(self)
            )


def method_named(
    method: Method, settings: Settings = None, progress: bool = False
) -> Callable[[GPDData], GPDPosterior]:
    if method not in get_args(Method):
        raise InputError(f"Unknown method '{method}'. {suggestion(method, get_args(Method))}")
    if method == "pvdnn" and not isinstance(settings, NNGPDSettings):
        return partial(fit_pvdnn, settings=settings, progress=progress)
    if method == "nngpd" and not isinstance(settings, PVSettings):
        return partial(fit_nngpd, settings=settings, progress=progress)
    if settings is not None:
        raise InputError(
            f"Method '{method}' does not take {type(settings).__name__}. Leave it out."
        )
    if method == "ddpm":
        from sbi_vm.gpd.diffusion import fit_ddpm  # sbi is slow to import

        return partial(fit_ddpm, progress=progress)
    return GaussianPosterior


def gpd_fit(
    cff: Source | None = None,
    moments: Source | None = None,
    *,
    forward: Source | None = None,
    covariance: np.ndarray | None = None,
    at: Source | None = None,
    method: Method = "gaussian",
    settings: Settings = None,
    band: Band = "closure",
    positivity: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> GPDResult:
    """Fit GPDs to Compton form factors, Mellin moments and forward limits.

    Tables are paths or DataFrames. The result has bands at `at`, and answers at any other point.

    Args:
        covariance: of all ReH, then all ImH, and so on through E, Ht and Et, in place of errors.
        at: the points to report; by default, curves in x at three of the data's kinematic points.
        settings: for the methods "pvdnn" and "nngpd".
        band: of a network. "closure" adds its error on the GPDs that fit the data to its own
            spread, which "paper" leaves alone.
        positivity: admit only GPDs whose forward limit H⁺(x, 0, 0) is positive.
    """
    fitter = method_named(method, settings, progress)
    if band not in get_args(Band):
        raise InputError(f"Unknown band '{band}'. {suggestion(band, get_args(Band))}")
    given, notes = read_data_with_notes(cff, moments, forward, covariance)
    points = None if at is None else read_points(at, given.default_flavour)
    notes += [] if points is None else points.attrs.pop("notes")
    with seeded(seed):
        reference = GaussianPosterior(given, positivity=positivity)
        posterior: GPDPosterior = reference
        data, closure = given, None
        if method != "gaussian":
            network = fitter(_normalized(given, reference))
            assert isinstance(network, EnsembleOfGPDs)
            data = given.only(list(network.members))
            closure = closure_against(reference, network, data)
            widened = WithClosureError(network.members, network.losses, reference=reference)
            posterior = widened if band == "closure" else network
    bands = posterior.bands(_default_points(data) if points is None else points)
    calibration = reference.calibration(data)
    predictions = posterior.predict(data) * to_tensor(calibration["normalization"])
    notes += _notes(given, data, bands)
    return GPDResult(method, posterior, data, predictions, bands, closure, notes, seed, calibration)


def _normalized(data: GPDData, reference: GaussianPosterior) -> GPDData:
    """Networks fit no normalizations, and take the default method's."""
    scale = to_tensor(reference.calibration(data)["normalization"])
    replicas = None if data.replicas is None else data.replicas / scale
    return replace(data, values=data.values / scale, replicas=replicas)


def _default_points(data: GPDData) -> pd.DataFrame:
    kinematics = data.functionals.points[0]
    chosen = kinematics[[round(share * (len(kinematics) - 1)) for share in (0.15, 0.5, 0.85)]]
    points = pd.DataFrame(chosen.numpy(), columns=["xi", "t", "Q2"]).drop_duplicates()
    labels = [(c.gpd, c.flavour, "plus" if c.plus else "minus") for c in data.by_channel()]
    frames = (pd.DataFrame(labels, columns=["gpd", "flavour", "combination"]), points)
    grid = (
        frames[0]
        .merge(frames[1], how="cross")
        .merge(pd.DataFrame({"x": np.linspace(0.1, 1, 100) ** 2}), how="cross")
    )
    return grid[["x", *points.columns, *frames[0].columns]]


def _notes(given: GPDData, used: GPDData, bands: pd.DataFrame) -> list[str]:
    notes = []
    if left_out := [
        str(channel) for channel in given.by_channel() if channel not in used.by_channel()
    ]:
        notes.append(
            f"This method cannot use the {len(given) - len(used)} data on {', '.join(left_out)}."
        )
    if unphysical := int((~is_physical(used.functionals.xi, used.functionals.t)).sum()):
        notes.append(f"{unphysical} data have |t| below its kinematic minimum, and were used.")
    if not bands["physical"].all():
        notes.append(
            f"{(~bands['physical']).sum()} reported points have unphysical t, and are flagged."
        )
    if given.replicas is not None:
        notes.append("Replicas enter by their medians, 68% widths and rank correlations.")
    if unmeasured := sorted(set(bands["gpd"]) - {channel.gpd for channel in used.by_channel()}):
        notes.append(f"There are no data on {', '.join(unmeasured)}: the bands show the prior.")
    return notes
