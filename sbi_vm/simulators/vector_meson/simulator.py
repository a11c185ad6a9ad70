"""The paper's moments and rates, drawn without generating events."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from sbi_vm.simulators.vector_meson.amplitudes import Tier, get_tier
from sbi_vm.simulators.vector_meson.detectors import Detector, ToyDetector
from sbi_vm.simulators.vector_meson.intensity import bilinears, row_chunks
from sbi_vm.simulators.vector_meson.lab_events import LabGenerator
from sbi_vm.simulators.vector_meson.noise import correlate, upper_bands
from sbi_vm.simulators.vector_meson.response import Response, Summary, reversal_classes
from sbi_vm.simulators.vector_meson.runs import Columns, Run, clas12_runs
from sbi_vm.simulators.vector_meson.s_wave import s_wave_bases, s_wave_bilinears

__all__ = ["VectorMesonSimulator"]

_COVARIANCE_ROWS = 2**14  # about 1% on the covariance; the mean uses every row
_CHUNK_ELEMENTS = 2**23


class VectorMesonSimulator:
    """Detector-level features of one kinematic bin, as a function of the amplitudes.

    x holds the angular moments at each beam energy, then each energy's rate, each energy's mean
    ε, the beam polarization and, if there is one, the target polarization: 76, 149 or 293 numbers
    by default. Yields are Poisson. Given the yield, the moments are Gaussian with the covariance
    of that many events, which needs a few hundred events per energy to be accurate.

    Args:
        tier: "unpolarized", "longitudinal" or "full".
        events: the expected number of events in all runs together, for isotropic decays with
            σ_T + εσ_L = 1. It sets `luminosity`, which is the same for every run.
        detector: a toy detector; CLAS12-like by default.
        runs: beam and target settings; the paper's by default.
        mc: an accepted Monte Carlo sample for each run, in place of the toy detector.
        luminosity_error, polarization_error: relative errors, drawn afresh for each x and each
            energy. The second applies to the beam and to the target separately.
        background: the isotropic background's share of `events` + background. An equally large
            sideband is subtracted.
        s_wave: the RMS of each component of a random S wave, relative to √Σ|A|².
    """

    def __init__(
        self,
        tier: str = "unpolarized",
        events: float = 10_000,
        detector: Detector | None = None,
        runs: Sequence[Run] | None = None,
        mc: Sequence[Columns] | None = None,
        *,
        luminosity_error: float = 0.0,
        polarization_error: float = 0.0,
        background: float = 0.0,
        s_wave: float = 0.0,
    ) -> None:
        self.tier: Tier = get_tier(tier)
        self.runs = list(runs or clas12_runs(self.tier, "photon"))
        self.detector = detector or ToyDetector()
        if not events > 0:
            raise ValueError(f"events must be positive, not {events}.")
        if mc is not None and len(mc) != len(self.runs):
            raise ValueError(f"Give one MC sample for each of the {len(self.runs)} runs.")
        if not all(
            0 <= value < 1 for value in (luminosity_error, polarization_error, background, s_wave)
        ):
            raise ValueError("The errors, the background and the S wave must be fractions below 1.")
        self._errors = luminosity_error, polarization_error, polarization_error
        self._background, self._s_wave = background / (1 - background), s_wave
        self._summary = Summary(self.tier, angles_only=True)
        energies = sorted({run.beam_energy for run in self.runs})
        self._energy_index = torch.tensor([energies.index(run.beam_energy) for run in self.runs])

        per_run = [
            _toy_moments(run, self.detector, self.tier)
            if mc is None
            else _moments(mc[index], run, self.tier)
            for index, run in enumerate(self.runs)
        ]
        first, second, weighted_epsilon = (self._by_energy(p) for p in zip(*per_run, strict=True))
        self.luminosity = events / float(first[:, 0, 0].sum())
        self.mean_matrix = self.luminosity * first
        self.covariance_tensor = self.luminosity * second
        if s_wave:
            samples = mc or [
                LabGenerator.of_angles(run, detector=self.detector).quadrature()
                for run in self.runs
            ]
            matrices = [
                _s_wave_matrix(*pair, self.tier) for pair in zip(samples, self.runs, strict=True)
            ]
            self._s_wave_matrix = self.luminosity * self._by_energy(matrices)
        polarizations = [max(run.beam_polarization for run in self.runs)]
        if self.tier.name != "unpolarized":
            polarizations.append(max(run.target_polarization for run in self.runs))
        self._conditions = torch.cat(
            [weighted_epsilon / first[:, 0, 0], torch.tensor(polarizations)]
        ).float()

    def _by_energy(self, per_run: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack(list(per_run))
        total = stacked.new_zeros(int(self._energy_index.max()) + 1, *stacked.shape[1:])
        return total.index_add(0, self._energy_index, stacked)

    def __call__(self, theta: Tensor) -> Tensor:
        """One noisy x for each row of theta."""
        theta = torch.as_tensor(theta, dtype=torch.float32)
        amplitudes = self.tier.amplitudes(theta).reshape(-1, self.tier.num_amplitudes)
        # Whole vector registers of draws.
        rows = 16 * (1 + _CHUNK_ELEMENTS // (16 * self.covariance_tensor[:, 0].numel()))
        first = self.mean_matrix.to(theta)
        second = upper_bands(self.covariance_tensor.to(theta).movedim(1, -1))
        sums = torch.cat([self._draw(chunk, first, second) for chunk in amplitudes.split(rows)])
        x = self._features(sums)
        return x.reshape(*theta.shape[:-1], x.shape[-1])

    def _draw(self, amplitudes: Tensor, first: Tensor, second: Sequence[Tensor]) -> Tensor:
        c = bilinears(amplitudes, self.tier).expand(len(first), -1, -1)
        if any(self._errors):
            luminosity, beam, target = (
                (c.new_tensor(self._errors) * torch.randn_like(c[..., :3])).exp().split(1, -1)
            )
            classes = reversal_classes(self.tier).to(c.device)
            c = c * luminosity * beam ** (classes % 2) * target ** (classes // 2)
        mean = c @ first.mT
        if self._s_wave:
            s_wave = (
                self._s_wave * amplitudes.norm(dim=1, keepdim=True) * torch.randn_like(c[0, :, :4])
            )
            coefficients = s_wave_bilinears(
                amplitudes.to(torch.complex128), s_wave.double(), self.tier
            )
            mean = mean + (coefficients @ self._s_wave_matrix.to(c.device).mT).to(c)
        if not self._background:
            return _draw_sums(c, mean, second)
        flat = torch.zeros_like(c)
        flat[..., 0] = self._background
        sideband = _draw_sums(flat, flat @ first.mT, second)
        return _draw_sums(c + flat, mean + flat @ first.mT, second) - sideband

    def summarize(self, data: Sequence[Columns]) -> Tensor:
        """The x of real or generated events, given as one set of columns for each run."""
        sums = [
            self._summary.total(
                run.events(columns), columns.get("weight", torch.ones_like(columns["cos_theta"]))
            )
            for run, columns in zip(self.runs, data, strict=True)
        ]
        return self._features(self._by_energy(sums)[None].float())[0]

    def sums(self, x: Tensor) -> Tensor:
        """Undo the normalization of one x. Each energy's row has mean `mean_matrix @ c`."""
        energies, size, _ = self.mean_matrix.shape
        moments, rates, _ = (
            x.double().flatten().tensor_split([energies * (size - 1), energies * size])
        )
        counts = (rates * self.mean_matrix[:, 0, 0])[:, None]
        return torch.cat([counts, counts * moments.view(energies, -1)], 1)

    def _features(self, sums: Tensor) -> Tensor:
        counts = sums[..., :1]
        moments = sums[..., 1:] / counts.clamp(min=1)
        rates = counts[..., 0] / self.mean_matrix[:, 0, 0].to(sums)
        conditions = self._conditions.to(sums).expand(len(sums), -1)
        return torch.cat([moments.flatten(1), rates, conditions], 1)


