"""The conventional fit: the maximum of the extended unbinned likelihood, found by Minuit."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sbi_vm.amplitudes.likelihood.forms import UnbinnedLikelihood
from sbi_vm.amplitudes.likelihood.of_events import EventModel
from sbi_vm.amplitudes.posterior.exact import NUM_DRAWS, BinPosterior
from sbi_vm.parallel import run_tasks
from sbi_vm.seeding import new_streams

__all__ = ["maximum_likelihood"]

_STARTS = 5
# The random starts have far to go, so they see only this many events.
_SEARCH_EVENTS = 20_000
# Where the data leave the norm free, it is held at 1.
_NORM_TOLERANCE = 0.01


def maximum_likelihood(model: EventModel, bootstrap: int = 0) -> BinPosterior:
    """Gaussian draws about the maximum, with the Hessian's covariance or the bootstrap's."""
    likelihood = model.unbinned()
    scale, size = likelihood.scale or 1.0, len(model.tier.parameter_names)
    first = likelihood.parameters_of(model.first_fit)[0] / scale
    starts = [first / (1 if likelihood.scale else first.norm())]
    random = torch.randn(_STARTS - 1, size, dtype=torch.float64) / size**0.5
    some = model.unbinned(_SEARCH_EVENTS / model.rows)
    starts.append(min((_minimize(some, start) for start in random), key=lambda fit: fit[1])[0])
    best, _, _ = min((_minimize(likelihood, start) for start in starts), key=lambda fit: fit[1])
    best, _, covariance = _minimize(likelihood, best, hesse=True)
    if bootstrap:
        sizes = [len(sample.subtracted[1]) for sample in model.samples]
        tasks = [(likelihood, sizes, best)] * bootstrap
        replicates = run_tasks(_replicate, tasks, new_streams(bootstrap), None)
        shifts = (torch.stack(replicates) - best) / bootstrap**0.5
    else:
        values, vectors = torch.linalg.eigh(
            torch.eye(size).double() if covariance is None else covariance
        )
        shifts = (vectors * values.clamp(min=0).sqrt()).T
    theta = best + torch.randn(NUM_DRAWS, len(shifts), dtype=torch.float64) @ shifts
    valid = bool(bootstrap) or covariance is not None
    return BinPosterior(
        likelihood,
        scale * theta,
        torch.zeros(NUM_DRAWS, dtype=torch.long),
        NUM_DRAWS,
        math.nan,
        valid,
        "ml",
        remark="" if valid else "Minuit found no valid minimum, so the errors mean nothing.",
        maximum=scale * best,
    )


def _replicate(likelihood: UnbinnedLikelihood, run_sizes: list[int], start: Tensor) -> Tensor:
    weight = likelihood.weight * torch.poisson(torch.ones_like(likelihood.weight))
    counts = torch.stack([part.sum() for part in weight.split(run_sizes)])
    return _minimize(replace(likelihood, weight=weight, counts=counts), start)[0]


def _minimize(
    likelihood: UnbinnedLikelihood, start: Tensor, hesse: bool = False
) -> tuple[Tensor, float, Tensor | None]:
    """Gauge-fixed parameters in units of the scale, −log L, and the covariance if it is valid."""
    from iminuit import Minuit

    scale = likelihood.scale or 1.0
    to_column = likelihood.columns_of(scale * torch.eye(len(start), dtype=torch.float64))
    stiffness = 0.0 if likelihood.scale else _NORM_TOLERANCE**-2
    last: dict[bytes, tuple[float, np.ndarray]] = {}

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
        if theta.tobytes() not in last:
            value, gradient = likelihood.of_columns(to_column @ torch.tensor(theta)[:, None])
            excess = theta @ theta - 1
            slope = stiffness * excess * theta / 2 - (to_column.T @ gradient)[:, 0].numpy()
            last.clear()
            last[theta.tobytes()] = stiffness * excess**2 / 8 - float(value), slope
        return last[theta.tobytes()]

    minuit = Minuit(lambda x: evaluate(x)[0], start.numpy(), grad=lambda x: evaluate(x)[1])
    minuit.errordef, minuit.strategy, minuit.errors = Minuit.LIKELIHOOD, 0, 0.01
    minuit.migrad()
    if hesse:
        minuit.hesse()
    found = torch.tensor(list(minuit.values), dtype=torch.float64)
    covariance = torch.tensor(np.array(minuit.covariance)) if hesse and minuit.valid else None
    gauge_fixed = likelihood.parameters_of(to_column @ found[:, None])[0] / scale
    return gauge_fixed, evaluate(found.numpy())[0], covariance
