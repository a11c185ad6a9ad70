"""Form factors, Ji's sum rule and spatial densities, as linear functionals of a posterior.

Each function gives a table with `mean`, `sd` and `prior_fraction`. t and Q² are in GeV².
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import torch
from scipy.special import j0, spherical_jn
from torch import Tensor

from sbi_vm.errors import InputError, suggestion
from sbi_vm.gpd.data import Channel, to_tensor
from sbi_vm.gpd.posterior import GPDPosterior, Term, with_summary
from sbi_vm.simulators.gpd.operators import Functionals, Kind, gauss_legendre
from sbi_vm.simulators.vector_meson.kinematics import PROTON_MASS

__all__ = [
    "RESOLUTION",
    "Values",
    "compton_form_factors",
    "form_factors",
    "impact_parameter_density",
    "measured_form_factors",
    "pressure_and_shear",
]

Values = float | Sequence[float] | np.ndarray

RESOLUTION = 0.1
_HBAR_C = 0.1973269804
# Polynomiality makes C₂₀ the same at any ξ. Networks do not obey it, and this is amid most data.
_XI = 0.2
# Each form factor as a sum of factor × moment n of a GPD at ξ.
_FORM_FACTORS: dict[str, list[tuple[float, str, int, float]]] = {
    "F1": [(1, "H", 1, 0)],
    "F2": [(1, "E", 1, 0)],
    "GA": [(1, "Ht", 1, 0)],
    "GP": [(1, "Et", 1, _XI)],
    **{
        f"{name}{n}0": [(1, gpd, n, 0)]
        for name, gpd in {"A": "H", "B": "E", "At": "Ht", "Bt": "Et"}.items()
        for n in (2, 3, 4)
    },
    "C20": [(1 / (2 * _XI) ** 2, "H", 2, _XI), (-1 / (2 * _XI) ** 2, "H", 2, 0)],
    "D": [(1 / _XI**2, "H", 2, _XI), (-1 / _XI**2, "H", 2, 0)],
    "J": [(0.5, "H", 2, 0), (0.5, "E", 2, 0)],
}
_LIMITS = {"t": (-50, 0), "Q2": (1e-3, 1e5), "x": (1e-5, 1), "r": (0, 3), "resolution": (0.03, 1)}


def _grid(**axes: Values) -> pd.DataFrame:
    """Every combination of some checked values, with the last running fastest."""
    columns = {name: np.ravel(values).astype(float) for name, values in axes.items()}
    for name, values in columns.items():
        low, high = _LIMITS[name]
        if not len(values) or not ((values >= low) & (values <= high)).all():
            raise InputError(f"`{name}` must lie between {low:g} and {high:g}, not {values}.")
    return pd.MultiIndex.from_product([*columns.values()], names=[*columns]).to_frame(index=False)


def _terms(quantity: str, flavour: str, t: Tensor, Q2: Tensor, weights: Tensor) -> list[Term]:
    if quantity not in _FORM_FACTORS:
        raise InputError(f"Unknown quantity '{quantity}'. {suggestion(quantity, _FORM_FACTORS)}")
    return [
        Term(
            Channel.of_moment(gpd, flavour, n),
            Functionals.grid([n], t.new_tensor(xi), t, Q2),
            factor * weights,
        )
        for factor, gpd, n, xi in _FORM_FACTORS[quantity]
    ]


def measured_form_factors(channels: Collection[Channel]) -> list[str]:
    """The quantities that need no other functions than these, in whatever flavour."""
    measured = {Channel(channel.gpd, "u", channel.plus) for channel in channels}
    return [
        name
        for name, parts in _FORM_FACTORS.items()
        if all(Channel.of_moment(gpd, "u", n) in measured for _, gpd, n, _ in parts)
    ]


def form_factors(
    posterior: GPDPosterior, quantity: str, flavour: str, t: Values, Q2: Values
) -> pd.DataFrame:
    """One of F1, F2, GA, GP; A20 to A40, and the like for B, At and Bt; C20; D; and J.

    ∫ x H dx = A20 + 4ξ² C20, D = 4 C20, and J = (A20 + B20)/2, which is Ji's J_q at t = 0.
    """
    table = _grid(Q2=Q2, t=t)[["t", "Q2"]]
    ts, Q2s = to_tensor(table).T
    summary = posterior.summary_of(_terms(quantity, flavour, ts, Q2s, torch.ones_like(ts)))
    labels = pd.DataFrame({"quantity": quantity, "flavour": flavour}, index=table.index)
    return with_summary(labels.join(table), summary)


def compton_form_factors(
    posterior: GPDPosterior, channel: Channel, points: pd.DataFrame
) -> pd.DataFrame:
    """The real and then the imaginary part of a CFF, at rows of xi, t and Q2."""
    wanted = Functionals.grid([Kind.REAL, Kind.IMAGINARY], *to_tensor(points).T)
    table = pd.DataFrame({"quantity": [f"Re{channel.gpd}", f"Im{channel.gpd}"]})
    table = table.assign(flavour=channel.flavour).merge(points, how="cross")
    return with_summary(table, posterior.mean_and_variances(wanted, channel))


def _momenta(resolution: float) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes Δ in 1/fm, their weights with a Gaussian smearing in space, and t = −Δ²."""
    _grid(resolution=resolution)
    u, du = gauss_legendre(math.ceil(24 + 7 / resolution))
    momenta = 6 / resolution * u
    return momenta, 6 / resolution * du * torch.exp(-18 * u**2), -((_HBAR_C * momenta) ** 2)