def _draw_sums(c: Tensor, mean: Tensor, second: Sequence[Tensor]) -> Tensor:
    """Sums for each (draw, energy), given bilinears and means for each (energy, draw)."""
    expected = mean[..., :1]
    counts = torch.poisson(expected.detach().clamp(min=0).nan_to_num())
    per_event = (c / (c @ second[0][:, 0, 0, :, None]).clamp(min=1e-30)).detach().mT
    bands = [(band.flatten(1, 2) @ per_event).unflatten(1, band.shape[1:3]) for band in second]
    # Since f₀ = 1, the factor's later rows give the covariance at a fixed number of events.
    noise = torch.randn(mean.mT.shape, device=mean.device)
    noise[:, 0] = 0
    fluctuation = correlate(noise, bands).mT
    sums = counts * mean / expected.clamp(min=1e-30) + counts.sqrt() * fluctuation
    return sums.transpose(0, 1)


def _s_wave_matrix(mc: Columns, run: Run, tier: Tier) -> Tensor:
    """The mean sums for each of the coefficients in `s_wave_bilinears`."""
    response = Response.from_monte_carlo({k: v.float() for k, v in mc.items()}, run, tier)
    summary, total = Summary(tier, angles_only=True), torch.zeros(())
    for (helicity, spin), share in zip(response.states, response.shares, strict=True):
        for rows in row_chunks(len(response)):
            f = summary(response.reconstructed[rows].in_states(helicity, spin))
            bases = s_wave_bases(response.true[rows].in_states(helicity, spin), tier)
            total = total + (share * response.weight[rows] * f).double() @ bases.T.double()
    return total


def _moments(mc: Columns, run: Run, tier: Tier) -> tuple[Tensor, Tensor, Tensor]:
    """Per unit luminosity: the mean matrix, the covariance tensor and the yield-weighted ε."""
    response = Response.from_monte_carlo({k: v.float() for k, v in mc.items()}, run, tier)
    summary = Summary(tier, angles_only=True)
    return (
        response.fold(summary, torch.zeros(tier.num_bilinears)).matrix,
        response.thinned(_COVARIANCE_ROWS).second_moments(summary),
        (response.weight * response.true.epsilon).sum().double() / (4 * torch.pi),
    )


@cache
def _toy_moments(run: Run, detector: Detector, tier: Tier) -> tuple[Tensor, Tensor, Tensor]:
    return _moments(LabGenerator.of_angles(run, detector=detector).quadrature(), run, tier)
