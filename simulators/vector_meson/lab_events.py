"""Unweighted events with lab four-vectors, from a cross section or flat."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.simulators.vector_meson.amplitudes import Tier
from sbi_vm.simulators.vector_meson.events import chunk_sizes, concatenate, select
from sbi_vm.simulators.vector_meson.four_vectors import spin_azimuth_about_photon, to_momenta
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears, row_chunks
from sbi_vm.simulators.vector_meson.kinematics import (
    LEPTONS,
    MESONS,
    epsilon,
    mass_of,
    photon_flux,
    production_frame,
    sin_photon_angle,
)
from sbi_vm.simulators.vector_meson.lab_detector import LabDetector
from sbi_vm.simulators.vector_meson.models import TruthModel
from sbi_vm.simulators.vector_meson.runs import Columns, Run, tier_of

__all__ = ["SPIN_AZIMUTH", "LabGenerator", "detect"]

SPIN_AZIMUTH = math.pi / 2  # a transverse target's +1 spin points along +y
_GRID = 20
_SURVEY_POINTS = 2**17
_SAFETY = 1.15
_MASS_RANGE = 3.0  # in widths


@dataclass(frozen=True)
class LabGenerator:
    """Events of one run in a box of Q², x_B and t, of which the unphysical part stays empty.

    The meson's mass follows a Breit-Wigner within three widths, and above its daughters' masses.
    """

    run: Run
    meson: str = "phi"
    model: TruthModel | None = None
    Q2: tuple[float, float] = (1.5, 3.5)
    xB: tuple[float, float] = (0.15, 0.35)
    t: tuple[float, float] = (-1.8, -0.4)
    lepton: str = "electron"

    def __post_init__(self) -> None:
        if "zero" in MESONS[self.meson].final_state:
            raise ValueError(f"Only two-body decays are generated, which excludes {self.meson}.")

    def _propose(self, uniform: Tensor) -> dict[str, Tensor]:
        """The physical ones among flat events, with their place in `uniform` as `trial`."""
        meson, azimuth = MESONS[self.meson], (-math.pi, math.pi)
        lightest = meson.masses["plus"] + meson.masses["minus"] + 1e-3
        below = min(_MASS_RANGE, (meson.mass - lightest) / meson.width)
        ranges = {"Q2": self.Q2, "xB": self.xB, "t": self.t, "cos_theta": (-1, 1)}
        ranges |= dict.fromkeys(("phi_decay", "phi_prod", "phi_lepton"), azimuth)
        ranges["mass"] = (-math.atan(2 * below), math.atan(2 * _MASS_RANGE))
        columns = {
            name: low + (high - low) * row
            for (name, (low, high)), row in zip(ranges.items(), uniform, strict=False)
        }
        columns["mass"] = meson.mass + meson.width / 2 * columns["mass"].tan()
        columns["helicity"], spin = (uniform[8:] < 0.5) * 2.0 - 1
        if self.run.target != "unpolarized":
            columns["target_spin"] = spin
        Q2, xB, energy = columns["Q2"], columns["xB"], self.run.beam_energy
        columns["epsilon"] = epsilon(Q2, xB, energy, mass_of(LEPTONS[self.lepton]))
        if self.run.target == "transverse":
            from_lepton, tilt = (
                SPIN_AZIMUTH - columns["phi_lepton"],
                sin_photon_angle(Q2, xB, energy),
            )
            columns["phi_spin"] = spin_azimuth_about_photon(from_lepton, tilt)
        cos = production_frame(Q2, xB, meson, columns["mass"]).cos_angle(columns["t"])
        physical = ((cos.abs() < 1 - 1e-6) & (columns["epsilon"] > 1e-6)).nonzero()[:, 0]
        return select(columns, physical) | {"trial": physical}

    @property
    def _tier(self) -> Tier:
        return tier_of([self.run])

    def _density(self, columns: Columns) -> Tensor:
        """Events per unit luminosity, if the whole box were like each of these events."""
        if self.model is None:
            return torch.ones_like(columns["Q2"])
        Q2, xB = columns["Q2"], columns["xB"]
        events, tier, parts = self.run.events(columns), self._tier, []
        for rows in row_chunks(len(Q2)):
            amplitudes = self.model(Q2[rows], xB[rows], columns["t"][rows]).to(torch.complex64)
            parts.append((bilinears(amplitudes, tier).T * basis(events[rows], tier)).sum(0))
        W = torch.cat(parts).clamp(min=0)
        volume = 4 * math.pi * math.prod(high - low for low, high in (self.Q2, self.xB, self.t))
        flux = photon_flux(Q2, xB, self.run.beam_energy)
        return volume * MESONS[self.meson].branching_ratio * flux * W

    @cached_property
    def _survey(self) -> tuple[Tensor, float]:
        """A bound on the density in each cell of a kinematic grid, and the density's mean."""
        uniform = torch.quasirandom.SobolEngine(10, scramble=True, seed=0).draw(_SURVEY_POINTS).T
        columns = self._propose(uniform)
        density = self._density(columns)
        if not (density.isfinite().all() and density.sum() > 0):
            raise InputError(
                f"A {self.run.beam_energy} GeV beam has no finite cross section in Q2 = {self.Q2}, "
                f"xB = {self.xB}, t = {self.t}. Check the ranges, and the model."
            )
        first, second, third = (uniform[:3, columns["trial"]] * _GRID).long().clamp(max=_GRID - 1)
        cell = (first * _GRID + second) * _GRID + third
        largest = torch.zeros(_GRID**3).scatter_reduce(0, cell, density, "amax")
        # Neighbours stand in for the corners that a cell's own few points miss.
        pooled = torch.nn.functional.max_pool3d(largest.view(1, _GRID, _GRID, _GRID), 3, 1, 1)
        safety = 1.0 if self.model is None else _SAFETY
        return safety * pooled.flatten(), float(density.sum()) / _SURVEY_POINTS

    @property
    def cross_section(self) -> float:
        """In the box and times the branching ratio; in nb for amplitudes in √(nb/GeV²)."""
        return self._survey[1]

    def chunks(self, expected: float) -> Iterator[dict[str, Tensor]]:
        """A Poisson number of events, with helicity and spin flipped at random."""
        bounds, mean = self._survey
        trials = torch.poisson(torch.tensor(expected * float(bounds.mean()) / mean).double())
        cumulative = (bounds.double().cumsum(0) / bounds.double().sum()).float()
        for size in chunk_sizes(int(trials)):
            uniform = torch.rand(10, size)
            cell = torch.searchsorted(cumulative, torch.rand(size), right=True).clamp(
                max=_GRID**3 - 1
            )
            corner = torch.stack([cell // _GRID**2, cell // _GRID % _GRID, cell % _GRID])
            uniform[:3] = (uniform[:3] + corner) / _GRID
            columns = self._propose(uniform)
            ratio = self._density(columns) / bounds[cell[columns.pop("trial")]]
            # An event above its bound is repeated, so the distribution is right even then.
            columns = select(
                columns, torch.repeat_interleave((ratio + torch.rand_like(ratio)).long())
            )
            momenta = to_momenta(
                columns, MESONS[self.meson], self.run.beam_energy, mass_of(LEPTONS[self.lepton])
            )
            del columns["phi_lepton"]
            yield columns | {name: values.float() for name, values in momenta.items()}

    def events(self, expected: float) -> dict[str, Tensor]:
        """All of `chunks` at once."""
        return concatenate(list(self.chunks(expected)))


def detect(columns: Columns, detector: LabDetector, keep_lost: bool = False) -> dict[str, Tensor]:
    """The reconstructed momenta of the accepted events, with the generated ones as `…_true`.

    With `keep_lost` the others stay too, and their reconstructed momenta are NaN.
    """
    seen = torch.rand_like(columns["Q2"]) < detector.acceptance(columns)
    if not keep_lost:
        columns, seen = select(columns, seen.nonzero()[:, 0]), seen[seen]
    smeared = {name: p.where(seen, torch.nan) for name, p in detector.smear(columns).items()}
    states = {name: columns[name] for name in ("helicity", "target_spin") if name in columns}
    return smeared | states | {f"{name}_true": columns[name] for name in smeared}
