"""Simulation-based calibration of any posterior."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from arviz_stats.ecdf_utils import compute_ecdf, ecdf_pit
from sbi.diagnostics.tarp import _run_tarp, check_tarp, get_tarp_references
from torch import Tensor
from torch.distributions import Distribution

from sbi_vm.diagnostics.draws import Simulator, draw, parameter_names, simulate
from sbi_vm.errors import require_within
from sbi_vm.io.folders import staged
from sbi_vm.io.output import provenance, write_netcdf
from sbi_vm.io.products import CALIBRATION
from sbi_vm.io.report import Check, Section, write_report
from sbi_vm.plots.calibration import curves_figure, rank_figure
from sbi_vm.seeding import seeded

__all__ = ["Calibration", "calibrate"]

# For each of the six checks, so that an exact posterior fails any of them about 1% of the time.
_FALSE_ALARM = 0.002
_LEVEL = 0.68
_MOST_DRAWS = 25_000_000


@cache
def _rank_band(truths: int, parameters: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A band that holds the whole ECDF of every parameter at once."""
    probability = 1 - _FALSE_ALARM / parameters
    points, _, low, high = ecdf_pit(np.zeros(truths), probability, n_simulations=4000)
    return points, low, high


@dataclass(frozen=True)
class Calibration:
    """Truths (truth, parameter), with posterior draws (draw, truth, parameter) for each.

    Attributes:
        fixed_truth: whether all the truths are one point, rather than draws from the prior.
    """

    truths: Tensor
    draws: Tensor
    names: list[str]
    fixed_truth: bool = False
    seed: int = 0

    @cached_property
    def _standardized(self) -> Tensor:
        """The pull of the truth (first), and of every draw as if it were the truth."""
        points = torch.cat([self.truths[None], self.draws]).double()
        return (points[1:].mean(0) - points) / points[1:].std(0)

    @cached_property
    def _quantiles(self) -> Tensor:
        """Likewise, each point's rank among all, spread evenly over (0, 1)."""
        ranks = torch.cat([self.truths[None], self.draws]).argsort(0).argsort(0)
        with seeded(self.seed, 1):
            return (ranks + torch.rand(ranks.shape)) / len(ranks)

    @property
    def pulls(self) -> Tensor:
        """(posterior mean − truth) / posterior sd."""
        return self._standardized[0]

    @property
    def ranks(self) -> Tensor:
        return self._quantiles[0]

    def coverage(self, level: float = _LEVEL) -> Tensor:
        """How often each parameter's central interval holds the truth."""
        return ((self.ranks - 0.5).abs() < level / 2).double().mean(0)

    @cached_property
    def tarp(self) -> tuple[Tensor, Tensor]:
        """sbi's joint test: the coverage, and the credibility levels."""
        # A stream of its own: references must be independent of the truths.
        with seeded(self.seed, 2):
            references = get_tarp_references(self.truths, self.draws)
            return _run_tarp(self.draws, self.truths, references, z_score_theta=True)

    @property
    def summary(self) -> pd.DataFrame:
        columns = {
            "pull_mean": self.pulls.mean(0),
            "pull_width": self.pulls.std(0),
            "coverage_68": self.coverage(),
            "coverage_95": self.coverage(0.95),
            "posterior_sd": self.draws.std(0).median(0).values,
            "truth_sd": self.truths.std(0),
        }
        return pd.DataFrame({"parameter": self.names} | {k: v.numpy() for k, v in columns.items()})

    @cached_property
    def checks(self) -> list[Check]:
        covered = ((self._quantiles - 0.5).abs() < _LEVEL / 2).double()
        pulls = self._standardized
        found = [
            self._within("Pooled 68% coverage", covered.mean((1, 2))[:, None], _LEVEL, 0.03),
            self._within("68% coverage", covered.mean(1), _LEVEL, 0.075),
        ]
        if self.fixed_truth:
            return found
        _, p_value = check_tarp(*self.tarp, num_tarp_samples=len(self.truths))
        return [
            *found,
            self._within("Pooled pull RMS", pulls.square().mean((1, 2)).sqrt()[:, None], 1, 0.05),
            self._within("Pull width", pulls.std(1), 1, 0.15),
            self._rank_check(),
            Check("TARP", p_value >= _FALSE_ALARM, f"Joint coverage has p = {p_value:.2g}."),
        ]

    def _within(self, name: str, values: Tensor, ideal: float, tolerance: float) -> Check:
        """Row 0 is the measurement. The other rows show what an exact posterior would give, and
        widen the tolerance where there are too few truths or parameters to meet it."""
        deviations = (values - ideal).abs()
        tolerance = max(tolerance, float(deviations[1:].amax(1).quantile(1 - _FALSE_ALARM)))
        worst = int(deviations[0].argmax())
        whose = "" if name.startswith("Pooled") else f" for {self.names[worst]}, the worst"
        message = f"{values[0, worst]:.3f}{whose}; {ideal} ± {tolerance:.3f} is allowed."
        return Check(name, bool(deviations[0, worst] <= tolerance), message)

    def _rank_curves(self) -> np.ndarray:
        points, _, _ = _rank_band(*self.truths.shape)
        return np.stack([compute_ecdf(ranks.numpy(), points) for ranks in self.ranks.T])

    def _rank_check(self) -> Check:
        _, low, high = _rank_band(*self.truths.shape)
        # One truth of slack: the band's edges are rounded counts.
        curves, slack = self._rank_curves(), 1.01 / len(self.truths)
        outside = ((curves < low - slack) | (curves > high + slack)).any(1)
        names = ", ".join(np.array(self.names)[outside])
        message = f"The band is left by {names}." if names else "All stay within the band."
        return Check("SBC ranks", not names, message)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        where = "repeats of one truth" if self.fixed_truth else "truths from the prior"
        over = f"over {len(self.truths)} {where}"
        caveat = " Even an exact posterior need not cover every single truth." * self.fixed_truth
        if self.passed:
            return f"Calibrated {over}."
        summary, causes = self.summary, []
        noise = 3.5 / len(self.truths) ** 0.5
        widths, means = summary["pull_width"], summary["pull_mean"]
        symptoms = {
            "too narrow": widths > 1 + max(0.05, noise / 2**0.5),
            "too wide": widths < 1 - max(0.05, noise / 2**0.5),
            "shifted": means.abs() > noise * widths,
        }
        for symptom, affected in symptoms.items():
            if affected.any():
                causes.append(f" It is {symptom} in {', '.join(summary['parameter'][affected])}.")
        failed = ", ".join(check.name for check in self.checks if not check.passed)
        return f"Not calibrated {over} (failed: {failed}).{''.join(causes)}{caveat}"

    def to_datatree(self) -> xr.DataTree:
        """ArviZ's layout, with a `simulation` axis, and the truths in `constant_data`."""

        def by_name(values: Tensor, *dimensions: str) -> xr.Dataset:
            columns = zip(self.names, values.unbind(-1), strict=True)
            return xr.Dataset({name: (dimensions, column.numpy()) for name, column in columns})

        return xr.DataTree.from_dict(
            {
                "/": xr.Dataset(attrs=provenance(self.seed) | {"verdict": self.verdict}),
                "posterior": by_name(self.draws[None], "chain", "draw", "simulation"),
                "constant_data": by_name(self.truths, "simulation"),
                "ranks": by_name(self.ranks, "simulation"),
            }
        )

    def sections(self) -> list[Section]:
        levels = np.linspace(0, 1, 41)
        coverage = np.stack([self.coverage(level).numpy() for level in levels], 1)
        tarp = None if self.fixed_truth else (self.tarp[1].numpy(), self.tarp[0].numpy())
        curves = curves_figure(levels, coverage, self.summary, tarp)
        found = [
            Section("Verdict", self.verdict, self.checks, curves),
            Section(
                "Parameters",
                "A posterior that ignores the data is calibrated too: compare the two sd.",
                table=self.summary,
            ),
        ]
        if not self.fixed_truth:
            figure = rank_figure(*_rank_band(*self.truths.shape), self._rank_curves(), self.names)
            found.append(Section("SBC ranks", "With a band for all curves at once.", figure=figure))
        return found

    def save(self, folder: str | Path) -> None:
        """Write `calibration.html`, `calibration.csv` and `calibration.nc`."""
        with staged(folder, CALIBRATION) as scratch:
            write_report(scratch / "calibration.html", "Calibration", self.sections())
            self.summary.to_csv(scratch / "calibration.csv", index=False)
            write_netcdf(self.to_datatree(), scratch / "calibration.nc")


def calibrate(
    posterior: Any,
    simulator: Simulator,
    prior: Distribution | None = None,
    *,
    num_truths: int = 500,
    num_draws: int = 500,
    truth: Tensor | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Calibration:
    """Simulate known truths, infer each, and test the posterior's claims against them.

    Args:
        posterior: any sbi posterior, or anything with its `sample_batched`.
        prior: the posterior's own by default.
        truth: one parameter vector to simulate again and again, for fixed-truth coverage.
    """
    require_within("truths", num_truths, 20, 50_000)
    require_within("draws for each truth", num_draws, 100, _MOST_DRAWS // num_truths)
    prior = prior or getattr(posterior, "prior", None) or posterior.potential_fn.prior
    with seeded(seed):
        theta = prior.sample((num_truths,)) if truth is None else truth.expand(num_truths, -1)
        theta, x = simulate(simulator, theta)
        draws = draw(posterior, x, num_draws, progress)
    names = parameter_names(prior, theta.shape[1])
    return Calibration(theta.cpu(), draws.to(theta.dtype), names, truth is not None, seed)
