"""GPDs with error bands, from tables of CFFs, moments and forward limits."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from sbi_vm.errors import InputError, suggestion
from sbi_vm.gpd.closure import closure_points, score
from sbi_vm.gpd.data import Channel, GPDData
from sbi_vm.gpd.findings import GPDFindings
from sbi_vm.gpd.gaussian import GaussianPosterior
from sbi_vm.gpd.nngpd import NNGPDSettings, fit_nngpd
from sbi_vm.gpd.posterior import EnsembleOfGPDs, GPDPosterior
from sbi_vm.gpd.pvdnn import PVSettings, fit_pvdnn
from sbi_vm.gpd.tables import read_data, read_points
from sbi_vm.io.output import provenance, staged
from sbi_vm.io.report import write_report
from sbi_vm.io.tables import Source
from sbi_vm.seeding import seeded
from sbi_vm.simulators.gpd.flavours import CHARGE_WEIGHTED
from sbi_vm.simulators.gpd.operators import is_physical

__all__ = ["GPDResult", "gpd_fit", "method_named"]

Method = Literal["gaussian", "pvdnn", "nngpd", "ddpm"]
Settings = PVSettings | NNGPDSettings | None


class GPDResult(GPDFindings):
    """A fit, with `bands`, the contents of `gpd.csv`.

    Attributes:
        data: the data that the method used.
        closure: for a network, its `score` on pseudo-data from a known GPD that fits the data.
    """

    def save(self, folder: str | Path) -> None:
        """Write `gpd.csv`, `posterior.nc` and `report.html`."""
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
        with staged(folder) as scratch:
            self.bands.to_csv(scratch / "gpd.csv", index=False, float_format="%.10g")
            xr.DataTree.from_dict(groups).to_netcdf(scratch / "posterior.nc", engine="h5netcdf")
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
    seed: int = 0,
    progress: bool = True,
) -> GPDResult:
    """Fit a GPD. Tables are paths or DataFrames.

    Args:
        covariance: of all ReH and then all ImH, in place of their errors.
        at: the points to report; by default, curves in x at three of the data's kinematic points.
        settings: for the methods "pvdnn" and "nngpd".
    """
    fitter, given = (
        method_named(method, settings, progress),
        read_data(cff, moments, forward, covariance),
    )
    flavours = {channel.flavour for channel in given.by_channel()}
    points = (
        None
        if at is None
        else read_points(at, flavours.pop() if len(flavours) == 1 else CHARGE_WEIGHTED)
    )
    with seeded(seed):
        posterior = GaussianPosterior(given, points) if method == "gaussian" else fitter(given)
        data, closure = given, None
        if isinstance(posterior, EnsembleOfGPDs):
            data = given.only(list(posterior.members))
        bands = posterior.bands(_default_points(data) if points is None else points)
        if isinstance(posterior, EnsembleOfGPDs):
            closure = _closure(fitter, data)
    return GPDResult(
        method,
        posterior,
        data,
        posterior.predict(data),
        bands,
        closure,
        _notes(given, data, bands),
        seed,
    )


def _closure(fitter: Callable[[GPDData], GPDPosterior], data: GPDData) -> dict[str, float]:
    """The truth is the default method's mean, which obeys polynomiality and fits these data."""
    channel: Channel = max(data.by_channel(), key=lambda channel: channel.plus)
    data = data.only([channel])
    truth, points = GaussianPosterior(data), closure_points(data)
    refitted = fitter(data.with_values(truth.predict(data) + data.noise.sample(1)[0]))
    return score(refitted, points, truth.mean(points, channel), channel)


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
        notes.append("Replicas enter χ² by their medians, 68% widths and rank correlations.")
    return notes