def pressure_and_shear(
    posterior: GPDPosterior, flavour: str, r: Values, Q2: float, resolution: float = RESOLUTION
) -> pd.DataFrame:
    """The quarks' pressure and shear in the Breit frame, in GeV/fm³, at radii r in fm.

    p(r) = −∫ dΔ Δ⁴ j₀(Δr) D(−Δ²) / (12π²M), and s(r) = −∫ dΔ Δ⁴ j₂(Δr) D(−Δ²) / (8π²M).
    Both are smeared by a Gaussian whose sd is `resolution`, in fm, since no data reach large |t|.
    """
    table, (momenta, weights, t) = _grid(r=r, Q2=Q2), _momenta(resolution)
    phases = np.outer(table["r"], momenta.numpy())
    kernels = np.concatenate([spherical_jn(0, phases) / 12, spherical_jn(2, phases) / 8])
    weights = -(_HBAR_C**2) / (math.pi**2 * PROTON_MASS) * weights * momenta**4
    terms = _terms("D", flavour, t, t.new_tensor(Q2), torch.from_numpy(kernels) * weights)
    labels = pd.DataFrame({"quantity": ["pressure", "shear"], "flavour": flavour, "x": np.nan})
    return with_summary(labels.merge(table, how="cross"), posterior.summary_of(terms))


def impact_parameter_density(
    posterior: GPDPosterior,
    channel: Channel,
    x: Values,
    r: Values,
    Q2: float,
    resolution: float = RESOLUTION,
) -> pd.DataFrame:
    """q(x, b) = ∫ dΔ Δ J₀(Δb) H(x, 0, −Δ²) / 2π in 1/fm², at impact parameters b = r in fm.

    H⁺ gives q + q̄, and H⁻ gives q − q̄. The smearing is that of `pressure_and_shear`.
    """
    table, (momenta, weights, t) = _grid(x=x, r=r, Q2=Q2), _momenta(resolution)
    kernel = torch.from_numpy(j0(np.outer(r, momenta.numpy()))) * weights * momenta / (2 * math.pi)
    kinds, zeros = torch.full(t.shape, Kind.VALUE), torch.zeros_like(t)
    parts = [
        posterior.summary_of(
            [Term(channel, Functionals(kinds, zeros + one, zeros, t, zeros + Q2), kernel)]
        )
        for one in np.ravel(x).tolist()
    ]
    name = f"density_{'plus' if channel.plus else 'minus'}"
    labels = pd.DataFrame({"quantity": name, "flavour": channel.flavour}, index=table.index)
    return with_summary(labels.join(table), torch.cat(parts, 1))
