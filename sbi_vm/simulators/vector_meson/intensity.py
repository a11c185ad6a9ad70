"""The angular distribution, as W = Σ_j g_j(event) c_j(amplitudes).

W contracts F F* with three density matrices: the decay's, the photon's and the target's. Each is
a sum of real functions of the event times constant Hermitian matrices. The products of those
functions are the basis g, and the products of the matrices give the bilinears c. Parity removes
half of the 6 × 9 × 4 products, which leaves 28, 54 and 108 for the three tiers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import TIERS, Tier, helicity_matrices
from sbi_vm.simulators.vector_meson.gauge import from_phase_basis, to_phase_basis

__all__ = [
    "TERMS",
    "Events",
    "Term",
    "basis",
    "bilinears",
    "bilinears_by_column",
    "intensity",
    "pull_back",
    "row_chunks",
]

_CHUNK = 8192


def row_chunks(count: int) -> Iterator[slice]:
    """At least one slice, each of rows whose basis functions stay in the cache."""
    return (slice(start, start + _CHUNK) for start in range(0, max(count, 1), _CHUNK))


@dataclass(frozen=True)
class Events:
    """Angles, ε and signed polarizations, one entry per event."""

    cos_theta: Tensor
    phi_decay: Tensor
    phi_prod: Tensor
    epsilon: Tensor
    P_b: Tensor
    S_L: Tensor
    S_T: Tensor
    phi_spin: Tensor

    def __len__(self) -> int:
        return len(self.cos_theta)

    def __getitem__(self, rows: slice | Tensor) -> "Events":
        return Events(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Events") -> "Events":
        return Events(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))

    def in_states(self, helicity: Tensor, spin: Tensor) -> "Events":
        return replace(self, P_b=helicity * self.P_b, S_L=spin * self.S_L, S_T=spin * self.S_T)

    def chunks(self) -> Iterator["Events"]:
        return (self[rows] for rows in row_chunks(len(self)))


class Term(NamedTuple):
    """The three factors of one basis function, by name."""

    target: str
    photon: str
    decay: str


_UpperTriangles = dict[str, dict[tuple[int, int], complex]]


def _hermitian(size: int, table: _UpperTriangles) -> Tensor:
    matrices = np.zeros((len(table), size, size), complex)
    for matrix, upper in zip(matrices, table.values(), strict=True):
        for (row, column), value in upper.items():
            matrix[row, column], matrix[column, row] = value, value.conjugate()
    return torch.from_numpy(matrices)


_PLUS, _ZERO, _MINUS = range(3)
_MIXED = 1 / math.sqrt(8)
_DECAY: _UpperTriangles = {
    "1": {(_PLUS, _PLUS): 1, (_ZERO, _ZERO): 1, (_MINUS, _MINUS): 1},
    "P2": {(_PLUS, _PLUS): -1, (_ZERO, _ZERO): 2, (_MINUS, _MINUS): -1},
    "cos": {(_PLUS, _ZERO): -3 * _MIXED, (_MINUS, _ZERO): 3 * _MIXED},
    "sin": {(_PLUS, _ZERO): -3j * _MIXED, (_MINUS, _ZERO): -3j * _MIXED},
    "cos2": {(_PLUS, _MINUS): -1.5},
    "sin2": {(_PLUS, _MINUS): -1.5j},
}
# Named by Schilling and Wolf's index α.
_PHOTON: _UpperTriangles = {
    "0": {(_PLUS, _PLUS): 0.5, (_MINUS, _MINUS): 0.5},
    "4": {(_ZERO, _ZERO): 1},
    "1": {(_PLUS, _MINUS): 0.5},
    "2": {(_PLUS, _MINUS): -0.5j},
    "5": {(_PLUS, _ZERO): -_MIXED, (_MINUS, _ZERO): _MIXED},
    "6": {(_PLUS, _ZERO): 1j * _MIXED, (_MINUS, _ZERO): 1j * _MIXED},
    "3": {(_PLUS, _PLUS): 0.5, (_MINUS, _MINUS): -0.5},
    "7": {(_PLUS, _ZERO): -_MIXED, (_MINUS, _ZERO): -_MIXED},
    "8": {(_PLUS, _ZERO): 1j * _MIXED, (_MINUS, _ZERO): -1j * _MIXED},
}
# Named by the family of structure functions that each one selects.
_TARGET: _UpperTriangles = {
    "u": {(0, 0): 0.5, (1, 1): 0.5},
    "l": {(0, 0): -0.5, (1, 1): 0.5},
    "s": {(0, 1): -0.5},
    "n": {(0, 1): -0.5j},
}


def _decay_functions(events: Events) -> dict[str, Tensor]:
    cos, phi = events.cos_theta, events.phi_decay
    sin_squared = (1 - cos**2).clamp(min=0)
    sin_double, along, across = 2 * cos * sin_squared.sqrt(), phi.cos(), phi.sin()
    return {
        "1": torch.ones_like(cos),
        "P2": 1 - 1.5 * sin_squared,
        "cos": sin_double * along,
        "sin": sin_double * across,
        "cos2": sin_squared * (along**2 - across**2),
        "sin2": 2 * sin_squared * along * across,
    }


def _photon_functions(events: Events) -> dict[str, Tensor]:
    epsilon, phi = events.epsilon, events.phi_prod
    cos, sin = phi.cos(), phi.sin()
    interference = torch.sqrt(2 * epsilon * (1 + epsilon))
    polarized_interference = events.P_b * torch.sqrt(2 * epsilon * (1 - epsilon))
    return {
        "0": torch.ones_like(epsilon),
        "4": epsilon,
        "1": epsilon * (sin**2 - cos**2),
        "2": -2 * epsilon * cos * sin,
        "5": interference * cos,
        "6": interference * sin,
        "3": events.P_b * torch.sqrt(1 - epsilon**2),
        "7": polarized_interference * cos,
        "8": polarized_interference * sin,
    }


def _target_functions(events: Events) -> dict[str, Tensor]:
    angle = events.phi_prod - events.phi_spin
    return {
        "u": torch.ones_like(angle),
        "l": events.S_L,
        "s": events.S_T * angle.cos(),
        "n": events.S_T * angle.sin(),
    }


def _hermitian_forms() -> dict[Term, Tensor]:
    """H with c = Σ H[p, q] z_p z_q*, for z in the phase basis, of each term that parity allows."""
    T, U = helicity_matrices(from_phase_basis(torch.eye(18, dtype=torch.complex128)))
    recoil_up = torch.stack([T[:, 0] + U[:, 0], U[:, 1] - T[:, 1]], 1)
    recoil_down = torch.stack([T[:, 1] + U[:, 1], T[:, 0] - U[:, 0]], 1)
    F = torch.stack([recoil_up, recoil_down], 1)
    target, photon, decay = _hermitian(2, _TARGET), _hermitian(3, _PHOTON), _hermitian(3, _DECAY)
    contracted = torch.einsum("pslmn,alL,bnN,cmM->abcpsLMN", F, target, photon, decay)
    forms = torch.einsum("abcpsLMN,qsLMN->abcpq", contracted, F.conj()).flatten(0, 2)
    terms = [Term(t, p, d) for t in _TARGET for p in _PHOTON for d in _DECAY]
    return {term: form for term, form in zip(terms, forms, strict=True) if form.abs().max() > 1e-9}


_FORMS = _hermitian_forms()
TERMS = tuple(_FORMS)


@cache
def _factor_indices(tier: Tier) -> tuple[Tensor, Tensor]:
    """For each term, its place among the products target × photon, and among the decays."""
    terms, targets, photons = TERMS[: tier.num_bilinears], list(_TARGET), list(_PHOTON)
    with torch.inference_mode(False):
        production = [
            targets.index(t.target) * len(photons) + photons.index(t.photon) for t in terms
        ]
        return torch.tensor(production), torch.tensor([list(_DECAY).index(t.decay) for t in terms])


def basis(events: Events, tier: Tier, decay_functions: dict[str, Tensor] | None = None) -> Tensor:
    """The functions g, along a new first axis. Other decay functions may replace the meson's."""
    functions, zeros = decay_functions or _decay_functions(events), events.cos_theta.new_zeros(())
    decay = torch.stack(torch.broadcast_tensors(*(functions.get(n, zeros) for n in _DECAY)))
    decay /= 4 * math.pi
    production = torch.stack(list(_photon_functions(events).values()))
    if tier.name != "unpolarized":
        target = torch.stack(list(_target_functions(events).values())[: 4 if tier.has_flip else 2])
        production = (target[:, None] * production).flatten(0, 1)
    first, second = (indices.to(decay.device) for indices in _factor_indices(tier))
    return production.index_select(0, first).mul_(decay.index_select(0, second))


