"""Event-by-event generation of pseudo-data and Monte Carlo, at the level of the angles."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import TIERS
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
from sbi_vm.simulators.vector_meson.intensity import basis, bilinears
from sbi_vm.simulators.vector_meson.kinematics import epsilon
from sbi_vm.simulators.vector_meson.observables import cross_sections
from sbi_vm.simulators.vector_meson.runs import Columns, Run, tier_of

__all__ = ["EventGenerator", "chunk_sizes", "concatenate", "select"]

_CHUNK = 2**16


def select(columns: Columns, rows: Tensor) -> dict[str, Tensor]:
    return {name: values[rows] for name, values in columns.items()}


def concatenate(chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def chunk_sizes(total: int) -> list[int]:
    return [_CHUNK] * (total // _CHUNK) + [total % _CHUNK]


@dataclass(frozen=True)
class EventGenerator:
    """Events of one run, flat in Q², x_B and t over a cell in which the amplitudes are constant."""

    run: Run
    detector: Detector = field(default_factory=ToyDetector)
    Q2: tuple[float, float] = (2.0, 2.4)
    xB: tuple[float, float] = (0.28, 0.32)
    t: tuple[float, float] = (-0.9, -0.6)

    def _flat(self, uniform: Tensor) -> dict[str, Tensor]:
        azimuth = (-math.pi, math.pi)
        ranges = {"cos_theta": (-1.0, 1.0), "phi_decay": azimuth, "phi_prod": azimuth}
        if self.run.target == "transverse":
            ranges["phi_spin"] = azimuth
        ranges |= {"Q2": self.Q2, "xB": self.xB, "t": self.t}
        columns = {
            name: low + (high - low) * row
            for (name, (low, high)), row in zip(ranges.items(), uniform, strict=False)
        }
        columns["epsilon"] = epsilon(columns["Q2"], columns["xB"], self.run.beam_energy)
        if (columns["epsilon"] <= 0).any():
            raise ValueError(
                f"A {self.run.beam_energy} GeV beam cannot reach all of Q2 = {self.Q2}, "
                f"xB = {self.xB}. Lower Q2 or raise xB."
            )
        return columns

    def _accepted(self, count: int) -> dict[str, Tensor]:
        columns = self._flat(torch.rand(7, count))
        seen = torch.rand(count) < self.detector.acceptance(columns, self.run.beam_energy)
        return select(columns, seen.nonzero()[:, 0])

    def monte_carlo(self, num_generated: int) -> dict[str, Tensor]:
        """The accepted part of a flat sample, with its `weight` and `…_true` columns."""
        accepted = concatenate([self._accepted(size) for size in chunk_sizes(num_generated)])
        weight = torch.full_like(accepted["cos_theta"], 4 * math.pi / num_generated)
        return {**self.detector.reconstruct(accepted), "weight": weight}

    def quadrature(self, num_points: int = 2**17) -> dict[str, Tensor]:
        """Like `monte_carlo`, but on fixed Sobol points weighted by the acceptance."""
        uniform = torch.quasirandom.SobolEngine(10, scramble=True, seed=0).draw(num_points).T
        columns = self._flat(uniform[3:])
        acceptance = self.detector.acceptance(columns, self.run.beam_energy)
        noise = torch.special.ndtri(uniform[:3].clamp(1e-7, 1 - 1e-7))
        weight = 4 * math.pi / num_points * acceptance
        return {**self.detector.reconstruct(columns, noise), "weight": weight}

    def data(self, amplitudes: Tensor, luminosity: float) -> dict[str, Tensor]:
        """A Poisson number of reconstructed events, with helicity and spin flipped at random."""
        tier = TIERS["full"] if amplitudes.shape[-1] > 9 else tier_of([self.run])
        c = bilinears(amplitudes, tier).float()
        sigma_T, sigma_L, _ = cross_sections(amplitudes)
        # Cauchy-Schwarz on the decay (3/4π), the photon (1 + ε) and the target.
        polarized = 1 + self.run.target_polarization
        ceiling = 3 / (4 * math.pi) * 2 * polarized * float(sigma_T + sigma_L)
        trials = int(torch.poisson(torch.tensor(4 * math.pi * ceiling * luminosity).double()))
        chunks = []
        for size in chunk_sizes(trials):
            columns = self._accepted(size)
            count = len(columns["cos_theta"])
            columns["helicity"] = torch.randint(2, (count,)) * 2.0 - 1
            if self.run.target != "unpolarized":
                columns["target_spin"] = torch.randint(2, (count,)) * 2.0 - 1
            W = c @ basis(self.run.events(columns), tier)
            chunks.append(select(columns, (ceiling * torch.rand(count) < W).nonzero()[:, 0]))
        seen = self.detector.reconstruct(concatenate(chunks))
        return {name: values for name, values in seen.items() if not name.endswith("_true")}
