"""The conventional checks on events: projections against the fit, and the Rosenbluth line."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.amplitudes.likelihood.of_events import EventModel
from sbi_vm.simulators.vector_meson.intensity import Events, basis, row_chunks
from sbi_vm.simulators.vector_meson.kinematics import wrap_angle
from sbi_vm.simulators.vector_meson.observables import cross_section_weights
from sbi_vm.simulators.vector_meson.response import whitener

__all__ = ["Projections", "Rosenbluth", "projections", "rosenbluth"]

_VARIABLES = {"cos_theta": 1.0, "phi_decay": math.pi, "phi_prod": math.pi, "psi": math.pi}
_FEWEST_ROWS, _MOST_ROWS = 30_000, 600_000
_MIN_EPSILON_RANGE = 0.02


@dataclass(frozen=True)
class Projections:
    """Histograms of the three angles and of ψ = φ − Φ.

    Attributes:
        table: `observed` ± `error` against the posterior's `predicted`; then `corrected` for the
            acceptance, as a density, against the `model`.
        probability: the posterior-predictive p-value of all four together.
    """

    table: pd.DataFrame
    probability: float


def _indicators(events: Events, cells: int) -> Tensor:
    psi = events.phi_decay - events.phi_prod
    angles = wrap_angle(torch.stack([events.phi_decay, events.phi_prod, psi])) / math.pi
    cell = (
        ((torch.cat([events.cos_theta[None], angles]) + 1) * (cells / 2)).long().clamp(0, cells - 1)
    )
    cell += cells * torch.arange(len(cell))[:, None]
    return torch.zeros(len(cell) * cells, len(events)).scatter_(0, cell, 1.0)


def projections(model: EventModel, c: Tensor, epsilon: float) -> Projections:
    """Given posterior draws of the bilinears, one in each row of c."""
    cells = int(np.clip(model.count // 25, 3, 12))
    size, mean = cells * len(_VARIABLES), c.mean(0).float()
    observed, variance = torch.zeros(2, size, dtype=torch.float64)
    predicted = torch.zeros(len(c), size, dtype=torch.float64)
    covariance = torch.zeros(size, size, dtype=torch.float64)
    most = int(np.clip(5 * model.count, _FEWEST_ROWS, _MOST_ROWS)) // len(model.samples)
    for sample in model.samples:
        (events, weight), response = sample.subtracted, sample.response.thinned(most)
        for rows in row_chunks(len(events)):
            inside = _indicators(events[rows], cells)
            observed += inside @ weight[rows]
            variance += inside @ weight[rows].square()
        matrix = torch.zeros(size, len(mean), dtype=torch.float64)
        shares = torch.zeros(2, size, size, dtype=torch.float64)
        for rows in row_chunks(len(response)):
            inside, g = (
                _indicators(response.reconstructed[rows], cells),
                response.weighted_basis(rows),
            )
            matrix += inside @ g.T
            expected = (mean @ g) / float(response.yields @ mean.double())
            shares += (inside * torch.stack([expected, expected**2])[:, None]) @ inside.T
        run = c @ matrix.T
        predicted += sample.count * run / run[:, :cells].sum(1, keepdim=True)
        covariance += weight.square().sum() * shares[0] + sample.count**2 * shares[1]
    white = whitener(covariance)
    discrepancy = ((observed - predicted) @ white.T).square().sum(1)

    flat = _flat_events(epsilon)
    generated = (_indicators(flat, cells) @ (mean @ basis(flat, model.tier))).view(-1, cells)
    limits = torch.tensor(list(_VARIABLES.values()))[:, None]
    density = (generated / generated.sum(1, keepdim=True) * cells / (2 * limits)).flatten()
    correction = density / predicted.mean(0)
    columns = {
        "centre": (limits * ((torch.arange(cells) + 0.5) * 2 / cells - 1)).flatten(),
        "observed": observed,
        "error": variance.sqrt(),
        "predicted": predicted.mean(0),
        "corrected": observed * correction,
        "corrected_error": variance.sqrt() * correction,
        "model": density,
    }
    table = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
    table.insert(0, "variable", np.repeat(list(_VARIABLES), cells))
    return Projections(table, float(chi2.sf(discrepancy.numpy(), len(white) - 1).mean()))


def _flat_events(epsilon: float) -> Events:
    """A grid, on which a projection is exact but for the edges of ψ's cells."""
    steps = (torch.arange(24) + 0.5) / 12 - 1
    cos, psi, phi = torch.cartesian_prod(steps, steps, steps).T
    zeros = torch.zeros_like(cos)
    return Events(
        cos,
        math.pi * phi,
        math.pi * (psi + 1 / 24 - 1e-4),
        zeros + epsilon,
        zeros,
        zeros,
        zeros,
        zeros,
    )


@dataclass(frozen=True)
class Rosenbluth:
    """Each run's σ_T + εσ_L from its yield, and the straight line through them.

    Only the acceptance comes from the amplitude fit.
    """

    points: pd.DataFrame
    line: pd.DataFrame


def rosenbluth(model: EventModel, c: Tensor) -> Rosenbluth | None:
    """None without luminosities, or without two values of ε."""
    rows = []
    for sample in model.samples:
        if model.scale and sample.count > 0:
            epsilon = float(sample.events.epsilon @ sample.weight / sample.weight.sum())
            value = float(cross_section_weights(epsilon, model.tier) @ sample.rate(c))
            relative = math.hypot(sample.variance**0.5 / sample.count, sample.luminosity_error)
            rows.append((sample.number, epsilon, value, value * relative))
    points = pd.DataFrame(rows, columns=["run", "epsilon", "value", "error"])
    if not rows or np.ptp(points["epsilon"]) < _MIN_EPSILON_RANGE:
        return None
    (sigma_L, sigma_T), covariance = np.polyfit(
        points["epsilon"], points["value"], 1, w=1 / points["error"], cov="unscaled"
    )
    slope = np.array([1, -sigma_L / sigma_T]) / sigma_T
    variances = [covariance[1, 1], covariance[0, 0], slope @ covariance @ slope]
    line = {"value": [sigma_T, sigma_L, sigma_L / sigma_T], "error": np.sqrt(variances)}
    return Rosenbluth(points, pd.DataFrame(line, ["sigma_T", "sigma_L", "R"]))
