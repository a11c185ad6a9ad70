"""Several estimators, trained on the same simulations and scored on the same observations."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sbi.utils.metrics import c2st
from torch import Tensor
from torch.distributions import Distribution
from tqdm.auto import tqdm

from sbi_vm.diagnostics.calibration import Calibration
from sbi_vm.diagnostics.draws import Simulator, draw, draw_batch, parameter_names, simulate
from sbi_vm.diagnostics.estimators import ESTIMATORS, TrainerFactory, train_within
from sbi_vm.errors import MOST_SIMULATIONS, InputError, require_within, suggestion
from sbi_vm.io.folders import staged
from sbi_vm.io.products import COMPARISON
from sbi_vm.io.report import Section, write_report
from sbi_vm.plots.comparison import comparison_figure
from sbi_vm.seeding import seeded

__all__ = ["Comparison", "against_exact", "compare"]

_SCORED_DRAWS = 1000
_COVERAGE_DRAWS = 100
_EXPLANATION = (
    "c2st is how often a random forest tells the estimator's draws from exact ones: 0.5 is "
    "perfect. width and shift are medians, in units of the exact sd. coverage should be 0.68. "
    f"sampling_seconds is for {_SCORED_DRAWS} draws of one observation."
)


@dataclass(frozen=True)
class Comparison:
    """`table` has a row for each estimator."""

    table: pd.DataFrame
    posteriors: dict[str, Any]

    def figure(self) -> Figure:
        return comparison_figure(self.table)

    def save(self, folder: str | Path) -> None:
        """Write `comparison.html` and `comparison.csv`."""
        section = Section(
            "Scores", _EXPLANATION, figure=self.figure(), table=self.table.reset_index()
        )
        with staged(folder, COMPARISON) as scratch:
            write_report(scratch / "comparison.html", "Estimators compared", [section])
            self.table.to_csv(scratch / "comparison.csv")


def against_exact(draws: Tensor, exact: Tensor) -> dict[str, float]:
    """Scores of draws against exact ones, both of shape (draw, observation, parameter)."""
    scores = [float(c2st(*pair)) for pair in zip(exact.unbind(1), draws.unbind(1), strict=True)]
    return {
        "c2st": float(np.mean(scores)),
        "width": float((draws.std(0) / exact.std(0)).median()),
        "shift": float(((draws.mean(0) - exact.mean(0)).abs() / exact.std(0)).median()),
    }


def compare(
    prior: Distribution,
    simulator: Simulator,
    estimators: Sequence[str] | Mapping[str, TrainerFactory] = tuple(ESTIMATORS),
    *,
    exact: Any = None,
    num_simulations: int = 20_000,
    num_observations: int = 5,
    num_truths: int = 200,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Train each estimator, and score its accuracy, coverage and speed.

    Args:
        estimators: any of "ddpm", "maf", "nsf", "fmpe" and "npse", or names mapped to functions
            that make an sbi trainer from the prior.
        exact: the exact posterior, with sbi's `sample_batched`, for C2ST, width and shift.
        num_observations: for those scores and the sampling time.
        num_truths: for the coverage.
        max_seconds: a limit on each estimator's training.
    """
    if not isinstance(estimators, Mapping):
        for name in set(estimators) - set(ESTIMATORS):
            raise InputError(f"Unknown estimator '{name}'. {suggestion(name, ESTIMATORS)}")
        estimators = {name: ESTIMATORS[name] for name in estimators}
    if not estimators or not 0 < num_observations <= num_truths:
        raise InputError("Give at least one estimator, and from 1 to num_truths observations.")
    require_within("simulations", num_simulations, 100, MOST_SIMULATIONS)
    require_within("truths", num_truths, 1, 100_000)
    with seeded(seed):
        theta, x = simulate(simulator, prior.sample((num_simulations,)), progress)
        truths, observed = simulate(simulator, prior.sample((num_truths,)))
        scored = observed[:num_observations]
        reference = None if exact is None else draw(exact, scored, _SCORED_DRAWS, progress).float()

    rows, posteriors = {}, {}
    bar = tqdm(estimators.items(), unit="estimator", disable=not progress)
    for name, factory in bar:
        bar.set_description(name)
        with seeded(seed, 1):
            trainer, start = factory(prior), time.perf_counter()
            cut_short = train_within(trainer, theta, x, max_seconds)
            training_seconds = time.perf_counter() - start
            posterior = posteriors[name] = trainer.build_posterior()
            start = time.perf_counter()
            draws = torch.cat(
                [draw_batch(posterior, one[None], _SCORED_DRAWS) for one in scored], 1
            )
            sampling_seconds = (time.perf_counter() - start) / len(scored)
            many = draw(posterior, observed, _COVERAGE_DRAWS)
        calibration = Calibration(truths.cpu(), many, parameter_names(prior, truths.shape[1]))
        rows[name] = {
            **({} if reference is None else against_exact(draws, reference)),
            "coverage": float(calibration.coverage().mean()),
            "pull_rms": float(calibration.pulls.square().mean().sqrt()),
            "training_seconds": training_seconds,
            "sampling_seconds": sampling_seconds,
            "cut_short": cut_short,
        }
    return Comparison(pd.DataFrame.from_dict(rows, "index").rename_axis("estimator"), posteriors)