@cache
def _product_weights(tier: Tier, dtype: torch.dtype, device: torch.device) -> Tensor:
    """c as a linear map of the products Re + Im of z_p z_q*, within each half of the basis."""
    forms = torch.stack(list(_FORMS.values())[: tier.num_bilinears])
    halves = torch.stack([forms[:, :9, :9], forms[:, 9:, 9:]], 1)
    if not tier.has_flip:
        halves = halves.mean(1)
    with torch.inference_mode(False):
        return (halves.real - halves.imag).flatten(1).to(device, dtype, copy=True)


def bilinears_by_column(z: Tensor, tier: Tier) -> Tensor:
    """c for many points at once, one per column: z is the phase basis, real parts first."""
    real, imag = z.reshape(2, tier.num_amplitudes // 9, 9, z.shape[-1])
    products = torch.addcmul(
        (real + imag)[:, :, None] * real[:, None], (imag - real)[:, :, None], imag[:, None]
    )
    return _product_weights(tier, z.dtype, z.device) @ products.flatten(0, 2)


def pull_back(z: Tensor, gradient: Tensor, tier: Tier) -> Tensor:
    """Turn a gradient with respect to `bilinears_by_column(z)` into one with respect to z.

    Samplers spend most of their time here, and this is several times faster than autograd.
    """
    real, imag = z.reshape(2, -1, 1, 9, z.shape[-1])
    outer = (_product_weights(tier, z.dtype, z.device).T @ gradient).view(-1, 9, 9, z.shape[-1])
    even, odd = outer + outer.transpose(1, 2), outer - outer.transpose(1, 2)
    by_real = torch.addcmul(even * real, odd, imag, value=-1).sum(2)
    by_imag = torch.addcmul(even * imag, odd, real).sum(2)
    return torch.cat([by_real, by_imag]).view_as(z)


def bilinears(amplitudes: Tensor, tier: Tier) -> Tensor:
    """The coefficients c, along the last axis. Missing flip amplitudes count as zero."""
    if amplitudes.shape[-1] > tier.num_amplitudes:
        # These terms do not mix flip and non-flip amplitudes.
        return torch.add(*(bilinears(half, tier) for half in amplitudes.chunk(2, -1)))
    if missing := tier.num_amplitudes - amplitudes.shape[-1]:
        amplitudes = torch.nn.functional.pad(amplitudes, (0, missing))
    parts = to_phase_basis(amplitudes).reshape(-1, tier.num_amplitudes).T.split(_CHUNK // 4, 1)
    c = torch.cat([bilinears_by_column(torch.cat([z.real, z.imag]), tier) for z in parts], 1)
    return c.T.reshape(*amplitudes.shape[:-1], tier.num_bilinears)


def intensity(amplitudes: Tensor, events: Events) -> Tensor:
    """W for every set of amplitudes (leading axes) and every event (trailing axes).

    It is normalized so that ∫ W dcosθ dφ dΦ/2π = σ_T + εσ_L on an unpolarized target.
    """
    full = TIERS["full"]
    return torch.tensordot(bilinears(amplitudes, full), basis(events, full), dims=1)
