"""What the report of a GPD fit shows."""

import numpy as np
import pandas as pd

from sbi_vm.gpd.data import GPDData
from sbi_vm.gpd.derived import RESOLUTION
from sbi_vm.gpd.findings import GPDFindings
from sbi_vm.gpd.posterior import EnsembleOfGPDs, GPDPosterior, WithClosureError
from sbi_vm.io.report import Section
from sbi_vm.plots.gpd import (
    data_figure,
    densities_figure,
    form_factors_figure,
    loss_figure,
    slices_figure,
    surfaces_figure,
)
from sbi_vm.simulators.gpd.operators import Kind

__all__ = ["sections", "surfaces"]

_BANDS = {
    "gaussian": "The bands are posterior 1σ and 2σ intervals. CFFs and moments leave much of a GPD "
    "unseen: the lower panels show the share of each band's variance that comes from the prior.",
    "pvdnn": "The method's own band is the spread of the replicas. It shows how noise propagates, "
    "and is not the uncertainty of the GPD.",
    "nngpd": "The method's own band is the spread of the network's variational weights, and is "
    "not the uncertainty of the GPD.",
    "ddpm": "The method's own band is a posterior within a 16-parameter model. It leaves out "
    "every GPD that the model cannot describe.",
}
_FORM_FACTORS = (
    "Moments of the GPDs with 1σ bands. D = 4 C20, and J = (A20 + B20)/2 is Ji's J at t = 0. "
    "`prior_fraction` in derived.csv tells how much of each band the prior sets."
)
_DENSITIES = (
    f"Fourier transforms in t, with 1σ bands, smeared by {RESOLUTION} fm. Below about 0.4 fm they "
    "rest on how the prior continues the GPD beyond the data's t."
)
_KIND_NAMES = {Kind.REAL: "Re CFF", Kind.IMAGINARY: "Im CFF", Kind.VALUE: "forward limit"}


def sections(result: GPDFindings) -> list[Section]:
    bands = _BANDS[result.method]
    if result.closure:
        included = isinstance(result.posterior, WithClosureError)
        bands += (
            f" Its closure error, on the GPDs that fit these data, is {result.closure['error']:.0%}"
            f" of their RMS. The bands shown {'include it' if included else 'leave it out'}."
        )
    found = [
        Section(
            "Overview",
            " ".join([f"Method '{result.method}', seed {result.seed}.", *result.notes]),
            result.checks,
        ),
        Section("Slices in x", bands, figure=slices_figure(result.bands)),
        Section("The fit against the data", figure=data_figure(_against_data(result))),
        Section("Data sets", table=result.datasets),
    ]
    if len(result.derived):
        figure = form_factors_figure(result.derived)
        found.append(Section("Form factors", _FORM_FACTORS, figure=figure))
    if len(result.densities):
        found.append(Section("Densities", _DENSITIES, figure=densities_figure(result.densities)))
    if (surface := surfaces(result.posterior, result.data)) is not None:
        text = f"The mean at x = {surface['x'].iloc[0]:g}. No QCD evolution is imposed."
        found.insert(2, Section("Surfaces in ξ and t", text, figure=surfaces_figure(surface)))
    if isinstance(result.posterior, EnsembleOfGPDs):
        found.append(Section("Losses", figure=loss_figure(result.posterior.losses)))
    return found


def _against_data(result: GPDFindings) -> pd.DataFrame:
    data, where = result.data, result.data.functionals
    columns = {"x": where.x, "xi": where.xi, "t": where.t, "value": data.values}
    columns |= {"error": data.noise.errors, "fit": result.predictions}
    names = {int(kind): name for kind, name in _KIND_NAMES.items()}
    panels = [
        f"{names.get(kind, f'n = {kind}')}, {data.channels[channel]}"
        for kind, channel in zip(where.kind.tolist(), data.channel.tolist(), strict=True)
    ]
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()}).assign(
        panel=panels
    )


def surfaces(posterior: GPDPosterior, data: GPDData) -> pd.DataFrame | None:
    """The first channel over the range of its data, if they span both ξ and t."""
    channel, rows = next(iter(data.by_channel().items()))
    where = data.functionals[rows]
    xi, t, Q2 = where.xi.numpy(), where.t.numpy(), where.Q2.numpy()
    if not (np.ptp(xi) and np.ptp(t)):
        return None
    axes = {
        "Q2": np.unique(np.quantile(Q2, [0, 0.5, 1])),
        "t": np.linspace(t.min(), t.max(), 12),
        "xi": np.linspace(xi.min(), xi.max(), 24),
    }
    grid = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    labels = {
        "gpd": channel.gpd,
        "flavour": channel.flavour,
        "combination": "plus" if channel.plus else "minus",
    }
    return posterior.bands(grid.assign(x=0.25, **labels))
