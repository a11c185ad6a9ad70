"""The event generator: pseudo-data and Monte Carlo, as lab four-vectors or as angles alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from sbi_vm.errors import InputError
from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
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
from sbi_vm.simulators.vector_meson.lab_detector import ToyLabDetector
from sbi_vm.simulators.vector_meson.models import TruthModel
from sbi_vm.simulators.vector_meson.runs import Columns, Run, concatenate, select, tier_of

__all__ = ["SPIN_AZIMUTH", "LabGenerator"]

SPIN_AZIMUTH = math.pi / 2  # a transverse target's +1 spin points along +y
_CHUNK = 2**16
_DIMENSIONS = 10
_SURVEY_POINTS, _POINTS_PER_CELL = 2**17, 16
_SAFETY = 1.15
_MASS_RANGE = 3.0  # in widths
_STATES = ("helicity", "target_spin")

type Range = tuple[float, float]


def _chunk_sizes(total: int) -> list[int]:
    return [_CHUNK] * (total // _CHUNK) + [total % _CHUNK]


def _sobol(dimensions: int, count: int) -> Tensor:
    return torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count).T


@dataclass(frozen=True)
class LabGenerator:
    """Events of one run in a box of Q², x_B and t, of which the unphysical part stays empty.

    The meson's mass follows a Breit-Wigner within three widths, and above its daughters' masses.

    Attributes:
        meson: with None, events have angles but no momenta, and the box has no flux and no limits.
        model: the amplitudes, as a function of the kinematics or as constants. Flat with None.
        detector: for `data`, `monte_carlo` and `quadrature`.
    """

    run: Run
    meson: str | None = "phi"
    model: TruthModel | Tensor | None = None
    Q2: Range = (1.5, 3.5)
    xB: Range = (0.15, 0.35)
    t: Range = (-1.8, -0.4)
    lepton: str = "electron"
    detector: Detector = field(default_factory=ToyLabDetector)

    def __post_init__(self) -> None:
        if self.meson and "zero" in MESONS[self.meson].final_state:
            raise ValueError(f"Only two-body decays are generated, which excludes {self.meson}.")

    @classmethod
    def of_angles(
        cls,
        run: Run,
        model: TruthModel | Tensor | None = None,
        detector: Detector | None = None,
        Q2: Range = (2.0, 2.4),
        xB: Range = (0.28, 0.32),
        t: Range = (-0.9, -0.6),
    ) -> Self:
        """The paper's setting: angles alone, in one bin of a CLAS12-like detector."""
        if epsilon(torch.tensor(Q2[1]), torch.tensor(xB[0]), run.beam_energy) <= 0:
            raise ValueError(
                f"A {run.beam_energy} GeV beam cannot reach all of Q2 = {Q2}, xB = {xB}. Lower Q2 "
                "or raise xB."
            )
        return cls(run, None, model, Q2, xB, t, detector=detector or ToyDetector())

    def _propose(self, uniform: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The physical ones among flat events, and their places in `uniform`."""
        ranges = {"Q2": self.Q2, "xB": self.xB, "t": self.t, "cos_theta": (-1, 1)}
        ranges |= dict.fromkeys(("phi_decay", "phi_prod", "phi_lepton"), (-math.pi, math.pi))
        columns = {
            name: low + (high - low) * row
            for (name, (low, high)), row in zip(ranges.items(), uniform, strict=False)
        }
        states = _STATES[: 1 + (self.run.target != "unpolarized")]
        columns |= dict(zip(states, (uniform[8:] < 0.5) * 2.0 - 1, strict=False))
        Q2, xB, energy = columns["Q2"], columns["xB"], self.run.beam_energy
        columns["epsilon"] = epsilon(Q2, xB, energy, mass_of(LEPTONS[self.lepton]))
        if self.run.target == "transverse":
            tilt = sin_photon_angle(Q2, xB, energy) if self.meson else torch.zeros(())
            from_lepton = SPIN_AZIMUTH - columns["phi_lepton"]
            columns["phi_spin"] = spin_azimuth_about_photon(from_lepton, tilt)
        if not self.meson:
            return columns, torch.arange(len(Q2))
        meson = MESONS[self.meson]
        lightest = meson.masses["plus"] + meson.masses["minus"] + 1e-3
        low = -math.atan(2 * min(_MASS_RANGE, (meson.mass - lightest) / meson.width))
        phase = low + (math.atan(2 * _MASS_RANGE) - low) * uniform[7]
        columns["mass"] = meson.mass + meson.width / 2 * phase.tan()
        cos = production_frame(Q2, xB, meson, columns["mass"]).cos_angle(columns["t"])
        physical = ((cos.abs() < 1 - 1e-6) & (columns["epsilon"] > 1e-6)).nonzero()[:, 0]
        return select(columns, physical), physical

    def _completed(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.meson:
            lepton_mass = mass_of(LEPTONS[self.lepton])
            momenta = to_momenta(columns, MESONS[self.meson], self.run.beam_energy, lepton_mass)
            columns |= {name: values.float() for name, values in momenta.items()}
        del columns["phi_lepton"]
        return columns

    def _phase_space(self, columns: Columns) -> Tensor:
        """The factor between W and the events per unit luminosity in the whole box."""
        if not self.meson:
            return torch.full_like(columns["Q2"], 4 * math.pi)
        volume = 4 * math.pi * math.prod(high - low for low, high in (self.Q2, self.xB, self.t))
        flux = photon_flux(columns["Q2"], columns["xB"], self.run.beam_energy)
        return volume * MESONS[self.meson].branching_ratio * flux

    def _density(self, columns: Columns) -> Tensor:
        """Events per unit luminosity, if the whole box were like each of these events."""
        if self.model is None:
            return torch.ones_like(columns["Q2"])
        events, parts = self.run.events(columns), []
        for rows in row_chunks(len(events)):
            point = (columns[name][rows] for name in ("Q2", "xB", "t"))
            amplitudes = self.model(*point) if callable(self.model) else self.model[None]
            # A longitudinal target has a transverse part too, which sees the flip amplitudes.
            flips = amplitudes.shape[1] > 9 and self.run.target != "unpolarized"
            tier = TIERS["full"] if flips else tier_of([self.run])
            c = bilinears(amplitudes.to(torch.complex64), tier)
            parts.append((c.T * basis(events[rows], tier)).sum(0))
        return self._phase_space(columns) * torch.cat(parts).clamp(min=0)

    def _survey(self, points: int) -> tuple[Tensor, float]:
        """A bound on the density in each cell of a kinematic grid, and the density's mean."""
        uniform, grid = _sobol(_DIMENSIONS, points), round((points / _POINTS_PER_CELL) ** (1 / 3))
        columns, places = self._propose(uniform)
        density = self._density(columns)
        if not (density.isfinite().all() and density.sum() > 0):
            raise InputError(
                f"A {self.run.beam_energy} GeV beam has no finite cross section in Q2 = {self.Q2}, "
                f"xB = {self.xB}, t = {self.t}. Check the ranges, and the model."
            )
        first, second, third = (uniform[:3, places] * grid).long().clamp(max=grid - 1)
        cell = (first * grid + second) * grid + third
        largest = torch.zeros(grid**3).scatter_reduce(0, cell, density, "amax")
        # Neighbours stand in for the corners that a cell's own few points miss.
        pooled = torch.nn.functional.max_pool3d(largest.view(1, grid, grid, grid), 3, 1, 1)
        safety = 1.0 if self.model is None else _SAFETY
        return safety * pooled[0], float(density.sum()) / points

    @cached_property
    def _surveyed(self) -> tuple[Tensor, float]:
        # With a meson the density is steep, and ends at the limits of the physical region.
        return self._survey(_SURVEY_POINTS if self.meson else _SURVEY_POINTS // 32)

    @property
    def cross_section(self) -> float:
        """In the box and times the branching ratio; in nb for amplitudes in √(nb/GeV²)."""
        return self._surveyed[1]

    def chunks(self, expected: float) -> Iterator[dict[str, Tensor]]:
        """A Poisson number of events, with helicity and spin flipped at random."""
        bounds, mean = self._surveyed
        trials = torch.poisson(torch.tensor(expected * float(bounds.mean()) / mean).double())
        cumulative = (bounds.flatten().double().cumsum(0) / bounds.double().sum()).float()
        for size in _chunk_sizes(int(trials)):
            uniform = torch.rand(_DIMENSIONS, size)
            cell = torch.searchsorted(cumulative[:-1], torch.rand(size), right=True)
            corner = torch.stack(torch.unravel_index(cell, bounds.shape))
            uniform[:3] = (uniform[:3] + corner) / len(bounds)
            columns, places = self._propose(uniform)
            ratio = self._density(columns) / bounds.flatten()[cell[places]]
            # An event above its bound is repeated, so the distribution is right even then.
            copies = (ratio + torch.rand_like(ratio)).long()
            yield self._completed(select(columns, torch.repeat_interleave(copies)))

    def events(self, expected: float) -> dict[str, Tensor]:
        """All of `chunks` at once."""
        return concatenate(list(self.chunks(expected)))

    def detect(self, columns: Columns, keep_lost: bool = False) -> dict[str, Tensor]:
        """The accepted events as they are recorded, with the generated values as `…_true`.

        With `keep_lost` the others stay too, and their measured columns are NaN.
        """
        chance = self.detector.acceptance(columns, self.run.beam_energy)
        seen = torch.rand_like(chance) < chance
        if not keep_lost:
            return self.detector.reconstruct(select(columns, seen.nonzero()[:, 0]))
        found = self.detector.reconstruct(columns)
        return found | {name: found[name].where(seen, torch.nan) for name in self.detector.measured}

    def data(self, luminosity: float) -> dict[str, Tensor]:
        """A Poisson number of recorded events."""
        seen = concatenate(list(map(self.detect, self.chunks(luminosity * self.cross_section))))
        return {name: values for name, values in seen.items() if not name.endswith("_true")}

    def _flat(self, uniform: Tensor, total: int) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The physical events without their states, their weights, and their places."""
        columns, places = self._propose(uniform)
        columns = {name: values for name, values in columns.items() if name not in _STATES}
        return self._completed(columns), self._phase_space(columns) / total, places

    def monte_carlo(self, num_generated: int) -> dict[str, Tensor]:
        """The accepted part of a sample that is flat in the box, with `weight` and `…_true`."""
        parts = []
        for size in _chunk_sizes(num_generated):
            columns, weight, _ = self._flat(torch.rand(_DIMENSIONS, size), num_generated)
            parts.append(self.detect(columns | {"weight": weight}))
        return concatenate(parts)

    def quadrature(self, num_points: int = 2**17) -> dict[str, Tensor]:
        """Like `monte_carlo`, but on fixed Sobol points weighted by the acceptance."""
        uniform = _sobol(_DIMENSIONS + len(self.detector.measured), num_points)
        columns, weight, places = self._flat(uniform[:_DIMENSIONS], num_points)
        noise = torch.special.ndtri(uniform[_DIMENSIONS:, places].clamp(1e-7, 1 - 1e-7))
        weight *= self.detector.acceptance(columns, self.run.beam_energy)
        return self.detector.reconstruct(columns | {"weight": weight}, noise)
