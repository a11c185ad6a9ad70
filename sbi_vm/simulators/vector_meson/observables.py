"""Quantities that do not depend on the gauge: cross sections, SDMEs and structure functions."""

import math

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import TIERS, Tier, helicity_matrices
from sbi_vm.simulators.vector_meson.intensity import TERMS, Term, bilinears

__all__ = [
    "SDME_NAMES",
    "cross_section_weights",
    "cross_sections",
    "flip_invariants",
    "isotropic_bilinears",
    "sdme_weights",
    "sdmes",
    "spin_density_matrix",
    "structure_functions",
]

SDME_NAMES = (
    *("r04_00", "re_r04_10", "r04_1m1"),
    *("r1_11", "r1_00", "re_r1_10", "r1_1m1", "im_r2_10", "im_r2_1m1"),
    *("r5_11", "r5_00", "re_r5_10", "r5_1m1", "im_r6_10", "im_r6_1m1"),
    *("im_r3_10", "im_r3_1m1", "im_r7_10", "im_r7_1m1"),
    *("r8_11", "r8_00", "re_r8_10", "r8_1m1"),
)
# Three times each matrix element, from the coefficients of the decay functions.
_ELEMENTS: dict[tuple[bool, str], dict[str, float]] = {
    (False, "00"): {"1": 1, "P2": 1},
    (False, "11"): {"1": 1, "P2": -0.5},
    (False, "10"): {"cos": -1 / math.sqrt(2)},
    (False, "1m1"): {"cos2": -1},
    (True, "10"): {"sin": 1 / math.sqrt(2)},
    (True, "1m1"): {"sin2": 1},
}
_UNPOLARIZED = TIERS["unpolarized"]
_SIGMA_T, _SIGMA_L = (TERMS.index(Term("u", photon, "1")) for photon in "04")


def cross_section_weights(epsilon: float, tier: Tier = _UNPOLARIZED) -> Tensor:
    """σ_T + εσ_L as a linear function of the bilinears."""
    weights = torch.zeros(tier.num_bilinears, dtype=torch.float64)
    weights[_SIGMA_T], weights[_SIGMA_L] = 1, epsilon
    return weights


def isotropic_bilinears(tier: Tier) -> Tensor:
    """Bilinears with no angular structure and σ_T = σ_L = ½."""
    return cross_section_weights(1.0, tier) / 2


def sdme_weights(epsilon: float) -> Tensor:
    """(σ_T + εσ_L) × the SDMEs, as a linear map of the 28 unpolarized bilinears."""
    weights = torch.zeros(len(SDME_NAMES), _UNPOLARIZED.num_bilinears, dtype=torch.float64)
    for row, name in enumerate(SDME_NAMES):
        *_, superscript, element = name.split("_")
        for photon in superscript.removeprefix("r"):
            for decay, factor in _ELEMENTS[name.startswith("im_"), element].items():
                flux = epsilon if photon == "4" else 1
                weights[row, TERMS.index(Term("u", photon, decay))] = flux * factor / 3
    return weights


def cross_sections(amplitudes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """σ_T, σ_L and R = σ_L/σ_T."""
    c = bilinears(amplitudes, _UNPOLARIZED)
    return c[..., _SIGMA_T], c[..., _SIGMA_L], c[..., _SIGMA_L] / c[..., _SIGMA_T]


def sdmes(amplitudes: Tensor, epsilon: float) -> Tensor:
    """The Schilling-Wolf SDMEs, in the order of `SDME_NAMES` along the last axis."""
    c = bilinears(amplitudes, _UNPOLARIZED)
    return c @ sdme_weights(epsilon).to(c).T / (c @ cross_section_weights(epsilon).to(c))[..., None]


def structure_functions(amplitudes: Tensor) -> dict[str, Tensor]:
    """The families u, l, s and n, indexed (..., μ, μ′, ν, ν′) with helicities +, 0, −."""
    T, U = helicity_matrices(amplitudes)
    same = torch.eye(2).to(T)
    crossed = T.new_tensor([[0, 1], [-1, 0]])

    def contract(left: Tensor, flips: Tensor, right: Tensor) -> Tensor:
        return torch.einsum("...fmn,fF,...FMN->...mMnN", left, flips, right.conj())

    return {
        "u": contract(T, same, T) + contract(U, same, U),
        "l": contract(T, same, U) + contract(U, same, T),
        "s": contract(T, crossed, U) - contract(U, crossed, T),
        "n": contract(U, crossed, U) - contract(T, crossed, T),
    }


def spin_density_matrix(amplitudes: Tensor, epsilon: float) -> Tensor:
    """The meson's 3 × 3 matrix r⁰⁴, for unpolarized beam and target and averaged over Φ."""
    flux = amplitudes.new_tensor([0.5, epsilon, 0.5])
    matrix = structure_functions(amplitudes)["u"].diagonal(dim1=-2, dim2=-1) @ flux
    return matrix / matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def flip_invariants(amplitudes: Tensor) -> dict[str, Tensor]:
    """Im n^{μμ}_{νν} of each transition: linear in the flip amplitudes, and unchanged by R(α)."""
    n = structure_functions(amplitudes)["n"].imag
    transitions = {"00": (1, 1), "11": (0, 0), "01": (1, 0), "10": (0, 1), "1m1": (0, 2)}
    return {f"im_n_{name}": n[..., mu, mu, nu, nu] for name, (mu, nu) in transitions.items()}
