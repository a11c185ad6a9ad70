"""The histograms of the angles, against the fit."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import chi2
from torch import Tensor

from sbi_vm.amplitudes.likelihood.folding import Histograms
from sbi_vm.amplitudes.likelihood.joint import Marginal
from sbi_vm.simulators.vector_meson.intensity import Events, basis
from sbi_vm.simulators.vector_meson.kinematics import wrap_angle
from sbi_vm.simulators.vector_meson.response import whitener

__all__ = ["Projections", "histograms_for", "projections"]

_VARIABLES = {"cos_theta": 1.0, "phi_decay": math.pi, "phi_prod": math.pi, "psi": math.pi}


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


def _cells(events: Events, cells: int) -> tuple[Tensor, int]:
    psi = events.phi_decay - events.phi_prod
    angles = wrap_angle(torch.stack([events.phi_decay, events.phi_prod, psi])) / math.pi
    cell = (
        ((torch.cat([events.cos_theta[None], angles]) + 1) * (cells / 2)).long().clamp(0, cells - 1)
    )
    return cell + cells * torch.arange(len(cell))[:, None], cells * len(cell)


def histograms_for(events: float) -> Histograms:
    return partial(_cells, cells=int(np.clip(events // 25, 3, 12)))


def projections(marginal: Marginal, c: Tensor) -> Projections:
    """Given posterior draws of the bilinears, one in each column of c."""
    view, likelihood = marginal.sums.histograms, marginal.likelihood
    assert view is not None
    observed, cells = view.observed, len(view.observed) // len(_VARIABLES)
    residuals = marginal.residuals(view.rows, likelihood.deviation(c))
    predicted, variance = observed - residuals.T, view.covariance.diagonal()
    predicted *= observed[:cells].sum() / predicted[:, :cells].sum(1, keepdim=True)
    white = whitener(view.covariance)
    discrepancy = ((observed - predicted) @ white.T).square().sum(1)

    flat = _flat_events(marginal.sums.kinematics["epsilon"])
    W = (c.mean(1).float() @ basis(flat, likelihood.tier)).repeat(len(_VARIABLES))
    generated = _cells(flat, cells)[0].flatten().bincount(W).view(-1, cells)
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
